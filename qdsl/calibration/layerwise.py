"""One pass of a model over its calibration text, which quantizes each layer as the text reaches it.

A layer is calibrated on the inputs that it will really get: those of the quantized layers before it.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.calibration import lockstep
from qdsl.calibration.layers import LayerCalibrator
from qdsl.calibration.streaming import Streaming
from qdsl.checkpoints import architectures
from qdsl.checkpoints.conversion import Progress
from qdsl.checkpoints.layers import Layer
from qdsl.model.grids import ceil_div
from qdsl.nn.experts import Experts

# The tokens of one forward pass, unless there would then be more passes than this. Each has a thread.
BATCH_TOKENS, MOST_BATCHES = 8192, 64

# The parts of each layer's quantized weight.
Results = MutableMapping[Layer, list[Quantized]]


@torch.no_grad()
def calibrate_layers(
    model: Module,
    formats: Mapping[Layer, Format],
    windows: Sequence[Tensor],
    results: Results,
    *,
    parts: Mapping[str, int] | None = None,
    device: torch.device | None = None,
    checked: bool = True,
    progress: Progress = lambda *_: None,
) -> list[Layer]:
    """Adds to `results` the layers that it lacks, and leaves the model as it was.

    Returns the layers that the text never reached, which are rounded to nearest. `parts` and `checked` are
    as for `quantize_layers`. The work is done on `device`, or else where each weight is.
    """
    weights = {layer: layer.oriented(model.get_parameter(layer.key).data) for layer in formats}
    calibrator, left = LayerCalibrator(formats, weights, parts or {}, device, checked), dict(formats)

    def finish(layer: Layer, inputs: Sequence[Sequence[Tensor]]) -> None:
        del left[layer]
        if layer not in results:
            results[layer] = [part.to("cpu") for part in calibrator.quantize(layer, inputs)]
        progress("calibrating", len(formats) - len(left), len(formats))

    with Streaming(model, device) as streaming, ExitStack() as stack:
        ranks = _add_stops(stack, model, streaming.blocks, left)
        passes = [partial(_forward, model, batch) for batch in _batches(windows)]
        for place, inputs in stack.enter_context(closing(lockstep.meetings(passes, ranks.__getitem__))):
            if not isinstance(place, Layer):
                streaming.visit(place)
                continue
            finish(place, inputs)
            weight = model.get_parameter(place.key)
            decoded = [part.to(weight.device).dequantize(weight.dtype) for part in results[place]]
            weight.data = place.oriented(torch.cat(decoded, -2)).contiguous()
            inputs.clear()  # or they would stay in memory until the next layer's are there too
            if not left:
                break
    unreached = list(left)
    for layer in unreached:
        finish(layer, [])
    return unreached


def _batches(windows: Sequence[Tensor]) -> Iterator[Tensor]:
    for shape in dict.fromkeys(window.shape for window in windows):
        alike = torch.stack([window for window in windows if window.shape == shape])
        yield from alike.split(max(BATCH_TOKENS // shape[0], ceil_div(len(alike), MOST_BATCHES)))


def _forward(model: Any, batch: Tensor) -> None:
    if not architectures.is_known(model) or batch.is_floating_point():
        model(batch.to(next(model.parameters()).device))
        return
    ids = batch.to(model.get_input_embeddings().weight.device)
    model(ids, use_cache=False, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def _add_stops(
    stack: ExitStack, model: Module, blocks: list[Module], left: Mapping[Layer, Format]
) -> dict[Module | Layer, int]:
    """Has the passes wait before each block, and before each layer that is left. Returns their order."""

    def before_linear(layer: Layer, _: Module, args: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        if layer in left:
            lockstep.wait_at(layer, [(*args, *named.values())[0].flatten(0, -2)])

    def before_head(*_: object) -> None:
        raise lockstep.Cancelled

    for block in blocks:
        stack.enter_context(block.register_forward_pre_hook(lambda module, _: lockstep.wait_at(module)))
    for head in architectures.heads(model):
        stack.enter_context(head.register_forward_pre_hook(before_head))
    for layer in left:
        module = model.get_submodule(layer.module)
        if not layer.is_stack:
            stack.enter_context(
                module.register_forward_pre_hook(partial(before_linear, layer), with_kwargs=True)
            )
        elif not isinstance(getattr(module.forward, "__self__", None), _WaitingExperts):
            stack.callback(_restore_forward, module, vars(module).get("forward"))
            module.forward = _WaitingExperts(module, layer.module, left).forward
    ranks: dict[Any, int] = {module: 2 * number for number, module in enumerate(model.modules())}
    return ranks | {layer: ranks[model.get_submodule(layer.module)] + 1 for layer in left}


def _restore_forward(module: Module, forward: object) -> None:
    del module.forward
    if forward:
        vars(module)["forward"] = forward


class _WaitingExperts(Experts):
    """Computes what a module of experts does, and waits with each expert's rows before a projection."""

    def __init__(self, host: Module, name: str, left: Mapping[Layer, Format]) -> None:
        super().__init__(host, {}, {})
        self._left, self._layers = left, {each.attribute: each for each in left if each.module == name}

    def _project(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        if (layer := self._layers.get(name)) in self._left:
            lockstep.wait_at(layer, rows.tensor_split(offsets.tolist())[:-1])
        return super()._project(name, rows, offsets)
