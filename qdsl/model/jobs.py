"""Jobs: graphs with stored outputs, which are all that the emulator and the kernels run.

Buffers go by name. A stored tensor, an input and a given array have their own; the values given for field
`f` are `f.given`, the column half of a dual quantization ends in `.T`, and what a repack reads in `.from`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import lcm

from qdsl.errors import QdslError
from qdsl.model import graph
from qdsl.model.calls import Call, Stacking
from qdsl.model.graph import (
    Apply,
    Butterfly,
    Codes,
    Decode,
    Encode,
    Input,
    IsGiven,
    Lookup,
    Node,
    Op,
    Resize,
    Transpose,
)
from qdsl.model.grids import AXES, COLS, ROWS, WHOLE, Flip, Frame, Grid, Range, Split
from qdsl.model.layouts import Alternative
from qdsl.model.numbers import F32, Mode, Number
from qdsl.model.recipe import Field, Recipe
from qdsl.model.storage import Array, Plane, Stored, plain

# The type in which each input or given field arrives; None for a number passed by value.
Given = Mapping[str, Number | None]

# A frame, an axis of it, what its size must be a multiple of, and the construct that needs that.
Multiple = tuple[Frame, int, int, str]

# A frame, the columns that it must have, and the construct that needs that.
Width = tuple[Frame, int, str]


@dataclass(frozen=True)
class Output:
    tensor: Stored
    codes: tuple[Node, ...]  # for each plane, its field's

    def writes(self, plane: Plane) -> bool:
        return not self.tensor.indexed or plane.grid.block.rows == 1


@dataclass(frozen=True)
class Product:
    """`out` = `x` @ weights.T + BIAS, accumulated in float32, in an order that is the kernel's own.

    The weights are what the job would otherwise store, and `x` has their type. It has `Call.tokens` rows,
    at the strides of an input. Zeros follow each up to a whole vector. `out` is row-major and BIAS is dense.

    If it is grouped, the weights are a batch. Matrix m multiplies the rows of `x` from offsets[m - 1], or 0,
    up to offsets[m], clamped into range, and has row m of BIAS. Rows of `out` in no group are zero.

    With `column_groups`, `out` has a matrix for each group, whose columns end at 128 times offsets[m]. Those
    must be in range and in order, and `x` lies 128 columns after 128 columns, each with all of its rows.
    """

    out: Number
    bias: Number | None = None
    grouped: bool = False
    invariant: bool = False  # a row's bits depend neither on the other rows nor on their number
    rounds_weights: bool = True  # or else the kernel may take them as float32 has them
    # If there is one, `x` holds codes of this type, to be multiplied by X_SCALES. Those are strided float32,
    # one for each `block` of a row's columns.
    codes: Number | None = None
    block: int = WHOLE
    column_groups: bool = False


BIAS, X_SCALES = "bias.added", "x.scales"


@dataclass(frozen=True)
class RowIndex:
    """A vector that says which row of the `indexed` inputs and tensors each row of the job is.

    A row out of range reads as zero codes, and is not written. Only the chosen rows of an indexed output are
    written, and only in its planes that have a code for each row.
    """

    name: str
    type: Number
    in_runs: bool = False  # whether `Call.run` may be more than 1


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    outputs: tuple[Output, ...]
    product: Product | None = None
    decoding_needs: tuple[Multiple, ...] = ()  # of a quantization, whose result must decode
    index: RowIndex | None = None

    @property
    def roots(self) -> list[Node]:
        return [codes for output in self.outputs for codes in output.codes]

    def with_roots(self, roots: Sequence[Node]) -> "Job":
        rest = iter(roots)
        outputs = (Output(output.tensor, tuple(next(rest) for _ in output.codes)) for output in self.outputs)
        return replace(self, outputs=tuple(outputs))

    @cached_property
    def nodes(self) -> list[Node]:
        return graph.walk(self.roots)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return {node.name: node for node in self.nodes if isinstance(node, Input)}

    @cached_property
    def sources(self) -> dict[str, Stored]:
        """The stored tensors that the job reads."""
        return {t.name: t for node in self.nodes if isinstance(node, Codes) for t in node.tensors}

    @cached_property
    def tensors(self) -> list[Stored]:
        """The stored tensors that the job writes or reads."""
        return [*(output.tensor for output in self.outputs), *self.sources.values()]

    @cached_property
    def alternatives(self) -> list[tuple[Plane, Alternative]]:
        """The planes whose layout depends on the shape."""
        planes = (plane for tensor in self.tensors for plane in tensor.planes)
        return [(plane, plane.layout.alternative) for plane in planes if plane.layout.alternative]

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The given arrays that the job reads."""
        arrays = (node.array for node in self.nodes if isinstance(node, Lookup))
        return {array.name: array for array in arrays if array.values is None and not array.is_input}

    @cached_property
    def tables(self) -> dict[str, Array]:
        """The indexed inputs that the job reads."""
        return {n.array.name: n.array for n in self.nodes if isinstance(n, Lookup) and n.array.is_input}

    @cached_property
    def needs_seed(self) -> bool:
        return any(isinstance(node, Encode) and node.mode is Mode.STOCHASTIC for node in self.nodes)

    @cached_property
    def multiples(self) -> list[Multiple]:
        """The sizes that must be multiples."""
        return list(dict.fromkeys([*self._multiples(), *self.decoding_needs]))

    def _multiples(self) -> Iterator[Multiple]:
        for frame in dict.fromkeys(node.grid.frame for node in self.nodes):
            for i, step in enumerate(frame.steps):
                if isinstance(step, Split):
                    yield Frame(frame.steps[:i]), COLS, step.parts * (step.run or 1), "split"
        for node in reversed(self.nodes):
            if isinstance(node, Butterfly):
                yield node.grid.frame, COLS, 2 * node.stride, "hadamard"
        for tensor in self.tensors:
            yield from (need for need in _record_needs(tensor) if need[1] == COLS or not tensor.indexed)

    @cached_property
    def page_rows(self) -> int:
        """What the rows of the indexed tensors must be a multiple of."""
        needs = (need for tensor in self.tensors if tensor.indexed for need in _record_needs(tensor))
        return lcm(*(multiple for _, axis, multiple, _ in needs if axis == ROWS))

    @cached_property
    def widths(self) -> list[Width]:
        """The frames that must have exactly so many columns."""
        frames = dict.fromkeys(node.grid.frame for node in self.nodes)
        found = [
            (Frame(frame.steps[:i]), step.width, "'columns'")
            for frame in frames
            for i, step in enumerate(frame.steps)
            if isinstance(step, Range)
        ]
        found += [(t.grid.frame, t.width, f"record '{t.name}'") for t in self.tensors if t.width]
        return list(dict.fromkeys(found))

    @cached_property
    def fixed_shape(self) -> tuple[int | None, int | None]:
        """The rows and the columns of `x`, where the job takes only one number of them."""
        sizes = {COLS ^ frame.flipped: width * frame.parts for frame, width, _ in reversed(self.widths)}
        return sizes.get(ROWS), sizes.get(COLS)

    def check_shape(self, rows: int, cols: int) -> None:
        for frame, width, construct in self.widths:
            if (size := frame.shape(rows, cols)[COLS]) != width:
                what = "rows" if frame.flipped else "columns"
                raise QdslError(f"{construct} needs exactly {width} {what}, and has {size}")
        for frame, axis, multiple, construct in self.multiples:
            size = frame.shape(rows, cols)[axis]
            if size % multiple:
                what = ("rows", "columns")[axis != frame.flipped]
                raise QdslError(f"{construct} needs a multiple of {multiple} {what}, and has {size}")


def _record_needs(tensor: Stored) -> Iterator[Multiple]:
    for record in tensor.records:
        for axis in AXES:
            if 1 < record.grid.block[axis] < WHOLE:
                yield record.grid.frame, axis, record.grid.block[axis], f"record '{record.name}'"


def quantize(recipe: Recipe, given: Given) -> Job:
    for field in recipe.fields:
        if field.must_be_given and field.name not in given:
            raise QdslError(f"{recipe.name} has no expression for '{field.name}', so it must be given")
    job = _storing(f"quantize_{recipe.name}", recipe, {field.name: field.codes for field in recipe.fields})
    job = replace(job, decoding_needs=tuple(dequantize(recipe, F32).multiples))
    return job.with_roots(with_given(job.roots, recipe, given))


def with_given(roots: Sequence[Node], recipe: Recipe, given: Given) -> list[Node]:
    """A recipe's nodes as one call computes them, with its types of inputs and the fields that it gives."""
    typed: dict[Node, Node] = {node: replace(node, type=given.get(node.name)) for node in recipe.inputs}
    for field in (field for field in recipe.fields if field.name in given):
        values = Input(field.codes.grid, (), f"{field.name}.given", given[field.name])
        typed[field.codes] = replace(field.codes, args=(values,))

    def change(old: Node, new: Node) -> Node:
        match old:
            case IsGiven(name=name):
                return graph.constant(old.grid, float(name in given))
            case Apply(op=Op.WHERE, args=(Apply(args=(IsGiven(name=name), _)), _, _)):
                return graph.broadcast(new.args[1 if name in given else 2], old.grid)
            case Lookup(array=Array(is_input=True) as table):
                return Lookup(
                    old.grid, new.args, replace(table, type=given.get(table.name) or F32), label=old.label
                )
        return typed.get(old, new)

    return graph.rebuild(roots, change)


def dual(rowwise: Job, colwise: Job) -> Job:
    """Two quantizations of one `x`, the second of its transpose."""

    def flip(grid: Grid) -> Grid:
        return Grid(Frame((Flip(), *grid.frame.steps)), grid.block)

    def move(_: Node, node: Node) -> Node:
        if isinstance(node, Input) and node.name == "x":
            return Transpose(flip(node.grid), (rowwise.inputs.get("x", node),))
        if isinstance(node, Input):
            node = replace(node, name=f"{node.name}.T")
        if isinstance(node, Lookup) and node.array.values is None:
            node = replace(node, array=replace(node.array, name=f"{node.array.name}.T"))
        return replace(node, grid=flip(node.grid), label=node.label and f"{node.label}.T")

    moved = colwise.with_roots(graph.rebuild(colwise.roots, move))
    outputs = (Output(_renamed(output.tensor, ".T", flip), output.codes) for output in moved.outputs)
    needs = ((flip(Grid(frame)).frame, axis, n, what) for frame, axis, n, what in colwise.decoding_needs)
    return Job(f"{rowwise.name}_dual", (*rowwise.outputs, *outputs), None, (*rowwise.decoding_needs, *needs))


def dequantize(recipe: Recipe, type: Number) -> Job:
    """The job that writes the decoded values to `out`, row-major."""
    (values,) = graph.substitute([recipe.decode], {f.codes: stored_codes(recipe, f) for f in recipe.fields})
    if values.grid.frame != recipe.frame:
        values = Resize(Grid(recipe.frame), (values,))
    return dense(f"dequantize_{recipe.name}", values, type)


def multiply(recipe: Recipe, type: Number, product: Product) -> Job:
    return Job(f"multiply_{recipe.name}", dequantize(recipe, type).outputs, product)


def values(recipe: Recipe, field: Field) -> Job:
    """The job that writes a field's grid to `out` as float32, row-major."""
    decoded = Decode(field.codes.grid, (stored_codes(recipe, field),), field.codes.type)
    return dense(f"values_{recipe.name}_{field.name}", decoded, F32)


def dense(name: str, values: Node, type: Number) -> Job:
    """The job that writes any node's grid to `out`, row-major."""
    codes = Encode(values.grid, (values,), type, label="out")
    return Job(name, (Output(plain("out", type, values.grid), (codes,)),))


def fitted(job: Job, call: Call) -> Job:
    """The job with the layouts that the call's shape selects. Calls that select alike get the same job."""
    if not job.alternatives:
        return job
    rows = None if call.stacking is Stacking.OFFSETS else call.rows
    fit = (tensor.fitted(call.indexed_rows if tensor.indexed else rows, call.cols) for tensor in job.tensors)
    return _with_tensors(job, tuple(fit))


@lru_cache(maxsize=256)
def _with_tensors(job: Job, tensors: tuple[Stored, ...]) -> Job:
    new = dict(zip(job.tensors, tensors, strict=True))

    def reread(_: Node, node: Node) -> Node:
        return (
            replace(node, tensors=tuple(map(new.__getitem__, node.tensors)))
            if isinstance(node, Codes)
            else node
        )

    outputs = tuple(Output(new[output.tensor], output.codes) for output in job.outputs)
    return replace(job, outputs=outputs).with_roots(graph.rebuild(job.roots, reread))


def stored_codes(recipe: Recipe, field: Field, suffix: str = "") -> Codes:
    tensors = (t for t in recipe.tensors if any(plane.field == field.name for plane in t.planes))
    renamed = tuple(_renamed(tensor, suffix, lambda grid: grid) for tensor in tensors)
    return Codes(field.codes.grid, (), field.name + suffix, renamed, label=field.name)


def _storing(name: str, recipe: Recipe, codes: Mapping[str, Node]) -> Job:
    return Job(name, tuple(Output(t, tuple(codes[p.field] for p in t.planes)) for t in recipe.tensors))


def _renamed(tensor: Stored, suffix: str, move: Callable[[Grid], Grid]) -> Stored:
    planes = tuple(replace(p, field=p.field + suffix, grid=move(p.grid)) for p in tensor.planes)
    return replace(tensor, name=tensor.name + suffix, planes=planes)
