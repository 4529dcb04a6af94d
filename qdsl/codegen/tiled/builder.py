"""The statements of a tiled kernel, and the values that they leave in registers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import gcd

from qdsl.codegen.addressing import Shape
from qdsl.codegen.expressions import Text
from qdsl.codegen.index import Index, index, symbol
from qdsl.codegen.places import Place
from qdsl.codegen.scope import Scope
from qdsl.codegen.templates import macro
from qdsl.codegen.tiled.bits import LOOP, THREAD, Bit, Fragment, Order, UntiledError
from qdsl.codegen.tiled.planner import Tile
from qdsl.model.grids import AXES, Grid

SHARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Value:
    """A value for each setting of the register bits in `order`; `at(loop)` spells the one for entry `i`."""

    order: Order
    at: Callable[[Order], Text]
    array: str | None = None  # if they are an array, in that order


@dataclass(frozen=True)
class Cursor:
    """A fragment, and the element of each thread's first register."""

    fragment: Fragment
    origin: Shape
    bounds: tuple[Index | None, Index | None]

    def place(self, loop: Order, number: Index | int = LOOP) -> Place:
        row, col = (self.origin[axis] + loop.coordinate(axis, index(number)) for axis in AXES)
        return Place((row, col), self.bounds)

    def registers(self, grid: Grid) -> Order:
        return self.fragment.registers.only(lambda bit: bit.changes(grid))


class Builder:
    def __init__(self, scope: Scope, tile: Tile, corner: Shape, bounds: Shape) -> None:
        self.scope = scope
        self.tile = tile
        self.lines: list[str] = []
        self.shared_bytes = 0
        self.corner = corner
        self._bounds = bounds
        self.cursor = self.locate(tile.fragment, ("row", "col"))

    def emit(self, step: str, **values: object) -> None:
        self.lines.append(macro("tiled.j2", step, **values).rstrip())

    def comment(self, text: str) -> None:
        self.lines += ["", f"// {text}"]

    def locate(self, fragment: Fragment, names: tuple[str, ...]) -> Cursor:
        origin = []
        for axis, name in enumerate(names):
            value = self.corner[axis] + fragment.threads.coordinate(axis, THREAD)
            origin.append(
                index(0) if value == 0 else symbol(name, gcd(value.multiple, self.tile.shape[axis]))
            )
            if value != 0:
                self.emit("map", type="u64", name=name, size=1, value=value)
        return Cursor(fragment, (origin[0], origin[1]), self._bounds)

    def among(self, bits: Collection[Bit]) -> Order:
        """Register bits, in the fragment's order."""
        return self.cursor.fragment.registers.only(bits.__contains__)

    def define(self, name: str, order: Order, at: Callable[[Order], Text], type: str = "float") -> Value:
        name = self.scope.names.fresh(name)
        self.emit("map", type=type, name=name, size=order.size, value=at(order))
        return array(name, order)

    def arrange(self, value: Value, order: Order, name: str) -> str:
        """The name of an array of the values in the given order. Moving registers costs nothing."""
        if (
            value.array
            and value.order.bits == order.bits
            and not order.mask(order.flipped ^ value.order.flipped)
        ):
            return value.array
        return str(self.define(name, order, value.at).array)

    def share(self, name: str, nbytes: int) -> str:
        self.shared_bytes += nbytes
        if self.shared_bytes > SHARED_BYTES:
            raise UntiledError(f"it needs more than {SHARED_BYTES >> 10} KiB of shared memory")
        return self.scope.names.fresh(name)


def array(name: str, order: Order) -> Value:
    if not order.bits:
        return Value(order, lambda _: Text(name))
    return Value(order, lambda loop: Text(f"{name}[{loop.within(order)}]"), name)


def run_of(name: str, loop: Order, length: int) -> str:
    """A pointer to run `i` of an array's runs of `length`."""
    return f"{name} + {LOOP * length}" if loop.bits else name
