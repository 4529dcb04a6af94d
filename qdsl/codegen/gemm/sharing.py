"""Finds a format's decodings: what goes to the tensor cores, and which warps compute what."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit, UntiledError
from qdsl.codegen.gemm import packed, rewrites
from qdsl.codegen.gemm.coarse import Coarseness
from qdsl.codegen.gemm.decoding import Decoding, tile_bits
from qdsl.codegen.gemm.digits import digits
from qdsl.codegen.gemm.odd_blocks import with_even_blocks
from qdsl.codegen.gemm.packed import Handed, Packed
from qdsl.codegen.gemm.quotients import Quotients
from qdsl.codegen.gemm.staging import DEPTH, vector_of
from qdsl.codegen.nodes import DecodeMinusZero, Read, c_type, is_crop, operands
from qdsl.codegen.tiled.access import Access, reads_of
from qdsl.codegen.tiled.planner import combined_bits, lowest_bits
from qdsl.model import graph
from qdsl.model.graph import Butterfly, Constant, Decode, Node, Pick, Reduce
from qdsl.model.grids import ELEMENT, ROW, ROWS
from qdsl.model.jobs import Job
from qdsl.model.numbers import Float, Number


def decodings(job: Job, unit: Unit) -> tuple[Decoding, Decoding | None]:
    """The decoding of a scheduled job, and perhaps a cheaper one that takes a second set of sums."""
    product, type = job.product, job.outputs[0].tensor.planes[0].type
    assert product and isinstance(type, Float)
    codes = rewrites.regrouped(with_even_blocks(*job.roots))
    nodes = graph.walk([codes], operands)
    lowest_bits(nodes)  # refuses blocks that tiles cannot take
    if any(node.grid.frame.flipped for node in nodes):
        raise UntiledError("the weights are stored transposed")
    sharing = _Sharing(codes, type, unit)
    if product.codes:
        return sharing.by_bytes(product.codes, product.block), None
    if not unit.target.multiplies(type, type):
        raise UntiledError(f"qdsl has no tensor-core instruction for {type} on {unit.target.name}")
    whole = sharing.whole(codes)
    if whole.is_slow and whole.instructions > heuristics.HEAVIEST_DECODING and not unit.target.warpgroups:
        raise UntiledError("its decoding takes more registers than a consumer has")
    return whole, None if product.rounds_weights else sharing.cheap(whole)


@dataclass(frozen=True)
class _Stored:
    """An element that is a stored code, less a coarse zero point."""

    read: Node
    access: Access
    type: Number
    zero: Node
    has_zero: bool

    def decoding(self, decode: Packed) -> Decoding:
        handed = [each for each in (decode.zero, decode.factor) if each]
        return Decoding(decode.operand, self.read, handed, {self.read: self.access}, decode)


class _Sharing:
    """The decodings of weights whose `codes` are of an `operand` type."""

    def __init__(self, codes: Node, operand: Float, unit: Unit) -> None:
        self._codes, self._operand, self._unit = codes, operand, unit
        self._coarse = Coarseness.of(codes, unit.target)
        self._element, self._scale = self._factors(codes.args[0])

    def whole(self, codes: Node, spans_range: bool = False) -> Decoding:
        """The decoding whose operands are those codes. An inner scale usually spans its type's range."""
        element, scale = self._factors(codes.args[0])
        stored, unscaled = self._in_pairs(element)
        # Even a constant factor goes through the stage, which marks it if it is unusual.
        factor = graph.broadcast(rewrites.fused(scale), scale.grid.per(scale.grid.block.finest(ROW)))
        scaled = unscaled and unscaled.scaled(factor)
        if unscaled and scaled and (spans_range or scaled.is_costly_to_mark(scale)) and scaled.has_marks:
            scaled = unscaled.raised().scaled(factor)
        return stored.decoding(scaled) if stored and scaled else self._value_by_value(codes)

    def cheap(self, whole: Decoding) -> Decoding | None:
        """The decoding whose operands are the elements, if scaling the sums instead saves enough."""
        period = min(self._scale.grid.block.cols, DEPTH)
        if period not in heuristics.MOST_TOKENS_WITH_SCALED_SUMS:
            return None
        stored, unscaled = self._in_pairs(self._element)
        if stored and unscaled:
            bare = unscaled.summable()
            if whole.packed and whole.packed.instructions <= bare.instructions + packed.PRODUCT:
                return None
            return replace(stored.decoding(bare), period=period, scale=self._scale)
        saves = period == DEPTH and not isinstance(self._scale, Constant) and self._unit.codecs.has_halves
        if not (saves and digits(self._element).fit(self._operand)):
            return None
        elements = replace(self._codes, args=(self._element,))
        return replace(self.whole(elements, spans_range=True), period=period, scale=self._scale)

    def by_bytes(self, activations: Number, block: int) -> Decoding:
        """The decoding for the 8-bit tensor cores."""
        stored, period = self._stored(self._element), min(self._scale.grid.block.cols, block, DEPTH)
        decode = stored and packed.in_bytes(stored.type, stored.zero, activations, stored.has_zero)
        if not (stored and decode and self._unit.target.multiplies(decode.operand, activations)):
            raise UntiledError(f"its codes do not convert exactly to a type that goes with {activations}")
        if period < 32 or block & block - 1:
            raise UntiledError("the tensor cores sum 32 columns at once, and the scales change within them")
        return replace(stored.decoding(decode), period=period, scale=self._scale)

    def _factors(self, value: Node) -> tuple[Node, Node]:
        """A value as an element times a coarse scale. The GEMM itself ignores what a crop would."""
        value = value.args[0] if is_crop(value) else value
        if (factors := rewrites.factors_of(value)) and self._coarse.holds(factors[1]):
            return factors
        return value, graph.constant(value.grid, 1.0)

    def _in_pairs(self, element: Node) -> tuple[_Stored | None, Packed | None]:
        stored = self._stored(element) if self._unit.codecs.has_halves else None
        return stored, packed.in_pairs(stored.type, stored.zero, self._operand) if stored else None

    def _stored(self, element: Node) -> _Stored | None:
        if not isinstance(element, Decode | DecodeMinusZero):
            return None
        read, zero, *_ = *element.args, graph.constant(element.grid, 0.0)
        access = self._stageable([read]).get(read)
        if not (access and read.grid.block == ELEMENT and self._coarse.holds(zero)):
            return None
        return _Stored(read, access, element.type, zero, len(element.args) > 1)

    def _stageable(self, nodes: Sequence[Node]) -> dict[Node, Access]:
        reads = reads_of(node for node in nodes if isinstance(node, Read) and not self._coarse.holds(node))
        smallest = tile_bits(heuristics.GEMM_FEWEST_ROWS)
        return {node: access for node, access in reads.items() if vector_of(access, smallest)}

    def _value_by_value(self, codes: Node) -> Decoding:
        codes, coarse = rewrites.fused(codes), self._coarse
        usual = Quotients(codes, coarse, self._operand)
        nodes = coarse.needed(usual.root, codes)
        fine = [node for node in nodes if not coarse.holds(node)]
        combined = combined_bits(fine, Butterfly | Pick | Reduce, self._unit)
        columns = max((2 << bit.level for bit in combined), default=1)
        if columns > DEPTH // 2 or any(bit.axis == ROWS for bit in combined):
            raise UntiledError("its decoding combines more values than a warp decodes at once")
        handed = [_handed(node, usual.bounded) for node in nodes if coarse.holds(node)]
        unusual = codes if any(each.check for each in handed) else None
        return Decoding(
            self._operand, usual.root, handed, self._stageable(nodes), columns=columns, unusual_root=unusual
        )


def _handed(node: Node, bounded: dict[Node, bool]) -> Handed:
    if node in bounded and not isinstance(node, Constant):
        return Handed(node, check=f"Gemm::Magnitudes<{int(bounded[node])}>")
    return Handed(node) if c_type(node) == "float" else Handed(node, "u32({})")
