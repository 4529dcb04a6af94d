"""A hash of all that gives a format's bytes their meaning, whichever encoder chose them.

That is where the codes lie, how they are decoded, and what the decoded values stand for: `x`, or `x` after
stages and rotations. Layers' states store the hash, so a change to the names of the model's classes or
attributes needs a migration. A new attribute does not, while it has its default.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import lru_cache
from hashlib import sha256

from qdsl.model import graph, jobs
from qdsl.model.graph import Node
from qdsl.model.layouts import Layout
from qdsl.model.recipe import Recipe
from qdsl.transforms.quantizers import ideal
from qdsl.transforms.rotations import keeps_values
from qdsl.transforms.unrounding import unrounded


@lru_cache(maxsize=256)
def meaning(recipe: Recipe, cols: int) -> str:
    """The hash, for decoded values of `cols` columns. Formats that share it read each other's bytes."""
    cols *= recipe.frame.parts
    recipe = replace(recipe, tensors=tuple(tensor.fitted(None, cols) for tensor in recipe.tensors))
    stored: dict[Node, Node] = {field.codes: jobs.stored_codes(recipe, field) for field in recipe.fields}
    roots = graph.substitute([recipe.decode], stored)
    if not keeps_values(recipe):
        values = ideal(recipe)[-1]
        roots.append(unrounded([values])[values])
    hashes: dict[Node, str] = {}
    for node in graph.walk(roots):
        hashes[node] = _hash(_spelled(replace(node, label=""), hashes))
    return _hash(_spelled((recipe.frame, recipe.tensors, recipe.arrays, *roots), hashes))


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def _spelled(value: object, hashes: Mapping[Node, str]) -> str:
    """A value of the model as text, without the names that a spec gave to its types, layouts and axes."""
    match value:
        case Node() if value in hashes:
            return hashes[value]
        case tuple():
            return f"({','.join(_spelled(item, hashes) for item in value)})"
        case Enum():
            return str(value.value)
        case Layout():
            value = value.anonymous()
    if not is_dataclass(value):
        return repr(value)
    own = ((f.name, getattr(value, f.name), f.default) for f in fields(value) if f.compare)
    parts = (f"{name}={_spelled(part, hashes)}" for name, part, default in own if part != default)
    return f"{type(value).__name__}({','.join(parts)})"
