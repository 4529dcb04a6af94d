"""What transformers and vLLM need of a compressed-tensors checkpoint, and what each of them cannot read.

The rules for transformers are those of its release 5.27, with compressed-tensors 0.21.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from qdsl.checkpoints import architectures, layers, vllm
from qdsl.checkpoints.inventory import Inventory
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.outputs import Outputs, cut_by_hosts, is_split
from qdsl.checkpoints.routes import transforms_of
from qdsl.checkpoints.schemes import Scheme
from qdsl.checkpoints.sources import SourceModel

TRANSFORMERS, VLLM = "transformers", "vLLM"


def readable(source: SourceModel, inventory: Inventory, scheme: Scheme) -> tuple[list[Layer], list[str]]:
    """The layers that the hosts read quantized, and why the others must stay plain."""
    in_vllm, unquantized = vllm.has_architecture(source, inventory), vllm.unquantized(source, inventory)
    others = [each for each in inventory.layers if each not in unquantized]
    as_stored = cut_by_hosts(source, inventory, others) if scheme.is_by_rows else set()

    def obstacle(layer: Layer) -> str | None:
        if layer in unquantized:
            return "vLLM does not quantize some layers of this architecture"
        if layer.key in inventory.parts or is_split(inventory, layer) or layer in as_stored:
            return None
        if layer.is_stack:
            return "transformers reads experts that are stored as one tensor only if they are plain"
        if layer.transposed:
            return "this model stores its weights transposed"
        if in_vllm and inventory.stored_key(layer) is None:
            return "transformers cuts or joins some weights on loading, and vLLM takes them as they are"
        return None

    obstacles = {layer: obstacle(layer) for layer in inventory.layers}
    reasons = sorted({why for why in obstacles.values() if why})
    return [layer for layer, why in obstacles.items() if not why], reasons


def objections(
    source: SourceModel, inventory: Inventory, chosen: Sequence[Layer], outputs: Outputs, scheme: Scheme
) -> dict[str, str]:
    """For each host that has the model and would refuse or misread the checkpoint, the reason."""
    found = {TRANSFORMERS: _of_transformers(source, inventory, chosen, outputs, scheme)}
    if vllm.has_architecture(source, inventory):
        by_design = vllm.unquantized(source, inventory)
        plain = [layer for layer in _left_plain(inventory, chosen) if layer not in by_design]
        found[VLLM] = vllm.objections(source, chosen, plain, outputs, scheme)
    return {host: reason for host, reasons in found.items() if (reason := next(reasons, None))}


def objections_to_own_kind(source: SourceModel, outputs: Outputs) -> dict[str, str]:
    """The hosts' objections to qdsl's own kind. vLLM takes weights only under the source's keys."""
    moved = [each.name for each in outputs.tensors if each.layer and each.key not in source.tensors]
    return {VLLM: f"{layers.some(moved)} are cut from weights that it takes whole"} if moved else {}


def decodes_on_loading(inventory: Inventory, chosen: Sequence[Layer], scheme: Scheme) -> bool:
    """Whether transformers must be told to decode the weights as it loads them, and not at the first call."""
    if (model := inventory.model) and model.config.is_encoder_decoder:  # `generate` calls the encoder alone
        is_cut = any(inventory.stored_key(layer) is None for layer in chosen if not layer.is_stack)
        if not (is_cut or _cuts(inventory)):
            return True
    return _needs_dense_model(inventory, chosen, scheme)


def ignored(
    source: SourceModel, inventory: Inventory, chosen: Sequence[Layer], outputs: Outputs
) -> list[str]:
    """The `ignore` of the configuration: every layer that stays plain, by each name that a host gives it."""
    plain = {each.key: each.make(source.tensors.__getitem__) for each in outputs.tensors if not each.layer}
    names, stacks = {"lm_head", *layers.matrices(plain)}, [key for key in plain if plain[key].dim() == 3]
    if model := inventory.model:
        taken, trunk = {layer.module for layer in chosen}, f"{model.base_model_prefix}."
        linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
        for name in linears - taken:  # the same folder opens with and without a head
            names |= {name, name.removeprefix(trunk) if model.base_model is not model else trunk + name}
        stacks += [layer.key for layer in _left_plain(inventory, chosen) if layer.is_stack]
    # vLLM asks after each stack as `experts.0.up_proj` and the like, below a prefix of its own.
    for module in {key.rpartition(".")[0] for key in stacks} - {layer.module for layer in chosen}:
        if found := re.search(r"\w+\.\d+\..*experts$", module):
            names |= {module, rf"re:(.*\.)?{re.escape(found[0])}(\.|$)"}
    if all(layers.IN_A_BLOCK.search(layer.name) for layer in chosen):
        names.add(r"re:(?!(.*\.)?\d+\.)")  # all outside the blocks, such as the head of another task
    return sorted(names)


def _of_transformers(
    source: SourceModel, inventory: Inventory, chosen: Sequence[Layer], outputs: Outputs, scheme: Scheme
) -> Iterator[str]:
    if inventory.model is None:
        experts = [each for each in outputs.fused if layers.EXPERT.search(each.key)]
    else:
        experts = [each for each in outputs.fused if each.layer and each.layer.key in inventory.parts]
    if not all(scheme.joins_experts(each.make(source.tensors.__getitem__).shape) for each in experts):
        yield f"it loses the scales of {scheme.title} experts when it joins them"
    # It takes each `weight` that it joins or cuts for a quantized one, which only joining FP8 forgives.
    taken, copied = {layer.key for layer in chosen}, {each.key for each in outputs.tensors if not each.layer}
    for key, route in inventory.routes.items() if not scheme.is_fp8 else ():
        if key not in taken and _takes_weights(route.converter) and route.keys[0] in copied:
            yield f"it cannot assemble the plain '{key}' in a {scheme.title} checkpoint"
    is_dense = bool(inventory.model) and _needs_dense_model(inventory, chosen, scheme)
    if is_dense and not _can_build_dense_model():
        yield f"this release of it cannot run this model in {scheme.title}, and a later one can"
    for target in _cuts(inventory):
        if is_dense or not any(re.search(f"{target}$", key) for key in taken):
            yield f"it fails on this architecture unless its '{target}' stays quantized"


def _needs_dense_model(inventory: Inventory, chosen: Sequence[Layer], scheme: Scheme) -> bool:
    """Whether stored layers would break the model, by a wrong dtype or with no `weight` to initialize."""
    model, linears = inventory.model, [layer.module for layer in chosen if not layer.is_stack]
    if scheme.is_fp4 and (model.dtype if model else chosen[0].dtype) != torch.bfloat16:
        return True
    if model is None:
        return False
    return (
        model.config.model_type in architectures.RECAST_BUFFERS
        or architectures.widens(model, (f"{name}.weight_scale" for name in linears))
        or (scheme.is_packed and architectures.initializes_weights(model, linears))
    )


def _can_build_dense_model() -> bool:
    """Whether the installed transformers decodes a weight as it reads it. Release 5.17 does not."""
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

    return hasattr(CompressedTensorsHfQuantizer, "get_load_operations")


def _cuts(inventory: Inventory) -> list[str]:
    """The first part of each `weight` that transformers would cut, whether or not this model has it."""
    converters = filter(_takes_weights, transforms_of(inventory.model) if inventory.model else ())
    return [each.target_patterns[0] for each in converters if len(each.target_patterns) > 1]


def _takes_weights(transform: Any) -> bool:
    return hasattr(transform, "operations") and all(
        each.endswith(".weight") for each in transform.source_patterns
    )


def _left_plain(inventory: Inventory, chosen: Sequence[Layer]) -> list[Layer]:
    taken = set(chosen)
    return [layer for layer in (*inventory.layers, *inventory.skipped) if layer not in taken]
