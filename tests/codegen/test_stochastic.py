"""Matrices, groups and the halves of a dual quantization draw stochastic bits of their own."""

import pytest
import torch

import qdsl

COIN = qdsl.parse("format coin { data: u8 round stochastic = x  decode = data }")
STEP = 0x9E3779B97F4A7C15  # as the manual gives it
BACKENDS = ["emulator", "sim:sm_90", "sim:gfx950+general", pytest.param("gpu", marks=pytest.mark.gpu)]


def halves(*shape):
    return torch.full(shape, 0.5)


def are_independent(tosses, others):
    """Fair coins agree half of the time, here to within 4.5 standard deviations."""
    return abs((tosses == others).float().mean() - 0.5) < 4.5 * 0.5 / tosses.numel() ** 0.5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stacking", ["batched", "counts", "offsets"])
def test_matrix_m_rounds_as_it_would_alone_with_its_own_seed(stacking, backend):
    device, seed = "cuda" if backend == "gpu" else "cpu", 2**63 - 5
    options = {
        "batched": {"batched": True, "seed": seed},
        "counts": {"counts": torch.tensor([4, 4, 4], device=device).int(), "seed": seed},
        "offsets": {
            "offsets": torch.tensor([4, 8, 12], device=device).int(),
            "seed": torch.tensor(seed, device=device),
        },
    }[stacking]
    x = halves(12, 64) if stacking == "offsets" else halves(3, 4, 64)
    found = COIN.quantize(x.to(device), backend=backend, **options).tobytes("data")
    alone = [COIN.quantize(halves(4, 64), seed=(seed + m * STEP) % 2**64).tobytes("data") for m in range(3)]
    assert found == b"".join(alone)


def test_matrices_are_independent_within_a_call_and_of_those_of_the_next_seed():
    calls = [COIN.quantize(halves(4, 64, 256), batched=True, seed=seed)["data"] for seed in (0, 1)]
    pairs = torch.combinations(torch.arange(8))
    assert all(are_independent(*torch.cat(calls)[pair]) for pair in pairs)


def test_the_halves_of_a_dual_quantization_round_an_element_independently_off_the_diagonal():
    rowwise, colwise = (half["data"] for half in COIN.quantize_dual(halves(256, 256), seed=0))
    assert torch.equal(colwise, COIN.quantize(halves(256, 256), seed=0)["data"])
    above = torch.ones(256, 256).triu(1).bool()  # those below are the same pairs of draws
    assert are_independent(rowwise[above], colwise.T[above])
