import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch

import qdsl
from qdsl.nn import Linear
from tests.support.architectures import gap
from tests.support.operands import quantized, varied
from tests.support.tensors import normal, stored

# Between them: padding hidden in strides, a codebook, scales of the dtype of x, and torch's narrowest dtypes.
SPECS = ["fp8_per_group_tma", "aqlm_2x8", "compressed_w4a16", "mxfp4"]


def layer(spec, seed=0, n=13, **options):
    return Linear(quantized(spec, varied(n, 256, seed=seed)), normal(n, seed=seed), **options)


@pytest.mark.parametrize("spec", SPECS)
def test_it_multiplies_by_its_weight(spec):
    w, bias, x = quantized(spec, varied(13, 256)), normal(13), normal(2, 3, 256)
    assert torch.equal(Linear(w, bias)(x), qdsl.matmul(x, w, bias))
    with torch.no_grad():
        assert torch.equal(Linear(w, None, "mxfp8")(x), qdsl.matmul(qdsl.load("mxfp8").quantize(x), w))


@pytest.mark.parametrize("spec", SPECS)
def test_its_state_survives_files_and_copies(spec):
    original, x = layer(spec), normal(3, 256)
    loaded, built = layer(spec, seed=1), layer(spec).to("meta")
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(original.state_dict())))
    built.load_state_dict(original.state_dict(), assign=True)
    torch.save(original, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, built, pickled, copy.deepcopy(original)):
        assert torch.equal(other(x), original(x))


@pytest.mark.parametrize("spec", SPECS)
def test_a_change_of_dtype_leaves_the_codes_alone(spec):
    before = stored(layer(spec).weight)
    half = layer(spec).to(torch.float16)
    assert stored(half.weight) == before
    assert half.bias.dtype == half(normal(2, 256).half()).dtype == torch.float16


def test_the_state_of_another_format_is_refused_before_any_of_it_is_loaded():
    own = layer("mxfp8")
    before = stored(own.weight)
    with pytest.raises(qdsl.QdslError, match="another format"):
        own.load_state_dict(layer("mxfp8(element = e5m2)", seed=1).state_dict())
    assert stored(own.weight) == before


@torch.no_grad()
def test_a_whole_module_that_release_0_1_0_pickled_runs_and_can_be_swapped_again():
    saved = torch.load(Path(__file__).parents[1] / "data" / "0.1.0" / "module.pt", weights_only=False)
    module, x, y = saved["module"], saved["x"], saved["y"]
    torch.testing.assert_close(module(x), y)
    module.load_state_dict(module.state_dict())
    assert gap(qdsl.nn.swap(module, "gguf_q8_0")(x), y) < 0.1


def test_rotations_that_cancel():
    rotated, w, x = qdsl.load("signed_hadamard | mxfp8"), normal(16, 64), normal(4, 64)
    assert gap(Linear(rotated.quantize(w), None, rotated)(x), x @ w.T) < 0.1
    assert gap(Linear(rotated.quantize(w))(rotated.quantize(x)), x @ w.T) < 0.1


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: torch.nn.functional.linear(x, w),
        lambda w, x: x @ w.T + x @ w.t() + (w @ x.T).T,
        lambda w, x: torch.cat([w, 2 * w.data, w[:3] - 1, -w.detach()]),
        lambda w, x: torch.einsum("nk,mk->mn", w.to(x.dtype), x) / w.size(1) ** w.ndim,
    ],
)
def test_a_parent_computes_with_the_decoded_weight(use):
    own, x = layer("mxfp4").float(), normal(2, 256).float()
    assert torch.equal(use(own.weight, x), use(own.weight.dequantize(torch.float32), x))


def test_the_weight_is_still_a_quantized_tensor(tmp_path):
    own, x = layer("mxfp4"), normal(2, 256)
    assert torch.equal(qdsl.matmul(x, own.weight.to("cpu"), own.bias), own(x))
    qdsl.save_file({"w": own.weight}, tmp_path / "file")
    assert (
        stored(qdsl.load_file(tmp_path / "file")["w"])
        == stored(copy.deepcopy(own.weight))
        == stored(own.weight)
    )


def test_it_follows_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert layer("mxfp4").float()(normal(2, 256).float()).dtype == torch.bfloat16


@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_gradients_pass_through_it(activations):
    own, x = layer("mxfp4", activations=activations).float(), normal(2, 256).float().requires_grad_()
    own(x).sum().backward()
    torch.testing.assert_close(x.grad, own.weight.dequantize(torch.float32).sum(0).expand(2, -1))
    assert own.bias.grad.tolist() == [2] * 13


def test_it_compiles_whole_and_exports():
    own, x = layer("mxfp4", activations="ptpc_fp8"), normal(3, 256)
    with torch.no_grad():
        assert torch.equal(torch.compile(own, backend="aot_eager", fullgraph=True)(x), own(x))
        assert torch.equal(torch.export.export(own, (x,)).module()(x), own(x))
    compiled = torch.compile(own, backend="aot_eager", fullgraph=True)
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (compiled, own)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear(normal(4, 32)), "must be a Quantized"),
        (lambda: Linear(quantized("mxfp4", normal(2, 4, 32))), "must be one matrix"),
        (lambda: Linear(quantized("mxfp4", normal(4, 32)), normal(5)), "a tensor of 4 values"),
        (lambda: layer("mxfp4", activations=8), "must be a Format"),
        (lambda: layer("te_nvfp4_hadamard")(normal(2, 256)), "do not cancel"),
        (lambda: layer("mxfp4", activations="te_nvfp4_hadamard"), "do not cancel"),
        (lambda: layer("mxfp4")(normal(2, 32)), "equal last dimensions"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(qdsl.QdslError, match=message):
        make()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 70])
@pytest.mark.parametrize(
    ("spec", "activations"),
    [
        ("mxfp4", None),
        ("ptpc_fp8",) * 2,
        ("fp8_block", "fp8_per_group"),
        ("int8_per_token", "int8_per_token_azp"),
    ],
)
@torch.no_grad()
def test_it_moves_compiles_and_replays_on_a_gpu(spec, activations, rows):
    own, x = layer(spec, n=128, activations=activations), normal(rows, 256).cuda()
    on_cpu = own(x.cpu())
    wanted = own.to("cuda")(x)
    assert (wanted.cpu() - on_cpu).abs().max() < on_cpu.abs().max() / 32
    torch.compiler.reset()
    assert torch.equal(torch.compile(own, fullgraph=True)(x), wanted)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = own(x)
    x.copy_(normal(rows, 256, seed=1))
    graph.replay()
    assert torch.equal(found, own(x))
