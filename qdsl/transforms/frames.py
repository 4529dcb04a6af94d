"""A recipe's stored tensors, as seen from a caller whose `x` has another shape."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from qdsl.model import graph
from qdsl.model.graph import Encode
from qdsl.model.grids import Frame, Grid
from qdsl.model.recipe import Recipe


def reframed(recipe: Recipe, move: Callable[[Frame], Frame]) -> Recipe:
    """The recipe with every frame moved. It serves to read stored tensors, and no longer to quantize."""

    def moved(grid: Grid) -> Grid:
        return Grid(move(grid.frame), grid.block)

    roots = [recipe.decode, *(field.codes for field in recipe.fields)]
    decode, *codes = graph.rebuild(roots, lambda _, node: replace(node, grid=moved(node.grid)))
    fields = (replace(f, codes=cast(Encode, c)) for f, c in zip(recipe.fields, codes, strict=True))
    tensors = (
        replace(tensor, planes=tuple(replace(plane, grid=moved(plane.grid)) for plane in tensor.planes))
        for tensor in recipe.tensors
    )
    return replace(
        recipe, fields=tuple(fields), tensors=tuple(tensors), decode=decode, frame=move(recipe.frame)
    )
