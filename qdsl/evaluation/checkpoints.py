"""A checkpoint that is compared with the original as it is, whichever program wrote it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from qdsl.api.formats import Format, formats
from qdsl.api.quantized import Quantized
from qdsl.checkpoints import layers
from qdsl.checkpoints.calibrated import NEAREST
from qdsl.checkpoints.disk import read_json
from qdsl.checkpoints.gguf_files import SUFFIX, GgufFile
from qdsl.checkpoints.layers import Layer
from qdsl.checkpoints.sources import MANIFEST, SourceModel, open_source
from qdsl.errors import QdslError
from qdsl.evaluation.models import LanguageModel, stored_bytes
from qdsl.nn.language_models import load_gguf_model, load_model
from qdsl.nn.plain_models import PlainModel

# The method of a checkpoint that does not say how it was made.
STORED = "stored"

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class Loaded(NamedTuple):
    model: Any
    quantized: set[str]  # the keys of the weights that it stores quantized
    bits_per_weight: float
    nbytes: int
    inputs: dict[Format, list[Layer]]  # the layers whose inputs it quantizes


def is_checkpoint(name: object) -> bool:
    """Whether it names a model's folder, a GGUF file or a model on Hugging Face, and not a spec."""
    if not isinstance(name, str | Path):
        return False
    path = Path(name)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError:  # too long for a path
        return False
    if is_folder:  # a folder may have the name of the format that it was converted to
        return isinstance(name, Path) or name not in formats()
    is_hub_name = bool(_HUB_NAME.fullmatch(str(name))) and not exists and path.suffix != ".qdsl"
    return is_hub_name or path.suffix.lower() == SUFFIX


class Checkpoint:
    """A checkpoint of the subject's model. It is opened now, to refuse early, and loaded later."""

    def __init__(self, name: str | Path, subject: LanguageModel) -> None:
        self._subject, self._name, self.method = subject, name, STORED
        self._source: GgufFile | SourceModel = (
            GgufFile(Path(name)) if Path(name).suffix.lower() == SUFFIX else open_source(name)
        )
        if isinstance(self._source, GgufFile):
            return
        self._check_vocabulary(
            (self._source.config.get("text_config") or self._source.config).get("vocab_size")
        )
        if (manifest := self._source.folder / MANIFEST).is_file():
            self.method = (read_json(manifest).get("calibration") or {}).get("method", NEAREST)

    def load(self) -> Loaded:
        loaded = (
            self._load_gguf(self._source)
            if isinstance(self._source, GgufFile)
            else self._load_folder(self._source)
        )
        self._check_vocabulary(loaded.model.config.get_text_config().vocab_size)
        return loaded

    def _load_folder(self, source: SourceModel) -> Loaded:
        model = load_model(source).to(self._subject.model.device)
        stored, inputs = _made_plain(model)
        counted = stored or {each.key: [model.get_parameter(each.key)] for each in layers.of_model(model)}
        parts: list[Any] = [part for parts in counted.values() for part in parts]
        bits = 8 * sum(part.nbytes for part in parts) / sum(part.shape.numel() for part in parts)
        return Loaded(model, set(counted), bits, stored_bytes(model, model, stored), inputs)

    def _load_gguf(self, file: GgufFile) -> Loaded:
        original = self._subject.model
        model = load_gguf_model(file.path, original.dtype)
        entries = file.entries.values()
        matrices = [each for each in entries if len(each.shape) > 1 and layers.IN_A_BLOCK.search(each.name)]
        bits = 8 * sum(each.n_bytes for each in matrices) / sum(each.n_elements for each in matrices)
        keys = {layer.key for layer in layers.of_model(model)}
        return Loaded(model.to(original.device), keys, bits, sum(each.n_bytes for each in entries), {})

    def _check_vocabulary(self, size: object) -> None:
        own = self._subject.plain.config.get_text_config().vocab_size
        if size not in (None, own):
            raise QdslError(f"{self._name} is not of this model: it has {size} words, and not {own}")


def _made_plain(model: Any) -> tuple[dict[str, list[Quantized]], dict[Format, list[Layer]]]:
    """Decodes the model's quantized layers. Returns their parts by key, and the formats of their inputs."""
    view, inputs = PlainModel(model), dict[Format, list[Layer]]()
    for layer in layers.replaceable(view.plain):
        if view.holders(layer) and (format := view.inputs(layer)):
            inputs.setdefault(format, []).append(layer)
    return view.dequantize(), inputs
