"""Running a model on several batches so that all of them reach a layer before any passes it.

Each batch's forward pass is a coroutine, on a thread of its own, and only one runs at a time. So the model's
own code decides what flows from layer to layer, whatever its architecture, and nothing is computed twice.
"""

import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch


class Cancelled(BaseException):
    """Ends a forward pass early. A model's own `except Exception` lets it through."""


class _Coroutine(threading.Thread):
    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.function = function
        self.place: Hashable = None  # where it waits; None once it has ended
        self.value: Any = None
        self.error: BaseException | None = None
        self.is_cancelled = False
        self._turn, self._back = threading.Semaphore(0), threading.Semaphore(0)
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self.start()

    def run(self) -> None:
        try:
            with suppress(Cancelled), torch.no_grad(), torch.cuda.stream(self._stream):
                self._await_turn()
                self.function()
        except BaseException as error:
            self.error = error
        self.place = self.value = None
        self._back.release()

    def advance(self) -> None:
        """Lets it run until it waits again, or ends."""
        self._turn.release()
        self._back.acquire()
        if self.error:
            raise self.error

    def wait(self, place: Hashable, value: Any) -> None:
        self.place, self.value = place, value
        self._back.release()
        self._await_turn()
        self.value = None

    def cancel(self) -> None:
        self.is_cancelled = True
        self._turn.release()
        self.join()

    def _await_turn(self) -> None:
        self._turn.acquire()
        if self.is_cancelled:
            raise Cancelled


def wait_at(place: Hashable, value: Any = None) -> None:
    """Stops the forward pass that calls it, and hands `value` to whoever iterates over `meetings`."""
    coroutine = threading.current_thread()
    assert isinstance(coroutine, _Coroutine)
    coroutine.wait(place, value)


def meetings(
    passes: Sequence[Callable[[], object]], rank: Callable[[Any], int]
) -> Generator[tuple[Any, list[Any]], None, None]:
    """Each place at which passes wait, with their values. Where they part, the lowest in rank comes first."""
    coroutines = due = list(map(_Coroutine, passes))
    try:
        while True:
            for coroutine in due:
                coroutine.advance()
            if not (places := {each.place for each in coroutines} - {None}):
                return
            place = min(places, key=rank)
            due = [each for each in coroutines if each.place == place]
            yield place, [each.value for each in due]
    finally:
        for coroutine in coroutines:
            coroutine.cancel()
