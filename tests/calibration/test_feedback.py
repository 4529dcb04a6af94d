"""Error feedback on one matrix, against the paper's algorithm and in every format of the library."""

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.calibration import check_calibration, hessians
from qdsl.calibration.feedback import Matrix, quantize_with_feedback
from qdsl.checkpoints import suitability, weights
from qdsl.checkpoints.chunked import unshared
from qdsl.checkpoints.layers import Layer
from qdsl.model.numbers import BF16
from tests.support.tensors import normal, stored

INT4 = qdsl.parse("format int4 { s: f32 per 1x32 = amax(x) / 7  q: i4 = x / s  decode = q * s }")
VECTORS = qdsl.parse(
    """format pairs {
      array book = [1, 0, 0, 1, -1, 0, 0, -1, 1, 1, 1, -1, -1, 1, -1, -1]
      s: f32 per row = mean(abs(x)) * 1.25
      index: u3 per 1x2 = argmin(sum(square(x - s * book[2 * i + pos(2)])) for i in range(8))
      decode = s * book[2 * index + pos(2)]
    }"""
)
# One of each kind: two levels, a zero point, tiles, a record, searches, importance, sparsity and padding.
KINDS = ["nvfp4", "awq_int4", "fp8_block", "gguf_q4_k_imatrix", "hqq", "int8_2of4", "primus_mxfp4_stochastic"]
KINDS += ["deepseek_v32_kv"]  # which has column ranges
WIDTHS = {"deepseek_v32_kv": 576, "deepseek_v4_kv": 512, "deepseek_v32_indexer": 128}


def hessian_of(cols, seed=0):
    """Of inputs that are mostly a few common factors, in columns of unequal size."""
    mixed = normal(4 * cols, 8, seed=seed).float() @ normal(8, cols, seed=seed + 1).float()
    x = (mixed + normal(4 * cols, cols, seed=seed + 2)) * normal(cols, seed=seed + 3).float().mul(0.3).exp()
    hessians.regularize(hessian := hessians.second_moments([x]), len(x))
    return hessian


def calibrated(format, weight, hessian, backend=None):
    shared = unshared(format, weights.importance(format, weight, hessian.diagonal().clone()))
    return quantize_with_feedback([Matrix(format, weight, shared, backend)], hessian[None])[0]


def losses(q, weight, hessian):
    errors = q.dequantize(torch.float32) - weight
    return (errors @ hessian * errors).sum(1)


def test_the_codes_are_those_of_the_papers_algorithm():
    """Frantar et al.'s equations 2 and 3, in float64, with the columns in the order of their inputs' size."""
    weight, hessian = normal(16, 160, dtype=torch.float32), hessian_of(160)
    scales = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 7).repeat_interleave(32, 1).double()
    left, inverse, codes = weight.double(), torch.linalg.inv(hessian.double()), torch.zeros_like(scales)
    for j in hessian.diagonal().argsort(descending=True):
        codes[:, j] = (left[:, j] / scales[:, j]).round().clamp(-8, 7)
        left = left - torch.outer((left[:, j] - codes[:, j] * scales[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.equal(calibrated(INT4, weight, hessian).dequantize(), (codes * scales).float())


def can_be_calibrated(format):
    recipe = format.definition.recipe(BF16)
    inputs = {each.name for each in recipe.inputs} - {*recipe.defaults, "importance"}
    needs = inputs or recipe.arrays or any(field.must_be_given for field in recipe.fields)
    return not needs and "hadamard(" not in format.definition.export() and suitability.keeps_values(format)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in KINDS else pytest.mark.full) for name in qdsl.formats()]
)
def test_a_format_gains_or_is_refused(name):
    format, weight = qdsl.load(name), normal(64, WIDTHS.get(name, 256)) / 50
    if not can_be_calibrated(format):
        with pytest.raises(QdslError, match=r"cannot be calibrated.*\n.*\n.*(must be given|rotates|stage)"):
            check_calibration({Layer.of("up.weight", weight, False): format})
        return
    check_calibration({Layer.of("up.weight", weight, False): format})
    hessian = hessian_of(weight.shape[1])
    nearest = format.quantize(
        weight, seed=0, **weights.importance(format, weight, hessian.diagonal().clone())
    )
    found = calibrated(format, weight, hessian)
    assert found.nbytes == nearest.nbytes
    assert losses(found, weight, hessian).sum() < 0.6 * losses(nearest, weight, hessian).sum()


@pytest.mark.parametrize("name", ["nvfp4", "gguf_q4_k_imatrix", "compressed_w4a16_asym", "fp8_2of4"])
def test_uncorrelated_inputs_leave_the_formats_own_bytes(name):
    format, weight, energy = qdsl.load(name), normal(32, 256), normal(256).float().square() + 0.1
    wanted = format.quantize(weight, **weights.importance(format, weight, energy))
    assert stored(calibrated(format, weight, energy.diag())) == stored(wanted)


@pytest.mark.parametrize("format", [VECTORS, qdsl.load("primus_mxfp8_2d"), qdsl.load("nf4")], ids=str)
def test_vectors_and_ragged_blocks(format):
    weight, hessian = normal(37, 74), hessian_of(74)
    found, nearest = (
        losses(q, weight, hessian) for q in (calibrated(format, weight, hessian), format.quantize(weight))
    )
    assert (found <= nearest).all() and found.sum() < 0.8 * nearest.sum()


def test_each_matrix_of_a_batch_follows_its_own_hessian():
    format, weight = qdsl.load("fp8_block(block = 16x16)"), normal(4, 8, 32)
    first, second = hessian_of(32), hessian_of(32, seed=9)
    second *= (sizes := (first.diagonal() / second.diagonal()).sqrt()) * sizes[:, None]  # so one order serves
    found = quantize_with_feedback(
        [Matrix(format, w, unshared(format)) for w in weight], torch.stack([first, second])
    )
    wanted = map(calibrated, [format] * 4, weight, [first, first, second, second])
    assert list(map(stored, found)) == list(map(stored, wanted))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("nvfp4", "sim:sm_90"),
        *(pytest.param(name, "sim:gfx950", marks=pytest.mark.full) for name in KINDS),
        *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in KINDS),
    ],
)
def test_kernels_round_as_the_emulator_does(name, backend):
    format, cols = qdsl.load(name), WIDTHS.get(name, 256)
    weight, hessian = normal(64, cols) / 50, hessian_of(cols)
    wanted = calibrated(format, weight, hessian)
    if backend != "gpu":
        assert stored(calibrated(format, weight, hessian, backend)) == stored(wanted)
        return
    found = calibrated(format, weight.cuda(), hessian.cuda()).to("cpu")  # whose GEMMs add in another order
    assert losses(found, weight, hessian).sum() == pytest.approx(
        losses(wanted, weight, hessian).sum(), rel=0.05
    )


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("te_nvfp4_hadamard", "rotates"),
        ("fp8_static", "'scale', so it must be given"),
        ("silu_mul | mxfp8", "a stage transforms"),
    ],
)
def test_refusals_give_the_reason(spec, reason):
    format = qdsl.load(spec)
    with pytest.raises(QdslError, match=reason):
        check_calibration({Layer.of("up.weight", normal(16, 64), False): format})
