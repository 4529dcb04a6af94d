"""The command line. Each module here that defines `command` is the command of its name."""

import importlib
import pkgutil
import sys

import typer

from qdsl.errors import QdslError

MISMATCH, BAD_INPUT = 1, 2


def main(args: list[str] | None = None) -> None:
    app = typer.Typer(
        help="A compiler for quantization formats.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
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


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)
