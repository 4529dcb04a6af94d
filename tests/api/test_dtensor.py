"""Shards over gloo must hold the codes of the whole tensor. Run as a script, this file is the ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import qdsl
from tests.support.ranks import as_rank, assert_ranks_pass
from tests.support.tensors import bits, normal

REDUCING = "format f {{ s: f32 per {} = {}(x)  data: f32 = x  decode = where(data == data, s, s) }}"


def reducing(kind, block):
    return qdsl.parse(REDUCING.format(block, kind))


def sharded(x, mesh, dims):
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def assert_agrees(fmt, x, mesh, *dims, **options):
    q, whole = fmt.quantize(sharded(x, mesh, dims), **options), fmt.quantize(x, **options)
    expected = sharded(whole.dequantize(torch.float32), mesh, dims).to_local()
    assert bits(q.dequantize(torch.float32)) == bits(expected), (fmt, dims)


def assert_refused(reason, spec, x, mesh, *dims, **options):
    fmt = qdsl.load(spec) if isinstance(spec, str) else spec
    with pytest.raises(qdsl.QdslError, match=reason):
        fmt.quantize(sharded(x, mesh, dims), **options)


def assert_same_gradients(fmt, mesh, dim, x, batched=False, **given):
    """Each given value is a tensor and the dimension that it is sharded on, if any."""
    results = []
    for place in (lambda tensor, _: tensor.clone(), lambda tensor, dim: sharded(tensor, mesh, [dim])):
        leaves = {name: place(*pair).requires_grad_() for name, pair in ({"x": (x, dim)} | given).items()}
        y = fmt.fake_quantize(batched=batched, seed=3, **leaves)
        results.append(
            torch.autograd.grad(y, list(leaves.values()), place(normal(*y.shape, dtype=y.dtype, seed=1), dim))
        )
    torch.testing.assert_close(
        [each.full_tensor() for each in results[1]], list(results[0]), rtol=1e-4, atol=1e-4
    )


def check_gradients(mesh):
    x, weight, scale = normal(6, 64, dtype=torch.float32), torch.linspace(1, 2, 64), torch.tensor(0.02)
    normed = qdsl.load("rms_norm | signed_hadamard | int8_per_token")
    assert_same_gradients(normed, mesh, 0, x, weight=(weight, None), scale=(scale, None))
    assert_same_gradients(normed, mesh, 1, x, weight=(weight, 0), scale=(scale.repeat(6), None))
    assert_same_gradients(normed, mesh, 0, x.view(2, 3, 64), batched=True, weight=(weight, None))
    assert_same_gradients(qdsl.load("silu_mul | int8_static"), mesh, 0, x[:1], scale=(scale, None))
    text = "s: f32 per tensor  d: i8 round stochastic = pick(x, 3 - pos(4), 1x4) / s  decode = d * s"
    assert_same_gradients(
        qdsl.parse(f"format f {{ {text} }}"), mesh, 0, x.view(2, 3, 64), True, s=(scale, None)
    )


def check_two_ranks(mesh):
    x = normal(8, 64, dtype=torch.float32)
    edges = x.abs().neg()
    edges[1, 40], edges[6, 3] = torch.nan, torch.nan
    edges[2, 5], edges[3, 50], edges[3, 9], edges[5, 9] = -0.0, 0.0, -0.0, 0.0
    ties = x.clamp(-1, 1)
    for dim in (0, 1):
        for spec in ("nvfp4", "fp8_per_token", "int8_per_token_azp", "rms_norm | mxfp8"):
            assert_agrees(qdsl.load(spec), x, mesh, dim, **{"weight": 2.0} if "norm" in spec else {})
        for kind in ("amax", "highest", "lowest", "peak", "sum"):
            for block in ("row", "column", "tensor"):
                for values in (x, edges, ties):
                    assert_agrees(reducing(kind, block), values, mesh, dim)
    assert_agrees(qdsl.load("nvfp4"), x, mesh, None)
    assert_agrees(reducing("highest", "tensor"), -x[:1].abs(), mesh, 0)  # the second shard is empty
    assert_agrees(reducing("sum", "row"), x[:, :63], mesh, 1)
    assert_agrees(qdsl.load("nvfp4"), x.view(2, 4, 64), mesh, 1)
    assert_agrees(qdsl.load("nvfp4"), x.view(2, 4, 64), mesh, 0, batched=True)
    assert_agrees(qdsl.load("signed_hadamard | mxfp4"), x, mesh, 1)

    noisy = qdsl.load("mxfp4(mode = stochastic)")
    assert_agrees(noisy, x.view(4, 2, 64), mesh, 0, batched=True, seed=5)
    assert_agrees(noisy, x.view(4, 2, 64), mesh, 0, batched=True, seed=torch.tensor(-5))
    assert_refused("first dimension", noisy, x.view(2, 2, 2, 64), mesh, 1, batched=True)
    torch.manual_seed(dist.get_rank())  # replicas must agree all the same
    replicas = DTensor.from_local(noisy.quantize(sharded(x, mesh, [None])).dequantize(), mesh, [Shard(0)])
    assert torch.equal(*replicas.full_tensor().chunk(2))

    fmt = qdsl.load("fp8_per_token")
    _, colwise = fmt.quantize_dual(sharded(x, mesh, [0]))
    assert bits(colwise["scale"]) == bits(fmt.quantize(x.T)["scale"])
    leaf = sharded(x, mesh, [1]).requires_grad_()
    y = fmt.fake_quantize(leaf)
    y.sum().backward()
    assert bits(y.full_tensor()) == bits(fmt.fake_quantize(x)) and leaf.grad.full_tensor().eq(1).all()

    check_gradients(mesh)

    assert_refused("shards of 24 columns: that cuts through the 1x32 blocks", "mxfp8", x[:, :48], mesh, 1)
    assert_refused("only shards of a power of two", "rms_norm | fp8_per_token", x[:, :48], mesh, 1, weight=1)
    assert_refused("stochastic rounding", "mx(mode = stochastic)", x, mesh, 0)
    assert_refused("pos\\(16\\)", "signed_hadamard | fp8_per_token", x[:, :48], mesh, 1)
    assert_refused("split", "silu_mul | fp8_per_token", x, mesh, 1)
    assert_refused("interleave", reducing("sum", "tensor"), x.view(2, 4, 64), mesh, 1)
    assert_refused("between its matrices", "mxfp8", x, mesh, 0, offsets=torch.tensor([3, 8]))
    with pytest.raises(qdsl.QdslError, match="'x' is placed as Partial"):
        fmt.quantize(DTensor.from_local(x, mesh, [Partial()]))


def check_four_ranks(mesh):
    x = normal(8, 64, dtype=torch.float32).clamp(-1, 1)
    for dims in ((0, 1), (1, 0), (0, 0), (1, 1), (None, 1)):
        for kind in ("highest", "peak", "sum"):
            assert_agrees(reducing(kind, "tensor"), x, mesh, *dims)
        assert_agrees(reducing("highest", "tensor"), -x[:3].abs(), mesh, *dims)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.full)])
def test_shards_have_the_codes_of_the_whole(ranks, tmp_path):
    assert_ranks_pass("tests.api.test_dtensor", ranks, tmp_path)


if __name__ == "__main__":
    with as_rank() as ranks:
        if ranks == 2:
            check_two_ranks(init_device_mesh("cpu", (2,)))
        else:
            check_four_ranks(init_device_mesh("cpu", (2, 2)))
