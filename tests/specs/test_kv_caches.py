"""The caches' bytes, against those that vLLM's kernels wrote."""

import numpy as np
import pytest
import torch

import qdsl
from qdsl.model.numbers import BF16
from qdsl.runtime.aot.kernel_sets import indexed_jobs
from tests.support.fuzzing import DATA
from tests.support.library import assert_same, fp8
from tests.support.operands import load
from tests.support.programs import instructions, program_of, scratch_bytes
from tests.support.tensors import normal

KV, RECENT = ({k: torch.tensor(v) for k, v in np.load(DATA / f"{n}.npz").items()} for n in ("kv", "recent"))
BACKENDS = ["emulator", "sim:sm_90", "sim:gfx950", pytest.param("gpu", marks=pytest.mark.gpu)]
FILL = 0xA5

# The shape that is wrapped, the slots, the tokens and the bytes.
RECORDED = {
    "fp8_kv": ((192, 2, 128), KV["slots"], KV["flash.x"], KV["flash.cache"]),
    "deepseek_v32_kv": ((192, 576), KV["slots"], KV["mla.x"], KV["mla.cache"]),
    "deepseek_v32_indexer": ((192, 128), KV["slots"], KV["indexer.x"], KV["indexer.cache"]),
    "deepseek_v4_kv": ((128, 512), RECENT["v4.slots"], RECENT["v4.x"], RECENT["v4.cache"]),
    **{
        name: ((16, 2, 256), RECENT["turboquant.slots"], RECENT["turboquant.x"], RECENT[f"turboquant.{bits}"])
        for name, bits in (("turboquant_kv", 4), ("turboquant_kv_3bit", 3))
    },
}


def written(name, shape, nbytes, slots, x, backend="emulator", **stored):
    """The memory of a cache after one write, and the cache."""
    device = "cuda" if backend == "gpu" else "cpu"
    memory = torch.full((nbytes,), FILL, dtype=torch.uint8, device=device)
    stored = {key: value.to(device) for key, value in stored.items()}
    cache = load(name).wrap(shape, **{load(name).definition.recipe(BF16).by_row[0].name: memory}, **stored)
    cache.write(slots.to(device), x.to(device, torch.bfloat16), backend=backend)
    return memory.cpu(), cache


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", RECORDED)
def test_a_write_gives_vllms_bytes_and_leaves_the_rest(name, backend):
    shape, slots, x, wanted = RECORDED[name]
    stored = {"scale": KV["flash.scale"]} if name == "fp8_kv" else {}
    memory, _ = written(name, shape, wanted.numel(), slots, x, backend, **stored)
    assert_same(memory, wanted.flatten())


@pytest.mark.parametrize(
    ("name", "error"), [("deepseek_v32_kv", 0.03), ("deepseek_v32_indexer", 0.03), ("deepseek_v4_kv", 0.03)]
)
def test_written_rows_are_read_back(name, error):
    shape, slots, x, wanted = RECORDED[name]
    found = written(name, shape, wanted.numel(), slots, x)[1].dequantize(torch.float32, rows=slots)
    assert not found[slots < 0].any() and (found - x)[slots >= 0].norm() < error * x.norm()


SLOTS, X = torch.tensor([17, 2, -1, 31]), normal(4, 256)


def test_each_head_is_divided_by_its_own_scale():
    scales = torch.tensor([0.011, 0.3])
    memory, _ = written("fp8_kv_per_head", (32, 256), 32 * 256, SLOTS, X, scale=scales)
    wanted = torch.full((32, 256), FILL, dtype=torch.uint8)
    wanted[SLOTS[SLOTS >= 0]] = fp8(X / scales.repeat_interleave(128)).view(torch.uint8)[SLOTS >= 0]
    assert_same(memory, wanted.flatten())


def test_a_page_of_nvfp4_holds_its_tokens_codes_and_then_their_scales():
    outer = torch.tensor([2.0**-9])
    memory, _ = written("nvfp4_kv", (32, 256), 32 * 144, SLOTS, X, outer=outer)
    pages, plain = memory.view(2, -1), load("nvfp4").quantize(X, outer=outer)
    codes, scales = pages[:, : 16 * 128].reshape(32, 128), pages[:, 16 * 128 :].reshape(32, 16)
    for found, name in (codes, "data"), (scales, "scale"):
        wanted = torch.full_like(found, FILL)
        wanted[SLOTS[SLOTS >= 0]] = plain[name].view(torch.uint8)[SLOTS >= 0]
        assert_same(found, wanted)


@pytest.mark.parametrize(
    ("spec", "width", "target"),
    [
        ("fp8_kv", 1024, "sm_90"),
        ("deepseek_v32_kv", 576, "sm_90"),
        ("deepseek_v32_indexer", 128, "sm_90"),
        ("head_rms_norm | rope | fp8_kv_per_head", 1024, "sm_90"),
        ("mla_norm_rope | deepseek_v32_kv", 576, "gfx950"),
    ],
)
def test_a_write_is_one_launch_with_wide_loads_and_no_spill(spec, width, target):
    *_, job = indexed_jobs(qdsl.load(spec).definition.recipe(BF16), BF16, width)
    few, many = (program_of(job, target, (tokens, width)) for tokens in (3, 16384))
    assert job.name.startswith("write") and len(few.summary) == len(many.summary) == 1
    assert few.general_because is many.general_because is None
    assert set(scratch_bytes(many.source).values()) == {0}
    assert {"sm_90": "LDG.E.128", "gfx950": "load_dwordx4"}[target] in instructions(many)
