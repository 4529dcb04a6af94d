"""Finds a format's decodings: what goes to the tensor cores, and which warps compute what."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit, UntiledError
from qdsl.codegen.gemm import packed, rewrites
from qdsl.codegen.gemm.coarse import Coarseness
from qdsl.codegen.gemm.decoding import Decoding, tile_bits
from qdsl.codegen.gemm.digits import digits
from qdsl.codegen.gemm.odd_blocks import with_even_blocks
from qdsl.codegen.gemm.packed import Handed, Packed
from qdsl.codegen.gemm.pair_tables import Tabulated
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


class _Stored(NamedTuple):
    """An element that is a stored code, less a coarse zero point."""

    read: Node
    type: Number
    zero: Node
    has_zero: bool


class _Paired(NamedTuple):
    """A packed decode of elements, and the coarse scale that is still to multiply them."""

    decode: Packed
    staged: dict[Node, Access]
    scale: Node


def _packed(decode: Packed, staged: dict[Node, Access]) -> Decoding:
    """The decoding of a packed decode. The elements' codes are the first that are staged."""
    handed = [each for each in (decode.zero, decode.factor) if each]
    return Decoding(decode.operand, next(iter(staged)), handed, staged, decode)


class _Sharing:
    """The decodings of weights whose `codes` are of an `operand` type."""

    def __init__(self, codes: Node, operand: Float, unit: Unit) -> None:
        self._codes, self._operand, self._unit = codes, operand, unit
        self._coarse = Coarseness.of(codes, unit.target)
        self._element, self._scale = self._factors(codes.args[0])

    def whole(self, codes: Node, spans_range: bool = False) -> Decoding:
        """The decoding whose operands are those codes. An inner scale usually spans its type's range."""
        if not (paired := self._in_pairs(codes.args[0])):
            return self._value_by_value(codes)
        unscaled, staged, scale = paired
        # Even a constant factor goes through the stage, which marks it if it is unusual.
        factor = graph.broadcast(rewrites.fused(scale), scale.grid.per(scale.grid.block.finest(ROW)))
        scaled = unscaled.scaled(factor)
        if scaled and (spans_range or scaled.is_costly_to_mark(scale)) and scaled.has_marks:
            scaled = unscaled.raised().scaled(factor)
        return _packed(scaled, staged) if scaled else self._value_by_value(codes)

    def cheap(self, whole: Decoding) -> Decoding | None:
        """The decoding whose operands are the elements, if scaling the sums instead saves enough."""
        paired = self._in_pairs(self._codes.args[0])
        period = min((paired.scale if paired else self._scale).grid.block.cols, DEPTH)
        if period not in heuristics.MOST_TOKENS_WITH_SCALED_SUMS:
            return None
        if paired:
            bare = paired.decode.summable()
            if whole.packed and whole.packed.instructions <= bare.instructions + packed.PRODUCT:
                return None
            return replace(_packed(bare, paired.staged), period=period, scale=paired.scale)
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
        return replace(_packed(decode, _stageable([stored.read])), period=period, scale=self._scale)

    def _factors(self, value: Node) -> tuple[Node, Node]:
        """A value as an element times a coarse scale."""
        value = _uncropped(value)
        if (factors := rewrites.factors_of(value)) and self._coarse.holds(factors[1]):
            return factors
        return value, graph.constant(value.grid, 1.0)

    def _in_pairs(self, value: Node) -> _Paired | None:
        """A value's decode in 16-bit arithmetic. Switches that it cannot take stay in the scale."""
        terms = rewrites.terms_of(_uncropped(value), heuristics.COARSE_COLS[-1])
        tables = (Tabulated.of(term, self._coarse.holds) for term in terms)
        switches = [table for table in tables if table and table.is_switch]
        others = [term for term in terms if all(term is not switch.node for switch in switches)]
        found = None
        if switches and len(others) in (1, 2):
            scale = others[1] if others[1:] else graph.constant(value.grid, 1.0)
            found = self._paired(others[0], scale, switches) if self._coarse.holds(scale) else None
        return found or self._paired(*self._factors(value), [])

    def _paired(self, element: Node, scale: Node, switches: Sequence[Tabulated]) -> _Paired | None:
        read: Node
        if (stored := self._stored(element)) and (
            decode := packed.in_pairs(stored.type, stored.zero, self._operand)
        ):
            read = stored.read
        elif (table := Tabulated.of(element, self._coarse.holds)) and table.read.grid.block == ELEMENT:
            read, decode = table.read, packed.from_table(table, self._operand)
        else:
            return None
        reads = [read, *(switch.read for switch in switches)]
        decode, staged = decode and decode.switched(switches), _stageable(reads)
        suits = self._unit.codecs.has_halves and staged.keys() == set(reads)
        return _Paired(decode, staged, scale) if decode and suits else None

    def _stored(self, element: Node) -> _Stored | None:
        if not isinstance(element, Decode | DecodeMinusZero):
            return None
        read, zero, *_ = *element.args, graph.constant(element.grid, 0.0)
        if not (_stageable([read]) and read.grid.block == ELEMENT and self._coarse.holds(zero)):
            return None
        return _Stored(read, element.type, zero, len(element.args) > 1)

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
            self._operand, usual.root, handed, _stageable(fine), columns=columns, unusual_root=unusual
        )


def _uncropped(value: Node) -> Node:
    """The GEMM itself ignores what a crop would."""
    return value.args[0] if is_crop(value) else value


def _stageable(nodes: Sequence[Node]) -> dict[Node, Access]:
    reads = reads_of(node for node in nodes if isinstance(node, Read))
    smallest = tile_bits(heuristics.GEMM_FEWEST_ROWS)
    return {node: access for node, access in reads.items() if vector_of(access, smallest)}


def _handed(node: Node, bounded: dict[Node, bool]) -> Handed:
    if node in bounded and not isinstance(node, Constant):
        return Handed(node, check=f"Gemm::Magnitudes<{int(bounded[node])}>")
    return Handed(node) if c_type(node) == "float" else Handed(node, "u32({})")
