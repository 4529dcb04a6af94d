"""Kinds of fault that other quantizers have had, in the kernels' addressing and in what builds them.

Those in values are in tests/specs/test_faults.py; streams, graphs and torch.compile in tests/api; devices
and caches in tests/runtime.
"""

import re
from importlib import resources
from itertools import product

import pytest
import torch

import qdsl
from qdsl import codegen, lang
from qdsl.codegen.targets import TARGETS
from qdsl.model.numbers import BF16, F32
from qdsl.runtime.aot.kernel_sets import dense_call, kernel_sets, plain_jobs
from qdsl.runtime.compile.compilers import compile_source
from tests.support.library import quantize
from tests.support.tensors import normal, stored

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950+general", GPU])
def test_offsets_past_32_bits(backend):
    """The memory between the rows is never touched, so it is not really taken on the CPU."""
    x, stride = normal(3, 256), 2**31 + 2**10
    room = torch.empty(2 * stride + 256, dtype=x.dtype, device="cuda" if backend == "gpu" else "cpu")
    view = room.as_strided(x.shape, (stride, 1)).copy_(x)
    format = qdsl.load("silu_mul | fp8_per_group")
    assert stored(format.quantize(view, backend=backend)) == stored(format.quantize(x))


@pytest.mark.parametrize("name", ["mxfp8", "fp8_per_token", "fp8_per_tensor", "fp8_block"])
def test_rows_are_not_counted_along_a_short_axis_of_the_launch(name):
    for job, tuning in product(plain_jobs(lang.load(name).recipe(BF16), BF16), [False, True]):
        call = dense_call(job, 65_536 * 128 + 1, 128)
        launches = codegen.generate(job, call, TARGETS["sm_90"], codegen.Tuning(general=tuning)).launches(
            call
        )
        assert launches and all(max(launch.workgroups[1:]) <= 65_535 for launch in launches)


@pytest.mark.parametrize("backend", ["sim:sm_90", "sim:gfx950", GPU])
def test_an_empty_input_and_an_empty_group(backend):
    format, device = qdsl.load("mxfp8_swizzled"), "cuda" if backend == "gpu" else "cpu"
    x, offsets = normal(256, 128), torch.tensor([128, 128, 256], dtype=torch.int32)
    assert format.quantize(x[:0].to(device), backend=backend).dequantize(backend=backend).shape == (0, 128)
    grouped = format.quantize(x.to(device), offsets=offsets.to(device), backend=backend)
    for name, data in stored(format.quantize(x)).items():
        assert grouped.tobytes(name)[: len(data)] == data


@pytest.mark.parametrize("backend", ["sim:sm_90", GPU])
@pytest.mark.parametrize(("x_start", "out_start"), [(0, 1), (1, 0)])
def test_the_input_and_the_output_are_each_checked_for_alignment(x_start, out_start, backend):
    format, x, device = qdsl.load("fp8_per_token"), normal(4, 512), "cuda" if backend == "gpu" else "cpu"
    moved = x.new_empty(x.numel() + 1, device=device)[x_start:][: x.numel()].view_as(x).copy_(x)
    out = torch.empty(x.numel() + 1, dtype=torch.uint8, device=device)[out_start:][: x.numel()].view_as(x)
    assert stored(format.quantize(moved, out={"data": out}, backend=backend)) == stored(format.quantize(x))


@pytest.mark.parametrize("block", [32, 64])
def test_waves_of_32_and_64_lanes_agree(block):
    x = normal(5, 1024) * (100.0 ** (torch.arange(1024) // block % 2)).bfloat16()
    backends = "emulator", "sim:gfx1201", "sim:gfx942"
    expected, *found = (stored(quantize(f"mxfp4(block = 1x{block})", x, backend)) for backend in backends)
    assert found == [expected, expected]


SPEC = """format mine {
  scale: e8m0 per 1x32 = amax(x) / 6
  data: e2m1 = x / scale
  decode = data * scale
}
"""


def sources(path):
    sets = kernel_sets(lang.load(str(path)).recipe(BF16), BF16, 4096, TARGETS["sm_90"])
    return {kernels.name: kernels.program.source.text for kernels in sets}


@pytest.mark.parametrize(
    ("folder", "text"),
    [
        ("two words", SPEC.replace("\n", "\r\n")),
        ("$HOME", "\ufeff" + SPEC),
        ("c:", SPEC.replace(" ", "\t")),
        ("é */ \\", SPEC.replace("\n", "  # déjà vu, 量子化 */ \\\n")),
    ],
    ids=["CRLF", "BOM", "tabs", "comments"],
)
def test_a_spec_builds_the_same_kernels_however_it_is_saved(folder, text, tmp_path):
    clean, awkward = tmp_path / "mine.qdsl", tmp_path / folder / "mine.qdsl"
    awkward.parent.mkdir(parents=True)
    clean.write_text(SPEC)
    awkward.write_bytes(text.encode())
    assert sources(awkward) == sources(clean)


CPP_WORDS = """
int class new this template default switch register union volatile asm typename operator not xor namespace
true NULL errno assert linux unix main printf threadIdx blockIdx blockDim gridDim warpSize float4 half dim3
size_t INFINITY NAN __global__ __LINE__ _ __
"""


def awkward_names():
    """Words of C++ and CUDA, and every word in the templates and headers that a spec may use as a name."""
    files = [
        file for folder in ("", "include") for file in (resources.files("qdsl.templates") / folder).iterdir()
    ]
    texts = [CPP_WORDS, *(file.read_text() for file in files if file.name.endswith((".j2", ".h")))]
    code = re.sub(r"//.*|\{#.*?#\}|\{\{.*?\}\}|\{%.*?%\}", " ", "\n".join(texts))
    return [word for word in sorted(set(re.findall(r"\b[A-Za-z_]\w*", code))) if is_free(word)]


def is_free(word):
    try:
        lang.parse(f"format f {{ {word}: i8 = x  decode = {word} }}")
    except qdsl.QdslError as error:
        assert word in str(error)
        return False
    return word not in lang.builtins.BUILT_IN


def spec_with(names, statement):
    """The names are still in use after each construct that has a template of its own."""
    lines = [statement.format(name=name, number=number) for number, name in enumerate(names)]
    total = "\n".join(f"let total_{i + 1} = total_{i} + {name}" for i, name in enumerate(names))
    return lang.parse(f"""format {names[0]} {{
      {" ".join(lines)}
      the_scale: f32 per row = amax(x) + sum(x) / 7
      let total_0 = pick(hadamard(x, 4), 1, 1x4) / the_scale
      {total}
      the_data: bf16 round stochastic = total_{len(names)}
      decode = the_data * the_scale
    }}""")


def assert_names_work(names, statement):
    """In batches, since a launch takes only so many tensors."""
    for start in range(0, len(names), 18):
        definition = spec_with(names[start : start + 18], statement)
        job = next(plain_jobs(definition.recipe(F32), F32))
        compile_source(codegen.generate(job, dense_call(job, 8, 256), TARGETS["sm_90"]).source)
        format, x = qdsl.Format(definition), normal(3, 40)
        for backend in ("sim:sm_90", "sim:gfx950+general"):
            assert stored(format.quantize(x, seed=0, backend=backend)) == stored(format.quantize(x, seed=0))


def test_words_of_cpp_are_names_like_any_other():
    assert_names_work(
        [word for word in CPP_WORDS.split() if is_free(word)], "input {name} per tensor = {number}"
    )


@pytest.mark.full
@pytest.mark.parametrize("statement", ["let {name} = x + {number}", "{name}: f16 = x + {number}"])
def test_words_of_the_templates_are_names_like_any_other(statement):
    assert_names_work(awkward_names(), statement)
