"""The statements of a format or a stage, which add to the recipe of their chain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import cast

from qdsl.lang import declarations, limits, ranges, syntax
from qdsl.lang.context import Blocks, block_of, mode_of, salt
from qdsl.lang.diagnostics import Problem, Span, Undecided
from qdsl.lang.expressions import Evaluator
from qdsl.lang.lets import Lets
from qdsl.lang.placement import well_placed
from qdsl.lang.scopes import Scope
from qdsl.lang.tensors import Tensors, check_words
from qdsl.lang.values import UNKNOWN, Operand, Unknown, Value
from qdsl.model.graph import Concat, Decode, Encode, Input, Node, Part, Resize, Slice
from qdsl.model.grids import COLS, ELEMENT, WHOLE, Block, Grid, Pad, Range, Split
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.numbers import F32, Mode
from qdsl.model.recipe import Field
from qdsl.model.storage import ANY_SIZE, Array, Plane, Stored

# Fields, inputs, arrays and tensors are passed by keyword, beside these.
INTERFACE_NAMES = frozenset(
    {"out", "seed", "backend", "shape", "batched", "counts", "offsets", "colwise", "dtype", "self"}
)
_PUBLIC = syntax.Field | syntax.Input | syntax.IndexedInput | syntax.GivenArray | syntax.Plane | syntax.Record


@dataclass
class Interface:
    """The inputs, fields and tensors of a chain, as its links add them."""

    places: dict[str, Span] = field(default_factory=dict)
    inputs: list[Input] = field(default_factory=list)
    defaults: dict[str, float] = field(default_factory=dict)
    arrays: list[Array] = field(default_factory=list)
    tables: list[Array] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    tensors: list[Stored] = field(default_factory=list)

    def claim(self, at: Span) -> None:
        if at.text in INTERFACE_NAMES:
            hint = "quantize and wrap have an argument of that name; choose another"
            raise Problem(at, f"'{at.text}' cannot name a field, an input or a tensor", hint)
        if at.text in self.places:
            raise Problem(at, f"the chain has '{at.text}' twice", f"the first is at {self.places[at.text]}")
        self.places[at.text] = at


class Body(Lets):
    """One use of a format or a stage, or a range of its `outer`. Its parameters and `x` are in its scope."""

    def __init__(
        self, evaluator: Evaluator, interface: Interface, scope: Scope, outer: "Body | None" = None
    ) -> None:
        super().__init__(evaluator, scope, Blocks())
        self.interface = interface
        self.tensors: Tensors = outer.tensors if outer else Tensors()
        self._parameters: set[str] = outer._parameters if outer else set(scope.values) - {"x"}
        self._ranges: dict[Span, Range | None] = {}
        self._results: list[Node | Unknown] = []

    def run(self, declared: syntax.Procedure) -> Node | Unknown:
        """Runs a declaration's statements, and returns the elements that they decode to or yield."""
        result = self._run_all(declared)
        if self.tensors.is_complete:
            for problem in self.tensors.missing_bits():
                self.report.add(problem)
        self.interface.tensors += self.tensors.stored.values()
        return result

    def _run_all(self, declared: syntax.Procedure | syntax.Columns) -> Node | Unknown:
        statements = well_placed(self.scope.entry.kind, declared, self.report)
        columns = [statement for statement in statements if isinstance(statement, syntax.Columns)]
        self._ranges = dict.fromkeys(each.at for each in columns)
        with self.report:
            self._ranges.update(zip(list(self._ranges), ranges.bounds(self, columns), strict=True))
        for statement in statements:
            with self.report:
                self.evaluator.spend(statement.at)
                if not self.run_if_local(statement):
                    self._run(statement)
        parts = tuple(result for result in self._results if isinstance(result, Node))
        if len(parts) < max(len(columns), 1) or None in self._ranges.values():
            return UNKNOWN
        return self.nodes.share(Concat(self.nodes.grid(ELEMENT), parts)) if columns else parts[0]

    def _run(self, statement: syntax.Statement) -> None:
        match statement:
            case syntax.Result():
                self._result(statement)
            case syntax.Split():
                self._split(statement)
            case syntax.Pad():
                self._pad(statement)
            case syntax.Columns():
                self._columns(statement)
            case _:
                value: Value = UNKNOWN
                with self.report:
                    value = _DEFINERS[type(statement)](self, statement)
                self.tensors.is_complete &= value is not UNKNOWN or not isinstance(statement, syntax.Plane)
                self.scope.define(statement.at, value)
                if isinstance(statement, _PUBLIC):
                    self.interface.claim(statement.at)

    def _layout(self, name: syntax.Name | None, bits: int) -> Layout:
        if not name:
            return LINEAR
        layout = self.operand(name).layout()
        with self.report:
            check_words(name.at, layout, bits)
        return layout

    def field(self, statement: syntax.Field) -> Node:
        name, context = statement.at.text, self.context(statement.at, statement.block)
        # Each part is tried even if another is wrong, so that all of their mistakes are reported.
        declared, rounding = self.operand(statement.type), statement.mode and self.operand(statement.mode)
        values: Node | None = None
        mode, layout = Mode.EVEN, LINEAR
        with self.report:
            values = self.value(statement.value, context) if statement.value else None
        with self.report:
            layout = self._layout(statement.layout, 0 if declared.value is UNKNOWN else declared.type().bits)
        with self.report:
            mode = mode_of(rounding or None, declared.type())
        type, grid = declared.type(), self.nodes.grid(context.known_block())
        values = values or Input(grid, (), name, F32, label=name)
        codes = Encode(grid, (values,), type, mode, salt(name) if mode is Mode.STOCHASTIC else 0, label=name)
        self.interface.fields.append(Field(name, codes, must_be_given=statement.value is None))
        self.tensors.add_field(statement.at, Plane(name, type, grid, layout, 0, type.bits))
        return Decode(grid, (codes,), type, label=name)

    def input(self, statement: syntax.Input) -> Node:
        name, context = statement.at.text, self.context(statement.at, statement.block)
        if statement.default:
            self.interface.defaults[name] = self.operand(statement.default).constant("an input's default")
        self.interface.inputs.append(Input(self.nodes.grid(context.known_block()), (), name, F32, label=name))
        return self.interface.inputs[-1]

    def indexed_input(self, statement: syntax.IndexedInput) -> Array:
        if len(statement.shape) > limits.ARRAY_AXES:
            hint = f"the limit is {limits.ARRAY_AXES}"
            raise Problem(statement.at, f"the input '{statement.at.text}' has too many dimensions", hint)
        shape = (
            ANY_SIZE
            if isinstance(size, syntax.Name) and size.at.text == "_"
            else self.operand(size).integer("an input's size", 1, limits.ARRAY_VALUES)
            for size in statement.shape
        )
        self.interface.tables.append(Array(statement.at.text, F32, tuple(shape), is_input=True))
        return self.interface.tables[-1]

    def given_array(self, statement: syntax.GivenArray) -> Array:
        type, sizes = self.operand(statement.type), [self.operand(size) for size in statement.shape]
        shape = tuple(size.integer("an array's size", 1, limits.ARRAY_VALUES) for size in sizes)
        if len(shape) > limits.ARRAY_AXES or prod(shape) > limits.ARRAY_VALUES:
            hint = f"the limits are {limits.ARRAY_VALUES} values and {limits.ARRAY_AXES} dimensions"
            raise Problem(statement.at, f"the array '{statement.at.text}' is too large", hint)
        self.interface.arrays.append(Array(statement.at.text, type.type(), shape))
        return self.interface.arrays[-1]

    def plane(self, statement: syntax.Plane) -> Stored:
        field = self._member(statement.field)
        low = self.operand(statement.low).integer("a plane's first bit", 0, 31)
        high = self.operand(statement.high).integer("a plane's end", low + 1, 32)
        return self.tensors.add_plane(
            statement.at, field, low, high, self._layout(statement.layout, high - low)
        )

    def record(self, statement: syntax.Record) -> Stored:
        written, frame = self.operand(statement.block), self.nodes.frame
        block, members = block_of(written), [self._member(name) for name in statement.members]
        width = self._width()
        if self._ranges and block.cols not in (width, WHOLE):
            hint = f"write per {block.rows}x{width}, or move the record into a range"
            raise Problem(written.at, f"a record outside the ranges must span their {width} columns", hint)
        is_known = block.cols == width
        self.blocks.add(Operand(written.at, Block(block.rows, WHOLE)) if is_known else written)
        return self.tensors.add_record(statement.at, Grid(frame, block), members, is_known)

    def _width(self) -> int | None:
        """The columns that the statements see, if ranges fix that."""
        if self._ranges:
            first = next(iter(self._ranges.values()))
            if first is None:
                raise Undecided
            return first.width
        frame = self.nodes.frame
        return frame.shape(0, 0)[COLS] if any(isinstance(step, Range) for step in frame.steps) else None

    def _member(self, name: syntax.Name) -> Span:
        """A field, a plane or a record. Those of ranges are in scope for the records outside them."""
        is_of_a_range = self._ranges and name.at.text in self.scope.places.keys() - self.scope.values
        if is_of_a_range:
            if self.report.problems and not self.tensors.has(name.at.text):
                raise Undecided
        elif self.operand(name).value is UNKNOWN:
            raise Undecided
        return name.at

    def _result(self, statement: syntax.Result) -> None:
        value, *others = statement.values
        if others:
            raise Problem(others[0].at, "a stage yields one value", "only a fn yields several")
        node = self.value(value, self.context(statement.at, None))
        source = self.nodes.unstored_source(node)
        if source and self.scope.entry.kind == "format":
            at = self.culprit(value, self.nodes.unstored_source) or statement.at
            through = "" if at.text in (source, "x") else f" depends on '{source}', which"
            hint = "'decode' has only the fields, and what follows from them"
            raise Problem(at, f"'{at.text}'{through} is not stored", hint)
        self._results.append(self.nodes.broadcast(node, ELEMENT))

    def _columns(self, statement: syntax.Columns) -> None:
        # Wrong bounds have been reported, and the range is checked in any others.
        with ranges.inside(self, self._ranges[statement.at] or Range(0, 1, 1), self._parameters):
            grid = self.nodes.grid(ELEMENT)
            result = Body(self.evaluator, self.interface, self.scope, self)._run_all(statement)
        is_padded = isinstance(result, Node) and result.grid != grid
        self._results.append(self.nodes.share(Resize(grid, (cast(Node, result),))) if is_padded else result)

    def _split(self, statement: syntax.Split) -> None:
        parts: list[Value] = [UNKNOWN] * len(statement.parts)
        with self.report:
            parts = [*self._parts(statement)]
        self.scope.values.pop("x", None)
        for at, part in zip(statement.parts, parts, strict=True):
            self.scope.define(at, part)

    def _parts(self, statement: syntax.Split) -> list[Node]:
        if statement.whole.at.text != "x":
            raise Problem(
                statement.whole.at, "only 'x' can be split", "yield this value from an earlier stage"
            )
        if not 2 <= len(statement.parts) <= limits.PARTS:
            raise Problem(
                statement.at, f"'split' makes 2 to {limits.PARTS} parts", "as in: split gate, up = x"
            )
        run = statement.run and self.operand(statement.run).integer("a run", 1, limits.BLOCK_SIDE)
        x = self.operand(statement.whole).node()
        self.nodes.frame = self.nodes.frame.then(Split(len(statement.parts), run or None))
        grid = self.nodes.grid(ELEMENT)
        return [self.nodes.share(Part(grid, (x,), i, label=at.text)) for i, at in enumerate(statement.parts)]

    def _pad(self, statement: syntax.Pad) -> None:
        block, x = block_of(self.operand(statement.block)), self.scope.values.get("x")
        self.nodes.frame = self.nodes.frame.then(Pad(block))
        self.scope.hide([n for n, v in self.scope.values.items() if isinstance(v, Slice) and n != "x"])
        if isinstance(x, Node):
            self.scope.values["x"] = self.nodes.share(Resize(self.nodes.grid(ELEMENT), (x,)))


_DEFINERS: dict[type, Callable[..., Value]] = {
    syntax.Field: Body.field,
    syntax.Input: Body.input,
    syntax.IndexedInput: Body.indexed_input,
    syntax.GivenArray: Body.given_array,
    syntax.ConstantArray: lambda _, statement: declarations.constant_array(statement),
    syntax.Plane: Body.plane,
    syntax.Record: Body.record,
}
