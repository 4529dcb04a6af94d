"""A format with its fields in the layouts that the generated GEMM reads fastest."""

from qdsl import lang
from qdsl.codegen.gemm.layouts import fastest_layouts
from qdsl.codegen.targets import Target
from qdsl.model.numbers import BF16

_SUFFIX = "_prepacked"


def prepacked(definition: lang.Definition, target: Target) -> lang.Definition:
    """The derived format, or the format itself if nothing would change."""
    recipe = definition.recipe(BF16)
    if (layouts := fastest_layouts(recipe, target)) is None:
        return definition
    derived = lang.restore(definition.relaid(layouts, _SUFFIX))
    return definition if derived.recipe(BF16).tensors == recipe.tensors else derived
