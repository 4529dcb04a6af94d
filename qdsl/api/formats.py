"""Formats as users hold them. Nothing here imports torch until a method is given a tensor."""

from __future__ import annotations

import sys
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qdsl import lang
from qdsl.codegen.targets import find_target
from qdsl.errors import QdslError
from qdsl.model.graph import Reduction
from qdsl.model.grids import Split
from qdsl.model.numbers import BF16

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    import torch
    from torch import Tensor

    from qdsl.api.quantized import Quantized
    from qdsl.api.replays import Table

    Out = Quantized | Mapping[str, Tensor] | None

# For an `x` that is no tensor, one of a new size, and one of a symbolic size.
_NO_REPLAYS = AttributeError, KeyError, TypeError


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
        self._arrays = tuple(array.name for array in recipe.arrays)
        self._parts = prod(step.parts for step in recipe.frame.steps if isinstance(step, Split))
        self._buffers = {
            **{field.name: f"{field.name}.given" for field in recipe.fields},
            **{node.name: node.name for node in recipe.inputs},
            **{name: name for name in self._arrays},
        }
        self._singles: Table = {}
        self._duals: Table = {}
        self._dequantizations: Table = {}
        self._skips_replays = _compiling_test()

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
        backend: str | None = None,
        **given: Tensor | float | None,
    ) -> Quantized:
        """Quantize `x`. Fields, inputs and arrays are given by name."""
        if not self._skips_replays():
            try:
                replays = self._singles[x.numel()]
            except _NO_REPLAYS:
                replays = ()
            for replay in replays:
                if (q := replay(x, given, out, seed, batched, counts, offsets, backend)) is not None:
                    return q  # type: ignore[no-any-return]
        import qdsl.api.quantizing as quantizing

        arguments = x, given, out, seed, batched, counts, offsets, backend
        return quantizing.recorded(quantizing.single, self, "_singles", arguments)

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
        arguments = x, colwise, given, out, seed, batched, counts, offsets, backend
        if not self._skips_replays():
            try:
                replays = self._duals[x.numel()]
            except _NO_REPLAYS:
                replays = ()
            for replay in replays:
                if (pair := replay(*arguments)) is not None:
                    return pair  # type: ignore[no-any-return]
        import qdsl.api.quantizing as quantizing

        return quantizing.recorded(quantizing.dual, self, "_duals", arguments)

    def fake_quantize(self, /, x: Tensor, *, backend: str | None = None, **options: Any) -> Tensor:
        """`x` quantized and dequantized. The gradient passes straight through."""
        import qdsl.api.quantizing as quantizing

        return quantizing.fake(self, x, backend, options)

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
        import qdsl.api.quantized as quantized

        return quantized.wrap(self, shape, stored, dtype, batched, counts, offsets)


def _compiling_test() -> Callable[[], bool]:
    """Whether torch.compile is tracing. With no torch to ask, it says yes until a first call replaces it."""
    torch = sys.modules.get("torch")
    return torch.compiler.is_dynamo_compiling if torch else lambda: True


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


@cache
def down_columns(kind: Reduction) -> Format:
    """The format whose field `value` reduces each column. It joins shards' partial results, a row each."""
    return parse(f"format {kind}_of_shards {{ value: f32 per column = {kind}(x) decode = value }}")


def formats() -> list[str]:
    """The names in the library."""
    return lang.formats()


def fp8_type(target: str) -> str:
    """The name of the 8-bit float type that a target's matrix instructions take."""
    return find_target(target).fp8.name
