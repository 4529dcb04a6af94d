"""Finds a format's decodings: what goes to the tensor cores, and which warps compute what."""

from dataclasses import replace

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit, UntiledError
from qdsl.codegen.gemm import packed, rewrites
from qdsl.codegen.gemm.coarse import Coarseness
from qdsl.codegen.gemm.decoding import Decoding, stageable
from qdsl.codegen.gemm.digits import digits
from qdsl.codegen.gemm.matching import Match, Matcher
from qdsl.codegen.gemm.odd_blocks import with_even_blocks
from qdsl.codegen.gemm.packed import Handed
from qdsl.codegen.gemm.quotients import Quotients
from qdsl.codegen.gemm.staging import DEPTH
from qdsl.codegen.nodes import c_type, operands
from qdsl.codegen.tiled.planner import combined_bits, lowest_bits
from qdsl.model import graph
from qdsl.model.graph import Butterfly, Constant, Node, Pick, Reduce
from qdsl.model.grids import ROW, ROWS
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


class _Sharing:
    """The decodings of weights whose `codes` are of an `operand` type."""

    def __init__(self, codes: Node, operand: Float, unit: Unit) -> None:
        self._codes, self._operand, self._unit = codes, operand, unit
        self._coarse = Coarseness.of(codes, unit.target)
        self._matcher = Matcher(self._coarse)

    def whole(self, codes: Node, spans_range: bool = False) -> Decoding:
        """The decoding whose operands are those codes. An inner scale usually spans its type's range."""
        if not (match := self._in_pairs(codes)):
            return self._value_by_value(codes)
        unscaled, scale = match.decode, match.scale
        # Even a constant factor goes through the stage, which marks it if it is unusual.
        factor = graph.broadcast(rewrites.fused(scale), scale.grid.per(scale.grid.block.finest(ROW)))
        scaled = unscaled.scaled(factor)
        if scaled and (spans_range or scaled.is_costly_to_mark(scale)) and scaled.has_marks:
            scaled = unscaled.raised().scaled(factor)
        return match.decoding(scaled) if scaled else self._value_by_value(codes)

    def cheap(self, whole: Decoding) -> Decoding | None:
        """The decoding whose operands are the elements, if scaling the sums instead saves enough."""
        match, (element, scale) = self._in_pairs(self._codes), self._matcher.factors(self._codes.args[0])
        scale = match.scale if match else scale
        period = min(scale.grid.block.cols, DEPTH)
        if period not in heuristics.MOST_TOKENS_WITH_SCALED_SUMS:
            return None
        if match:
            bare = match.decode.summable()
            is_close = whole.packed and whole.packed.instructions <= bare.instructions + packed.PRODUCT
            if is_close and not bare.switches:
                return None
            return replace(match.decoding(bare), period=period, scale=scale)
        saves = period == DEPTH and not isinstance(scale, Constant) and self._unit.codecs.has_halves
        if not (saves and digits(element).fit(self._operand)):
            return None
        elements = replace(self._codes, args=(element,))
        return replace(self.whole(elements, spans_range=True), period=period, scale=scale)

    def by_bytes(self, activations: Number, block: int) -> Decoding:
        """The decoding for the 8-bit tensor cores."""
        match = self._matcher.in_bytes(self._codes.args[0], activations)
        if not (match and self._unit.target.multiplies(match.decode.operand, activations)):
            raise UntiledError(f"its codes do not convert exactly to a type that goes with {activations}")
        period = min(match.scale.grid.block.cols, block, DEPTH)
        if period < 32 or block & block - 1:
            raise UntiledError("the tensor cores sum 32 columns at once, and the scales change within them")
        return replace(match.decoding(match.decode), period=period, scale=match.scale)

    def _in_pairs(self, codes: Node) -> Match | None:
        return self._matcher.in_pairs(codes.args[0], self._operand) if self._unit.codecs.has_halves else None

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
            self._operand, usual.root, handed, stageable(fine), columns=columns, unusual_root=unusual
        )


def _handed(node: Node, bounded: dict[Node, bool]) -> Handed:
    if node in bounded and not isinstance(node, Constant):
        return Handed(node, check=f"Gemm::Magnitudes<{int(bounded[node])}>")
    return Handed(node) if c_type(node) == "float" else Handed(node, "u32({})")
