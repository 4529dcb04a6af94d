"""Arguments that several commands take, and their completion in a shell."""

import glob
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qdsl import lang
from qdsl.api.formats import Format, load
from qdsl.codegen.targets import TARGETS
from qdsl.errors import QdslError
from qdsl.model.numbers import DTYPES, Float

if TYPE_CHECKING:
    from qdsl.checkpoints.calibrated import Gptq


def complete_spec(incomplete: str) -> list[str]:
    """The library's formats and the spec files that start with what has been typed."""
    files = glob.glob(f"{glob.escape(incomplete)}*.qdsl")  # noqa: PTH207, since it keeps the path as typed
    return [*(name for name in lang.formats() if name.startswith(incomplete)), *sorted(files)]


def completing(words: Iterable[object]) -> Callable[[str], list[str]]:
    """A completion that offers these words."""
    names = list(map(str, words))

    def complete(incomplete: str) -> list[str]:
        return [name for name in names if name.startswith(incomplete)]

    return complete


complete_dtype, complete_target = completing(DTYPES), completing(TARGETS)

SPEC_ARGUMENT = typer.Argument(
    metavar="SPEC", help="Formats, or files of them.", autocompletion=complete_spec
)
Specs = Annotated[list[str], SPEC_ARGUMENT]
Dtype = Annotated[str, typer.Option(help="bf16, f16 or f32.", autocompletion=complete_dtype)]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on Hugging Face.")]
Activations = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC", help="A format for the quantized layers' inputs.", autocompletion=complete_spec
    ),
]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Layers to leave as they are, such as '*.down_proj'. May be repeated."),
]
LayerFormats = Annotated[
    list[str] | None,
    typer.Option(
        "--layer",
        metavar="GLOB=SPEC",
        help="Another format for some layers: '*.down_proj=mxfp8'. May be repeated; the last match wins.",
    ),
]
CalibrationText = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="UTF-8 text to calibrate on. Default: the model samples one."),
]
CalibrationTokens = Annotated[
    int | None,
    typer.Option(min=2, help="Tokens to calibrate on. Default: 16384 sampled, or 262144 of a file."),
]
CalibrationContext = Annotated[
    int | None, typer.Option(min=2, help="Tokens in a window of those. Default: 256 sampled, or 2048.")
]
CalibrationSeed = Annotated[
    int | None, typer.Option(min=0, help="Of the text that the model samples. Default: 0.")
]
CALIBRATE_OPTION = typer.Option(
    metavar="METHOD", help="nearest, the default, or gptq.", autocompletion=completing(["nearest", "gptq"])
)


def parse_calibrations(
    methods: Sequence[str], text: Path | None, tokens: int | None, context: int | None, seed: int | None
) -> list["Gptq | None"]:
    """The settings of each method of `--calibrate`."""
    from qdsl.checkpoints.calibrated import Gptq, as_calibration
    from qdsl.evaluation.texts import read_text

    calibrates = [as_calibration(method) is not None for method in dict.fromkeys(methods)]
    if not any(calibrates) and any(each is not None for each in (text, tokens, context, seed)):
        raise QdslError("the --calibration options need --calibrate gptq")
    if text and seed is not None:
        raise QdslError(
            "--calibration-seed is for a text that the model samples, and --calibration-text gives one"
        )
    settings = Gptq(read_text(text) if text else None, tokens, context, seed or 0)
    return [settings if each else None for each in calibrates]


def parse_layer_formats(options: list[str] | None) -> dict[str, Format]:
    """The format for each glob of `--layer`, in the order in which they apply."""
    formats: dict[str, Format] = {}
    for option in options or ():
        glob, _, spec = (part.strip() for part in option.partition("="))
        if not glob or not spec or "(" in glob:
            raise QdslError(f"--layer takes GLOB=SPEC, as in '*.down_proj=mxfp8', and not '{option}'")
        formats.pop(glob, None)
        formats[glob] = load(spec)
    return formats


def find_dtype(name: str) -> Float:
    for dtype in DTYPES:
        if dtype.name == name:
            return dtype
    raise QdslError(f"unknown dtype '{name}'; the dtypes are {', '.join(map(str, DTYPES))}")


Indexed = Annotated[bool, typer.Option("--indexed", help="Also the kernels of write and of rows=.")]


def parse_shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,12})\s*[,x]\s*([0-9]{1,12})\s*", text)
    if not found:
        raise QdslError(f"a shape is ROWS,COLS, as in 4096,8192, and not '{text}'")
    return int(found[1]), int(found[2])
