"""Operands in any library format, and the float64 reference."""

import functools

import torch

import qdsl
from qdsl.model import jobs
from qdsl.model.numbers import BF16, Integer
from qdsl.verify.cases import nearest_shape
from tests.support.tensors import normal

load = functools.cache(qdsl.load)


def varied(*shape, dtype=torch.bfloat16, seed=0):
    """Its size changes from row to row and along each, so that a scale taken from the wrong block shows."""
    down, across = torch.arange(shape[-2])[:, None], torch.arange(shape[-1])
    sizes = 2.0 ** ((down + down // 128) % 5 + (across // 16 + across // 128) % 3 - 4)
    return (normal(*shape, dtype=torch.float32, seed=seed) * sizes).to(dtype)


def inputs_of(spec, x):
    """A value for each input that the format cannot do without, such as the importance of each column."""
    recipe = load(spec).definition.recipe(BF16)
    needed = (node.name for node in recipe.inputs if node.name not in recipe.defaults)
    return dict.fromkeys(needed, torch.linspace(1, 2, x.shape[-1], device=x.device))


def fitting(spec, rows, cols):
    """This shape, or the nearest that a format of fixed width or with pages takes."""
    return nearest_shape(jobs.dequantize(load(spec).definition.recipe(BF16), BF16), rows, cols)


def ragged_depth(spec):
    """The most awkward K that a format takes."""
    job = jobs.dequantize(load(spec).definition.recipe(BF16), BF16)
    multiples = [multiple for _, axis, multiple, _ in job.multiples if axis == 1]
    # A stage may need 16 where the decoding needs nothing.
    multiples += [16] * ("hadamard" in spec)
    ragged = (k for k in range(203, 1025) if all(k % multiple == 0 for multiple in multiples))
    return job.fixed_shape[1] or next(ragged)


def quantized(spec, x, **options):
    """What the format cannot compute, such as the codes of one whose encoder is a search, is random."""
    format, random = load(spec), torch.Generator().manual_seed(1)
    recipe = format.definition.recipe(BF16)
    for field in (field for field in recipe.fields if field.must_be_given and field.name not in options):
        type, shape = field.codes.type, field.codes.grid.shape(*x.shape[-2:])
        if isinstance(type, Integer):
            values = torch.randint(max(type.lowest, -99), min(type.largest, 99) + 1, shape, generator=random)
        else:
            values = torch.rand(shape, generator=random) / 16 + 1 / 64
        options[field.name] = values.float().to(x.device)
    for array in recipe.arrays:
        dtype = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}[array.type.name]
        options[array.name] = normal(*array.shape, dtype=dtype).to(x.device)
    return format.quantize(x, **inputs_of(spec, x) | options)


def values(operand, dtype):
    """By the emulator, in float64."""
    operand = operand.to("cpu")
    return (operand if isinstance(operand, torch.Tensor) else operand.dequantize(dtype)).detach().double()


def exact_product(a, w, bias=None, offsets=None):
    """Of float64 operands, group by group."""
    if offsets is None:
        return a @ w.T + (0 if bias is None else bias)
    spans = list(zip([0, *offsets.tolist()], offsets.tolist(), strict=False))
    if w.dim() == 2:
        return torch.stack([a[:, start:end] @ w[:, start:end].T for start, end in spans])
    out = a.new_zeros(len(a), w.shape[1])
    for i, (start, end) in enumerate(spans):
        out[start:end] = a[start:end] @ w[i].T + (0 if bias is None else bias[i])
    return out


def assert_within_bound(found, choice, a, w, bias=None, offsets=None):
    operands = [values(each, choice.decoded_to) for each in (a, w, bias) if each is not None]
    wanted = exact_product(*operands, offsets=offsets)
    allowed = choice.error * exact_product(*(each.abs() for each in operands), offsets=offsets)
    out = torch.finfo(found.dtype)
    allowed += (wanted.abs() + allowed).clamp(min=out.smallest_normal) * out.eps / 2
    assert found.shape == wanted.shape and wanted.isfinite().all()
    share = (found.detach().cpu().double() - wanted).abs() / allowed
    assert (share <= 1).all(), f"{share.max():.3f} of the bound, by {choice}"


def check(path, a, w, bias=None, out_dtype=None, backend=None, offsets=None, **options):
    """The product takes the path, keeps to that path's bound, and repeats."""
    arguments = a, w, bias, out_dtype, backend
    choice = qdsl.explain_matmul(*arguments, offsets=offsets, **options)
    assert path in (None, choice.path), str(choice)
    found = qdsl.matmul(*arguments, offsets=offsets, **options)
    assert found.is_contiguous() and found.dtype == (out_dtype or found.dtype)
    assert_within_bound(found, choice, a, w, bias, offsets)
    assert torch.equal(found, qdsl.matmul(*arguments, offsets=offsets, **options))
    return found


def check_one_hot(w, rows, dtype, backend=None):
    """One-hot rows pick out columns of the decoded weights. With a bias it shares `check`'s kernel."""
    n, k = w.shape
    columns = torch.linspace(k - 1, 0, rows).long()
    hot = torch.nn.functional.one_hot(columns, k).to(w.device, dtype)
    found = qdsl.matmul(hot, w, hot.new_zeros(n), backend=backend)
    assert torch.equal(found.cpu().double(), values(w, dtype)[:, columns].T)
