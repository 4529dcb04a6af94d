"""Progress on standard error: a bar on a terminal, and elsewhere a line for each piece of work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress(live: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """A function that shows progress. Processes that share a terminal pass `live=False`, for lines."""
    if not (live and sys.stderr.isatty()):
        yield _log
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading the model", total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)


def _log(what: str, done: int, total: int) -> None:
    if done in (1, total):
        print(f"{what} {done}/{total}\n", end="", file=sys.stderr, flush=True)
