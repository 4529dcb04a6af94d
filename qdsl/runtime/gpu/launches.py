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

    def lay_out(self) -> list[tuple[Kernel, slice]]:
        """New memory for each kernel, and which of the words it takes."""
        ends = accumulate((len(kernel.words) for kernel in self.kernels), initial=0)
        return [
            (Kernel(kernel), slice(*own)) for kernel, own in zip(self.kernels, pairwise(ends), strict=True)
        ]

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

    def new_block() -> list[tuple[Run, slice, c_void_p, Callable[[], int], str]]:
        return [(k.fill, own, k.stream, driver.starter(context, k), k.name) for k, own in launches.lay_out()]

    # Each thread needs a block of its own. Taking it from a deque is atomic, and cheaper than a lock.
    idle = deque([new_block()])

    def run(*words: int) -> None:
        try:
            block = idle.pop()
        except IndexError:
            block = new_block()
        for fill, own, stream, start, name in block:
            fill(*words[own])
            stream.value = current_stream()
            if start():
                with driver.using(context):
                    driver.check(start(), f"launching {name}")
        idle.append(block)

    return run
