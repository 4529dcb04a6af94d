"""How much a pass does besides moving its bytes, which decides how many values suit a thread."""

from collections.abc import Sequence

from qdsl.codegen import heuristics
from qdsl.codegen.builder import Unit
from qdsl.codegen.layout import Bit
from qdsl.codegen.nodes import Gather, Read, is_counted_gather
from qdsl.codegen.targets import Family, Target
from qdsl.codegen.tiled.access import Access
from qdsl.model.calls import VECTOR_BYTES
from qdsl.model.graph import Apply, Encode, Loop, Node, Op, Pick, Reduce, Resize
from qdsl.model.grids import COLS, ELEMENT, ROW, WHOLE
from qdsl.model.numbers import Integer, Mode


def is_busy_encoder(
    nodes: Sequence[Node], accesses: Sequence[Access], reduced: Sequence[Bit], target: Target
) -> bool:
    """Whether instructions bound an encoder, so that what a thread does once should serve more values."""
    stores, steps = [access for access in accesses if access.written], _steps(nodes)
    codes = [n for n in nodes if isinstance(n, Encode) and n.label and n.grid.block == ELEMENT]
    is_wide = any(node.type.bits > 8 for node in codes)
    if not codes or is_wide or steps > heuristics.MANY_STEPS or any(map(_takes_registers, nodes)):
        return False
    if len({bit.axis for bit in reduced}) > 1:  # every thread then computes the scale
        return True
    has_tiny_blocks = any(1 < store.at.grid.block.cols < heuristics.PER_ELEMENT_BLOCK for store in stores)
    if has_tiny_blocks or all(
        n.type.bits == 8 and (n.type in target.native or isinstance(n.type, Integer)) for n in codes
    ):
        return False
    # Scales that take no division are cheap in any layout.
    divides = any(isinstance(node, Apply) and node.op is Op.DIVIDE for node in nodes)
    costly = (store for store in stores if divides or store.at.grid.block == ELEMENT)
    is_shuffled = not all(_is_along_rows(store, target.sector_bytes) for store in costly)
    return is_shuffled or steps > heuristics.FEW_STEPS or any(n.mode is Mode.STOCHASTIC for n in codes)


def is_busy_row(nodes: Sequence[Node], unit: Unit) -> bool:
    """Whether a pass takes many steps after one reduction of a row, and fewer warps would still be full."""
    reductions = [node for node in nodes if isinstance(node, Reduce)]
    if [node.grid.block for node in reductions] != [ROW]:
        return False
    fills_warps = (
        unit.variant.reach % (heuristics.WARPS * unit.target.wave * heuristics.ELEMENTS_WHEN_COSTLY) == 0
    )
    return fills_warps and heuristics.FEW_STEPS < _steps(nodes) <= heuristics.MANY_STEPS


def is_busy_decoder(nodes: Sequence[Node], heavy: Sequence[Access]) -> bool:
    """Whether a decoder works out so many addresses of single codes that they should serve more values."""
    has_room = heavy[0].written and heavy[0].at.bits >= 16 and _steps(nodes) <= heuristics.MANY_STEPS
    return has_room and sum(map(is_counted_gather, nodes)) >= heuristics.MANY_GATHERS


def is_plain_decoder(
    nodes: Sequence[Node], accesses: Sequence[Access], heavy: Sequence[Access], unit: Unit
) -> bool:
    """Whether a pass widens one plane of codes in a few steps, and does little besides."""
    out, codes = heavy[0], heavy[-1]
    if not (out.written and out.at.bits >= 16 and len(heavy) == 2 and _steps(nodes) <= heuristics.FEW_STEPS):
        return False
    fine = [access for access in accesses if access.cells >= heuristics.FINE_SHARE]
    scales = [each for each in accesses if each not in heavy and each.cells >= heuristics.UNCACHED_SHARE]
    scattered = sum(not _is_along_rows(access, unit.target.sector_bytes) for access in scales)
    return (
        all(each.order.bits[0].axis == COLS and not (each.gathered or each.overhangs) for each in fine)
        and _is_along_rows(codes, VECTOR_BYTES)
        and codes.at.bits >= heuristics.FEWEST_PLAIN_BITS
        and (codes.at.bits < 8 or unit.variant.multiple_of(out.at.grid.frame) >= heuristics.FEWEST_PLAIN_COLS)
        and scattered + (codes.straddles and codes.at.bits > 4) <= heuristics.MOST_SLOW_LOADS
    )


def has_spare_registers(nodes: Sequence[Node]) -> bool:
    """Whether a thread can hold all that it loads at once. A second reduction or a `pick` needs that room."""
    return sum(isinstance(n, Reduce) for n in nodes) <= 1 and not any(isinstance(n, Pick) for n in nodes)


def register_limit(nodes: Sequence[Node], target: Target) -> int | None:
    """The registers that ptxas is told it has. Before Hopper it would otherwise spill to save a few."""
    if target.family is not Family.CUDA or target.dependent_launch:
        return None
    if any(isinstance(node, Loop) for node in nodes):
        return heuristics.REGISTERS_WHEN_SEARCHING
    return heuristics.REGISTERS_WHEN_PICKING if any(isinstance(node, Pick) for node in nodes) else None


def _is_along_rows(access: Access, nbytes: int) -> bool:
    return all(bit.axis == COLS for bit in access.run(nbytes))


def _takes_registers(node: Node) -> bool:
    """Whether the node makes a thread hold more for each value, or decides the tile's size itself."""
    spans_an_axis = isinstance(node, Reduce) and WHOLE in node.grid.block
    return spans_an_axis or bool(node.loops) or isinstance(node, Gather)


def _steps(nodes: Sequence[Node]) -> int:
    """The operations on each element."""
    return sum(node.grid.block == ELEMENT and not isinstance(node, Read | Resize) for node in nodes)
