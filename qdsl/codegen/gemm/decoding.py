"""A format's decode, shared out between the GEMM's producer and consumer warps.

What is the same along 16 columns or more is *coarse*. The producer computes that once, from global memory,
and hands it over in the stage. It copies the other fields there as they are, for the consumers to decode.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit, UntiledError
from qdsl.codegen.gemm import packed
from qdsl.codegen.gemm.digits import digits
from qdsl.codegen.gemm.packed import Handed, Packed
from qdsl.codegen.gemm.staging import DEPTH, vector_of
from qdsl.codegen.layout import Bit, Order, log2
from qdsl.codegen.nodes import DecodeMinusZero, Gather, MultiplyAdd, Read, Total, c_type, operands
from qdsl.codegen.tiled.access import Access, reads_of
from qdsl.codegen.tiled.planner import combined_bits, lowest_bits
from qdsl.model import graph
from qdsl.model.graph import Apply, Butterfly, Constant, Decode, Final, Lookup, Loop, Node, Op, Pick, Reduce
from qdsl.model.grids import COLS, ELEMENT, ROW, ROWS, WHOLE
from qdsl.model.jobs import Job
from qdsl.model.numbers import F32, Number

COARSE_COLS = 16


@dataclass(frozen=True, eq=False)
class Decoding:
    operand: Number  # of the weights, as the tensor cores take them
    root: Node  # their codes, or for a packed decode the read of the stored ones
    nodes: Sequence[Node]  # that the consumers need
    handed: Sequence[Handed]
    staged: dict[Node, Access]
    packed: Packed | None = None
    period: int = 0  # the columns whose sum `scale` multiplies, or 0 if the operands are the whole weights
    scale: Node | None = None
    columns: int = 1  # across which it combines values

    @cached_property
    def coarse(self) -> list[Node]:
        """The nodes that the producer computes."""
        roots = [each.node for each in self.handed if not isinstance(each.node, Constant)]
        return graph.walk([*roots, *filter(None, [self.scale])], operands)

    @cached_property
    def is_slow(self) -> bool:
        """Whether the consumers wait for global memory."""
        fine = (node for node in self.nodes if node not in self.staged and not is_coarse(node))
        return any(isinstance(node, Read | Gather | Lookup) for node in fine)

    @property
    def rows_of_a_scale(self) -> int:
        return self.scale.grid.block.rows if self.scale else 1

    @property
    def gathers(self) -> bool:
        """Whether the producer looks values up, one at a time."""
        return any(isinstance(node, Gather | Lookup) for node in self.coarse)

    @cached_property
    def coarse_instructions(self) -> float:
        """About what the producer spends for eight weights in each of the consumers' lanes."""
        costs = [(_cost(node), node) for node in self.coarse]
        if self.packed and self.packed.factor:
            costs.append((self.packed.factor_instructions, self.packed.factor.node))
        return sum(cost * 8 / min(node.grid.block.cols, DEPTH) for cost, node in costs)

    @cached_property
    def instructions(self) -> float:
        """About what it costs to decode those weights, with the producer's share."""
        fine = (_cost(node) * 8 / node.grid.block.cols for node in self.nodes if not is_coarse(node))
        return (self.packed.instructions if self.packed else sum(fine)) + self.coarse_instructions


def _cost(node: Node) -> float:
    if isinstance(node, Constant | graph.Resize | graph.Broadcast) or node.grid.block.rows == WHOLE:
        return 0
    return 0.5 if isinstance(node, graph.Encode) else 4 if isinstance(node, Gather | Lookup) else 1


def decodings(job: Job, unit: Unit) -> tuple[Decoding, Decoding | None]:
    """The decoding of a scheduled job, and perhaps a cheaper one that takes a second set of sums."""
    (codes,), product, target = job.roots, job.product, unit.target
    nodes, type = graph.walk([codes], operands), job.outputs[0].tensor.planes[0].type
    assert product
    lowest_bits(nodes)  # refuses blocks that tiles cannot take
    if any(node.grid.frame.flipped for node in nodes):
        raise UntiledError("the weights are stored transposed")
    element, scale = _factors(codes.args[0])
    if product.codes:
        return _by_bytes(element, scale, product.codes, product.block, unit), None
    if not target.multiplies(type, type):
        raise UntiledError(f"qdsl has no tensor-core instruction for {type} on {target.name}")
    stored = _stored(element) if unit.codecs.has_halves else None
    unscaled = stored and packed.in_pairs(stored.type, stored.zero, type)
    if not (stored and unscaled):
        return _value_by_value(codes, type, unit), None
    # Even a constant factor goes through the stage, which marks it if it is unusual.
    scaled = unscaled.scaled(graph.broadcast(scale, scale.grid.per(scale.grid.block.finest(ROW))))
    whole = _of_packed(scaled, stored) if scaled else _value_by_value(codes, type, unit)
    bare = unscaled.summable(graph.constant(scale.grid, 1.0))
    if product.rounds_weights or (scaled and scaled.instructions <= bare.instructions + 4):
        return whole, None
    return whole, replace(_of_packed(bare, stored), period=min(scale.grid.block.cols, DEPTH), scale=scale)


@cache
def tile_bits(rows: int) -> Order:
    """The bits that number a stage's weights, for a tile of so many rows."""
    sides = (COLS, DEPTH), (ROWS, rows)
    return Order(Bit(axis, level) for axis, side in sides for level in range(log2(side)))


def is_coarse(node: Node) -> bool:
    return all(map(_is_coarse_itself, graph.walk([node], operands)))


def _is_coarse_itself(node: Node) -> bool:
    combines = isinstance(node, Loop | Final | Reduce | Pick | Butterfly | Total)
    return node.grid.block.cols >= COARSE_COLS and not (combines or node.loops)


@dataclass(frozen=True)
class _Stored:
    """An element that is a stored code, less a coarse zero point."""

    read: Node
    access: Access
    type: Number
    zero: Node
    has_zero: bool


def _factors(value: Node) -> tuple[Node, Node]:
    """The weights as an element times a coarse scale. The GEMM itself ignores what a crop would."""
    if isinstance(value, graph.Resize) and len(value.grid.frame.steps) < len(value.args[0].grid.frame.steps):
        value = value.args[0]
    if isinstance(value, Apply) and value.op is Op.MULTIPLY:
        element, scale = sorted(value.args, key=is_coarse)
        if is_coarse(scale):
            return element, scale
    return value, graph.constant(value.grid, 1.0)


def _stored(element: Node) -> _Stored | None:
    if not isinstance(element, Decode | DecodeMinusZero):
        return None
    read, zero, *_ = *element.args, graph.constant(element.grid, 0.0)
    access = _stageable([read]).get(read)
    if not (access and read.grid.block == ELEMENT and is_coarse(zero)):
        return None
    return _Stored(read, access, element.type, zero, len(element.args) > 1)


def _stageable(nodes: Sequence[Node]) -> dict[Node, Access]:
    reads = reads_of(node for node in nodes if isinstance(node, Read) and not is_coarse(node))
    smallest = tile_bits(heuristics.GEMM_FEWEST_ROWS)
    return {node: access for node, access in reads.items() if vector_of(access, smallest)}


def _of_packed(decode: Packed, stored: _Stored) -> Decoding:
    handed = [each for each in (decode.zero, decode.factor) if each]
    return Decoding(decode.operand, stored.read, [stored.read], handed, {stored.read: stored.access}, decode)


def _by_bytes(element: Node, scale: Node, activations: Number, block: int, unit: Unit) -> Decoding:
    stored, period = _stored(element), min(scale.grid.block.cols, block, DEPTH)
    decode = stored and packed.in_bytes(stored.type, stored.zero, activations, stored.has_zero)
    if not (stored and decode and unit.target.multiplies(decode.operand, activations)):
        raise UntiledError(f"its codes do not convert exactly to a type that goes with {activations}")
    if period < 32 or block & block - 1:
        raise UntiledError("the tensor cores sum 32 columns at once, and the scales change within them")
    return replace(_of_packed(decode, stored), period=period, scale=scale)


def _value_by_value(codes: Node, type: Number, unit: Unit) -> Decoding:
    (codes,) = graph.rebuild([codes], _fuse_exact_product)
    nodes = graph.walk([codes], lambda node: () if is_coarse(node) else operands(node))
    combined = combined_bits([node for node in nodes if not is_coarse(node)], Butterfly | Pick | Reduce, unit)
    columns = max((2 << bit.level for bit in combined), default=1)
    if columns > DEPTH // 2 or any(bit.axis == ROWS for bit in combined):
        raise UntiledError("its decoding combines more values than a warp decodes at once")
    coarse = filter(is_coarse, nodes)
    handed = [Handed(node) if c_type(node) == "float" else Handed(node, "u32({})") for node in coarse]
    return Decoding(type, codes, nodes, handed, _stageable(nodes), columns=columns)


def _fuse_exact_product(original: Node, node: Node) -> Node:
    """Makes one instruction of a product and a sum, where the product is never rounded."""
    if not (isinstance(node, Apply) and node.op in (Op.ADD, Op.SUBTRACT)):
        return node
    for side, (product, before) in enumerate(zip(node.args, original.args, strict=True)):
        if not (isinstance(product, Apply) and product.op is Op.MULTIPLY):
            continue
        exact = digits(before.args[0]).times(digits(before.args[1]))
        if exact.fit_float32 and exact.largest <= F32.largest:
            terms = [*sorted(product.args, key=is_coarse), node.args[1 - side]]
            if node.op is Op.SUBTRACT:
                terms[2 - side] = _negated(terms[2 - side])
            return MultiplyAdd(node.grid, tuple(terms), label=node.label)
    return node


def _negated(node: Node) -> Node:
    return replace(node, value=-node.value) if isinstance(node, Constant) else graph.apply(Op.NEGATE, node)
