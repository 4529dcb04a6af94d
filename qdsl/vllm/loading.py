"""Quantized weights through vLLM's own loaders.

Each model's `load_weights` renames, transposes and permutes in its own way, and each layer's loader then cuts
out its rank's share. All that runs as it is, on stand-ins: one for the checkpoint's weight, and one for the
layer's. What it would have copied from the first to the second is then done to the codes.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.config import get_current_vllm_config

from qdsl.api.quantized import Quantized
from qdsl.checkpoints.own_kind import Settings
from qdsl.checkpoints.standins import StandIn, Weight, name_of
from qdsl.checkpoints.weights import quantize_layer
from qdsl.errors import QdslError

# What vLLM may do to a parameter before it loads it, or in place of that.
_INITIALIZERS = "uniform_", "normal_", "zero_", "fill_"
_DUMMY_DEVIATION = 0.02

# While a model is built: its configuration, that as it is parsed, and the handle of the hook.
_watched: list[tuple[Mapping[str, Any], Settings, Any]] = []


def watch(config: Mapping[str, Any]) -> Settings:
    """Has the model that is being built pass the checkpoint through `Settings.stand_ins`.

    vLLM shows a quantization its layers but never their model, so torch's hook for new submodules finds it.
    """
    if not _watched or _watched[0][0] is not config:
        _stop_watching()
        settings = Settings.parse(config)
        _watched.append(
            (config, settings, register_module_module_registration_hook(partial(_adapt, settings)))
        )
    return _watched[0][1]


def _stop_watching() -> None:
    while _watched:
        _watched.pop()[2].remove()


def _adapt(settings: Settings, parent: Any, *_: Any) -> None:
    if hasattr(type(parent), "load_weights") and "load_weights" not in vars(parent):
        parent.load_weights = partial(_load_weights, settings, parent)


def _load_weights(
    settings: Settings, model: Any, weights: Iterable[tuple[str, Tensor]], **options: Any
) -> Any:
    _stop_watching()
    return type(model).load_weights(model, settings.stand_ins(weights), **options)


class Slot:
    """The place of a layer's weight, as far as this rank holds it: [outputs, inputs], or a stack of such."""

    def __init__(
        self, layer: Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, label: str
    ) -> None:
        self.layer, self.name, self.label = layer, name, label
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, torch.empty(0).device
        self._load_config = get_current_vllm_config().load_config
        self._pieces: list[Tensor] = []  # of rows
        self._rows = np.full(self.shape[:-1].numel(), -1)  # the place of each row among the pieces'
        self._count = 0
        self._parts: list[Weight] | None = None
        placeholder = _Placeholder.of(self)
        self._first_matrix = min(placeholder.matrices)
        layer.register_parameter(name, Parameter(placeholder, requires_grad=False))

    def write(self, target: Any, values: Tensor) -> None:
        """Notes that some rows get these values. Once all have theirs, the checkpoint's are let go."""
        matrices, rows = target.row_numbers()
        width = self.shape[-1]
        if target.shape != values.shape or target.shape[-1] != width or target.is_transposed or self._parts:
            raise QdslError(
                f"{self.label} takes whole rows of {width}, once, and is given {list(values.shape)}"
            )
        places = (matrices - self._first_matrix) * self.shape[-2] + rows
        self._rows[places.ravel()] = self._count + np.arange(places.size)
        self._count += places.size
        self._pieces.append(
            (values if isinstance(values, StandIn) else StandIn.of(values)).reshape(-1, width)
        )
        if self._count >= len(self._rows) and self._rows.min() >= 0:
            whole: Any = torch.cat(self._pieces)[torch.from_numpy(self._rows)].view(self.shape)
            try:
                parts = whole.parts(self.device)
            except QdslError as error:
                raise QdslError(
                    f"{self.label} cannot have its share of the weight: {error}. Serve it on fewer ranks, "
                    "or convert the model with smaller blocks, or with --skip for this layer"
                ) from None
            self._pieces, self._parts = [], [self._own(part) for part in parts]

    def take(self, settings: Settings) -> list[Weight]:
        """The weight as runs of rows. The layer no longer has its parameter."""
        _stop_watching()
        delattr(self.layer, self.name)
        parts, self._parts = self._parts, None
        if parts is None and self._load_config.load_format == "dummy":
            noise = torch.randn(self.shape, dtype=self.dtype, device=self.device) * _DUMMY_DEVIATION
            return [quantize_layer(settings.formats[0], noise, None)]
        if parts is None:
            raise QdslError(f"the checkpoint lacks the weight of {self.label}, or a part of it")
        return parts

    def _own(self, part: Weight) -> Weight:
        """A part in memory of its own. On the CPU a whole weight would still be a view of its file."""
        part = part if isinstance(part, Quantized) else part.to(self.dtype)
        return part.clone() if self.device.type == "cpu" else part


class _Placeholder(StandIn):
    """The parameter of a slot, or a view of it. It has no memory, and tells the slot what is copied to it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, target = name_of(function), args[0] if args else None
        if not isinstance(target, _Placeholder) or name not in ("copy_", "__setitem__", *_INITIALIZERS):
            return super().__torch_function__(function, types, args, kwargs)
        if name not in _INITIALIZERS:
            view, values = (target, args[1]) if name == "copy_" else (target[args[1]], args[2])
            target.slot().write(view, values)
        return target

    def slot(self) -> Slot:
        return next(iter(self.matrices.values())).whole  # type: ignore[no-any-return]

    def decode(self) -> Tensor:
        raise QdslError(
            f"the model computes with the weight of {self.slot().label} while it loads; --skip that layer"
        )
