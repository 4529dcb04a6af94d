"""The context of an expression: its statement's name and block, and the keywords for modes and blocks."""

from zlib import crc32

from qdsl.lang.diagnostics import Problem, Span, Undecided
from qdsl.lang.nodes import Nodes
from qdsl.lang.values import Operand, Unknown
from qdsl.model.grids import AXES, COLUMN, ELEMENT, ROW, TENSOR, WHOLE, Block
from qdsl.model.numbers import Mode, Number, Table

NAMED_BLOCKS = {str(block): block for block in (ROW, COLUMN, TENSOR)}
MODES = {mode.value: mode for mode in Mode}


class Blocks:
    """The blocks of one format or stage, which must nest on each axis."""

    def __init__(self) -> None:
        self._sides: tuple[dict[int, Block], ...] = ({}, {})

    def add(self, operand: Operand) -> Block:
        block = block_of(operand)
        for axis in AXES:
            side = block[axis]
            for other, seen in self._sides[axis].items():
                if WHOLE not in (side, other) and max(side, other) % min(side, other):
                    hint = f"{min(side, other)} {('rows', 'columns')[axis]} do not divide {max(side, other)}"
                    raise Problem(operand.at, f"the blocks {block} and {seen} do not nest", hint)
            self._sides[axis].setdefault(side, block)
        return block


class Context:
    """The statement that an expression is part of. One in a fn has the `caller` that it is expanded for."""

    def __init__(
        self,
        nodes: Nodes,
        blocks: Blocks,
        name: str,
        block: Block | Unknown | None,
        caller: "Context | None" = None,
    ) -> None:
        self.nodes, self.blocks, self.name = nodes, blocks, name
        self.block = block  # None without `per`
        self.outermost: Context = caller.outermost if caller else self
        self.stochastic_casts = 0  # only the outermost counts them

    def known_block(self) -> Block:
        if isinstance(self.block, Unknown):
            raise Undecided
        return self.block or ELEMENT

    def cast_salt(self, at: Span, mode: Mode) -> int:
        if mode is not Mode.STOCHASTIC:
            return 0
        if self.nodes.turns:
            hint = "every turn would draw the same bits; round before the loop or after it"
            raise Problem(at, "there is no stochastic rounding inside a loop or an 'argmin'", hint)
        self.outermost.stochastic_casts += 1
        return salt(f"{self.outermost.name}#{self.outermost.stochastic_casts}")


def salt(name: str) -> int:
    return crc32(name.encode())


def keyword_first(operand: Operand, kind: str) -> Operand:
    """The operand, as a keyword where a mode or a block is expected, even beside a field called `zero`."""
    keywords = {"a rounding mode": MODES, "a block": NAMED_BLOCKS}.get(kind)
    if operand.named and isinstance(keywords, dict) and operand.at.text in keywords:
        return Operand(operand.at, keywords[operand.at.text], named=True)
    return operand


def block_of(operand: Operand) -> Block:
    block: Block = keyword_first(operand, "a block").expect("a block")
    return block


def mode_of(operand: Operand | None, type: Number) -> Mode:
    if operand is None:
        return Mode.EVEN
    mode: Mode = keyword_first(operand, "a rounding mode").expect("a rounding mode")
    # A parameter left at `even` is no choice of mode, so one format can serve tables and floats alike.
    if isinstance(type, Table) and (mode is not Mode.EVEN or operand.at.text in MODES):
        raise Problem(
            operand.at, f"the table '{type}' takes no rounding mode", "its nearest value always wins"
        )
    return mode
