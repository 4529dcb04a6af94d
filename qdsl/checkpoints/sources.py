"""A model to read: a folder in Hugging Face's layout, downloaded first if it is given by name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qdsl.api.quantized import Outline, Quantized
from qdsl.checkpoints import files, methods, own_kind
from qdsl.checkpoints.disk import open_tensors, read_json
from qdsl.checkpoints.extras import require
from qdsl.checkpoints.methods import Packed
from qdsl.checkpoints.standins import stand_in
from qdsl.dispatch.tasks import FLOATS
from qdsl.errors import QdslError

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MANIFEST, OWN_INDEX = "qdsl.json", "qdsl.safetensors.index.json"

# The pages of a file leave the process only with its mapping, which is renewed after this many bytes.
MAPPED_BYTES = 16 << 20

# What is neither downloaded nor copied: the weights in other forms, and the state of training. Every other
# file may be one that the model, its tokenizer or its licence needs.
_OTHER_FORMS = "ckpt*", "h5*", "msgpack*", "ot", "onnx*", "gguf", "tflite", "nemo"
_TRAINING = "optimizer*", "scheduler.pt", "rng_state*", "training_args.bin"
_OTHER_FOLDERS = "original", "onnx", "openvino", "coreml", "metal", "checkpoint-*", "runs", "__pycache__"
_LEFT_BEHIND = (
    *(f"*.{suffix}" for suffix in _OTHER_FORMS),
    *(f"*model*.{suffix}" for suffix in ("bin*", "pt", "pth", "npz")),
    *(f"{folder}/*" for folder in _OTHER_FOLDERS),
    *_TRAINING,
    "consolidated*",
)

# What quantizers call their codes and scales.
_QUANTIZED_KEY = re.compile(
    r"[.:](qweight|qzeros|SCB|absmax|W_q|pre_quant_scale|quant_state\..*|format_digest|weight_(packed|scale\w*|zero_point))$"
    r"|\.weight:|proj_(blocks|scales|scale_inv)$"
)


@dataclass(frozen=True)
class SourceModel:
    """A checkpoint, in which a weight that is stored quantized counts as one tensor under its plain key."""

    folder: Path
    config: dict[str, Any]  # of the plain model
    shards: dict[Path, list[str]]  # the keys that each one supplies
    tensors: dict[str, Tensor]  # on the meta device; uint8 stands for each dtype that qdsl does not quantize
    homes: dict[str, Path] = field(default_factory=dict)  # of the tensors as they are stored
    packed: dict[str, Packed] = field(default_factory=dict)
    outlines: dict[str, Outline] = field(default_factory=dict)  # of the packed weights
    settings: Mapping[str, Any] | None = None  # the quantization_config

    @property
    def oriented(self) -> dict[str, torch.Size]:
        """The shapes of the packed weights that are [outputs, inputs], whatever the plain ones are."""
        return {key: self.outlines[key].shape for key, each in self.packed.items() if not each.is_literal}

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of most of the weights."""
        sizes = dict.fromkeys(FLOATS, 0)
        for tensor in self.tensors.values():
            if tensor.dtype in sizes:
                sizes[tensor.dtype] += tensor.numel()
        return max(sizes, key=sizes.__getitem__)

    def side_files(self, out: Path) -> list[str]:
        """The paths, from the model's folder, of the files that its conversion into `out` takes along."""
        return sorted(filter(_is_side_file, self._files(out.resolve())))

    def _files(self, out: Path) -> Iterator[str]:
        for root, folders, names in os.walk(self.folder):
            inside = (Path(root, name) for name in folders if not name.startswith("."))
            folders[:] = [path.name for path in inside if path.resolve() != out and not _is_converted(path)]
            paths = (Path(root, name) for name in names if not name.startswith("."))
            wanted = (path for path in paths if path.is_file() and path not in self.shards)
            yield from (path.relative_to(self.folder).as_posix() for path in wanted)


class Reader(ExitStack):
    """Reads a source's tensors one by one, without parsing a shard's header again for each."""

    def __init__(self, source: SourceModel) -> None:
        super().__init__()
        self._source = source
        self._files: dict[Path, Any] = {}
        self._nbytes = 0

    def read(self, key: str) -> Tensor:
        """A plain tensor, or the stand-in of a quantized one."""
        return stand_in(self.weight(key))

    def read_copy(self, key: str) -> Tensor:
        """As `read`, in memory that is aligned as kernels want it, and does not change when the file does."""
        return stand_in(self.weight(key).clone())

    def weight(self, key: str) -> Tensor | Quantized:
        packed = self._source.packed.get(key)
        return packed.make(self._stored) if packed else self._stored(key)

    def _stored(self, key: str) -> Tensor:
        """A view of the file's mapping."""
        if self._nbytes > MAPPED_BYTES:
            self.close()
            self._files, self._nbytes = {}, 0
        shard = self._source.homes[key]
        if shard not in self._files:
            self._files[shard] = self.enter_context(open_tensors(shard))
        tensor: Tensor = self._files[shard].get_tensor(key)
        self._nbytes += tensor.nbytes
        return tensor


def open_source(model: str | Path) -> SourceModel:
    """Reads the configuration and the shards' headers, and of the weights only what describes them."""
    folder = _find_folder(str(model))
    config = read_json(folder / CONFIG)
    settings = methods.find_settings(folder, config)
    name = _weights_file(folder, settings)
    if name.endswith(".json"):
        index = read_json(folder / name) if name == MANIFEST else {}
        homes = None if index else read_index(folder / name)
        paths = sorted(map(folder.joinpath, index.get("shards") or set((homes or {}).values())))
    else:
        homes, paths = None, [folder / name]
    return open_shards(folder, config, settings, paths, homes and (folder / name, homes))


def open_shards(
    folder: Path,
    config: Mapping[str, Any],
    settings: Mapping[str, Any] | None,
    paths: Sequence[Path],
    index: Any = None,
) -> SourceModel:
    """The model in these shards. `index` is an index's path, and the shard that it names for each key."""
    stored: dict[str, Tensor] = {}
    homes: dict[str, Path] = {}
    packed: dict[str, Packed] = {}
    for shard in paths:
        with open_tensors(shard) as file:
            for key in file.keys():  # noqa: SIM118
                if not index or folder / index[1].get(key, shard) == shard:
                    stored[key], homes[key] = file.get_tensor(key), shard
            packed |= {
                name: Packed(*each) for name, each in files.described(shard, file.metadata() or {}).items()
            }
    if index:
        held: dict[Path, list[str]] = {shard: [] for shard in paths}
        for key, shard in homes.items():
            held[shard].append(key)
        hold_to_index(index[0], index[1], held)
    if settings:
        packed = methods.find_packed(settings, stored, _dtype_of(config))
    used = {key for each in packed.values() for key in each.keys}
    used |= methods.of_activations(list(stored), packed) if packed else set()
    outlines = {key: each.make(stored.__getitem__).flatten()[1] for key, each in packed.items()}
    shards: dict[Path, list[str]] = {shard: [] for shard in paths}
    tensors = {}
    for key in (*(key for key in stored if key not in used), *packed):
        like: Any = outlines.get(key) or stored[key]
        if key not in packed and _is_quantized(key, like):
            dtype = str(like.dtype).removeprefix("torch.")
            raise QdslError(
                f"{folder} has no unquantized weights: '{key}' ({dtype}) is a quantizer's, "
                "and its configuration does not say how to read that"
            )
        shards[homes[packed[key].keys[0] if key in packed else key]].append(key)
        tensors[key] = torch.empty(
            like.shape, dtype=like.dtype if like.dtype in FLOATS else torch.uint8, device="meta"
        )
    return SourceModel(
        folder, methods.without_settings(config), shards, tensors, homes, packed, outlines, settings
    )


def _weights_file(folder: Path, settings: Mapping[str, Any] | None) -> str:
    """The name of the only shard, of the index, or of the manifest that lists the shards."""
    is_own = settings and settings["quant_method"] == own_kind.METHOD
    own = own_kind.Settings.parse(settings).weights_file if settings and is_own else None
    for name in filter(None, (own, WEIGHTS, INDEX, MANIFEST)):
        if (folder / name).is_file():
            return str(name)
    # AutoGPTQ names it after its settings.
    if settings and len(found := list(folder.glob("*.safetensors"))) == 1:
        return found[0].name
    raise QdslError(f"{folder} has no unquantized weights in {WEIGHTS}, or in shards that {INDEX} lists")


def _dtype_of(config: Mapping[str, Any]) -> torch.dtype | None:
    nested = (config, config.get("text_config") or {})
    names = [each.get(entry) for each in nested for entry in ("dtype", "torch_dtype")]
    return next((dtype for name in names for dtype in FLOATS if str(dtype) == f"torch.{name}"), None)


def read_index(path: Path) -> dict[str, str]:
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(name, str) for name in homes.values()):
        raise QdslError(f"{path} has no weight_map from the tensors' names to their files")
    return homes


def hold_to_index(index: Path, homes: dict[str, str], shards: dict[Path, list[str]]) -> None:
    """Refuses shards that lack a tensor which their index promises, or hold one that it does not list."""
    promised = defaultdict(set)
    for key, name in homes.items():
        promised[index.parent / name].add(key)
    for shard in sorted({*shards, *promised}):
        held = set(shards.get(shard, ()))
        if lacking := promised[shard] - held:
            raise QdslError(f"{shard} lacks '{min(lacking)}', which {index.name} says it holds")
        if unlisted := held - promised[shard]:
            raise QdslError(f"{shard} holds '{min(unlisted)}', which {index.name} does not list there")


def _is_quantized(key: str, tensor: Tensor) -> bool:
    """Whether a tensor holds codes or scales. Narrow floats always do, and integers if they are weights."""
    is_weight = tensor.dim() > 1 and bool(re.search(r"weight$|proj$", key))
    is_narrow = tensor.itemsize == 1 if tensor.is_floating_point() else is_weight and tensor.itemsize < 8
    return is_narrow or bool(_QUANTIZED_KEY.search(key))


def _is_side_file(path: str) -> bool:
    # Engines take every safetensors file beside config.json for a shard, but PEFT needs its own there.
    is_weights = "/" not in path and ".safetensors" in path and not path.startswith("adapter_")
    is_replaced = is_weights or path in (CONFIG, MANIFEST) or fnmatchcase(path, "*quant*_config.json")
    return not is_replaced and not _is_left_behind(path)


def _is_left_behind(path: str) -> bool:
    return any(fnmatchcase(path, glob) for glob in _LEFT_BEHIND)


def _is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def _find_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or Path(model).is_absolute() or model.startswith("."):
        raise QdslError(f"{model} is not a folder; give a model's folder, or its name on Hugging Face")
    hub = require("huggingface_hub", f"{model} is not a folder, and downloading it")
    try:
        # File by file, since a mirror may list a branch and not its commit, which `snapshot_download` needs.
        for name in filterfalse(_is_left_behind, listed := _listing(hub, model)):
            hub.hf_hub_download(model, name)
        if CONFIG in listed:
            return Path(hub.hf_hub_download(model, CONFIG)).parent
        return Path(hub.snapshot_download(model, ignore_patterns=list(_LEFT_BEHIND)))
    except Exception as error:  # the client's errors have no common base
        raise QdslError(f"{model} is not a folder, and cannot be downloaded: {error}") from error


def _listing(hub: Any, model: str) -> list[str]:
    """A model's files on the hub. There are none while that is out of reach, as the cache may still serve."""
    with suppress(Exception):
        return list(hub.list_repo_files(model))
    return []
