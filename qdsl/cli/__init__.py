"""The command line. Each module here that defines `command` is the command of its name."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from qdsl import __version__
from qdsl.errors import QdslError

MISMATCH, BAD_INPUT = 1, 2


def main(args: list[str] | None = None) -> None:
    app = typer.Typer(
        help="A compiler for quantization formats.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "command"):
            summary = module.command.__doc__.partition("\n")[0]  # or else it is cut short
            app.command(found.name, short_help=summary)(module.command)
    try:
        app(args, prog_name="qdsl")
    except (QdslError, OSError, MemoryError) as error:
        print(_message(error), file=sys.stderr)
        sys.exit(BAD_INPUT)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qdsl {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)
