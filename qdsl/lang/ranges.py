"""Ranges of columns: their bounds, and the values from outside as one of them sees them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from qdsl.errors import QdslError
from qdsl.lang import limits, syntax
from qdsl.lang.diagnostics import OverLimit, Problem, Span
from qdsl.lang.lets import Lets
from qdsl.model import jobs
from qdsl.model.graph import Node, Slice
from qdsl.model.grids import COLS, WHOLE, Block, Range
from qdsl.model.recipe import Recipe


def bounds(body: Lets, declared: Sequence[syntax.Columns]) -> list[Range]:
    """The ranges, which must follow each other from 0."""
    if len(declared) > limits.RANGES:
        raise OverLimit(declared[-1].at, "there are too many ranges", f"the limit is {limits.RANGES}")
    stops = [0]
    for columns in declared:
        start, stop = body.operand(columns.start), body.operand(columns.stop)
        if (first := start.integer("a range's start", 0, limits.BLOCK_SIDE)) != stops[-1]:
            hint = "the ranges follow each other from 0"
            raise Problem(start.at, f"this range starts at {first}, and must at {stops[-1]}", hint)
        stops.append(stop.integer("a range's end", first + 1, limits.BLOCK_SIDE))
    return [Range(start, stop, stops[-1]) for start, stop in pairwise(stops)]


@contextmanager
def inside(body: Lets, columns: Range, parameters: set[str]) -> Iterator[None]:
    """Narrows `x` and the values so far to a range. The names that it defines are out of scope after it."""
    nodes, scope = body.nodes, body.scope
    frame, outer = nodes.frame, dict(scope.values)
    nodes.frame = frame.then(columns)
    for name, value in outer.items():
        if isinstance(value, Node) and name not in parameters:
            block = Block(*(side if side == WHOLE else 1 for side in value.grid.block))
            scope.values[name] = nodes.share(Slice(nodes.grid(block), (value,)))
    try:
        yield
    finally:
        scope.hide(scope.values.keys() - outer)
        scope.values.update(outer)
        nodes.frame = frame


def check_width(recipe: Recipe, at: Span) -> None:
    """Refuses a format whose ranges or records fix a width that something else in it cannot take."""
    job = jobs.quantize(recipe, {field.name: None for field in recipe.fields if field.must_be_given})
    try:
        job.check_shape(0, job.fixed_shape[COLS] or 0)
    except QdslError as error:
        raise Problem(
            at, f"no width suits '{recipe.name}': {error}", "change the ranges or the record to suit it"
        ) from None
