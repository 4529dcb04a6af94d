"""The expression graph. A node is a grid of float32 values, of truth values or of codes.

Nodes compare by identity. An argument lies in its user's frame, on its grid or a coarser one, unless the
node's description says otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property, reduce
from typing import Any

from qdsl.model.grids import TENSOR, Block, Grid
from qdsl.model.numbers import Mode, Number
from qdsl.model.storage import Array, Stored


class Op(StrEnum):
    ADD = "+"
    SUBTRACT = "-"
    MULTIPLY = "*"
    DIVIDE = "/"
    EQUAL = "=="
    UNEQUAL = "!="
    LESS = "<"
    AT_MOST = "<="
    GREATER = ">"
    AT_LEAST = ">="
    AND = auto()
    OR = auto()
    WHERE = auto()
    NEGATE = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LOG2 = auto()
    RINT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    MIN = auto()
    MAX = auto()
    POW2_FLOOR = auto()
    POW2_CEIL = auto()


COMPARISONS = Op.EQUAL, Op.UNEQUAL, Op.LESS, Op.AT_MOST, Op.GREATER, Op.AT_LEAST
CONNECTIVES = Op.AND, Op.OR


class Reduction(StrEnum):
    AMAX = auto()
    HIGHEST = auto()
    LOWEST = auto()
    PEAK = auto()
    SUM = auto()
    SUM_IN_ORDER = auto()


SUMS = Reduction.SUM, Reduction.SUM_IN_ORDER


@dataclass(frozen=True, eq=False)
class Node:
    grid: Grid
    args: tuple[Node, ...] = field(repr=False)
    label: str = field(default="", kw_only=True)  # the spec's name for it, if it has one
    # Bit k is set if the value changes from turn to turn of the loop around it whose level is k.
    loops: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "loops", self._open_loops())

    def _open_loops(self) -> int:
        loops = 0
        for arg in self.args:
            loops |= arg.loops
        return loops


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float  # a float32


@dataclass(frozen=True, eq=False)
class IsGiven(Constant):
    """1 if the caller gives this field. It is 0 until `jobs.with_given` decides, and no job has one."""

    name: str


@dataclass(frozen=True, eq=False)
class Extent(Node):
    """`rows` or `cols` of the node's frame."""

    axis: int


@dataclass(frozen=True, eq=False)
class Position(Node):
    """The first column of each block, modulo `period`."""

    period: int


@dataclass(frozen=True, eq=False)
class Count(Node):
    """The number of smaller blocks, of the shape `cell`, that each block holds."""

    cell: Block


@dataclass(frozen=True, eq=False)
class Input(Node):
    """A strided tensor of the caller's, widened to float32; without a type, one number passed by value."""

    name: str
    type: Number | None
    indexed: bool = False  # row r is the tensor's row that the job's index names, or else zeros


@dataclass(frozen=True, eq=False)
class HasRow(Node):
    """1 where the job's index names a row that exists, and otherwise 0."""


@dataclass(frozen=True, eq=False)
class Codes(Node):
    """The codes of a field, put together from its planes in `tensors`."""

    name: str
    tensors: tuple[Stored, ...]


@dataclass(frozen=True, eq=False)
class Apply(Node):
    op: Op


@dataclass(frozen=True, eq=False)
class Encode(Node):
    """The codes of values. Stochastic roundings with different `salt` draw independent bits."""

    type: Number
    mode: Mode = Mode.EVEN
    salt: int = 0


@dataclass(frozen=True, eq=False)
class Decode(Node):
    type: Number


@dataclass(frozen=True, eq=False)
class Reinterpret(Node):
    """The argument's codes, as those of another type of their width. Decoding them undoes no rounding."""


@dataclass(frozen=True, eq=False)
class Broadcast(Node):
    """The argument, repeated on a finer grid."""


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """One value from those of the argument, which is finer, in each block."""

    kind: Reduction


@dataclass(frozen=True, eq=False)
class Butterfly(Node):
    """One level of `hadamard`: elements (a, b), `stride` columns apart, become (a + b, a - b)."""

    stride: int


@dataclass(frozen=True, eq=False)
class Pick(Node):
    """Of the first argument's values in the surrounding `block`, the one that the second numbers.

    A block cut short by the edge numbers the values that it has; if it has none, the result is +0.
    """

    block: Block


@dataclass(frozen=True, eq=False)
class Lookup(Node):
    """The array's element at the arguments."""

    array: Array


@dataclass(frozen=True, eq=False)
class Part(Node):
    """Part `index` of the argument's elements. The last step of the node's frame is the split."""

    index: int


@dataclass(frozen=True, eq=False)
class Slice(Node):
    """The argument in the range that is the last step of the node's frame. Its block is 1 or all columns."""


@dataclass(frozen=True, eq=False)
class Concat(Node):
    """The arguments side by side. Their frames are ranges of the node's, and their blocks are its own."""


@dataclass(frozen=True, eq=False)
class Resize(Node):
    """The argument's elements, cropped or extended with +0 to the node's frame."""


@dataclass(frozen=True, eq=False)
class Transpose(Node):
    """The argument's elements, in the flipped frame."""


@dataclass(frozen=True, eq=False)
class LoopVariable(Node):
    """A value that the nearest loop of this level sets before each turn."""

    level: int

    def _open_loops(self) -> int:
        return 1 << self.level


@dataclass(frozen=True, eq=False)
class Turn(LoopVariable):
    """The number of the turn, from 0."""


@dataclass(frozen=True, eq=False)
class Carried(LoopVariable):
    """What one of the loop's slots holds when the turn begins."""

    slot: int


@dataclass(frozen=True, eq=False)
class Loop(Node):
    """The values in some slots after so many turns. Only a `Final` takes it as an argument.

    The arguments are each slot's initial value, and then each one's value when a turn ends. The body is what
    the latter need that depends on the loop's variables. So a loop is a part of the graph like any other,
    and what is the same in every turn lies outside it. A loop's level is the number of those around it.
    """

    level: int
    turns: int
    slots: tuple[int, ...]
    names: tuple[str, ...] = field(compare=False)

    def _open_loops(self) -> int:
        return super()._open_loops() & (1 << self.level) - 1

    @property
    def initial(self) -> tuple[Node, ...]:
        return self.args[: len(self.slots)]

    @property
    def updates(self) -> tuple[Node, ...]:
        return self.args[len(self.slots) :]

    @property
    def body(self) -> list[Node]:
        """The nodes of a turn in order. An inner loop is one of them, and has its own body."""
        return [node for node in self._reached if self.changes(node)]

    @property
    def captured(self) -> list[Node]:
        """The values from outside the loop that a turn reads."""
        return [node for node in self._reached if not self.changes(node)]

    def changes(self, node: Node) -> bool:
        """Whether a node that the updates need may differ from turn to turn."""
        return bool(node.loops >> self.level)

    def bind(self, turn: Any, carried: Sequence[Any]) -> dict[Node, Any]:
        """The loop's variables, each with what it stands for: `turn`, or its slot's entry of `carried`."""
        slots = dict(zip(self.slots, carried, strict=True))
        variables = (node for node in self._reached if isinstance(node, LoopVariable) and self.changes(node))
        return {node: slots[node.slot] if isinstance(node, Carried) else turn for node in variables}

    @cached_property
    def _reached(self) -> list[Node]:
        return walk(self.updates, lambda node: outer_args(node) if self.changes(node) else ())


@dataclass(frozen=True, eq=False)
class Final(Node):
    """What the loop that is its argument leaves in the slot at this place among its own."""

    place: int


def outer_args(node: Node) -> Sequence[Node]:
    """The nodes that must be computed before this one. Those of a loop's body are computed by the loop."""
    return (*node.initial, *node.captured) if isinstance(node, Loop) else node.args


def finest(nodes: Sequence[Node]) -> Grid:
    return nodes[0].grid.per(reduce(Block.finest, (node.grid.block for node in nodes)))


def apply(op: Op, *args: Node) -> Apply:
    return Apply(finest(args), args, op)


def constant(grid: Grid, value: float) -> Constant:
    """A number in the grid's frame."""
    return Constant(grid.per(TENSOR), (), value)


def is_truth(node: Node) -> bool:
    return isinstance(node, Apply) and node.op in COMPARISONS + CONNECTIVES


def broadcast(node: Node, grid: Grid) -> Node:
    return node if node.grid == grid else Broadcast(grid, (node,))


def walk(
    roots: Iterable[Node], args: Callable[[Node], Sequence[Node]] = lambda node: node.args
) -> list[Node]:
    """Every node that the roots depend on, once, and after its arguments."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(args(node)))
    return list(order)


def rebuild(roots: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """The roots after `change(old, new)` has replaced each node, where `new` has the changed arguments."""
    changed: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple(changed[arg] for arg in node.args)
        changed[node] = change(node, node if args == node.args else replace(node, args=args))
    return [changed[root] for root in roots]


def rebuilt(roots: Sequence[Node], change: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """What `rebuild` makes of every node."""
    nodes = walk(roots)
    return dict(zip(nodes, rebuild(nodes, change), strict=True))


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    return rebuild(roots, lambda old, new: replacements.get(old, new))
