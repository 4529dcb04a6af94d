"""A strategy for whole specs, which tests the compiler on formats that nobody has written yet."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from hypothesis import strategies as st

from qdsl import lang
from qdsl.errors import QdslError
from qdsl.model.grids import COLUMN, ELEMENT, ROW, TENSOR, WHOLE, Block
from qdsl.verify.formulas import Choices, Formulas
from qdsl.verify.random_types import Declarations

# The sides of one format's blocks must nest.
_ROW_SIDES = (1,), (1,), (1, 2, 4), (1, 4, 32), (1, 16, 128), (1, 3, 6)
_COL_SIDES = (16, 32), (4, 32, 128), (2, 8, 64), (8, 16, 256), (32, 512), (3, 6, 24), (5, 40), (8, 48, 96)
# Where ranges of columns end.
_RANGES = (256, 320), (192, 256), (64, 128, 384), (32, 160), (24, 61, 96)


def specs() -> st.SearchStrategy[str]:
    """The text of a spec whose last format is valid."""
    return st.composite(lambda draw: _spec(Choices(draw)))().filter(_is_valid)


def _is_valid(text: str) -> bool:
    try:
        lang.parse(text)
    except QdslError:
        return False
    return True


def _spec(choices: Choices) -> str:
    declarations = Declarations(choices)
    stops = choices.of(*[()] * 4 * len(_RANGES), *_RANGES)
    stages = []
    for i in range(choices.of(0, 0, 0, 0, 1, 1, 2) + bool(stops) * choices.of(0, 1)):
        own = choices.of((), stops, stops, (stops[-1] // 2, stops[-1])) if stops else ()
        body = _Body(declarations, f"s{i}_")
        stages.append(body.ranges(own, _Body.stage) if own else body.stage(may_split=not stops))
    body = _Body(declarations, "")
    format = (
        body.ranges(stops, _Body.format) if stops and not (stages and choices.one_in(4)) else body.format()
    )
    links = [f"stage step{i} {body}" for i, body in enumerate(stages)]
    if links:
        chain = " | ".join([*(f"step{i}" for i in range(len(stages))), "last"])
        links += [f"format last {format}", f"format random = {chain}"]
    return "\n".join([*declarations.lines, *(links or [f"format random {format}"])]) + "\n"


class _Body:
    """The statements of one format or stage."""

    def __init__(self, declarations: Declarations, prefix: str, in_range: bool = False) -> None:
        self.declarations, self.prefix, self.choices = declarations, prefix, declarations.choices
        rows, cols = self.choices.of(*_ROW_SIDES), self.choices.of(*_COL_SIDES)
        tiles = [Block(down, across) for down in rows for across in (*cols, 1)]
        self.blocks = [
            *(Block(1, across) for across in cols),
            *tiles,
            ROW,
            ROW,
            COLUMN,
            TENSOR,
            Block(WHOLE, cols[0]),
        ]
        self.formulas = Formulas(declarations.choices, declarations.cast, self.blocks, {"x": ELEMENT})
        self.fields: dict[str, Block] = {}
        self.tensors: dict[str, tuple[Block, int]] = {}  # those that may join a record, with their bits
        self.in_range = in_range
        self.lets: list[str] = []
        self.tables: list[str] = []
        self.lines: list[str] = []

    def ranges(self, stops: tuple[int, ...], fill: Callable[["_Body"], str]) -> str:
        """A range up to each of `stops`, perhaps after a value that they share, and a record of them all."""
        if self.choices.one_in(3):
            self.lines.append(f"let {self.prefix}shared per row = {self.formulas.any(ROW)}")
        shared = {f"{self.prefix}shared": ROW} if self.lines else {}
        tensors: dict[str, tuple[Block, int]] = {}
        for number, (start, stop) in enumerate(pairwise((0, *stops))):
            body = _Body(self.declarations, f"{self.prefix}r{number}_", in_range=True)
            body.formulas.names |= shared
            self.lines.append(f"columns[{start}:{stop}] {fill(body)}")
            tensors |= body.tensors
        self.tensors = tensors
        if self.choices.of(True, True, False):
            self._record(Block(1, stops[-1]), spans=True)
        return self._closed()

    def stage(self, may_split: bool = False) -> str:
        if may_split and self.choices.one_in(3):
            parts = [self._name(f"part{i}") for i in range(self.choices.of(2, 2, 3, 4))]
            self.lines.append(
                f"split {', '.join(parts)} = x{self.choices.of('', '', ' by 1', ' by 8', ' by 3')}"
            )
            self.formulas.names = dict.fromkeys(parts, ELEMENT)
        first = next(iter(self.formulas.names))
        self._extras(self.choices.of(0, 1, 2))
        return self._closed(f"yield {self.formulas.around(first, ELEMENT)}")

    def format(self) -> str:
        if self.choices.one_in(7) and len(self.formulas.names) == 1:
            self.lines.append(f"pad {self.choices.of(*self.blocks)}")
        self._extras(self.choices.of(0, 0, 1, 2))
        decoded = self._scaled() if self.choices.of(True, True, False) else self._field(ELEMENT, "x")
        self._extras(self.choices.of(0, 0, 1, 2))
        if self.choices.one_in(6 if self.in_range else 3):
            self._record(self.choices.of(*self.blocks))
        self.formulas.names = dict(self.fields)
        self.formulas.arrays = {n: axes for n, axes in self.formulas.arrays.items() if n not in self.tables}
        self.lets.clear()
        if self.choices.one_in(5):
            self.choices.of(self._let, self._loop)()
        return self._closed(f"decode = {self.formulas.around(decoded, ELEMENT)}")

    def _closed(self, *last: str) -> str:
        return "\n  ".join(["{", *self.lines, *last]) + "\n}"

    def _name(self, stem: str) -> str:
        return f"{self.prefix}{stem}{len(self.lines)}"

    def _scaled(self) -> str:
        """The usual shape of a format, for which the code generator has its rewrites."""
        block, type = self.choices.of(*self.blocks), self.declarations.type()
        size = self.choices.of(
            "amax(x)", "amax(x)", "peak(x)", "(highest(x) - lowest(x))", "sqrt(sum(x * x))"
        )
        rule = self.choices.of("{} / {}", "pow2_floor({}) / pow2_floor({})", "max({}, 1e-12) * (1 / {})")
        stored_as = self.choices.of("f32", "e8m0", "e4m3", "f16", "bf16", None)
        ideal = rule.format(size, f"largest({type})")
        scale = self._field(
            block, self._searched(block, type, ideal) if self.choices.one_in(4) else ideal, stored_as
        )
        scaled = self.choices.of("x / {0}", "x / {0}", "x * (1 / {0})", "rint(x / {0})", "x / {0} + 3")
        return f"{self._field(ELEMENT, scaled.format(scale), type)} * {scale}"

    def _searched(self, block: Block, type: str, start: str) -> str:
        """A scale that a search or a few least-squares steps have improved."""
        name, total = self._name("step"), self.choices.of("sum", "sum_in_order", "mean")
        self.lines.append(f"let {name} per {block} = {start}")
        if self.choices.one_in(2):
            tried = f"({name} * (1 - i / 8))"
            error = f"{total}(square({type}(x / {tried}) * {tried} - x))"
            return f"{name} * (1 - argmin({error} for i in range(3)) / 8)"
        self.lines += [
            "for i in range(2) {",
            f"let q = {type}(x / {name})",
            f"{name} = {total}(q * x) / {total}(q * q)",
            "}",
        ]
        return name

    def _extras(self, count: int) -> None:
        for _ in range(count):
            self.choices.of(
                self._let, self._let, self._any_field, self._any_field, self._input, self._array, self._loop
            )()

    def _block(self) -> Block:
        return self.choices.of(ELEMENT, ELEMENT, ELEMENT, *self.blocks)

    def _let(self) -> None:
        name, block = self._name("v"), self._block()
        self.lines.append(f"let {name}{_per(block)} = {self.formulas.any(block)}")
        self.formulas.names[name] = block
        self.lets.append(name)

    def _loop(self, depth: int = 0) -> None:
        """A loop that changes a new let, and perhaps earlier ones."""
        self._let()
        outer = len(self.lets)
        with self.formulas.loop() as head:
            self.lines.append(f"{head} {{")
            for _ in range(self.choices.of(0, 1, 2)):
                steps: list[Callable[[], None]] = [self._let, self._assign, partial(self._loop, depth + 1)]
                self.choices.of(*steps[: 3 - depth])()
            self._assign(self.lets[outer - 1])
        self.lines.append("}")
        del self.lets[outer:]

    def _assign(self, name: str | None = None) -> None:
        name = name or self.choices.of(*self.lets)
        block = self.formulas.names[name]
        value = f"{name} {self.choices.of('+', '* 0.5 -', '/')} {self.formulas.any(block)}"
        self.lines.append(f"{name} = {self.choices.of(value, value, self.formulas.any(block))}")

    def _input(self) -> None:
        name, block = self._name("given"), self._block()
        self.lines.append(f"input {name}{_per(block)}{self.choices.of('', ' = 1.5', ' = inf')}")
        self.formulas.names[name] = block

    def _array(self) -> None:
        name, shape = self._name("table"), self.choices.of([5], [16], [4, 8], [2, 3, 2])
        if self.choices.one_in(3):
            self.lines.append(f"input {name}[{', '.join(self.choices.of('_', str(n)) for n in shape)}]")
            self.tables.append(name)
        elif len(shape) == 1:
            self.lines.append(f"array {name} = [{', '.join(self.formulas.numbers(shape[0]))}]")
        else:
            self.lines.append(f"array {name}: {self.declarations.type()}{shape}")
        self.formulas.arrays[name] = len(shape)

    def _any_field(self) -> None:
        block = self._block()
        self._field(block, None if self.choices.one_in(6) else self.formulas.any(block, 1))

    def _field(self, block: Block, core: str | None, type: str | None = None) -> str:
        name, type = self._name("f"), type or self.declarations.type()
        bits, mode = self.declarations.bits[type], self.declarations.mode(type)
        value = f" = {self.formulas.around(core, block)}" if core else ""
        sliced = bits > 1 and self.choices.one_in(6)
        layout = "" if sliced else self._layout(name, block, bits)
        self.lines.append(f"{name}: {type}{mode and f' round {mode}'}{_per(block)}{layout}{value}")
        if sliced:
            cut = self.choices.of(*range(1, bits))
            end = self.choices.of(bits, bits, min(bits + 1, 32))
            for plane, low, high in ((f"{name}_low", 0, cut), (f"{name}_high", cut, end)):
                self.lines.append(
                    f"plane {plane} = {name}[{low}:{high}]{self._layout(plane, block, high - low)}"
                )
        self.fields[name] = self.formulas.names[name] = block
        return name

    def _layout(self, tensor: str, block: Block, bits: int) -> str:
        if self.choices.one_in(3):
            return f" in {self.declarations.layout()}"
        self.tensors[tensor] = block, bits
        return ""

    def _record(self, block: Block, spans: bool = False) -> None:
        """A record of the tensors that fit, perhaps inside a page that takes those that it leaves out."""
        room = ROW if spans else block
        members = self.choices.shuffled([name for name, each in self.tensors.items() if _fits(*each, room)])
        if not members:
            return
        name, count = self._name("blocks"), self.choices.of(len(members), len(members) // 2 + 1)
        self.lines.append(f"record {name} per {block} = {', '.join(members[:count])}")
        if block.rows != WHOLE and (members[count:] or self.choices.one_in(3)):
            page = Block(block.rows * self.choices.of(1, 4, 16), self.choices.of(block.cols, WHOLE))
            inside = self.choices.shuffled([name, *members[count:]])
            self.lines.append(f"record {self._name('page')} per {page} = {', '.join(inside)}")
        self.tensors = {name: each for name, each in self.tensors.items() if name not in members}


def _fits(own: Block, bits: int, record: Block) -> bool:
    """Whether a linear field has whole bytes in each block of a record."""
    across = 8 if record.cols == WHOLE else record.cols // own.cols
    return own.coarsest(record) == record and across * bits % 8 == 0


def _per(block: Block) -> str:
    return "" if block == ELEMENT else f" per {block}"
