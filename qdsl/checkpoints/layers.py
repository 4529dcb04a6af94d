"""Which of a model's weights are quantized. `convert`, `eval`, `swap` and `load` all ask here."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.nn import Module

from qdsl.api.formats import Format
from qdsl.checkpoints import architectures, modules
from qdsl.errors import QdslError

NAMES_SHOWN = 3

# The other keys by which a glob may name a layer, by its own.
Aliases = Mapping[str, Sequence[str]]

IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
EXPERT = re.compile(r"\.experts\.\d+\.")
# Output heads, also of draft layers, and routers, whose small errors change which expert runs.
_HEAD_OR_ROUTER = re.compile(r"lm_head|(^|[._])heads?(\.\d+)*$|router")
_GATE = re.compile(r"(^|[._])gate$")
_TABLE = re.compile(r"embed|relative_attention_bias")

# The siblings that engines multiply as one matrix. The first of each row is the first of that matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("query_proj", "key_proj", "value_proj"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
)
_PLACES = {name: (row, place) for row, names in enumerate(_FUSED) for place, name in enumerate(names)}


@dataclass(frozen=True)
class Layer:
    """A weight to quantize: the matrix of a linear layer, or one projection of a stack of experts."""

    key: str  # in the state dict
    shape: torch.Size  # [outputs, inputs] or [experts, outputs, inputs]
    dtype: torch.dtype
    transposed: bool = False  # the model holds it as [inputs, outputs]

    @staticmethod
    def of(key: str, weight: Tensor, transposed: bool) -> "Layer":
        return Layer(key, (weight.mT if transposed else weight).shape, weight.dtype, transposed)

    @property
    def name(self) -> str:
        return self.key.removesuffix(".weight")

    @property
    def module(self) -> str:
        return self.key.rpartition(".")[0]

    @property
    def attribute(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    def oriented(self, weight: Tensor) -> Tensor:
        """The model's tensor as [outputs, inputs], or the reverse."""
        return weight.mT if self.transposed else weight


def choose_layers(model: Module | Mapping[str, Tensor], skip: Sequence[str] = ()) -> list[str]:
    """The names of the layers that are quantized. A state dict is judged by its names alone."""
    layers = of_model(model) if isinstance(model, Module) else by_names(model)
    tensors = model.state_dict() if isinstance(model, Module) else model
    return [layer.name for layer in require_some(skipping(layers, skip, tensors))]


def replaceable(model: Module) -> list[Layer]:
    """The weights that the model could hold quantized, whether or not it should."""
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    must_stay = architectures.dense_keys(model)
    layers = []
    for name, module in model.named_modules():
        for attribute, transposed in modules.weights_of(module).items() if name else ():
            key, weight = f"{name}.{attribute}", module.get_parameter(attribute)
            if owners[id(weight)] == 1 and key not in must_stay:  # and so is not tied
                layers.append(Layer.of(key, weight, transposed))
    return layers


def of_model(model: Module) -> list[Layer]:
    """The projections in numbered blocks, or all in a model without any, less heads, routers and adapters."""
    kept = {router for block in model.modules() for router in modules.routers(block)}
    kept |= {part for head in architectures.heads(model) for part in head.modules()}
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    layers = replaceable(model)
    has_blocks = any(IN_A_BLOCK.search(name) for name in (*linears, *(layer.name for layer in layers)))

    def is_projection(layer: Layer) -> bool:
        is_gate = _GATE.search(layer.name) and layer.shape[-2] < layer.shape[-1]  # and not that of a GLU
        return bool(IN_A_BLOCK.search(layer.name)) and not is_gate and not _HEAD_OR_ROUTER.search(layer.name)

    return [
        layer
        for layer in layers
        if model.get_submodule(layer.module) not in kept
        and not modules.ADAPTER.search(layer.name)
        and (is_projection(layer) or not has_blocks)
    ]


def by_names(tensors: Mapping[str, Tensor], transposed: bool = False) -> list[Layer]:
    """The matrices in numbered blocks, less those named like tables, heads, routers and adapters."""
    return [
        Layer.of(f"{name}.weight", weight, transposed)
        for name, weight in matrices(tensors).items()
        if IN_A_BLOCK.search(name)
        and not any(kept.search(name) for kept in (_TABLE, _HEAD_OR_ROUTER, _GATE, modules.ADAPTER))
    ]


def matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The two-dimensional float weights of a state dict, by their layers' names."""
    return {
        key.removesuffix(".weight"): tensor
        for key, tensor in tensors.items()
        if key.endswith(".weight") and tensor.dim() == 2 and tensor.is_floating_point()
    }


def skipping(
    layers: Sequence[Layer], skip: Sequence[str], keys: Iterable[str], aliases: Aliases | None = None
) -> list[Layer]:
    """The layers that no glob of `skip` names, by their own keys or by their `aliases`.

    A glob that names none of all the model's `keys` is a slip, and is refused.
    """
    keys, left = list(keys), list(layers)
    for glob in [skip] if isinstance(skip, str) else skip:
        if not _names_any(glob, keys):
            raise QdslError(
                f"no layer matches '{glob}'; the layers are {some([each.name for each in layers])}"
            )
        left = [layer for layer in left if not _names(glob, layer, aliases)]
    return left


def by_format(
    layers: Sequence[Layer], format: Format, globs: Mapping[str, Format], aliases: Aliases | None = None
) -> dict[Format, list[Layer]]:
    """The layers of each format. A layer has that of the last glob that names it, or else `format`."""
    formats = dict.fromkeys(layers, format)
    for glob, other in globs.items():
        if not (named := [layer for layer in layers if _names(glob, layer, aliases)]):
            names = some([layer.name for layer in layers])
            raise QdslError(f"'{glob}' matches none of the layers that are quantized, which are {names}")
        formats |= dict.fromkeys(named, other)
    groups: dict[Format, list[Layer]] = {each: [] for each in (format, *globs.values())}
    for layer, own in formats.items():
        groups[own].append(layer)
    return {each: group for each, group in groups.items() if group}


def require_some(layers: list[Layer]) -> list[Layer]:
    if not layers:
        raise QdslError("there is no layer to quantize: no bf16, f16 or f32 projection of a block is left")
    return layers


def fused(layers: Iterable[Layer]) -> list[list[Layer]]:
    """The layers in the groups that engines fuse, each in their order. Most are alone in theirs."""
    groups: dict[object, dict[int, Layer]] = defaultdict(dict)
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        row, place = (last, 0) if layer.is_stack else _PLACES.get(last, (last, 0))
        groups[parent, row, layer.shape[-1]][place] = layer
    return [[group[place] for place in sorted(group)] for group in groups.values()]


def census(counts: Mapping[Format, int]) -> str:
    """What `convert` says of the number of layers in each format."""
    (first, count), *others = counts.items()
    return ", ".join([f"{count} layers in {first.name}", *(f"{n} in {each.name}" for each, n in others)])


def share(layers: Iterable[Layer], parameters: int) -> str:
    return f"{sum(layer.shape.numel() for layer in layers) / parameters:.0%} of the parameters quantized"


def some(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _names(glob: str, layer: Layer, aliases: Aliases | None) -> bool:
    return _names_any(glob, [layer.key, *(aliases or {}).get(layer.key, ())])


def _names_any(glob: str, keys: Iterable[str]) -> bool:
    names = (name for key in keys for name in (key.rpartition(".")[0], key.removesuffix(".weight")))
    return any(fnmatchcase(name, glob) for name in names)
