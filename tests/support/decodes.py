"""Random decodes of the kinds that the GEMM rewrites, and weights for formats that have no encoder."""

import random

import torch

import qdsl
from qdsl.model.numbers import BF16
from tests.support.operands import varied

_EVEN = 2, 4, 8, 16, 32, 64, 128, 256
_WIDTHS = _EVEN, _EVEN, (12, 24, 48, 96, 192), (20, 40, 80), (3, 6, 12)


def random_format(seed):
    """A code, and up to three products, quotients or sums with scales and constants."""
    choice = random.Random(seed).choice
    widths, height = choice(_WIDTHS), choice([1, 1, 1, 1, 2, 3, 16])
    fields = {"q": choice(["i4", "u4", "e2m1", "i3", "u2", "i8", "e2m3", "e4m3", "i5", "u1"])}

    def scale():
        name, type = (
            f"s{len(fields)}",
            choice(["f16", "bf16", "f32", "e4m3", "e5m2", "e8m0", "u4", "u2", "u1"]),
        )
        block = choice([f"{choice([1, height])}x{choice(widths)}"] * 4 + ["row", "tensor"])
        fields[name] = f"{type} per {block}"
        forms = ["(1 + {})", "(1 - {} / 2)", "({} + 0.5)"] if type[0] == "u" else ["{}", "{}", "abs({})"]
        return choice(forms).format(name)

    forms = ["q"] * 8 + ["(q - {})", "(q - 8)", "(2 * q + 1)", "(q - 0.5)"]
    choices = [f"where({{}} > 1, value(i4, q), {other})" for other in ("value(e2m1, q)", "q * q", "3")]
    decode = choice(forms + choices * 4 * (fields["q"] == "u4"))
    decode = decode.format(scale()) if "{}" in decode else decode
    for _ in range(choice([1, 2, 2, 3])):
        other = choice(["7", "127", "0.3", "2688", "1e-20", "0.5"]) if choice(range(5)) == 0 else scale()
        decode = choice(["({} * {})"] * 3 + ["({1} * {0})", "({} / {})", "({} / {})", "({} + {})"]).format(
            decode, other
        )
    declared = "  ".join(f"{name}: {type}" for name, type in fields.items())
    return qdsl.parse(f"format f {{ {declared}  decode = {decode} }}")


def with_random_codes(format, shape):
    """Weights whose fields have any codes at all."""
    seeded = torch.Generator().manual_seed(0)
    shaped = with_usual_values(format, shape)
    stored = {n: torch.randint(256, shaped.raw(n).shape, dtype=torch.uint8, generator=seeded) for n in shaped}
    return format.wrap(shape, batched=shaped.batched, **stored)


def with_usual_values(format, shape):
    """Weights whose fields hold values of a few binades around 1. All but `q` are positive."""
    given = {}
    for field in format.definition.recipe(BF16).fields:
        size = *shape[:-2], *field.codes.grid.shape(*shape[-2:])
        values = varied(*size, dtype=torch.float32, seed=len(given)) * 4
        given[field.name] = values if field.name == "q" else values.abs() + 0.25
    return format.quantize(torch.zeros(shape), batched=len(shape) == 3, **given)
