"""Which of a decode's values are *coarse*: the same along so many columns that the producers compute them."""

from typing import NamedTuple

from qdsl.codegen import heuristics
from qdsl.codegen.nodes import Total, operands
from qdsl.codegen.targets import Target
from qdsl.model.graph import Butterfly, Constant, Final, Loop, Node, Pick, Reduce, walk


class Coarseness(NamedTuple):
    """The columns along which a value must be the same, to be coarse."""

    cols: int

    @classmethod
    def of(cls, root: Node, target: Target) -> "Coarseness":
        """The least at which a stage has room for what is handed over."""
        *finer, usual = map(cls, heuristics.COARSE_COLS)
        room = target.shared_bytes / heuristics.SHARED_FOR_A_HANDED_WORD
        return next((each for each in finer if each._words(root) < room), usual)

    def holds(self, node: Node) -> bool:
        return all(map(self._holds_itself, walk([node], operands)))

    def needed(self, *roots: Node) -> list[Node]:
        """The nodes that the consumers compute, and the coarse ones that they take for that."""
        return walk(roots, lambda node: () if self.holds(node) else operands(node))

    def _holds_itself(self, node: Node) -> bool:
        combines = isinstance(node, Loop | Final | Reduce | Pick | Butterfly | Total)
        return node.grid.block.cols >= self.cols and not (combines or node.loops)

    def _words(self, root: Node) -> float:
        """How many are handed over for each weight."""
        handed = (node for node in self.needed(root) if self.holds(node) and not isinstance(node, Constant))
        return sum(1 / node.grid.block.rows / node.grid.block.cols for node in handed)
