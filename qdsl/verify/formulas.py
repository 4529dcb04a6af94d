"""Random expressions, as text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from hypothesis import strategies as st

from qdsl.model.graph import Reduction
from qdsl.model.grids import ELEMENT, TENSOR, Block

T = TypeVar("T")

_NUMBERS = "1 2 0.5 3 6 448 -1 0 0.1 -0.75 7.5 127 16 1e-12 1e-38 1e-42 3e38 65504 -0.0 0.25"
_UNARY = "-", "abs", "sqrt", "rint", "floor", "ceil", "trunc", "pow2_floor", "pow2_ceil", "exp", "log2"
_BINARY = (*(f"({{}} {op} {{}})" for op in "+-*/*/"), "min({}, {})", "max({}, {})")
_REDUCTIONS = *Reduction, "mean"
_COMPARISONS = "<", "<=", ">", ">=", "==", "!="


@dataclass(frozen=True)
class Choices:
    """Random choices from Hypothesis, each of which shrinks toward its first option."""

    draw: st.DrawFn

    def of(self, *options: T) -> T:
        return self.draw(st.sampled_from(options))

    def one_in(self, count: int) -> bool:
        return self.of(*[False] * (count - 1), True)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return list(self.draw(st.permutations(items)))


@dataclass
class Formulas:
    """A maker of random expressions. Each is constant inside the `block` that it is made for."""

    choices: Choices
    cast: Callable[[str, bool], str]  # of a value, inside a loop or not
    blocks: list[Block]
    names: dict[str, Block]
    arrays: dict[str, int] = field(default_factory=dict)  # with their dimensions
    _reduces: bool = False
    _loops: int = 0

    @contextmanager
    def loop(self) -> Iterator[str]:
        """The head of a loop. Its counter, and the names that are added meanwhile, end with it."""
        counter, names = f"turn{self._loops}", self.names
        self.names, self._loops = names | {counter: TENSOR}, self._loops + 1
        yield f"for {counter} in range({self.choices.of(2, 3, 2, 1, 0)})"
        self.names, self._loops = names, self._loops - 1

    def numbers(self, count: int) -> list[str]:
        return [self.choices.of(*_NUMBERS.split()) for _ in range(count)]

    def any(self, block: Block, depth: int = 2) -> str:
        """Any expression for a statement per `block`."""
        self._reduces = block != ELEMENT
        return self._expression(block, depth)

    def around(self, core: str, block: Block) -> str:
        """An expression for a statement per `block`: often `core` itself, or else with more done to it."""
        self._reduces = block != ELEMENT
        for _ in range(self.choices.of(0, 0, 1, 1, 2)):
            core = self._operation(f"({core})", block, 1)
        return core

    def _expression(self, block: Block, depth: int) -> str:
        if depth <= 0 or self.choices.one_in(4):
            return self._leaf(block, depth)
        return self._operation(self._expression(block, depth - 1), block, depth - 1)

    def _leaf(self, block: Block, depth: int) -> str:
        names = [name for name, own in self.names.items() if own.coarsest(block) == own]
        kind = self.choices.of("name", "name", "name", "reduce", "reduce", "number", "number", "rare")
        if kind == "name" and names:
            return self.choices.of(*reversed(names))
        if kind in ("name", "reduce") and self._reduces and block != ELEMENT:
            return f"{self.choices.of(*_REDUCTIONS)}({self._expression(ELEMENT, depth)})"
        if kind == "rare":
            places = [f"pos({n})" for n in (2, 4, 5, 32)] if block == ELEMENT else []
            return self.choices.of("cols", "rows", "inf", *places)
        return self.choices.of(*names) if kind == "reduce" and names else self.numbers(1)[0]

    def _operation(self, first: str, block: Block, depth: int) -> str:
        def other() -> str:
            return self._expression(block, depth)

        match self.choices.of(
            *["binary"] * 5, "unary", "unary", "cast", "cast", "where", "move", "move", "search"
        ):
            case "binary":
                return self.choices.of(*_BINARY).format(*self.choices.shuffled([first, other()]))
            case "unary":
                return f"{self.choices.of(*_UNARY)}({first})"
            case "cast":
                return self.cast(first, self._loops > 0)
            case "search":
                with self.loop() as head:
                    miss = f"abs({other()} - {[*self.names][-1]} * {other()})"
                return f"({first} + argmin({miss} {head}))"
            case "where":
                tests = [f"{a} {self.choices.of(*_COMPARISONS)} {other()}" for a in (first, other())]
                test = self.choices.of(tests[0], " and ".join(tests), " or ".join(tests))
                return f"where({test}, {first}, {other()})"
        return self._moved(first, block, other())

    def _moved(self, first: str, block: Block, other: str) -> str:
        """`first` inside a construct that reads a value from another place."""
        options = [f"clamp({first}, {other}, {self.numbers(1)[0]})"]
        around = self.choices.of(*(b for b in self.blocks if b.coarsest(block) == b), block)
        source = self.choices.of(first, first, *self.names)
        options.append(f"pick({source}, {self.choices.of(other, first, '1')}, {around})")
        if block == ELEMENT:
            options.append(f"pick({first}, {self.choices.of('3 - pos(4)', 'pos(8) + 1')}, {around})")
            half = self.choices.of(1, 8, 32)
            options.append(f"pick({first}, mod(pos({2 * half}) + {half}, {2 * half}), {2 * half})")
            options.append(f"hadamard({first}, {self.choices.of(2, 4, 16, 32, 128)})")
        for name, axes in self.arrays.items():
            options += [f"{name}[{', '.join([first, other, '1'][:axes])}]"] * 4
        return self.choices.of(*options)
