"""The nodes that lowering adds to the graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from qdsl.codegen.addressing import Addressing
from qdsl.codegen.program import Repeat
from qdsl.model.graph import (
    Apply,
    Broadcast,
    Butterfly,
    Decode,
    Encode,
    Loop,
    Node,
    Op,
    Reduction,
    Reinterpret,
    Resize,
)
from qdsl.model.grids import Block, Grid
from qdsl.model.numbers import Integer, Mode, Number


@dataclass(frozen=True, eq=False)
class Read(Node):
    """Codes from memory; 0 beyond the cells that have any."""

    at: Addressing


@dataclass(frozen=True, eq=False)
class Join(Node):
    """Codes that are `bits` wide, from planes that begin at the bits `lows`."""

    lows: tuple[int, ...]
    bits: int


@dataclass(frozen=True, eq=False)
class HalfWord(Node):
    """The low or the high 16 bits of the argument's codes."""

    is_high: bool


@dataclass(frozen=True, eq=False)
class Widen(Node):
    """The value of an int64, from its low word and its high one."""


@dataclass(frozen=True, eq=False)
class Exchange(Butterfly):
    """Elements (a, b), `stride` columns apart, become (b, a)."""


@dataclass(frozen=True, eq=False)
class Reframed(Broadcast):
    """The argument, which has one value across its columns, in a frame with other columns."""


@dataclass(frozen=True, eq=False)
class Invert(Node):
    """The e8m0 code of an e8m0 code's reciprocal."""


@dataclass(frozen=True, eq=False)
class Round(Node):
    """A value rounded to the nearest of a type, where nothing needs its code."""

    type: Number
    mode: Mode


@dataclass(frozen=True, eq=False)
class MultiplyAdd(Node):
    """The exact product of the first two arguments, plus the third."""


@dataclass(frozen=True, eq=False)
class DecodeMinusZero(Node):
    """The value of the first argument, codes of `type`, less the second, which is a small integer."""

    type: Integer


@dataclass(frozen=True, eq=False)
class EncodePlusZero(Encode):
    """The unsigned codes of the first argument's nearest integers plus the second, a small integer."""


@dataclass(frozen=True, eq=False)
class OnePlusExp(Node):
    """1 + exp of the argument."""


@dataclass(frozen=True, eq=False)
class Ordinal(Node):
    """A value as an index among the cells that `source` has in the surrounding `block`."""

    source: Grid
    block: Block


@dataclass(frozen=True, eq=False)
class CountingOrdinal(Ordinal):
    """One with no argument, that counts its own cells from `first`, and starts again after `period`."""

    first: int
    period: int


@dataclass(frozen=True, eq=False)
class CoveringOrdinal(Ordinal):
    """One with no argument, that names the cell of a whole row in which its own lies."""


@dataclass(frozen=True, eq=False)
class Gather(Node):
    """The second argument, which is read from memory, at the cell that the first, an Ordinal, names."""


@dataclass(frozen=True, eq=False)
class Total(Node):
    """A reduction in any order of all the argument's cells, which are float32 in scratch memory."""

    kind: Reduction


@dataclass(frozen=True, eq=False)
class LaunchedTurn(Node):
    """The number of the turn of a loop that the host runs."""

    repeat: Repeat


@dataclass(frozen=True)
class Write:
    """A store of bits `low` and up of `codes`, which are `width` wide."""

    at: Addressing
    codes: Node
    name: str
    width: int = 32
    low: int = 0


_TRUTHS = {Op.EQUAL, Op.UNEQUAL, Op.LESS, Op.AT_MOST, Op.GREATER, Op.AT_LEAST, Op.AND, Op.OR}


def c_type(node: Node) -> str:
    """The type of the register that holds a node's value."""
    match node:
        case Broadcast() | Gather():
            return c_type(node.args[-1])
        case Read() | Join() | HalfWord() | Invert() | Encode() | Reinterpret():
            return "u32"
        case Ordinal():
            return "u64"
        case Apply(op=op) if op in _TRUTHS:
            return "bool"
    return "float"


def is_counted_gather(node: Node) -> bool:
    """Whether the node is a gather whose address follows from its place, and waits for no index."""
    return isinstance(node, Gather) and isinstance(node.args[0], CountingOrdinal)


def operands(node: Node) -> Sequence[Node]:
    """The arguments that are computed at the node's own place."""
    return () if isinstance(node, Total) else node.args[:1] if isinstance(node, Gather) else node.args


def outer_operands(node: Node) -> Sequence[Node]:
    """The operands that are computed before the node. Those of a loop's body are computed by the loop."""
    return (*node.initial, *captured(node)) if isinstance(node, Loop) else operands(node)


def captured(loop: Loop) -> list[Node]:
    """The operands that a turn takes from outside the loop. What it gathers from memory is not one."""
    used = {*loop.updates, *(operand for node in loop.body for operand in outer_operands(node))}
    return [node for node in loop.captured if node in used]


def is_in_memory(node: Node) -> bool:
    """Whether any cell of the node can be had for a read and a conversion."""
    return isinstance(node, Read) or (
        isinstance(node, Decode | Join | Broadcast) and all(map(is_in_memory, node.args))
    )


def is_crop(node: Node) -> bool:
    return isinstance(node, Resize) and len(node.grid.frame.steps) < len(node.args[0].grid.frame.steps)


def name_of(node: Node) -> str:
    if c_type(node) == "u32":
        return f"{node.label}_code" if node.label else "codes"
    return node.label or (node.op.name.lower() if isinstance(node, Apply) else "value")
