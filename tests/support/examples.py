"""The example specs, and a way to compare recipes."""

from dataclasses import replace
from pathlib import Path

from qdsl.model import graph
from qdsl.model.numbers import BF16

EXAMPLES = Path(__file__).parents[1] / "data" / "examples"
FILES = sorted(EXAMPLES.rglob("*.qdsl"))


def meaning(definition, dtype=BF16):
    """All that a recipe says, in a form that compares by value. The names of constant arrays do not count."""
    recipe = definition.recipe(dtype)
    roots = [recipe.decode, *recipe.inputs, *(field.codes for field in recipe.fields)]
    numbers = {node: number for number, node in enumerate(graph.walk(roots))}
    nodes = []
    for node in numbers:
        parts = vars(node) | {"args": [numbers[arg] for arg in node.args]}
        if isinstance(node, graph.Lookup) and node.array.values:
            parts["array"] = replace(node.array, name="")
        nodes.append((type(node), parts))
    return (
        nodes,
        [numbers[root] for root in roots],
        recipe.tensors,
        recipe.defaults,
        recipe.arrays,
        recipe.frame,
    )
