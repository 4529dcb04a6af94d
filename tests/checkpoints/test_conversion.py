import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import convert, load_folder
from qdsl.checkpoints.ranks import Rank
from tests.support.architectures import build, hollow
from tests.support.models import SCHEMES, raw_tensors, save, snapshot, write_gpt2, write_shards
from tests.support.tensors import bits, stored

W8A8 = qdsl.load("compressed_w8a8")
SHARDS = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]


@pytest.mark.parametrize("spec", ["nf4", "gguf_q4_0", "fp8_per_group_tma", "primus_mxfp4_stochastic"])
def test_any_format_is_written_as_qdsls_own(spec, model, out):
    format = qdsl.load(spec)
    convert(model, format, out, kind="qdsl")
    original, loaded = raw_tensors(model), load_folder(out)
    assert loaded.keys() == original.keys()
    for name, tensor in original.items():
        if "proj" in name:
            assert stored(loaded[name]) == stored(format.quantize(tensor, seed=0))
        else:
            assert bits(loaded[name]) == bits(tensor)
    assert not list(out.glob("model*"))


def test_the_files_of_a_checkpoint(model, out):
    (model / "pytorch_model.bin").touch()
    (model / "pytorch_model.bin.index.json").touch()
    convert(model, W8A8, out)
    others = ["config.json", "model.safetensors.index.json", "qdsl.json", "tokenizer.json"]
    assert {file.name for file in out.iterdir()} == {*SHARDS, *others}
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == raw_tensors(out).keys()
    assert index["metadata"]["total_size"] == 6 * (64 * 192 + 64 * 2 + 192 * 2)


def test_transposed_weights_are_quantized_along_their_inputs(tmp_path, out):
    model, name = write_gpt2(tmp_path / "gpt2"), "transformer.h.0.mlp.c_fc.weight"
    with pytest.raises(QdslError, match="transposed"):
        convert(model, W8A8, out, kind="compressed-tensors")
    convert(model, W8A8, out)
    assert stored(load_folder(out)[name]) == stored(W8A8.quantize(raw_tensors(model)[name].T))


@pytest.mark.parametrize(
    ("spec", "kind", "message"),
    [
        ("compressed_w4a16", None, r"(?s)layers.0.proj, .* 3 more:.*width of 192 .* 1x128"),
        ("compressed_fp8_block", None, "width of 192 .* 128x128"),
        ("nf4", "compressed-tensors", "none of its schemes"),
        ("nf4", "gguf", "unknown kind"),
        ("int8_static", None, "must be given"),
        ("rms_norm | mxfp8", None, "'weight' must be given"),
        ("silu_mul | mxfp8", None, "changes the shape"),
        ("primus_mxfp4_hadamard", None, "layers.0.proj.* rotated"),
        ("signed_hadamard | compressed_w8a8", None, "layers.0.proj.* rotated"),
    ],
)
def test_refusals_come_before_anything_is_written(spec, kind, message, model, out):
    with pytest.raises(QdslError, match=message):
        convert(model, qdsl.load(spec), out, kind=kind)
    assert not out.parent.exists()


def test_a_format_for_activations_goes_into_the_configuration(tmp_path, out):
    model, inputs = save(build("llama"), tmp_path / "model"), qdsl.load("int8_per_token")
    assert convert(model, W8A8, out, activations=inputs).scheme is None
    assert qdsl.nn.load(hollow("llama"), out).model.layers[0].mlp.up_proj.activations == inputs
    with pytest.raises(QdslError, match="their own formats for activations"):
        convert(model, W8A8, tmp_path / "other", kind="compressed-tensors", activations=inputs)
    with pytest.raises(QdslError, match="do not cancel"):
        convert(model, W8A8, tmp_path / "other", activations=qdsl.load("te_nvfp4_hadamard"))


def test_two_ranks_share_the_shards_and_write_what_one_does(model, out, tmp_path):
    barrier, done = threading.Barrier(2, timeout=60), set()

    class Thread(Rank):
        def wait_for_all(self):
            barrier.wait()

    def work(index):
        convert(model, W8A8, out, rank=Thread(index, 2), progress=lambda shard, *_: done.add((index, shard)))

    convert(model, W8A8, tmp_path / "alone")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert done == {(0, SHARDS[0]), (0, SHARDS[2]), (1, SHARDS[1])}
    assert snapshot(out) == snapshot(tmp_path / "alone")


@pytest.mark.full
def test_torchrun_starts_such_ranks(model, out, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["qdsl", "convert", model, "--format", "compressed_nvfp4", "--out", out]
    run = subprocess.run(
        [sys.executable, "-m", *launch, "--tee=2", f"--log-dir={tmp_path}", "-m", *command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    done = re.findall(r"\[default(\d)\]:(model\S+) 4/4", run.stderr)
    assert sorted(done) == [("0", SHARDS[0]), ("0", SHARDS[2]), ("1", SHARDS[1])]
    convert(model, qdsl.load("compressed_nvfp4"), tmp_path / "alone")
    assert snapshot(out) == snapshot(tmp_path / "alone")


def test_a_shard_is_not_parsed_again_for_each_tensor(tmp_path):
    """So a tensor takes as long in a shard of many as in a shard of few."""

    def seconds_each(count):
        folder = write_shards(tmp_path / str(count), shards=1, layers=count, shape=(1, 32))
        times = []
        convert(
            folder,
            W8A8,
            folder / "out",
            skip=["*.layers.??*.proj"],
            progress=lambda *_: times.append(time.process_time()),
        )
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))

    assert seconds_each(1500) < 3 * seconds_each(50)


def peak_bytes(model, spec, out):
    program = """if True:
        import sys, qdsl.checkpoints
        qdsl.checkpoints.convert(sys.argv[1], qdsl.load(sys.argv[2]), sys.argv[3])
        print(open("/proc/self/status").read())
    """
    status = subprocess.check_output([sys.executable, "-c", program, model, spec, out], text=True)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


@pytest.mark.full
@pytest.mark.parametrize("spec", ["compressed_w8a8", "compressed_nvfp4", "marlin_int4"])
@pytest.mark.parametrize(("layers", "shape"), [(32, (1024, 1024)), (1, (8192, 4096))])
def test_memory_stays_under_twice_a_shard_and_a_constant(spec, layers, shape, model, tmp_path):
    large = write_shards(tmp_path / "large", shards=4, layers=layers, shape=shape)
    shard = (large / "part0.safetensors").stat().st_size
    constant = peak_bytes(model, spec, tmp_path / "a") + (32 << 20)
    assert peak_bytes(large, spec, tmp_path / "b") < 2 * shard + constant


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [*SCHEMES, "marlin_int4"])
def test_the_gpu_writes_what_the_cpu_does(spec, model, out, tmp_path, monkeypatch):
    convert(model, qdsl.load(spec), out)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    convert(model, qdsl.load(spec), tmp_path / "cpu")
    assert snapshot(out) == snapshot(tmp_path / "cpu")
