"""qdsl fuzz: kernels against the emulator."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Exit, Option

from qdsl import lang
from qdsl.cli import BAD_INPUT, MISMATCH
from qdsl.cli.options import SPEC_ARGUMENT, complete_dtype, completing
from qdsl.cli.watchdog import watched
from qdsl.codegen.targets import TARGETS
from qdsl.errors import QdslError

if TYPE_CHECKING:
    from qdsl.verify.subjects import Subject

T = TypeVar("T")


def command(
    specs: Annotated[list[str] | None, SPEC_ARGUMENT] = None,
    backend: Annotated[
        str | None,
        Option(
            help="gpu or sim:TARGET, and +portable or +general. Default: the GPU, or else sim:sm_90.",
            autocompletion=completing(["gpu", *(f"sim:{name}" for name in TARGETS)]),
        ),
    ] = None,
    examples: Annotated[
        int | None, Option(min=1, help="Inputs for each format. Default: 140, and 15 for a random spec.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Another seed draws other inputs and specs.")] = 0,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Try every 16-bit value under every scale that matters.")
    ] = False,
    random: Annotated[int, Option(min=0, metavar="N", help="Also test N random specs.")] = 0,
    matmul: Annotated[bool, Option(help="Test the matmul too, once for every 20 inputs.")] = True,
    shrink: Annotated[bool, Option(help="Spend up to 30 s on making a mismatch small.")] = True,
    replay: Annotated[Path | None, Option(metavar="FILE", help="Run a case that was saved.")] = None,
    against: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="Test this function, and not qdsl's kernels.")
    ] = None,
    device: Annotated[
        str | None, Option(help="Where the function gets its tensors. Default: the GPU, or else cpu.")
    ] = None,
    ignore_padding: Annotated[
        bool, Option("--ignore-padding", help="Let the function leave anything in padding.")
    ] = False,
    dtype: Annotated[
        list[str] | None,
        Option(help="Only bf16, f16 or f32. May be repeated.", autocompletion=complete_dtype),
    ] = None,
    multiple: Annotated[
        str | None, Option(metavar="R,C", help="Only shapes that are multiples of this, and not empty.")
    ] = None,
    finite: Annotated[bool, Option("--finite", help="No NaN or Inf.")] = False,
    magnitudes: Annotated[str | None, Option(metavar="LOW,HIGH", help="Only values of these sizes.")] = None,
) -> None:
    """Compare kernels with the emulator, byte for byte, on awkward inputs."""
    if not (specs or random or replay):
        raise QdslError("name a spec to fuzz, or give --random or --replay")
    if against and (backend or random):
        raise QdslError(
            "--against tests a function on one format, so it takes neither --backend nor --random"
        )
    if not against and (device or ignore_padding):
        raise QdslError("--device and --ignore-padding go with --against")
    definitions = [definition for spec in specs or () for definition in lang.load_all(spec)]
    shape, sizes = _pair("--multiple", multiple, int), _pair("--magnitudes", magnitudes, float)
    with watched(against, MISMATCH) if against else nullcontext():
        from hypothesis.configuration import set_hypothesis_home_dir

        from qdsl.runtime.compile.cache import cache_dir

        set_hypothesis_home_dir(cache_dir() / "hypothesis")  # and not in the user's working directory

        from qdsl.verify.input_limits import Limits
        from qdsl.verify.sessions import Session

        limits = Limits.of(dtype or None, shape, finite, sizes)
        session = Session(*_subject(backend, against, device, ignore_padding), limits, seed, shrink, matmul)
        if replay:
            session.replay(replay)
        for definition in definitions:
            if exhaustive:
                session.exhaust(definition)
            else:
                session.fuzz(definition, examples)
        session.fuzz_random_specs(random, examples)
    if session.mismatches or session.inconclusive:
        raise Exit(MISMATCH if session.mismatches else BAD_INPUT)


def _subject(
    backend: str | None, against: str | None, device: str | None, ignore_padding: bool
) -> tuple["Subject", list[str]]:
    """What to test, and the options that would choose it again."""
    from qdsl.verify import peers, subjects

    if not against:
        kernels = subjects.Kernels(backend or subjects.default_backend())
        return kernels, ["--backend", kernels.name]
    peer = peers.Peer(against, peers.load_function(against), peers.find_device(device), ignore_padding)
    return peer, ["--against", against, "--device", str(peer.device), *["--ignore-padding"] * ignore_padding]


def _pair(option: str, text: str | None, number: Callable[[str], T]) -> tuple[T, T] | None:
    if text is None:
        return None
    try:
        first, second = map(number, text.split(","))
    except ValueError:
        raise QdslError(f"{option} takes two numbers and a comma between them, and not '{text}'") from None
    return first, second
