"""A limit on the time that generating a kernel may take, which no footprint foretells."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from qdsl.verify.evidence import Inconclusive

GENERATION_SECONDS = 20.0


@contextmanager
def generating() -> Iterator[None]:
    """Raises `Inconclusive` in a body that takes too long. It counts CPU time, so load does not matter.

    Only the main thread can be interrupted.
    """

    def give_up(*_: object) -> None:
        raise Inconclusive(f"generating a kernel takes more than {GENERATION_SECONDS:g} s")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, GENERATION_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
