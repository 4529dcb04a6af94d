"""The simulator's memory: copies of the caller's buffers, with guard bytes between them."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from qdsl.errors import QdslError
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.grids import round_up

Bytes = NDArray[np.uint8]

GUARD_BYTES = 256
GUARD = 0xA5


class Arena:
    """Copies of buffers in one block. Each keeps its address modulo 16, and overlaps stay overlaps."""

    def __init__(self, buffers: Mapping[str, Bytes], copy_up_to: float) -> None:
        """A buffer of more than `copy_up_to` bytes is used where it is, and has no guards."""
        self.buffers = buffers
        self._copies: dict[str, int] = {}
        size = GUARD_BYTES
        for start, end, names in _overlapping(buffers):
            if end - start <= copy_up_to:
                size += start % VECTOR_BYTES
                self._copies |= {name: size + buffers[name].ctypes.data - start for name in names}
                size = round_up(size + end - start, VECTOR_BYTES) + GUARD_BYTES
        room = np.full(size + VECTOR_BYTES, GUARD, np.uint8)
        self.bytes = room[-room.ctypes.data % VECTOR_BYTES :][:size]
        for name in self._copies:
            self._copy(name)[:] = buffers[name]

    def place(self, name: str) -> int:
        """A buffer's distance from the arena's first byte."""
        return self._copies.get(name, self.buffers[name].ctypes.data - self.bytes.ctypes.data)

    def copy_back(self) -> None:
        """Gives the caller what changed, provided that the guards are whole."""
        changed = self.bytes != GUARD
        for name, start in self._copies.items():
            changed[start : start + self.buffers[name].size] = False
        if changed.any():
            raise QdslError(f"a kernel wrote out of bounds, at {self._describe(int(changed.argmax()))}")
        for name in self._copies:
            if not np.array_equal(self.buffers[name], self._copy(name)):
                self.buffers[name][:] = self._copy(name)

    def _copy(self, name: str) -> Bytes:
        return self.bytes[self._copies[name] :][: self.buffers[name].size]

    def _describe(self, place: int) -> str:
        def distance(name: str) -> int:
            return max(self.place(name) - place, place - self.place(name) - self.buffers[name].size)

        name = min(self.buffers, key=distance)
        return f"byte {place - self.place(name)} of '{name}', which has {self.buffers[name].size}"


def _overlapping(buffers: Mapping[str, Bytes]) -> Iterator[tuple[int, int, list[str]]]:
    """(first address, last address + 1, names) for each run of buffers that share memory."""
    spans = sorted(
        (array.ctypes.data, array.ctypes.data + array.size, name) for name, array in buffers.items()
    )
    while spans:
        start, end, name = spans.pop(0)
        names = [name]
        while spans and spans[0][0] < end:
            _, next_end, name = spans.pop(0)
            end = max(end, next_end)
            names.append(name)
        yield start, end, names
