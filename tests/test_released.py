"""What release 0.1.0 stored still opens, and the library's names still give the bytes that they gave."""

import copy
import json
import subprocess
import sys

import pytest
import torch

import qdsl
from qdsl import lang
from tests.support.operands import load
from tests.support.released import FOLDER, hash_of_values, library
from tests.support.tensors import stored

FACTS = json.loads((FOLDER / "library.json").read_text())


@pytest.fixture(scope="module")
def saved():
    return library()


@pytest.fixture(scope="module")
def states():
    return torch.load(FOLDER / "layers.pt")


@pytest.mark.parametrize("name", FACTS)
def test_a_library_format_keeps_what_it_stored(saved, states, name):
    old = saved[name]
    assert hash_of_values(old) == FACTS[name]["decoded"]
    assert lang.released_text(load(name).definition) == old.format.definition.export()
    if FACTS[name]["from_x"]:
        assert stored(load(name).quantize(saved["x"], seed=0)) == stored(old)
    if name in states:
        layer = qdsl.nn.Linear(load(name).quantize(torch.ones(16, 256).bfloat16()))
        layer.load_state_dict(states[name])
        assert hash_of_values(layer.weight) == FACTS[name]["decoded"]


@pytest.mark.parametrize("name", ["asymmetric_int", "compressed_nvfp4", "gguf_q8_0", "marlin_int4"])
def test_a_mended_format_writes_into_and_repacks_what_its_old_self_stored(saved, name):
    old, format = copy.deepcopy(saved[name]), load(name)
    assert stored(old.repack(format)) == stored(old)
    new = format.quantize(-saved["x"], out=old)
    assert torch.equal(old.dequantize(), new.dequantize()) and stored(old) != stored(saved[name])


def test_pickles_open():
    pickled = torch.load(FOLDER / "pickled.pt", weights_only=False)
    assert pickled["format"].name == "nvfp4"
    assert hash_of_values(pickled["quantized"]) == FACTS["gptq_int4"]["decoded"]


@pytest.mark.parametrize("folder", ["llama_fp3", "llama_w4a16"])
def test_a_converted_folder_loads(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(FOLDER / "llama_fp3")
    model = qdsl.nn.load(transformers.AutoModelForCausalLM.from_config(config), FOLDER / folder)
    expected = torch.load(FOLDER / "results.pt")[folder]
    torch.testing.assert_close(model(torch.arange(3, 15)[None]).logits, expected, rtol=0.02, atol=0.02)


def test_an_exported_program_runs_after_the_import_that_the_manual_names():
    program = """
import torch, qdsl.api.ops
run = torch.export.load("exported.pt2").module()
x = qdsl.load_file("library.safetensors")["x"]
torch.testing.assert_close(run(x), torch.load("results.pt")["exported"], rtol=0.02, atol=0.1)
"""
    subprocess.run([sys.executable, "-c", program], cwd=FOLDER, check=True)
