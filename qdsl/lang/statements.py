"""The statements of a format or a stage, which add to the recipe of their chain."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

from qdsl.lang import declarations, limits, syntax
from qdsl.lang.context import Blocks, block_of, mode_of, salt
from qdsl.lang.diagnostics import Problem, Span, Undecided
from qdsl.lang.expressions import Evaluator
from qdsl.lang.lets import Lets
from qdsl.lang.scopes import Scope
from qdsl.lang.tensors import Tensors, check_words
from qdsl.lang.values import UNKNOWN, Unknown, Value
from qdsl.model.graph import Decode, Encode, Input, Node, Part, Resize
from qdsl.model.grids import ELEMENT, Pad, Split
from qdsl.model.layouts import LINEAR, Layout
from qdsl.model.numbers import F32, Mode
from qdsl.model.recipe import Field
from qdsl.model.storage import Array, Plane, Stored

# Fields, inputs, arrays and tensors are passed by keyword, beside these.
INTERFACE_NAMES = frozenset(
    {"out", "seed", "backend", "shape", "batched", "counts", "offsets", "colwise", "dtype", "self"}
)
_PUBLIC = syntax.Field | syntax.Input | syntax.GivenArray | syntax.Plane | syntax.Record


@dataclass
class Interface:
    """The inputs, fields and tensors of a chain, as its links add them."""

    places: dict[str, Span] = field(default_factory=dict)
    inputs: list[Input] = field(default_factory=list)
    defaults: dict[str, float] = field(default_factory=dict)
    arrays: list[Array] = field(default_factory=list)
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
    """One use of a format or a stage. Its parameters and `x` are already in its scope."""

    def __init__(self, evaluator: Evaluator, interface: Interface, scope: Scope) -> None:
        super().__init__(evaluator, scope, Blocks())
        self.interface, self.tensors = interface, Tensors()
        self.result: Node | Unknown = UNKNOWN

    def run(self, statements: tuple[syntax.Statement, ...]) -> Node | Unknown:
        """Runs the statements, and returns the elements that they decode to or yield."""
        for statement in statements:
            with self.report:
                self.evaluator.spend(statement.at)
                if not self.run_if_local(statement):
                    self._run(statement)
        planes = [statement.at.text for statement in statements if isinstance(statement, syntax.Plane)]
        if all(isinstance(self.scope.values.get(plane), Stored) for plane in planes):
            for problem in self.tensors.missing_bits():
                self.report.add(problem)
        self.interface.tensors += self.tensors.stored.values()
        return self.result

    def _run(self, statement: syntax.Statement) -> None:
        match statement:
            case syntax.Result():
                self._result(statement)
            case syntax.Split():
                self._split(statement)
            case syntax.Pad():
                self._pad(statement)
            case _:
                value: Value = UNKNOWN
                with self.report:
                    value = _DEFINERS[type(statement)](self, statement)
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
        block = self.blocks.add(self.operand(statement.block))
        return self.tensors.add_record(
            statement.at, block, [self._member(name) for name in statement.members]
        )

    def _member(self, name: syntax.Name) -> Span:
        if self.operand(name).value is UNKNOWN:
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
        self.result = self.nodes.broadcast(node, ELEMENT)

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
        if isinstance(x, Node):
            self.scope.values["x"] = self.nodes.share(Resize(self.nodes.grid(ELEMENT), (x,)))


_DEFINERS: dict[type, Callable[..., Value]] = {
    syntax.Field: Body.field,
    syntax.Input: Body.input,
    syntax.GivenArray: Body.given_array,
    syntax.ConstantArray: lambda _, statement: declarations.constant_array(statement),
    syntax.Plane: Body.plane,
    syntax.Record: Body.record,
}
