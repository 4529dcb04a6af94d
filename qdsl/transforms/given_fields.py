"""Which fields a caller may give: not one that the codes would ignore, since decoding would still use it."""

from collections.abc import Collection
from typing import cast

import numpy as np

from qdsl.errors import QdslError
from qdsl.model import graph, jobs
from qdsl.model.graph import Decode, Final, Input, Node, Op, Reduce
from qdsl.model.grids import Range
from qdsl.model.numbers import F32
from qdsl.model.recipe import Field, Recipe
from qdsl.transforms import probes
from qdsl.transforms.unrounding import carriers, downstream


def require_followed(recipe: Recipe, given: Collection[str]) -> None:
    """Refuses a given field if finer ones are still computed for the value that it would have had."""
    stored = {field.codes for field in recipe.fields}
    read = set(graph.walk([recipe.decode], lambda node: () if node in stored else node.args))
    fields = [field for field in recipe.fields if field.codes in read and not field.must_be_given]
    for field in (field for field in fields if field.name in given):
        block = field.codes.grid.block
        finer = [
            other
            for other in fields
            if other.name not in given
            and other.codes.grid.block.coarsest(block) == block != other.codes.grid.block
            and not _in_other_ranges(field, other)
            and _measures_x(recipe, other)
        ]
        if finer and not _moves(recipe, given, field, finer):
            raise QdslError(
                f"'{field.name}' cannot be given to {recipe.name}: '{finer[-1].name}' is computed without "
                f"it, and would decode to other values. Compute it from '{field.name}', or give it too"
            )


def _in_other_ranges(*fields: Field) -> bool:
    steps = (step for field in fields for step in field.codes.grid.frame.steps)
    return len({step for step in steps if isinstance(step, Range)}) > 1


def _measures_x(recipe: Recipe, field: Field) -> bool:
    """Whether the field holds more of `x` than its signs, which are right under any scale."""
    x, roots = recipe.received, [field.codes]
    uses_statistics = any(isinstance(node, Reduce | Final) for node in downstream([x], roots))
    return uses_statistics or field.codes in downstream([x], roots, carriers)


def _moves(recipe: Recipe, given: Collection[str], field: Field, others: list[Field]) -> bool:
    """Whether a value of the field near its own changes any code of the others."""
    computed = {each.name: each.codes for each in recipe.fields if each.name in given}
    roots = jobs.with_given([other.codes for other in others], recipe, dict.fromkeys(computed, F32))
    inputs = {node.name: node for node in graph.walk(roots) if isinstance(node, Input)}
    if f"{field.name}.given" not in inputs:
        return False

    def codes(op: Op, amount: float) -> list[probes.Values]:
        values: dict[str, Node] = {name: Decode(own.grid, (own,), own.type) for name, own in computed.items()}
        values[field.name] = graph.apply(op, values[field.name], graph.constant(field.codes.grid, amount))
        filled = {inputs[key]: value for name, value in values.items() if (key := f"{name}.given") in inputs}
        nodes = graph.substitute(roots, cast(dict[Node, Node], filled))
        return probes.sample(nodes, probes.width_for(nodes))

    before = codes(Op.ADD, 0)
    changes = (Op.MULTIPLY, 2), (Op.MULTIPLY, 0.5), (Op.ADD, 1), (Op.SUBTRACT, 1)
    return any(not all(map(np.array_equal, before, codes(*change))) for change in changes)
