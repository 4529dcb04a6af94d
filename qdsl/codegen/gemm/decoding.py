"""A format's decode, shared out between the GEMM's producer and consumer warps.

The producers compute the coarse values once, from global memory, and hand them over in the stage. They copy
the other fields there as they are, for the consumers to decode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from qdsl.codegen.gemm.packed import Handed, Packed
from qdsl.codegen.gemm.pair_tables import Tabulated
from qdsl.codegen.gemm.staging import DEPTH, vector_of
from qdsl.codegen.heuristics import GEMM_FEWEST_ROWS, HEAVY_DECODING, LIGHT_DECODING
from qdsl.codegen.layout import Bit, Order, log2
from qdsl.codegen.nodes import Gather, Read, operands
from qdsl.codegen.tiled.access import Access, reads_of
from qdsl.model import graph
from qdsl.model.graph import Constant, Lookup, Node
from qdsl.model.grids import COLS, ROWS, WHOLE
from qdsl.model.numbers import Number


@dataclass(frozen=True, eq=False)
class Decoding:
    operand: Number  # of the weights, as the tensor cores take them
    root: Node  # their codes, or for a packed decode the read of the stored ones
    handed: Sequence[Handed]
    staged: dict[Node, Access]
    packed: Packed | None = None
    period: int = 0  # the columns whose sum `scale` multiplies, or 0 if the operands are the whole weights
    scale: Node | None = None
    columns: int = 1  # across which it combines values
    unusual_root: Node | None = None  # for unusual stages, if `root` takes a shortcut

    @cached_property
    def _fine(self) -> list[Node]:
        """The nodes that the consumers compute."""
        handed = {each.node for each in self.handed}
        nodes = graph.walk([self.root], lambda node: () if node in handed else operands(node))
        return [node for node in nodes if node not in handed]

    @property
    def picked_by_bytes(self) -> Node | None:
        """The read from whose words a packed decode picks a lane's own bytes."""
        return self.root if self.packed and not isinstance(self.packed.element, Tabulated) else None

    @property
    def sum_shift(self) -> int:
        """The power of two by which the operands are too small."""
        return self.packed.shift if self.packed and not self.packed.factor else 0

    @property
    def period_shift(self) -> int:
        """As much of it as is made up for in each period. The rest waits for the epilogue."""
        return self.sum_shift if self.packed and self.scale and self.packed.may_underflow(self.scale) else 0

    @property
    def check(self) -> str:
        """What in gemm_codes.h tells an unusual stage, if there can be any."""
        return next((each.check for each in self.handed if each.check), "")

    @cached_property
    def coarse(self) -> list[Node]:
        """The nodes that the producer computes."""
        roots = [each.node for each in self.handed if not isinstance(each.node, Constant)]
        return graph.walk([*roots, *filter(None, [self.scale])], operands)

    @cached_property
    def is_slow(self) -> bool:
        """Whether the consumers wait for global memory."""
        return any(
            isinstance(node, Read | Gather | Lookup) and node not in self.staged for node in self._fine
        )

    @property
    def is_light(self) -> bool:
        """Whether it takes few registers."""
        return self.instructions <= LIGHT_DECODING and len(self.staged) == 1 and not self.is_slow

    @property
    def is_plain(self) -> bool:
        """Whether it is light, and no code straddles two words."""
        return self.is_light and not any(access.straddles for access in self.staged.values())

    @property
    def is_heavy(self) -> bool:
        """Whether it takes many registers for each weight."""
        return self.is_slow or self.instructions > HEAVY_DECODING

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
        fine = (_cost(node) * 8 / node.grid.block.cols for node in self._fine)
        return (self.packed.instructions if self.packed else sum(fine)) + self.coarse_instructions


def _cost(node: Node) -> float:
    if isinstance(node, Constant | graph.Resize | graph.Broadcast) or node.grid.block.rows == WHOLE:
        return 0
    return 0.5 if isinstance(node, graph.Encode) else 4 if isinstance(node, Gather | Lookup) else 1


def stageable(nodes: Sequence[Node]) -> dict[Node, Access]:
    """The reads among the nodes whose codes can be copied to a stage."""
    reads = reads_of(node for node in nodes if isinstance(node, Read))
    return {node: access for node, access in reads.items() if vector_of(access, tile_bits(GEMM_FEWEST_ROWS))}


@cache
def tile_bits(rows: int) -> Order:
    """The bits that number a stage's weights, for a tile of so many rows."""
    sides = (COLS, DEPTH), (ROWS, rows)
    return Order(Bit(axis, level) for axis, side in sides for level in range(log2(side)))
