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
    tables: tuple[Array, ...] = ()  # the indexed inputs
    of_stages: frozenset[str] = frozenset()  # the fields and the tensors that are not the final format's

    @property
    def received(self) -> Node:
        """The `x` of the final format, before it pads."""
        return self.yields[-1] if self.yields else self.x

    @property
    def by_row(self) -> list[Stored]:
        """The final format's tensors that hold codes of single rows. Writing a row changes only these."""
        own = (tensor for tensor in self.tensors if tensor.name not in self.of_stages)
        return [tensor for tensor in own if any(plane.grid.block.rows == 1 for plane in tensor.planes)]
