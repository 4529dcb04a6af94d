"""A program's launches on a stream. Their words are those of each kernel's Signature, in turn."""

from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from itertools import accumulate, pairwise
from typing import NamedTuple

from qdsl.runtime.gpu.driver import Context, Driver, Kernel, Signature

Run = Callable[..., None]


class Launches(NamedTuple):
    """The part of a program's launches that stays the same from call to call."""

    kernels: Sequence[Signature]
    scratch_words: Sequence[int]  # the places of the words that are offsets into scratch memory

    def slices(self) -> list[slice]:
        """Which of the words each kernel takes."""
        ends = accumulate((len(kernel.words) for kernel in self.kernels), initial=0)
        return [slice(*own) for own in pairwise(ends)]

    def placed(self, words: Sequence[int], scratch: int) -> list[int]:
        """The words, with scratch memory at that address."""
        found = list(words)
        for place in self.scratch_words:
            found[place] += scratch
        return found


def one_by_one(
    driver: Driver, context: Context, current_stream: Callable[[], int], launches: Launches
) -> Run:
    """A function of the words that makes the launches."""
    runs = [_launcher(driver, context, current_stream, kernel) for kernel in launches.kernels]
    steps = list(zip(runs, launches.slices(), strict=True))

    def run(*words: int) -> None:
        for launch, own in steps:
            launch(*words[own])

    return runs[0] if len(runs) == 1 else run


def _launcher(
    driver: Driver, context: Context, current_stream: Callable[[], int], signature: Signature
) -> Run:
    def new_block() -> tuple[Run, c_void_p, Callable[[], int]]:
        kernel = Kernel(signature)
        return kernel.fill, kernel.stream, driver.starter(context, kernel)

    # Each thread needs a block of its own. Taking it from a deque is atomic, and cheaper than a lock.
    idle = deque([new_block()])

    def run(*words: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = new_block()
        fill, stream, start = block
        fill(*words)
        stream.value = current_stream()
        if start():
            with driver.using(context):
                driver.check(start(), f"launching {signature.name}")
        idle.append(block)

    return run
