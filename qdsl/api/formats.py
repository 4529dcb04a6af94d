"""Formats as users hold them. Nothing here imports torch until a method is given a tensor."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qdsl import api, lang
from qdsl.codegen.targets import find_target
from qdsl.errors import QdslError
from qdsl.model.graph import Encode, walk
from qdsl.model.numbers import BF16, Mode

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import torch
    from torch import Tensor

    import qdsl.api.quantizing  # noqa: F401
    from qdsl.api.quantized import Quantized

    Out = Quantized | Mapping[str, Tensor] | None


class Format:
    """A quantization format. Two are equal when their definitions export the same text."""

    def __init__(self, definition: lang.Definition) -> None:
        if not isinstance(definition, lang.Definition):
            raise QdslError("a Format is made by qdsl.load or qdsl.parse")
        self.definition = definition
        self.name = definition.name
        # torch.compile traces the methods below, so all that they need to know is kept as plain data.
        recipe = definition.recipe(BF16)
        # On one line, since the ops carry it and Inductor copies their arguments into comments.
        self._text = " ".join(definition.export().splitlines())
        self._tensors = tuple(tensor.name for tensor in recipe.tensors)
        self._of_stages = tuple(name for name in self._tensors if name in recipe.of_stages)
        self._by_row = tuple(tensor.name for tensor in recipe.by_row)
        self._arrays = tuple(array.name for array in recipe.arrays)
        self._parts = recipe.frame.parts
        self._buffers = {
            **{field.name: f"{field.name}.given" for field in recipe.fields},
            **{node.name: node.name for node in recipe.inputs},
            **{table.name: table.name for table in recipe.tables},
            **{name: name for name in self._arrays},
        }
        nodes = walk(field.codes for field in recipe.fields)
        self._stochastic = any(isinstance(node, Encode) and node.mode is Mode.STOCHASTIC for node in nodes)
        self._is_plain = not (self._stochastic or self._arrays or self._of_stages) and self._parts == 1

    def __repr__(self) -> str:
        return f"Format({self.name})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._text,)

    def quantize(
        self,
        /,
        x: Tensor,
        *,
        out: Out = None,
        seed: int | Tensor | None = None,
        batched: bool = False,
        counts: Tensor | None = None,
        offsets: Tensor | None = None,
        rows: Tensor | None = None,
        backend: str | None = None,
        **given: Tensor | float | None,
    ) -> Quantized:
        """Quantize `x`, or `x[rows]`. Fields, inputs and arrays are given by name."""
        is_plain = seed is None and counts is None and offsets is None and rows is None and backend is None
        if is_plain and not (given or batched) and (q := api.quantizing.plain(self, x, out)) is not None:
            return q
        return api.quantizing.single(self, x, given, out, seed, batched, counts, offsets, backend, rows)

    def quantize_dual(
        self,
        /,
        x: Tensor,
        *,
        colwise: Format | None = None,
        out: tuple[Out, Out] | None = None,
        seed: int | Tensor | None = None,
        batched: bool = False,
        counts: Tensor | None = None,
        offsets: Tensor | None = None,
        backend: str | None = None,
        **given: Any,
    ) -> tuple[Quantized, Quantized]:
        """Quantize `x` and its transpose in one pass. A given pair holds a value for each half."""
        return api.quantizing.dual(self, x, colwise, given, out, seed, batched, counts, offsets, backend)

    def fake_quantize(self, /, x: Tensor, *, backend: str | None = None, **options: Any) -> Tensor:
        """`x` quantized and dequantized. Gradients follow the graph, and pass straight through rounding."""
        return api.quantizing.fake(self, x, backend, options)

    def wrap(
        self,
        /,
        shape: Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        batched: bool = False,
        counts: Tensor | None = None,
        offsets: Tensor | None = None,
        **stored: Tensor,
    ) -> Quantized:
        """Adopt stored tensors made elsewhere, or their bytes, as values of `shape` (bfloat16 by default)."""
        return api.quantized.wrap(self, shape, stored, dtype, batched, counts, offsets)


def require_format(role: str, value: object) -> Format:
    if not isinstance(value, Format):
        raise QdslError(f"{role} must be a Format, as qdsl.load returns, and not a {type(value).__name__}")
    return value


def load(spec: str | Path) -> Format:
    """A library format, a call or chain of them, a file, or FILE:NAME."""
    return Format(lang.load(spec))


def parse(text: str, name: str | None = None) -> Format:
    """The last format in the text of a spec, unless one is named."""
    return Format(lang.parse(text, name))


@lru_cache(maxsize=256)
def restore(text: str) -> Format:
    """The format whose definition exported `text`."""
    return Format(lang.restore(text))


def formats() -> list[str]:
    """The names in the library."""
    return lang.formats()


def fp8_type(target: str) -> str:
    """The name of the 8-bit float type that a target's matrix instructions take."""
    return find_target(target).fp8.name
