import copy
import io

import pytest
import torch

import qdsl
from qdsl.checkpoints import convert
from tests.support.architectures import IDS, build, decoded_state, gap, hollow
from tests.support.models import save
from tests.support.tensors import normal

# Gated; with biases, transposed and interleaved; without a gate.
KINDS = ["mixtral", "gpt_oss", "nemotron_h"]
# The second expert has no token.
CHOSEN = torch.tensor([[3, 0], [0, 2], [2, 3], [3, 2], [0, 3]])


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed(dtype=torch.float32, device="cpu"):
    return (
        normal(5, 64, dtype=dtype).to(device),
        CHOSEN.to(device),
        normal(5, 2, dtype=dtype).softmax(-1).to(device),
    )


@pytest.mark.parametrize("name", KINDS)
def test_values_and_gradients_are_those_of_the_host_with_the_decoded_weights(name):
    model, twin = qdsl.nn.swap(build(name).float(), "nvfp4"), build(name).float()
    twin.load_state_dict(decoded_state(model))
    assert isinstance(experts_of(model), qdsl.nn.Experts)
    x, chosen, weights = routed()
    leaves = x.requires_grad_(), weights.requires_grad_()
    results = [experts_of(each)(x, chosen, weights) for each in (model, twin)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), leaves) for each in results), rtol=1e-4, atol=1e-4
    )


def test_a_token_of_no_expert_adds_nothing():
    experts, (x, chosen, weights) = experts_of(qdsl.nn.swap(build("gpt_oss").float(), "nf4")), routed()
    elsewhere = torch.stack([chosen[:, 0], torch.full((5,), 4)], 1)
    torch.testing.assert_close(experts(x, elsewhere, weights), experts(x, chosen[:, :1], weights[:, :1]))


@torch.no_grad()
def test_it_compiles_whole_and_never_reads_the_routing():
    experts = experts_of(qdsl.nn.swap(build("gpt_oss"), "mxfp4", "ptpc_fp8"))
    arguments = routed(torch.bfloat16)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*arguments), experts(*arguments))
    assert experts.to("meta")(*routed(torch.bfloat16, "meta")).shape == (5, 64)


def test_its_state_survives_files_and_copies():
    model, fresh = qdsl.nn.swap(build("gpt_oss"), "nf4"), qdsl.nn.swap(hollow("gpt_oss"), "nf4")
    experts_of(fresh).load_state_dict(experts_of(model).state_dict(), assign=True)
    torch.save(model, file := io.BytesIO())
    pickled, arguments = torch.load(io.BytesIO(file.getvalue()), weights_only=False), routed(torch.bfloat16)
    for other in (fresh, pickled, copy.deepcopy(model)):
        assert torch.equal(experts_of(other)(*arguments), experts_of(model)(*arguments))
    with pytest.raises(qdsl.QdslError, match="another format"):
        qdsl.nn.swap(build("gpt_oss"), "nf4_low_nibble_first").load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
def test_a_recipe_trains_the_hosts_own_parameters(name):
    model, plain = build(name).float(), build(name).float()
    before = model.state_dict(keep_vars=True)
    qdsl.nn.swap(model, qdsl.nn.recipe("mxfp8"), skip=["*.self_attn.*"])
    assert {key: id(each) for key, each in model.state_dict(keep_vars=True).items()} == {
        key: id(each) for key, each in before.items()
    }
    for each in (model, plain):
        each(IDS, labels=IDS).loss.backward()
    assert 0 < gap(*(experts_of(each).gate_up_proj.grad for each in (model, plain))) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "activations"), [("mixtral", None), ("gpt_oss", "mxfp8")])
@torch.no_grad()
def test_on_a_gpu_it_waits_for_nothing_and_a_graph_follows_the_routing(name, activations, tmp_path):
    convert(save(build(name), tmp_path / "in"), qdsl.load("nvfp4"), tmp_path / "out")
    model = qdsl.nn.load(build(name).cuda(), tmp_path / "out", activations)
    swapped = qdsl.nn.swap(build(name).cuda(), "nvfp4", activations)
    on_cpu = qdsl.nn.swap(build(name), "nvfp4", activations)
    for each in (model, swapped):
        torch.testing.assert_close(
            decoded_state(each), decoded_state(on_cpu), rtol=0, atol=0, check_device=False
        )
    experts, (x, chosen, weights) = experts_of(model), routed(torch.bfloat16, "cuda")
    wanted = experts(x, chosen, weights)
    assert gap(wanted.cpu(), experts_of(on_cpu)(*routed(torch.bfloat16))) < 0.02
    torch.compiler.reset()
    assert gap(torch.compile(experts, fullgraph=True)(x, chosen, weights), wanted) < 0.02
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = experts(x, chosen, weights)
    chosen.copy_((chosen + 1) % 4)
    graph.replay()
    assert torch.equal(found, experts(x, chosen, weights))
