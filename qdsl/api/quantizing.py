"""The bodies of a format's quantizing methods. torch.compile traces them, so they use plain data only."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from qdsl.api import gradients
from qdsl.api.formats import Format, require_format
from qdsl.api.gradients import is_sharded
from qdsl.api.quantized import Quantized, UnknownTensor, groups
from qdsl.api.rows import taken
from qdsl.dispatch import ops, plans
from qdsl.dispatch.requests import QUANTIZE, WRITE, recipe_of
from qdsl.dispatch.tasks import FLOATS, Operands, Tensors, require_tensor
from qdsl.dispatch.torch_private import constant_result
from qdsl.dispatch.tracing import after
from qdsl.errors import QdslError
from qdsl.model.calls import COUNTS, OFFSETS, ROW_INDEX, SEED, SLOTS
from qdsl.transforms.meanings import meaning

_OPTIONS = "out", SEED, "batched", COUNTS, OFFSETS, ROW_INDEX


def plain(format: Format, x: Tensor, out: Any) -> Quantized | None:
    """The short way for a call with no option but `out`. None if the call needs `single`."""
    if type(x) is not Tensor or not format._is_plain:
        return None
    try:
        if out is None:
            shape = x.shape
            tensors = plans.run(_plan_plain, (format._text, shape and shape[-1]), (x,))
            return tensors and Quantized(format, shape, x.dtype, tensors)
        if type(out) is not Quantized or out.format._text != format._text:
            return None
        if out.batched or out.offsets is not None or out._copied:
            return None
        key = format._text, out.shape and out.shape[-1], out.dtype
        return out if plans.run(_plan_again, key, (x, out._tensors, out.shape)) else None
    except QdslError:  # `single` knows the operands' names
        return None


def _plan_plain(key: tuple[Any, ...], x: Any, outs: Operands | None = None) -> Operands:
    return ops.plan(((QUANTIZE, key[0], "", "", False, False, None, ""),), (), {"x": x}, outs or {})


def _plan_again(key: tuple[Any, ...], x: Any, outs: Operands, shape: tuple[int, ...]) -> Any:
    """Whether `out` is the result as it stands, since it is an earlier one for the same shape and dtype."""
    return x.dtype == key[2] and x.shape == shape and after(_plan_plain(key, x, outs), True)


def single(
    format: Format,
    x: Tensor,
    given: Operands,
    out: object,
    seed: object,
    batched: bool,
    counts: Tensor | None,
    offsets: Tensor | None,
    backend: str | None,
    rows: Tensor | None = None,
) -> Quantized:
    operands: Operands = {"x": x}
    if rows is not None:
        operands[ROW_INDEX] = rows
        _require_whole(x, "rows=")
    if given:
        operands |= _buffers(format, given)
    if counts is not None or offsets is not None:
        operands |= groups(counts, offsets)
        batched = batched or counts is not None
    request: tuple[Any, ...] = QUANTIZE, format._text, "", "", batched, False, backend, ""
    if seed is not None or format._stochastic or type(x) is not Tensor:
        request, operands = _completed(request, operands, seed, format._stochastic)
        x = operands["x"]
    shape = x.shape
    tensors = ops.run(request, shape, operands, {} if out is None else _outs(format, out), format._tensors)
    if format._arrays:
        tensors |= {name: operands[name] for name in format._arrays}
    if rows is not None:
        shape = torch.Size((rows.shape[0], *shape[1:]))
    shape = shape if format._parts == 1 else _narrowed(format, shape)
    return Quantized(format, shape, x.dtype, tensors, batched, counts, offsets)


def dual(
    rowwise: Format,
    x: Tensor,
    colwise: Format | None,
    given: Operands,
    out: object,
    seed: object,
    batched: bool,
    counts: Tensor | None,
    offsets: Tensor | None,
    backend: str | None,
) -> tuple[Quantized, Quantized]:
    colwise = rowwise if colwise is None else require_format("colwise", colwise)
    grouping = groups(counts, offsets)
    operands: Operands = {"x": x, **grouping}
    if given:
        row_given, col_given = _halves((rowwise, colwise), given)
        operands |= _buffers(rowwise, row_given) | _transposed(_buffers(colwise, col_given))
    outs = {}
    if out is not None:
        row_out, col_out = _pair("out", out)
        outs = _outs(rowwise, row_out) | _transposed(_outs(colwise, col_out))
    batched = batched or counts is not None
    request: tuple[Any, ...] = QUANTIZE, rowwise._text, colwise._text, "", batched, False, backend, ""
    request, operands = _completed(request, operands, seed, rowwise._stochastic or colwise._stochastic)
    x = operands["x"]
    names = (*rowwise._tensors, *[name + ".T" for name in colwise._tensors])
    found = operands | ops.run(request, x.shape, operands, outs, names)
    rows = {name: found[name] for name in rowwise._tensors + rowwise._arrays}
    cols = {name: found[name + ".T"] for name in colwise._tensors + colwise._arrays}
    shape = x.shape
    flipped = (*shape[:-2], shape[-1], shape[-2]) if batched else (shape[-1], prod(list(shape[:-1])))
    return (
        Quantized(rowwise, _narrowed(rowwise, shape), x.dtype, rows, batched, counts, offsets),
        Quantized(
            colwise, _narrowed(colwise, flipped), x.dtype, cols, batched, counts, offsets, bool(grouping)
        ),
    )


def write(
    q: Quantized, slots: Tensor, x: Tensor, given: Operands, out: object, seed: object, backend: str | None
) -> None:
    format, stored = q.format, q._tensors
    if q.batched or q.offsets is not None:
        raise QdslError("write takes one matrix, and this quantized tensor holds several")
    if q._copied:
        raise QdslError(
            f"wrap had to copy '{q._copied}', whose bytes were not in order, so a write would not reach it; "
            "wrap memory that is in order, or write to this tensor's clone()"
        )
    _require_whole(x, "write")
    operands: Operands = {"x": x, SLOTS: slots}
    for name, value in _buffers(format, given).items():
        if name in format._arrays and value is not stored[name]:
            raise QdslError(f"write reads the array '{name}' from the quantized tensor; set it there")
        operands[name] = value.float() if getattr(value, "dtype", None) == torch.float8_e8m0fnu else value
    if seed is not None or format._stochastic:
        operands[SEED] = _drawn_seed(require_tensor("x", x)) if seed is None else seed
    outs = {} if out is None else _outs_of_stages(format, out)
    request = q._request(WRITE, " ".join(outs), backend)
    for name, tensor in stored.items():
        if name not in format._of_stages and name not in format._by_row:
            operands[name] = tensor
    outs |= {name: stored[name] for name in format._by_row}
    if not outs:
        raise QdslError(f"cannot write rows of {format.name}: every field spans rows")
    ops.run(request, q._x_shape(), operands, outs, list(outs))


def _outs_of_stages(format: Format, out: object) -> Tensors:
    if not isinstance(out, dict | Mapping):
        raise QdslError(f"write's out= must be a dict of tensors by name, and not a {type(out).__name__}")
    for name in out:
        if name not in format._of_stages:
            known = ", ".join(format._of_stages) or "nothing"
            raise QdslError(f"write's out= is for what the stages store, which is {known}, and not '{name}'")
    return {name: out[name] for name in format._of_stages if name in out}


def _require_whole(x: Tensor, what: str) -> None:
    if is_sharded(x):
        raise QdslError(f"{what} takes a plain tensor, and x is a DTensor; pass x.to_local()")


def fake(format: Format, x: Tensor, backend: str | None, options: Operands) -> Tensor:
    if options.get(ROW_INDEX) is not None:  # autograd then scatters the gradient
        x = taken(require_tensor("x", x), options[ROW_INDEX])
        options = {name: value for name, value in options.items() if name != ROW_INDEX}
    given = {name: value for name, value in options.items() if name not in _OPTIONS}
    counts, offsets, seed = options.get(COUNTS), options.get(OFFSETS), options.get(SEED)
    operands: Operands = {"x": require_tensor("x", x), **_buffers(format, given), **groups(counts, offsets)}
    if format._stochastic:  # the backward pass must round as this one does
        operands[SEED] = _drawn_seed(x) if seed is None else seed
        options = options | {SEED: operands[SEED]}
    if options.get("out") is not None and gradients.wanted(operands):  # it may overwrite one
        operands = {name: v.clone() if isinstance(v, Tensor) else v for name, v in operands.items()}
    q = format.quantize(x, backend=backend, **options)
    decoded = q.dequantize(backend=backend)
    if is_sharded(x):
        import qdsl.api.dtensor as dtensor

        decoded = dtensor.like(x, decoded, _narrowed(format, x.shape))
    return gradients.attached(decoded, format._text, operands, q.batched, backend)


def _drawn_seed(x: Tensor) -> Tensor:
    """A seed from torch's generator. It is drawn on the device, so that a replayed graph rounds afresh."""
    if not is_sharded(x):
        return torch.randint_like(x.new_empty(1, dtype=torch.int64), 1 << 62)
    import qdsl.api.dtensor as dtensor

    return dtensor.of_first_rank(_drawn_seed(x.to_local()), x)  # type: ignore[attr-defined]


def _completed(
    request: tuple[Any, ...], operands: Operands, seed: object, stochastic: bool
) -> tuple[tuple[Any, ...], Operands]:
    """The request and the operands with their seed, and for a DTensor those of this rank's shard."""
    x = require_tensor("x", operands["x"])
    if seed is not None or stochastic:
        operands[SEED] = _drawn_seed(x) if seed is None else seed
    if not is_sharded(x):
        return request, operands
    import qdsl.api.dtensor as dtensor

    return dtensor.localize(request, operands)


def _buffers(format: Format, given: Operands) -> Operands:
    operands = {}
    for name, value in given.items():
        if name not in format._buffers:
            known = ", ".join(format._buffers)
            raise QdslError(f"{format.name} has no field, input or array '{name}'; it has {known}")
        if value is not None:
            operands[format._buffers[name]] = value
    return operands


def _outs(format: Format, out: object) -> Tensors:
    if isinstance(out, Quantized):
        texts = format._text, out.format._text
        if texts[0] != texts[1] and not _mean_the_same(*texts, FLOATS[out.dtype], int(out.shape[-1])):
            raise QdslError(f"out= is in format {out.format.name}, which is not this {format.name}")
        is_all = not (format._arrays or format._of_stages)
        return out._tensors if is_all else {name: out[name] for name in format._tensors}
    if out is None:
        return {}
    if not isinstance(out, dict | Mapping):
        raise QdslError(
            f"out= must be a Quantized or a dict of tensors by name, and not a {type(out).__name__}"
        )
    for name in out:
        if name not in format._tensors:
            raise UnknownTensor(name, format.name, format._tensors)
    return {name: out[name] for name in format._tensors if name in out}


@constant_result
def _mean_the_same(first: str, second: str, dtype: str, cols: int) -> bool:
    """Whether two formats differ at most in their encoders, as a mended one does from that of an old file."""
    return meaning(recipe_of(first, dtype), cols) == meaning(recipe_of(second, dtype), cols)


def _halves(formats: tuple[Format, Format], given: Operands) -> tuple[Operands, Operands]:
    """Each half's given values. One that neither half has goes to the first, to be refused."""
    rowwise, colwise = {}, {}
    for name, value in given.items():
        if isinstance(value, tuple):
            first, second = _pair(name, value)
        else:
            second = value if name in formats[1]._buffers else None
            first = value if name in formats[0]._buffers or second is None else None
        if first is not None:
            rowwise[name] = first
        if second is not None:
            colwise[name] = second
    return rowwise, colwise


def _pair(name: str, value: object) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise QdslError(f"{name}= must be a pair, for the row half and the column half")
    return value[0], value[1]


def _transposed(operands: Operands) -> Operands:
    return {name + ".T": value for name, value in operands.items()}


def _narrowed(format: Format, shape: tuple[int, ...]) -> torch.Size:
    """The shape of what the final format receives, after the splits of its stages."""
    return torch.Size((*shape[:-1], shape[-1] // format._parts))
