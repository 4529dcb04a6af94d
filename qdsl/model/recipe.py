"""A checked format, with its parameters and the type of `x` filled in."""

from collections.abc import Mapping
from dataclasses import dataclass

from qdsl.model.graph import Encode, Input, Node
from qdsl.model.grids import Frame
from qdsl.model.storage import Array, Stored


@dataclass(frozen=True)
class Field:
    """A stored value, read as `Decode(codes)`. Without an expression it encodes an `Input` of its name."""

    name: str
    codes: Encode
    must_be_given: bool = False


@dataclass(frozen=True, eq=False)
class Recipe:
    name: str
    x: Input
    inputs: tuple[Input, ...]
    defaults: Mapping[str, float]  # of the inputs that may be left out
    arrays: tuple[Array, ...]  # the given ones
    fields: tuple[Field, ...]
    tensors: tuple[Stored, ...]
    decode: Node  # one value an element, in the final format's frame
    frame: Frame  # of the `x` that the final format receives, before it pads
    yields: tuple[Node, ...] = ()  # of each stage, in order

    @property
    def received(self) -> Node:
        """The `x` of the final format, before it pads."""
        return self.yields[-1] if self.yields else self.x
