"""Stages as spec text, each beside its unrounded arithmetic in torch, for autograd to differentiate."""

import random
from typing import NamedTuple

import torch

from tests.support.library import hadamard

SIGNS = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])


def _rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def cos_sin(positions, size):
    """The table of a rotary embedding, as vLLM lays it out."""
    angles = torch.arange(positions)[:, None] * 10000 ** -torch.arange(0, 1, 2 / size)
    return torch.cat([angles.cos(), angles.sin()], 1)


def rotated(x, position, cos_sin, in_pairs=False):
    """The rotary embedding of each head, as a product of complex numbers."""
    turn = torch.complex(*cos_sin[position].to(x.dtype)[:, None].chunk(2, -1))
    heads, side = x.unflatten(1, (-1, cos_sin.shape[1])), -1 if in_pairs else -2
    turned = torch.complex(*heads.unflatten(2, (-1, 2) if in_pairs else (2, -1)).unbind(side)) * turn
    return torch.stack([turned.real, turned.imag], side).flatten(1)


def _gated(activation):
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def _clamped_swiglu(x):
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# The library's: the block of each input, and the arithmetic.
LIBRARY = {
    "rms_norm": ({"weight": "column"}, _rms_norm),
    "add_rms_norm": (
        {"residual": "1x1", "weight": "column"},
        lambda x, residual, weight: _rms_norm(x + residual, weight),
    ),
    "silu_mul": ({}, _gated(torch.nn.functional.silu)),
    "gelu_mul": ({}, _gated(torch.nn.functional.gelu)),
    "gelu_tanh_mul": ({}, _gated(torch.nn.GELU("tanh"))),
    "clamped_swiglu": ({}, _clamped_swiglu),
    "gemma_rms_norm": ({"weight": "column"}, lambda x, weight: _rms_norm(x, 1 + weight)),
    "layer_norm": (
        {"weight": "column", "bias": "column"},
        lambda x, weight, bias: torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias),
    ),
    "smooth": ({"smoothing": "column"}, lambda x, smoothing: x * smoothing),
    "signed_hadamard": ({}, lambda x: hadamard(x * SIGNS.to(x).repeat(x.shape[-1] // 16), 16) / 4),
}

# Their sides divide those of a matrix of 4 by 16.
BLOCKS = {"1x4": (1, 4), "2x8": (2, 8), "row": (1, 0), "column": (0, 1), "tensor": (0, 0), "1x1": (1, 1)}


def grid_shape(block, rows, cols):
    return tuple(size // side if side else 1 for size, side in zip((rows, cols), BLOCKS[block], strict=True))


def _spread(grid, like):
    for dim in (0, 1):
        grid = grid.repeat_interleave(like.shape[dim] // grid.shape[dim], dim)
    return grid


def _blocks(v, block):
    """[blocks down, blocks across, the values of each in row-major order]"""
    down, across = grid_shape(block, *v.shape)
    return v.reshape(down, len(v) // down, across, -1).transpose(1, 2).flatten(2)


def _peak(blocks):
    """Of values that tie, as the copies that `pick` makes do, each gets a share."""
    first = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    return (blocks * (blocks == first)).sum(-1) / (blocks == first).sum(-1)


def _picked(v, block, index):
    values = _blocks(v, block)
    spread = torch.stack([_spread(values[..., k], v) for k in range(values.shape[-1])], -1)
    return spread.gather(-1, index.clamp(0, values.shape[-1] - 1).expand(v.shape)[..., None])[..., 0]


def _pos(v, n):
    return torch.arange(v.shape[1]) % n


_REDUCTIONS = {
    "sum": lambda blocks: blocks.sum(-1),
    "amax": lambda blocks: blocks.abs().amax(-1),
    "highest": lambda blocks: blocks.amax(-1),
    "lowest": lambda blocks: blocks.amin(-1),
    "peak": _peak,
}
_OPERATIONS = {
    "{a} + {b}": lambda a, b: a + b,
    "{a} - 0.5 * {b}": lambda a, b: a - 0.5 * b,
    "-{a} * {b}": lambda a, b: -a * b,
    "{a} / (1 + abs({b}))": lambda a, b: a / (1 + b.abs()),
    "sqrt({a} * {a} + 0.5)": lambda a, b: (a * a + 0.5).sqrt(),
    "exp(-abs({a})) * {b}": lambda a, b: (-a.abs()).exp() * b,
    "min({a}, 0.7 * {b} + 0.1)": lambda a, b: torch.minimum(a, 0.7 * b + 0.1),
    "max({a}, {a})": lambda a, b: torch.maximum(a, a),
    "clamp({a}, -0.9, 1.1)": lambda a, b: a.clamp(-0.9, 1.1),
    "where({first} > 0.2 or pos(4) == 0, {a}, 2 * {b})": None,
    "hadamard({a}, 8) / 3": lambda a, b: hadamard(a, 8) / 3,
    "{a} * _factors[mod(pos(8), 3)]": lambda a, b: a * torch.tensor([2, -1, 0.5])[_pos(a, 8) % 3],
    "pick({a}, 3 - pos(4), 1x4)": lambda a, b: _picked(a, "1x4", 3 - _pos(a, 4)),
    "pick({a}, 3 * pos(8), 2x8)": lambda a, b: _picked(a, "2x8", 3 * _pos(a, 8)),
    "pick({a}, 2, column) + {b}": lambda a, b: _picked(a, "column", torch.tensor(2)) + b,
    "bf16({a}) * e4m3({b}, stochastic)": lambda a, b: a * b,
    "rint(4 * {a}) / 4 + floor({b})": lambda a, b: a + b,
    "pow2_ceil({a}) + {b}": lambda a, b: a.abs() + b,
}


class RandomStage(NamedTuple):
    text: str
    parts: int
    inputs: dict  # the block of each
    function: object  # of one matrix and the inputs' grids


def random_stage(seed, name="mixer"):
    """For a matrix whose parts have a multiple of 4 rows and of 16 columns."""
    rng = random.Random(seed)
    parts, run = rng.choice([(1, 0), (1, 0), (2, 0), (2, 4), (3, 1)])
    names = [f"p{i}" for i in range(parts)] if parts > 1 else ["x"]
    lines = [f"split {', '.join(names)} = x{f' by {run}' * bool(run)}"] * (parts > 1)
    first, inputs, steps = names[0], {}, []
    for number in range(rng.randint(3, 7)):
        a, b, own = names[-1], rng.choice(names), f"v{number}"
        kind, block = rng.choice(["input", "reduce", *["operation"] * 4]), rng.choice(list(BLOCKS)[:-1])
        if kind == "input":
            inputs[given := f"{name}{number}"] = block = rng.choice(list(BLOCKS))
            lines += [f"input {given} per {block}", f"let {own} = {a} * {given} + {given}"]
            steps.append(lambda v, a=a, given=given: (v[a] + 1) * _spread(v[given], v[a]))
        elif kind == "reduce":
            how = rng.choice(list(_REDUCTIONS))
            lines += [f"let r{number} per {block} = {how}({a})", f"let {own} = {b} + r{number} / 8 * {a}"]
            steps.append(
                lambda v, a=a, b=b, how=how, block=block: (
                    v[b] + _spread(_REDUCTIONS[how](_blocks(v[a], block)), v[a]) / 8 * v[a]
                )
            )
        else:
            text, function = rng.choice(list(_OPERATIONS.items()))
            lines.append(f"let {own} = {text.format(a=a, b=b, first=first)}")
            steps.append(
                lambda v, a=a, b=b, f=function: (
                    f(v[a], v[b])
                    if f
                    else torch.where((v[first] > 0.2) | (_pos(v[a], 4) == 0), v[a], 2 * v[b])
                )
            )
        names.append(own)

    def function(x, **given):
        runs = x.unflatten(1, (-1, parts, run or x.shape[1] // parts))
        values = given | {names[i]: runs[:, :, i].flatten(1) for i in range(parts)}
        for own, step in zip(names[parts:], steps, strict=True):
            values[own] = step(values)
        return values[names[-1]]

    body = "\n  ".join([*lines[: parts > 1], "array _factors = [2, -1, 0.5]", *lines[parts > 1 :]])
    return RandomStage(f"stage {name} {{\n  {body}\n  yield {names[-1]}\n}}\n", parts, inputs, function)
