"""Ranks over gloo must give the gradients of one. Run as a script, this file is the ranks."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qdsl
from qdsl.nn import Recipe, recipe
from tests.support.ranks import as_rank, assert_ranks_pass
from tests.support.tensors import normal

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}
BY_SEQUENCE = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
X, G = (normal(2, 10, 32, dtype=torch.float32, seed=seed) for seed in (1, 2))


def mlp(own, width=64):
    """Its halves differ in size, so a rank's own maximum is not the tensor's."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))
    model[0].weight.data[: width // 2] *= 3
    return qdsl.nn.swap(model, own) if own else model


def step(model, x=X, g=G):
    """The result, and all the gradients."""
    y = model(x := x.clone().requires_grad_())
    y.backward(g)
    found = [y.detach() + 0, x.grad, *(each.grad for each in model.parameters())]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]


def check_tensor_parallelism(mesh):
    turned = qdsl.load("te_nvfp4_hadamard")
    nearest = Recipe(*map(qdsl.load, ("te_nvfp4", "te_nvfp4_2d", "te_nvfp4")), wgrad=(turned, turned))
    for own in (recipe("hybrid"), recipe("mxfp8"), nearest, Recipe(weights=qdsl.load("nvfp4"))):
        torch.testing.assert_close(step(parallelize_module(mlp(own), mesh, PLAN)), step(mlp(own)))
    own, mine = recipe("hybrid"), lambda tensor: tensor.chunk(2, 1)[mesh.get_local_rank()]
    y, of_x, *others = step(mlp(own))
    found = step(parallelize_module(mlp(own), mesh, BY_SEQUENCE), mine(X), mine(G))
    torch.testing.assert_close(found, [mine(y), mine(of_x), *others])
    swapped_later = qdsl.nn.swap(parallelize_module(mlp(None), mesh, PLAN), own)
    torch.testing.assert_close(step(swapped_later), [y, of_x, *others])
    by_tokens = (distribute_tensor(each, mesh, [Shard(1)]) for each in (X, G))
    torch.testing.assert_close(step(distribute_module(mlp(own), mesh), *by_tokens), [y, of_x, *others])
    with pytest.raises(qdsl.QdslError, match="cuts through"):
        step(parallelize_module(mlp(recipe("mxfp8"), width=96), mesh, PLAN))


def check_stochastic_gradients(mesh):
    """The ranks draw their own bits, so they agree with one only as well as two draws of one do."""
    sharded = step(parallelize_module(mlp(recipe("nvfp4")), mesh, PLAN))
    model = mlp(recipe("nvfp4"))
    first, second = step(copy.deepcopy(model)), step(model)
    torch.testing.assert_close(sharded[0], first[0])
    for found, one, other in zip(sharded[1:-1], first[1:], second[1:], strict=False):
        assert (found - one).norm() < 1.5 * (other - one).norm()
    twins = distribute_tensor(normal(1, 32).repeat(2, 1), mesh, [Shard(0)])
    seeds = distribute_tensor(torch.tensor([3, 4]), mesh, [Shard(0)])
    format = qdsl.load("mxfp4(mode = stochastic)")
    wanted = format.quantize(twins.to_local(), seed=3 + mesh.get_local_rank())
    assert torch.equal(format.quantize(twins, seed=seeds).dequantize(), wanted.dequantize())


def check_fsdp(mesh, parallelize=lambda model: model):
    """Each rank has one sequence, and FSDP takes the mean of their gradients."""
    for own in (recipe("hybrid"), Recipe(weights=qdsl.load("nf4(block = 1x32)"))):
        model, rank = parallelize(mlp(own)), mesh.get_local_rank()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        alone = [step(mlp(own), x, g) for x, g in zip(X, G, strict=True)]
        means = [(first + second) / 2 for first, second in zip(*alone, strict=True)]
        torch.testing.assert_close(step(model, X[rank], G[rank]), [*alone[rank][:2], *means[2:]])


def check_fsdp_keeps_no_weight(mesh):
    layer, saved = fully_shard(mlp(recipe("hybrid"))[0], mesh=mesh, reshard_after_forward=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(X.clone().requires_grad_())
    assert sum(each.untyped_storage().nbytes() for each in saved) == X.numel() + 4
    with pytest.raises(qdsl.QdslError, match="swap the layers first"):
        qdsl.nn.training_matmul(X, distribute_tensor(X[0], mesh, [Replicate()]), recipe("hybrid"))


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.full)])
def test_ranks_give_the_gradients_of_one(ranks, tmp_path):
    assert_ranks_pass("tests.nn.test_parallel", ranks, tmp_path)


if __name__ == "__main__":
    with as_rank() as ranks:
        if ranks == 2:
            for check in (
                check_tensor_parallelism,
                check_stochastic_gradients,
                check_fsdp,
                check_fsdp_keeps_no_weight,
            ):
                check(init_device_mesh("cpu", (2,)))
        else:
            both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
            check_fsdp(both["data"], lambda model: parallelize_module(model, both["tensor"], PLAN))
