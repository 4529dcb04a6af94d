import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import safe_open

import qdsl
from tests.support.tensors import bits, normal, stored

FIXTURE = Path(__file__).parents[1] / "data" / "version1.safetensors"
CODEBOOK = """
format coded {
  array book: f16[4]
  data: u2 = x + 2
  decode = book[data]
}
"""


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def quantize(spec, *shape, **options):
    return qdsl.load(spec).quantize(normal(*shape), **options)


KINDS = {
    "plain": lambda: quantize("mxfp4", 5, 70),
    "folded": lambda: quantize("nvfp4_swizzled", 2, 3, 48),
    "f16": lambda: qdsl.load("compressed_w4a16").quantize(normal(3, 128, dtype=torch.float16)),
    "empty": lambda: quantize("mxfp8", 0, 32),
    "record": lambda: quantize("gguf_q5_0", 3, 64),
    "hidden padding": lambda: quantize("fp8_per_group_tma", 5, 256),
    "batched": lambda: quantize("fp8_per_group_ue8m0", 2, 5, 256, batched=True),
    "counts": lambda: quantize("mxfp8_swizzled", 2, 5, 64, counts=int32(2, 5)),
    "offsets": lambda: quantize("mxfp8_swizzled", 7, 64, offsets=int32(2, 2, 6)),
    "column half": lambda: qdsl.load("mxfp8").quantize_dual(normal(40, 64), offsets=int32(5, 40))[1],
    "array": lambda: qdsl.parse(CODEBOOK).quantize(normal(3, 9), book=normal(4, dtype=torch.float16)),
    "chain": lambda: quantize("add_rms_norm | silu_mul | ptpc_fp8", 3, 64, weight=1.5, residual=0.5),
}


def facts(q):
    views = {name: (t.dtype, t.shape, t.stride()) for name, t in q.items()}
    grouping = [None if t is None else t.tolist() for t in (q.counts, q.offsets)]
    return q.format, q.shape, q.dtype, q.batched, grouping, views, stored(q), bits(q.dequantize())


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    tensors, outline = quantize("mxfp8", 2, 32).flatten()
    rotating = qdsl.parse("format f { data: e4m3 = x decode = hadamard(data, 64) }")
    narrow = outline._replace(format=rotating).unflatten({"data": tensors["data"]})
    short = outline.unflatten({name: tensor[:1] for name, tensor in tensors.items()})
    for q in (narrow, short):
        with pytest.raises(qdsl.QdslError, match="'q', as it could not be loaded"):
            qdsl.save_file({"q": q}, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {f"qdsl.{key}": value for key, value in changes.items()}
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, metadata)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "é $x.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_tensor_comes_back_whole(kind, path):
    q = KINDS[kind]()
    qdsl.save_file({"w": q, "again": q}, str(path))
    loaded = qdsl.load_file(path)
    assert facts(loaded["w"]) == facts(loaded["again"]) == facts(q)


def test_plain_tensors_keep_their_order_and_values(path):
    x = normal(4, 6)
    tensors = {
        "x": x,
        "tied": x,
        "view": x.T[1:],
        "parameter": torch.nn.Parameter(normal(3, dtype=torch.float32)),
        "scalar": torch.tensor(7),
        "flag": torch.tensor(True),
        "none": torch.empty(0, 3),
        "fp8": x.to(torch.float8_e4m3fn).T,
        "naïve name": torch.tensor([1 + 2j]).conj(),
    }
    qdsl.save_file(tensors, path)
    loaded = qdsl.load_file(path)
    assert list(loaded) == list(tensors)
    assert [bits(t) for t in loaded.values()] == [bits(t.resolve_conj()) for t in tensors.values()]


def test_no_tensors(path):
    qdsl.save_file({}, path)
    assert qdsl.load_file(path) == {}


def test_loaded_tensors_are_aligned_and_outlive_the_file(path):
    q = quantize("ptpc_fp8", 3, 33)
    qdsl.save_file({"odd": torch.ones(3, dtype=torch.uint8), "w": q}, path)
    loaded = qdsl.load_file(path)["w"]
    path.write_bytes(b"")
    assert all(tensor.data_ptr() % 16 == 0 for _, tensor in loaded.items())
    assert stored(loaded) == stored(q)


def test_a_file_built_from_the_documented_form_opens(path):
    entry = {"format": 0, "shape": [1, 2], "dtype": "f32", "batched": False, "grouped_columns": False}
    spec = "format halves { data: i4 decode = data / 2 }"
    text = json.dumps({"formats": [spec], "tensors": {"w": entry | {"keys": {"data": "k"}}}})
    crc = zlib.crc32(text.encode() + b"k uint8 1" + b"\xf3")
    metadata = {"qdsl.version": "1", "qdsl.contents": text, "qdsl.crc32": f"{crc:08x}"}
    safetensors.torch.save_file({"k": torch.tensor([0xF3], dtype=torch.uint8)}, path, metadata)
    assert qdsl.load_file(path)["w"].dequantize().tolist() == [[1.5, -0.5]]


def test_version_1_opens_with_the_library_emptied(tmp_path):
    package = Path(qdsl.__file__).parent
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "__init__.py").touch()
    shutil.copy(FIXTURE, tmp_path / "old")
    program = f"""if True:
        import importlib.util, json, sys
        spec = importlib.util.spec_from_file_location("qdsl.specs", "specs/__init__.py")
        sys.modules["qdsl.specs"] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, {str(package.parent)!r})
        import qdsl
        tensors = qdsl.load_file("old")
        values = {{k: t.dequantize() if isinstance(t, qdsl.Quantized) else t for k, t in tensors.items()}}
        print(json.dumps([qdsl.formats(), {{k: t.tolist() for k, t in values.items()}}]))
    """
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    library, values = json.loads(output.stdout)
    # Each format holds these exactly.
    row = [6, -3, 1.5, 0]
    assert library == []
    assert values == {
        "bias": [1, 2, 3],
        "mxfp4": [row * 8],
        "gguf_q4_0": [[-8, 7, 1, 0] * 8],
        "column_major": [[448, -2], [112, 0.5], [7, 1]],
        "counts": [[row, [0] * 4], [row, row]],
        "offsets": [row, row, row],
        "column_half": [[value] * 3 for value in row],
        "codebook": [[40, 10, 30]],
        "chain": [[12, -6, 3, 0]],
    }


def test_another_programs_file_gives_plain_tensors(path):
    safetensors.torch.save_file({"x": normal(2, 3)}, path, {"format": "pt"})
    assert bits(qdsl.load_file(path)["x"]) == bits(normal(2, 3))


@pytest.mark.parametrize(("version", "message"), [("2", "version 2.*upgrade"), ("one", "damaged")])
def test_other_versions_are_refused(version, message, path):
    qdsl.save_file({"w": KINDS["plain"]()}, path)
    rewrite(path, version=version)
    with pytest.raises(qdsl.QdslError, match=message):
        qdsl.load_file(path)


def test_no_flipped_bit_or_lost_end_changes_a_tensor_unnoticed(path):
    q = qdsl.parse("format f { data: i8 = x * 4 decode = data / 4 }").quantize(normal(2, 3))
    qdsl.save_file({"w": q, "b": normal(2)}, path)
    whole = path.read_bytes()
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 7]) + whole[i + 1 :] for i in range(len(whole))]
    opened = 0
    for damaged in flips + [whole[:size] for size in range(0, len(whole), 7)]:
        path.write_bytes(damaged)
        try:
            loaded = qdsl.load_file(path)
        except qdsl.QdslError as error:
            assert str(path) in str(error)
        else:
            opened += 1
            assert (facts(loaded["w"]), bits(loaded["b"])) == (facts(q), bits(normal(2)))
    assert opened <= len("formatpt")  # the one entry that only transformers reads


def test_a_description_that_does_not_fit_is_refused(path):
    qdsl.save_file({}, path)
    text = '{"formats": [], "tensors": {"w": null}}'
    rewrite(path, contents=text, crc32=f"{zlib.crc32(text.encode()):08x}")
    with pytest.raises(qdsl.QdslError, match="does not fit"):
        qdsl.load_file(path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (lambda: [normal(1)], "dict of tensors"),
        (lambda: {1: normal(1)}, "must be a str"),
        (lambda: {"w": 1.0}, "'w': it is a float"),
        (lambda: {"w": torch.empty(1, device="meta")}, "'w'.*memory of its own"),
        (lambda: {"w": KINDS["plain"]().to("meta")}, "'w'.*memory of its own"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "dense"),
        (lambda: {"w": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        (lambda: {"w": KINDS["plain"](), "w:data": normal(1)}, "'w:data'.*another use"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tensors, message, path):
    path.write_bytes(b"old")
    with pytest.raises(qdsl.QdslError, match=message):
        qdsl.save_file(tensors(), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupted(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qdsl.save_file({"x": normal(1)}, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_file_has_the_usual_permissions(path):
    qdsl.save_file({"x": normal(1)}, path)
    path.with_name("usual").touch()
    assert path.stat().st_mode == path.with_name("usual").stat().st_mode


def test_bad_paths_and_devices(path):
    for bad in (path / "below", path.parent):
        with pytest.raises(qdsl.QdslError, match="cannot write"):
            qdsl.save_file({}, bad)
        with pytest.raises(qdsl.QdslError, match="cannot read"):
            qdsl.load_file(os.fspath(bad))
    for device in ("gpu", "cuda:99"):
        with pytest.raises(qdsl.QdslError, match=device):
            qdsl.load_file(FIXTURE, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "hidden padding", "counts", "array"])
def test_from_and_to_the_gpu(kind, path):
    q = KINDS[kind]()
    qdsl.save_file({"w": q.to("cuda"), "x": normal(3).cuda()}, path)
    loaded = qdsl.load_file(path, device="cuda")
    assert loaded["w"].device.type == loaded["x"].device.type == "cuda"
    assert facts(loaded["w"]) == facts(q)
