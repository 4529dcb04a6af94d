import json

import pytest
import torch

import qdsl
from qdsl.codegen import Tuning
from qdsl.dispatch import plans
from qdsl.timing import tuner
from tests.support.tensors import normal, stored
from tests.support.toys import gpu as gpu_at

HEADER = ["format", "call", "rows", "cols", "device", "us", "of", "copy", "host", "us"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["mxfp8"], "timing needs a GPU"),
        (["mxfp8", "--tune", "--json"], "timing needs a GPU"),
        (["mxfp88"], "unknown format 'mxfp88'"),
        (["mxfp8", "--shape", "0,64"], "an empty shape has nothing to time"),
        (["mxfp8", "--shape", "64"], "a shape is ROWS,COLS"),
        (["mxfp8", "--dtype", "f64"], "unknown dtype 'f64'"),
    ],
)
def test_bad_input_and_a_missing_gpu_are_named(cli, monkeypatch, args, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = cli("bench", *args)
    assert (status, out) == (2, "") and message in err


@pytest.mark.gpu
def test_the_table_has_a_row_for_each_call_that_a_format_can_make(cli):
    status, out, _ = cli("bench", "rms_norm | mxfp8", "aqlm_2x8", "--shape", "64,256", "--dual")
    card, header, *rows = out.splitlines()
    assert status == 0 and card == f"{torch.cuda.get_device_name()}, bf16" and header.split() == HEADER
    calls = [["rms_norm_mxfp8", call] for call in ("quantize", "dequantize", "dual", "matmul")]
    calls += [["aqlm_2x8", "dequantize"], ["aqlm_2x8", "matmul"]]
    assert [row.split()[:4] for row in rows] == [[*call, "64", "256"] for call in calls]


@pytest.mark.gpu
def test_json_is_all_that_is_on_standard_output(cli):
    options = (
        "--shape",
        "1,256",
        "--shape",
        "8,256",
        "--dtype",
        "f16",
        "--given",
        "scale",
        "--json",
        "--no-matmul",
    )
    status, out, err = cli("bench", "fp8_per_tensor", *options)
    report = json.loads(out)
    assert status == 0 and "device us" in err and report["dtype"] == "f16"
    calls = [(result["call"], result["rows"]) for result in report["results"]]
    assert calls == [("quantize", 1), ("dequantize", 1), ("quantize", 8), ("dequantize", 8)]
    for result in report["results"]:
        assert min(result["device_us"], result["host_us"], result["of_copy"]) > 0 and result["kernels"]


@pytest.mark.gpu
def test_a_shape_that_the_gpu_cannot_hold_is_refused(said):
    assert "too little free memory" in said("bench", "mxfp8", "--shape", "4000000,4000000", status=2)


@pytest.mark.gpu
def test_a_tuning_is_kept_and_the_next_call_uses_it(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "CHOICES", {"threads": (512,)})
    monkeypatch.setattr(tuner, "_MARGIN", float("inf"))  # so that the other choice wins
    status, out, _ = cli("bench", "mxfp8", "--shape", "64,1024", "--tune", "--json", "--no-matmul")
    assert status == 0
    assert ["512 threads" in result["kernels"][0] for result in json.loads(out)["results"]] == [True, True]
    kept = [Tuning(**json.loads(file.read_text())) for file in (tmp_path / "tunings").iterdir()]
    assert kept == [Tuning(threads=512)] * 2

    gpu, launched = gpu_at(torch.cuda.current_device()), []
    prepare = gpu.prepare
    monkeypatch.setattr(gpu, "prepare", lambda *args: launched.append(args[0].summary[0]) or prepare(*args))
    plans.forget_plans()
    format, x = qdsl.load("mxfp8"), normal(48, 1024)
    assert stored(format.quantize(x.cuda())) == stored(format.quantize(x))
    assert "512 threads" in launched[-1]


@pytest.mark.gpu
def test_a_matmul_is_tuned(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("QDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "CHOICES", {})
    monkeypatch.setattr(tuner, "GEMM_CHOICES", {"tokens": (32,), "splits": (1,)})
    monkeypatch.setattr(tuner, "_MARGIN", float("inf"))
    status, out, _ = cli("bench", "mxfp4", "--shape", "4,2048", "--rows", "512", "--tune", "--json")
    assert status == 0 and "32 tokens" in json.loads(out)["results"][-1]["kernels"][0]
