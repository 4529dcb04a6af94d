"""Other programs' tensors as quantized ones. Each function reads one way of storing a weight.

Sizes and types come from the tensors, since a configuration may have exceptions for any layer. It is asked
only what they cannot tell.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qdsl.api import formats
from qdsl.api.formats import Format
from qdsl.api.quantized import Quantized
from qdsl.dispatch.tasks import FLOATS
from qdsl.errors import QdslError
from qdsl.model.grids import ROW, TENSOR, WHOLE, Block, ceil_div

Config = Mapping[str, Any]
Parts = Mapping[str, Tensor]  # by their roles

_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float8_e4m3fnuz: "e4m3fnuz"}
_SCALES = FLOATS | {torch.uint8: "e8m0", torch.float8_e8m0fnu: "e8m0"}

_library = cache(formats.load)
# The name in methods.qdsl, and the arguments, of each format that was made from there.
_CALLS: dict[Format, tuple[str, dict[str, object]]] = {}


def awq(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    shape = parts["scale"].shape[1], len(parts["codes"])
    block = _block(shape, parts["scale"].T.shape, [1], [config.get("group_size"), config.get("q_group_size")])
    return _wrap("awq", shape, dtype, {role: parts[role] for role in ("codes", "zero", "scale")}, block=block)


def gptq(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    scale, zero, group = parts["scale"], parts["zero"], parts.get("group")
    bits = 32 * zero.shape[1] // scale.shape[1]
    if bits not in (2, 3, 4, 8) or zero.dtype != torch.int32:
        raise QdslError("qdsl reads GPTQ of 2, 3, 4 or 8 bits in words of 32")
    shape = scale.shape[1], 32 * len(parts["codes"]) // bits if group is None else len(group)
    block = _block(shape, scale.T.shape, [1], [config.get("group_size")])
    less = int(config.get("checkpoint_format", config.get("format")) != "gptq_v2")
    if less and not config.get("sym", True) and "gptqmodel" in str(config.get("meta")):
        zero, less = _with_one_added(zero, bits), 0
    tensors = _with_groups(dict(parts, zero=zero), block)
    layouts = {"inputs": f"inputs_{bits}", "outputs": f"outputs_{bits}"}
    return _wrap("gptq", shape, dtype, tensors, block=block, element=f"u{bits}", less=less, **layouts)


def eight_bits(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    """A byte for each weight, with a scale for each block, row or tensor."""
    codes, scale = parts["codes"], parts["scale"]
    types = _FP8 | ({torch.int8: "i8"} if any(each.get("type") == "int" for each in _schemes(config)) else {})
    if codes.dtype not in types:
        raise QdslError(f"its codes are {codes.dtype}")
    *batch, rows, _ = codes.shape
    if scale.dim() == codes.dim() + 2:  # ModelOpt's blocks
        scale = scale[..., 0, :, 0]
    elif scale.dim() < codes.dim():
        scale = scale.reshape(*batch, rows if scale.numel() > np.prod(batch) else 1, 1)
    block = _block(codes.shape[-2:], scale.shape[-2:], *_sides(config))
    tensors, options = {"codes": codes, "scale": scale}, {"block": block, "element": types[codes.dtype]}
    if "zero" in parts and parts["zero"].view(torch.uint8).any():
        tensors["zero"] = parts["zero"].reshape(scale.shape)
        return _wrap("shifted", codes.shape, dtype, tensors, zero_type=types[codes.dtype], **options)
    return _wrap("scaled", codes.shape, dtype, tensors, **options)


def compressed(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    if "packed" not in parts:
        return eight_bits(config, parts, dtype)
    packed, scale = parts["packed"], parts["scale"]
    if packed.dtype == torch.int32:
        return _packed_integers(config, parts, dtype)
    shape, tensors = (len(packed), 2 * packed.shape[1]), {"weight_packed": packed, "weight_scale": scale}
    if "outer" in parts:
        return _adopt(
            _library("compressed_nvfp4"), shape, dtype, tensors | {"weight_global_scale": parts["outer"]}
        )
    return _adopt(_library("compressed_mxfp4"), shape, dtype, tensors)


def modelopt(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    if "outer" not in parts:
        return eight_bits(config, parts, dtype)
    codes = parts["codes"]
    tensors = {"data": codes, "scale": parts["scale"], "outer": parts["outer"].reshape(-1)}
    return _adopt(_library("nvfp4"), (len(codes), 2 * codes.shape[1]), dtype, tensors)


def mxfp4(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    """gpt-oss's experts, which are [experts, outputs, inputs] whatever the model has."""
    codes = parts["codes"].flatten(-2)
    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    return _adopt(_library("mxfp4"), shape, dtype, {"data": codes, "scale": parts["scale"]})


def nf4(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    """bitsandbytes' NF4. Its blocks run on across rows, so the scales are decoded and repeated by row."""
    state, scale = json.loads(bytes(parts["state"].tolist())), parts["scale"]
    (rows, cols), size = state["shape"], state["blocksize"]
    if "outer" in parts:
        outer = parts["outer"].repeat_interleave(state["nested_blocksize"])[: len(scale)]
        scale = parts["outer_table"][scale.long()] * outer + torch.tensor(state["nested_offset"])
    side = gcd(cols, size)
    scale = scale.repeat_interleave(size // side)[: rows * cols // side]
    tensors = {"data": parts["codes"].view(torch.uint8).flatten(), "absmax": scale}
    return _adopt(_library("nf4" if side == 64 else f"nf4(block = 1x{side})"), (rows, cols), dtype, tensors)


def with_other_scales(q: Quantized) -> Iterator[Quantized]:
    """The same weight with its scales in each other float type that holds them exactly."""
    name, arguments = _CALLS.get(q.format, ("", {}))
    q = q.to(q.device) if name else q  # a layer holds bare bytes, and this gives them their dtypes
    for dtype, type in FLOATS.items() if name else ():
        scale = q["scale"].to(dtype)
        if type != arguments["scale_type"] and torch.equal(scale.float(), q["scale"].float()):
            yield _wrap(name, q.shape, q.dtype, dict(q.items(), scale=scale), **arguments)


def _packed_integers(config: Config, parts: Parts, dtype: torch.dtype) -> Quantized:
    packed, scale, (rows, cols) = parts["packed"], parts["scale"], parts["shape"].tolist()
    widths = [each["num_bits"] for each in _schemes(config) if each.get("type", "int") == "int"]
    if not (bits := next((each for each in widths if ceil_div(cols * each, 32) == packed.shape[1]), None)):
        raise QdslError(f"no scheme of the configuration packs {cols} codes into {packed.shape[1]} words")
    scale = scale.reshape(-1, scale.shape[-1])
    block = _block((rows, cols), scale.shape, *_sides(config))
    tensors = {"codes": packed.view(torch.uint8)[:, : ceil_div(cols * bits, 8)], "scale": scale}
    tensors = _with_groups(tensors | {"group": parts.get("group")}, block)
    if "zero" not in parts and "group" not in tensors:
        return _wrap("centred", (rows, cols), dtype, tensors, block=block, element=f"u{bits}")
    zero = parts.get("zero", torch.zeros(scale.shape, dtype=torch.int8))
    if zero.dtype == torch.int32:  # packed down the rows
        zero = torch.from_numpy(_unpack(zero.T, bits)[:, : len(scale)].T)
    else:
        zero = (zero.int() + (1 << bits - 1)).to(torch.uint8).reshape(scale.shape)
    return _wrap("shifted", (rows, cols), dtype, tensors | {"zero": zero}, block=block, element=f"u{bits}")


def _with_one_added(zero: Tensor, bits: int) -> Tensor:
    """Undoes GPTQModel's version 1, in which a zero point of 0 wraps, and borrows unless it has 3 bits."""
    if bits != 3:
        return zero + sum(1 << place for place in range(0, 32, bits))
    digits = np.unpackbits((_unpack(zero, bits) + 1)[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(digits.reshape(len(zero), -1), axis=1, bitorder="little")).view(
        zero.dtype
    )


def _unpack(words: Tensor, bits: int) -> np.ndarray:
    digits = np.unpackbits(np.ascontiguousarray(words.numpy()).view(np.uint8), axis=1, bitorder="little")
    whole = digits[:, : digits.shape[1] // bits * bits].reshape(len(words), -1, bits)
    return np.packbits(whole, axis=-1, bitorder="little")[..., 0]


def _with_groups(tensors: dict[str, Any], block: Block) -> dict[str, Tensor]:
    """The tensors, less the group of each column if that tells nothing: it is in order, or was never set."""
    group = tensors.pop("group", None)
    if (
        group is None
        or (group < 0).all()
        or torch.equal(group.long(), torch.arange(len(group)) // block.cols)
    ):
        return tensors
    return tensors | {"group": group.int()}


def _schemes(config: Config) -> list[Config]:
    groups = (config.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def _sides(config: Config) -> tuple[list[Any], list[Any]]:
    """The heights and the widths of the blocks that a configuration names."""
    blocks = [config.get("weight_block_size"), *(each.get("block_structure") for each in _schemes(config))]
    heights, widths = ([block[axis] for block in blocks if isinstance(block, list)] for axis in (0, 1))
    return heights, [*widths, *(each.get("group_size") for each in _schemes(config))]


def _block(shape: Sequence[int], grid: Sequence[int], *named: Sequence[Any]) -> Block:
    """The block of which `shape` has `grid`. One at the edge may be short, if its sides are `named`."""
    sides = []
    for size, cells, known in zip(shape, grid, named, strict=True):
        fitting = [
            side for side in known if isinstance(side, int) and side > 0 and ceil_div(size, side) == cells
        ]
        if not fitting and (not cells or size % cells):
            raise QdslError(f"{list(grid)} scales do not fit {list(shape)} weights")
        sides.append(fitting[0] if fitting else size // cells if cells > 1 else WHOLE)
    block = Block(*sides)
    return (
        block
        if block in (ROW, TENSOR)
        else Block(*(n if side == WHOLE else side for n, side in zip(shape, block, strict=True)))
    )


def _wrap(
    name: str, shape: Sequence[int], dtype: torch.dtype, tensors: Parts, **arguments: object
) -> Quantized:
    """The tensors in a format of methods.qdsl."""
    if tensors["scale"].dtype not in _SCALES:
        raise QdslError(f"its scales are {tensors['scale'].dtype}")
    arguments["scale_type"] = _SCALES[tensors["scale"].dtype]
    listed = ", ".join(f"{key} = {value}" for key, value in sorted(arguments.items()))
    format = _parse(f"{name}{'_act_order' * ('group' in tensors)}({listed})")
    _CALLS[format] = name, arguments
    return _adopt(format, shape, dtype, tensors)


def _adopt(format: Format, shape: Sequence[int], dtype: torch.dtype, tensors: Mapping[str, Any]) -> Quantized:
    return format.wrap(tuple(shape), dtype=dtype, batched=len(shape) > 2, **tensors)


@cache
def _parse(call: str) -> Format:
    return formats.parse(files("qdsl.checkpoints").joinpath("methods.qdsl").read_text(), call)
