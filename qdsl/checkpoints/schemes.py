"""The schemes of compressed-tensors: finding the one that a format fits, and writing layers in it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from typing import Any

import torch

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.checkpoints.files import Contents
from qdsl.dispatch.tasks import FLOATS
from qdsl.errors import QdslError
from qdsl.model.grids import ELEMENT, ROW, WHOLE, Block
from qdsl.model.numbers import BF16, DTYPES
from qdsl.transforms.repacking import repacking

Arguments = dict[str, Any]

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True}
_FP4 = {"num_bits": 4, "type": "float", "symmetric": True}
_PER_TOKEN = {"strategy": "token"}
_PER_CHANNEL = {"strategy": "channel"}

_FLOAT_BYTES, _PACKED_INTEGERS = "float-quantized", "pack-quantized"


@dataclass(frozen=True)
class Scheme:
    """One of the ways in which compressed-tensors stores a layer."""

    title: str
    storage: str  # compressed-tensors calls it the format
    carrier: str  # in schemes.qdsl
    block: Block
    weights: Arguments
    activations: Arguments | None = None
    element: str = ""

    @cached_property
    def format(self) -> Format:
        text = files("qdsl.checkpoints").joinpath("schemes.qdsl").read_text()
        element = f", element = {self.element}" if self.element else ""
        return formats.parse(text, f"{self.carrier}(block = {self.block}{element})")

    @property
    def is_fp8(self) -> bool:
        return self.storage == _FLOAT_BYTES

    @property
    def is_fp4(self) -> bool:
        return _FP4.items() <= self.weights.items()

    @property
    def is_packed(self) -> bool:
        """Whether a layer has `weight_packed`, and no `weight`."""
        return "pack" in self.storage

    @property
    def is_by_rows(self) -> bool:
        """Whether each stored tensor has a row for each of the weight's, so that all can be cut alike."""
        return self.block == ROW and not self.is_packed

    def is_home_of(self, format: Format) -> bool:
        """Whether the format was written for this scheme, as the names of its scales show."""
        ours, theirs = (each.definition.recipe(BF16).fields for each in (self.format, format))
        return {each.name for each in ours if each.codes.grid.block != ELEMENT} <= {
            each.name for each in theirs
        }

    def joins_experts(self, shape: Sequence[int]) -> bool:
        """Whether transformers decodes experts of this shape, for which it reads the codes and one scale."""
        if self.is_fp8:  # it broadcasts the scale
            return self.block == ROW or (shape[0] <= self.block.rows and shape[1] <= self.block.cols)
        return self.is_packed and len(self.format.definition.recipe(BF16).tensors) == 2

    def check_width(self, cols: int) -> None:
        if self.block.cols != WHOLE and cols % self.block.cols:
            raise QdslError(f"a width of {cols} does not divide into blocks of {self.block}")

    def add(self, contents: Contents, layer: str, packed: Quantized) -> None:
        for part, tensor in packed.items():
            contents.store(f"{layer}.{part}", tensor)
        if self.storage == _PACKED_INTEGERS:
            contents.store(f"{layer}.weight_shape", torch.tensor(packed.shape))
        contents.describe(f"{layer}.weight", packed, {part: f"{layer}.{part}" for part in packed})

    def config(self, ignored: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config` of config.json."""
        group = {
            "targets": ["Linear"],
            "format": self.storage,
            "weights": self.weights | {"dynamic": False},
            "input_activations": self.activations and self.activations | {"dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": self.storage,
            "quantization_status": "compressed",
            "ignore": list(ignored),
            "config_groups": {"group_0": group},
        }


def find_scheme(format: Format, dtypes: set[torch.dtype]) -> Scheme | None:
    """The scheme that holds whatever the format decodes to, for weights of these dtypes."""
    types = [type for type in DTYPES if type.name in map(FLOATS.get, dtypes)]
    blocks = {field.codes.grid.block for field in format.definition.recipe(types[0]).fields}
    for scheme in (scheme for block in sorted(blocks - {ELEMENT}) for scheme in _schemes(block)):
        with suppress(QdslError):
            recipes = ([each.definition.recipe(type) for each in (format, scheme.format)] for type in types)
            if not any(repacking(*pair).runtime_checks for pair in recipes):
                return scheme
    return None


def _schemes(block: Block) -> Iterator[Scheme]:
    """The schemes that can have a scale for each `block`."""
    per_group = {"strategy": "group", "group_size": block.cols}
    if block == ROW:
        fp8 = _FP8 | _PER_CHANNEL, _FP8 | _PER_TOKEN
        int8 = _INT8 | _PER_CHANNEL, _INT8 | _PER_TOKEN
        yield Scheme("FP8 channel", _FLOAT_BYTES, "eight_bits", block, *fp8)
        yield Scheme("W8A8", "int-quantized", "eight_bits", block, *int8, element="i8")
    if block.rows > 1 and WHOLE not in block:
        per_block = {"strategy": "block", "block_structure": list(block)}
        yield Scheme("FP8 block", _FLOAT_BYTES, "eight_bits", block, _FP8 | per_block, _FP8 | per_group)
    if block.rows == 1:
        int4 = _INT4 | (_PER_CHANNEL if block == ROW else per_group)
        symmetric = Scheme("W4A16", _PACKED_INTEGERS, "packed_int4", block, int4)
        yield symmetric
        yield replace(symmetric, carrier="packed_int4_zero_point", weights=int4 | {"symmetric": False})
    if block == (1, 16):
        scales = per_group | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        yield Scheme("NVFP4", "nvfp4-pack-quantized", "packed_nvfp4", block, _FP4 | scales)
    if block == (1, 32):
        scales = per_group | {"scale_dtype": "torch.uint8"}
        yield Scheme("MXFP4", "mxfp4-pack-quantized", "packed_mxfp4", block, _FP4 | scales)
