"""Keeps a user's function from ending the process as if all had gone well, as `os._exit(0)` would."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


@contextmanager
def watched(what: str, status: int) -> Iterator[None]:
    """Goes on in a child process. If that ends inside the body, the parent says so and exits with `status`.

    A process that has torch cannot fork, because of its threads and its GPU, and goes unwatched.
    """
    if "torch" in sys.modules:
        yield
        return
    sys.stdout.flush()
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        os._exit(_wait(child, reader, what, status))
    os.close(reader)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # whoever kills the parent means the child
    try:
        yield
    finally:
        os.write(writer, b"done")
        os.close(writer)


def _wait(child: int, reader: int, what: str, status: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.set_blocking(reader, False)  # a process that the function started may hold the pipe open
    with os.fdopen(reader, "rb") as pipe:
        if pipe.read():
            return code if code >= 0 else 128 - code
    how = f"status {code}" if code >= 0 else f"the signal '{signal.strsignal(-code)}'"
    print(f"{what} fails: the process ended with {how} in the middle of the run", flush=True)
    return status
