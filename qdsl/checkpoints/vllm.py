"""What vLLM 0.33 reads of a compressed-tensors checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files

from torch import Tensor

from qdsl.api.quantized import Quantized
from qdsl.checkpoints import layers
from qdsl.checkpoints.inventory import Inventory
from qdsl.checkpoints.layers import EXPERT, Layer, some
from qdsl.checkpoints.outputs import Outputs
from qdsl.checkpoints.schemes import Scheme
from qdsl.checkpoints.sources import Reader, SourceModel

# It runs a model with one of these endings through the class that it has with another.
_TASK = re.compile(r"(For(CausalLM|ConditionalGeneration|\w+Classification)|(Chat|LMHead|Embedding)?Model)$")
# It never quantizes these layers of sparse attention's indexer, in any architecture.
_INDEXER = re.compile(r"indexer\.(wk|weights_proj)$")
# It quantizes the MLP of a SigLIP tower only if both of its sizes are multiples of this.
_TOWER_MLP, _TOWER_MULTIPLE = re.compile(r"vis(ion|ual).*\.mlp\.fc[12]$"), 64
_OUTER = "weight_global_scale"


def has_architecture(source: SourceModel, inventory: Inventory) -> bool:
    return _plain_pattern(source, inventory) is not None


def unquantized(source: SourceModel, inventory: Inventory) -> set[Layer]:
    """The layers that it builds plain, whatever the configuration says."""
    if (pattern := _plain_pattern(source, inventory)) is None:
        return set()
    return {
        layer
        for layer in inventory.layers
        if (pattern and re.search(pattern, layer.name))
        or _INDEXER.search(layer.name)
        or (_TOWER_MLP.search(layer.name) and any(size % _TOWER_MULTIPLE for size in layer.shape))
    }


def objections(
    source: SourceModel, chosen: Sequence[Layer], plain: Sequence[Layer], outputs: Outputs, scheme: Scheme
) -> Iterator[str]:
    """Why it would refuse a checkpoint in which `chosen` are in the scheme."""
    block = scheme.block
    units: dict[object, list[Layer]] = defaultdict(list)
    for group in layers.fused([*chosen, *plain]):
        # All the projections of a block's experts are one layer to it.
        units[group[0].module if group[0].is_stack else EXPERT.split(group[0].name)[0]] += group
    is_plain = set(plain)
    for unit in units.values():
        if 0 < len(skipped := [layer.name for layer in unit if layer in is_plain]) < len(unit):
            yield f"it runs {some(skipped)} as one with layers that are quantized"
    with Reader(source) as reader:
        for fused in dict.fromkeys(outputs.fused.values()) if _OUTER in scheme.format._tensors else ():
            stored = [reader.weight(key) for each in fused for key in each.sources if key in source.packed]
            if len({q.tobytes(_OUTER) for q in stored if isinstance(q, Quantized) and _OUTER in q}) > 1:
                yield f"it takes one scale for {some([each.name for each in fused])}, whose scales differ"
    for fused in dict.fromkeys(outputs.fused.values()) if block.rows > 1 else ():
        weights = {each.name: each.make(source.tensors.__getitem__) for each in fused}
        sizes = [rows for name, weight in weights.items() for rows in _part_rows(source, name, weight)]
        if any(rows % block.rows for rows in sizes[:-1]):
            yield f"it fuses {some(list(weights))} from parts that do not fill blocks of {block}"


def _part_rows(source: SourceModel, name: str, weight: Tensor) -> list[int]:
    """The rows of each part of a weight, which has several if it is stored fused."""
    text, (rows, cols) = source.config.get("text_config") or source.config, weight.shape
    if re.search(r"gate_up_proj$|input_linear$", name):
        return [rows // 2] * 2
    if not re.search(r"qkv(_proj)?$|query_key_value$|c_attn$", name):
        return [rows]
    heads, size = text.get("num_attention_heads"), text.get("head_dim")
    queries = heads * size if heads and size and rows != 3 * cols else cols
    return [queries, *[(rows - queries) // 2] * 2]


def _plain_pattern(source: SourceModel, inventory: Inventory) -> str | None:
    named = source.config.get("architectures")
    names = map(str, named if isinstance(named, list) and named else [type(inventory.model).__name__])
    table = _architectures()
    return next((table[key] for name in names for key in (name, _TASK.sub("*", name)) if key in table), None)


@cache
def _architectures() -> dict[str, str]:
    """For each architecture, and each family of them, a pattern of the layers that must stay plain."""
    text = files("qdsl.checkpoints").joinpath("vllm.txt").read_text()
    rows = [line.partition(" ")[::2] for line in text.splitlines() if not line.startswith("#")]
    return {_TASK.sub("*", name): pattern for name, pattern in rows} | dict(rows)
