"""GGUF files, written and read back by the package `gguf`, and run by llama.cpp."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

import qdsl
from qdsl import QdslError
from qdsl.checkpoints import convert
from tests.support.models import REAL_MODEL, llama_writer, write_shards
from tests.support.tensors import normal

Type = gguf.GGMLQuantizationType
Q8 = qdsl.load("gguf_q8_0")
LAYERS = {"blk.0.attn_q.weight": (8, 256), "blk.0.ffn_up_exps.weight": (3, 4, 256)}
OTHERS = {
    "token_embd.weight": (5, 256),
    "blk.0.attn_norm.weight": (7,),
    "blk.0.ffn_gate_inp.weight": (3, 256),
}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def write(path, type=Type.F16, alignment=None, layers=LAYERS):
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_token_list([b"\xff\xfe", "déjà".encode(), b""])  # which is not all UTF-8
    writer.add_array("nested", [[1.5], [2.5, 3.5]])
    writer.add_uint64("large", 2**63)
    for seed, (name, shape) in enumerate((OTHERS | layers).items()):
        own = type if name in layers else Type.F32
        writer.add_tensor(name, gguf.quantize(normal(*shape, seed=seed).float().numpy(), own), raw_dtype=own)
    return finish(writer)


def values(path):
    return {
        t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors
    }


def metadata(path):
    return [(name, b"".join(map(bytes, field.parts))) for name, field in gguf.GGUFReader(path).fields.items()]


@pytest.mark.parametrize(
    "type", [Type.F16, Type.BF16, Type.Q5_1, Type.MXFP4, Type.Q4_K, Type.IQ2_XXS], ids=str
)
def test_load_file_gives_the_packages_values(type, tmp_path):
    writer, (elements, size) = gguf.GGUFWriter(tmp_path / "blob", "llama"), gguf.GGML_QUANT_SIZES[type]
    for name, shape in LAYERS.items():
        # Without its top bits, no byte makes a scale that is not finite.
        data = np.random.default_rng(0).integers(0, 64, (*shape[:-1], shape[-1] // elements * size), np.uint8)
        writer.add_tensor(name, data, raw_dtype=type)
    found, wanted = qdsl.load_file(finish(writer)), values(writer.path)
    assert all(isinstance(each, qdsl.Quantized) == (type.name[0] in "QM") for each in found.values())
    torch.testing.assert_close(
        {key: each.dequantize() for key, each in found.items()}, wanted, rtol=0, atol=0
    )


@pytest.mark.parametrize(("source", "alignment"), [(Type.F16, None), (Type.BF16, 128)])
def test_the_layers_get_the_packages_bytes_and_all_else_stays(source, alignment, tmp_path):
    model = write(tmp_path / "in.gguf", source, alignment)
    said = str(convert(model, Q8, out := tmp_path / "new" / "out.gguf"))
    assert said == "2 layers in gguf_q8_0, as GGUF's Q8_0\n  71% of the parameters quantized"
    before, after = (gguf.GGUFReader(path) for path in (model, out))
    for old, new in zip(before.tensors, after.tensors, strict=True):
        wanted = gguf.quantize(values(model)[old.name].numpy(), Type.Q8_0) if old.name in LAYERS else old.data
        assert new.name == old.name and np.array_equal(new.data, wanted)
    assert [old[0] for old, new in zip(*map(metadata, (model, out)), strict=True) if old != new] == [
        "general.file_type"
    ]
    assert after.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0


@pytest.mark.parametrize(
    ("spec", "type"), [("gguf_q4_k", Type.Q4_K), ("marlin_int4(block = 1x64)", Type.Q4_0)]
)
def test_a_format_takes_the_type_that_holds_its_values(spec, type, tmp_path):
    model, format = write(tmp_path / "in.gguf"), qdsl.load(spec)
    convert(model, format, tmp_path / "out.gguf", skip=["*_exps"])
    assert [each.tensor_type for each in gguf.GGUFReader(tmp_path / "out.gguf").tensors[-2:]] == [
        type,
        Type.F16,
    ]
    name = "blk.0.attn_q.weight"
    assert torch.equal(values(tmp_path / "out.gguf")[name], format.fake_quantize(values(model)[name]))


def test_layers_take_types_of_their_own(tmp_path):
    model, out = write(tmp_path / "in.gguf"), tmp_path / "out.gguf"
    said = str(convert(model, Q8, out, layers={"*.attn_q": qdsl.load("gguf_q5_0")}))
    assert said.startswith("1 layers in gguf_q8_0, 1 in gguf_q5_0, as GGUF's Q8_0, Q5_0")
    for entry, type in zip(gguf.GGUFReader(out).tensors[-2:], (Type.Q5_0, Type.Q8_0), strict=True):
        assert np.array_equal(entry.data, gguf.quantize(values(model)[entry.name].numpy(), type))


def test_a_quantized_file_is_repacked_or_said_to_be_rounded_again(tmp_path):
    model = write(tmp_path / "in.gguf", Type.Q8_0)
    assert "2 layers were repacked" in str(convert(model, Q8, tmp_path / "same.gguf"))
    torch.testing.assert_close(values(tmp_path / "same.gguf"), values(model), rtol=0, atol=0)
    assert "2 layers were quantized a second time" in str(
        convert(model, qdsl.load("gguf_q4_0"), tmp_path / "less.gguf")
    )


def test_only_qdsls_own_unchanged_file_is_replaced(tmp_path):
    model, out, theirs = write(tmp_path / "in.gguf"), tmp_path / "out.gguf", write(tmp_path / "theirs.gguf")
    convert(model, Q8, out)
    convert(model, qdsl.load("gguf_q4_0"), out, overwrite=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, overwrite, message in (
        (out, False, "--overwrite"),
        (theirs, True, "no record"),
        (model, True, "own file"),
    ):
        with pytest.raises(QdslError, match=message):
            convert(model, Q8, path, overwrite=overwrite)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_refusals_write_nothing(tmp_path):
    model = write(tmp_path / "in.gguf", layers={"blk.0.attn_q.weight": (8, 96)})
    (tmp_path / "short.gguf").write_bytes(model.read_bytes()[:-64])
    for source, spec, message in [
        (model, "nf4", "no GGUF type has"),
        (model, "gguf_q6_k", r"(?s)blk.0.attn_q.*multiple of 256"),
        (model, "signed_hadamard | gguf_q8_0", "rotates"),
        (tmp_path / "short.gguf", "gguf_q8_0", "cut short"),
        (tmp_path / "absent.gguf", "gguf_q8_0", "no such file"),
        (write_shards(tmp_path / "folder"), "gguf_q8_0", "needs a GGUF file"),
    ]:
        with pytest.raises(QdslError, match=message):
            convert(source, qdsl.load(spec), tmp_path / "out.gguf")
    assert not list(tmp_path.glob("*out*"))


def write_smollm2(path):
    """In f16, with its tokenizer."""
    import transformers

    model, tokenizer = (
        each.from_pretrained(REAL_MODEL)
        for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    config, writer = model.config, llama_writer(model, path, torch.float16)
    writer.add_context_length(256)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(
        list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]))
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    return finish(writer)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba, to install llama.cpp")
def test_llama_cpp_runs_the_file_and_would_have_written_the_same_layers(tmp_path):
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", tmp_path / "llama", "llama.cpp=*=cpu*"], check=True)
    tools, model = tmp_path / "llama" / "bin", write_smollm2(tmp_path / "f16.gguf")
    for name in ("q8_0", "q5_0"):
        convert(model, qdsl.load(f"gguf_{name}"), ours := tmp_path / f"{name}.gguf")
        command = [tools / "llama-simple", "-m", ours, "-n", "4", "The capital of France is"]
        assert "Paris" in subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    subprocess.run(
        [tools / "llama-quantize", "--pure", model, tmp_path / "theirs.gguf", name],
        check=True,
        capture_output=True,
    )
    theirs = {each.name: each.data for each in gguf.GGUFReader(tmp_path / "theirs.gguf").tensors}
    layers = [each for each in gguf.GGUFReader(ours).tensors if each.tensor_type == Type.Q5_0]
    assert len(layers) == 210 and all(np.array_equal(each.data, theirs[each.name]) for each in layers)
