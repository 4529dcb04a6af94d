"""qdsl fuzz: kernels against the emulator."""

from typing import Annotated

import typer


def command(
    specs: Annotated[list[str], typer.Argument(metavar="SPEC...", help="Formats, or files of them.")],
    backend: str | None = None,
    examples: int = 140,
    seed: int = 0,
) -> None:
    """Compare kernels with the emulator, byte for byte, on awkward inputs."""
    import time

    from qdsl import lang
    from qdsl.verify import fuzzing, limits, reports, subjects

    subject, failed = subjects.Kernels(backend or subjects.default_backend()), False
    for definition in [definition for spec in specs for definition in lang.load_all(spec)]:
        start = time.monotonic()
        cases = fuzzing.cases(definition, examples, seed, limits.Limits())
        mismatch = fuzzing.first_mismatch(cases, subject, limits.Limits())
        failed |= bool(mismatch)
        clean = f"{definition.name}: no mismatch on {subject.name} ({time.monotonic() - start:.1f} s)"
        print(reports.report(mismatch) if mismatch else clean, flush=True)
    raise typer.Exit(int(failed))
