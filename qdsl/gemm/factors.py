"""Seeing a format as vendors' kernels do: row-major codes, less a zero point, times a scale.

Only the decode graph and the layout of the codes count. The scale and the zero point may be any expression
that is coarser than an element.
"""

from functools import lru_cache
from typing import NamedTuple

from qdsl.api.quantized import Quantized
from qdsl.dispatch.shapes import Geometry
from qdsl.gemm.choices import Operand, UnsuitedError, require
from qdsl.gemm.launches import recipe_for
from qdsl.model import graph, jobs
from qdsl.model.graph import Apply, Codes, Constant, Decode, Node, Op
from qdsl.model.grids import ELEMENT, TENSOR
from qdsl.model.numbers import Number
from qdsl.model.recipe import Recipe
from qdsl.model.storage import Stored
from qdsl.transforms.integer_sums import block_size

ROW_MAJOR, COLUMN_MAJOR = "row-major", "column-major"


class Factors(NamedTuple):
    data: Stored
    zero: Node | None
    scale: Node

    @property
    def element(self) -> Number:
        return self.data.planes[0].type


def factors_of(name: str, operand: Operand) -> tuple[Quantized, Factors]:
    if not isinstance(operand, Quantized):
        raise UnsuitedError(f"'{name}' is plain")
    require(not operand.batched and operand.offsets is None, f"'{name}' was quantized as several matrices")
    recipe, geometry = recipe_for(operand), operand._task().geometry
    found = _factors(recipe)
    if found is None:
        raise UnsuitedError(f"{recipe.name} does not decode as one tensor of codes times a scale")
    shapes = {frame.shape(geometry.rows, geometry.cols) for frame in (recipe.frame, found.data.grid.frame)}
    dense = len(shapes) == 1 and arrangement(found.data, geometry) == ROW_MAJOR
    require(dense, f"the codes of '{name}' are padded or not row-major")
    return operand, found


def arrangement(tensor: Stored, geometry: Geometry) -> object:
    """What says where each code of a plain tensor lies at this size. Layouts that differ may share it."""
    (plane,) = tensor.planes
    layout, (down, across) = plane.layout, plane.grid.shape(geometry.rows, geometry.cols)
    if tensor.nbytes(geometry.rows, geometry.cols) * 8 != down * across * plane.bits:
        return layout
    rows, cols = layout.splits
    orders = {rows + cols: ROW_MAJOR, cols + rows: COLUMN_MAJOR}
    return layout if any(axis.backwards for axis in layout.order) else orders.get(layout.order, layout)


def stored_as_is(values: Node) -> Stored | None:
    """The tensor that holds these values and nothing else."""
    codes = values.args[0] if isinstance(values, Decode) else None
    if isinstance(codes, Codes) and len(codes.tensors) == 1 and not codes.tensors[0].record:
        tensor = codes.tensors[0]
        return tensor if tensor.planes[0].bits == tensor.planes[0].type.bits else None
    return None


@lru_cache(maxsize=256)
def two_levels(scale: Node) -> tuple[Node, Node]:
    """A scale as a product whose second factor is one for the whole tensor."""
    one = Constant(scale.grid.per(TENSOR), (), 1.0)
    if _is(scale, Op.MULTIPLY) and _finer_first(scale)[1].grid.block == TENSOR:
        inner, outer = _finer_first(scale)
        return inner, outer
    if _is(scale, Op.DIVIDE) and scale.args[1].grid.block == TENSOR:
        return scale.args[0], graph.apply(Op.DIVIDE, one, scale.args[1])
    return scale, one


@lru_cache(maxsize=256)
def _factors(recipe: Recipe) -> Factors | None:
    stored: dict[Node, Node] = {field.codes: jobs.stored_codes(recipe, field) for field in recipe.fields}
    (decode,) = graph.substitute([recipe.decode], stored)
    if not _is(decode, Op.MULTIPLY):
        return None
    values, scale = _finer_first(decode)
    values, zero = values.args if _is(values, Op.SUBTRACT) else (values, None)
    data = stored_as_is(values)
    coarse = all(node.grid.block != ELEMENT for node in (scale, zero) if node)
    return Factors(data, zero, scale) if data and coarse and data.grid.block == ELEMENT else None


def _is(node: Node, op: Op) -> bool:
    return isinstance(node, Apply) and node.op is op


def _finer_first(node: Node) -> list[Node]:
    return sorted(node.args, key=block_size)
