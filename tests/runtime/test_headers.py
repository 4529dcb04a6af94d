"""The targets' headers: built by the real compilers, and run on the simulator's models and on the GPU."""

import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

from qdsl.codegen.targets import TARGETS, Family
from qdsl.model.numbers import TYPES
from qdsl.runtime.compile.compilers import compile_source
from tests.support import toys
from tests.support.dtypes import ML_DTYPES
from tests.support.toys import gpu

# What each word of the vocabulary gives, from the floats a and b and their bits p and q.
WORDS = {
    "as_bits(max_number(a, b))": lambda a, b, p, q: np.where(a == b, p & q, bits(extreme(np.maximum, a, b))),
    "as_bits(min_number(a, b))": lambda a, b, p, q: np.where(a == b, p | q, bits(extreme(np.minimum, a, b))),
    "as_bits(maximum(a, b))": lambda a, b, p, q: np.where(a == b, p & q, bits(np.maximum(a, b))),
    "as_bits(minimum(a, b))": lambda a, b, p, q: np.where(a == b, p | q, bits(np.minimum(a, b))),
    "as_bits(saturate(a))": lambda a, b, p, q: bits(np.where(a > 0, np.minimum(a, 1), 0)),
    "as_bits(square_root(a))": lambda a, b, p, q: bits(np.sqrt(a)),
    "as_bits(a / b)": lambda a, b, p, q: bits(a / b),
    "as_bits(a * a - b)": lambda a, b, p, q: bits(a * a - b),
    "as_bits(fused(a, a, -(a * a)))": lambda a, b, p, q: bits(a.astype(float) ** 2 - a * a),
    "as_bits(round_even(a))": lambda a, b, p, q: bits(np.rint(a)),
    "as_bits(round_down(a))": lambda a, b, p, q: bits(np.floor(a)),
    "as_bits(round_up(a))": lambda a, b, p, q: bits(np.ceil(a)),
    "as_bits(round_zero(a))": lambda a, b, p, q: bits(np.trunc(a)),
    "as_bits(magnitude(a))": lambda a, b, p, q: p & 0x7FFFFFFF,
    "nearest_int(a)": lambda a, b, p, q: np.nan_to_num(np.rint(a).astype(float)).clip(-(2**31), 2**31 - 1),
    "leading_zeros(p)": lambda a, b, p, q: 32 - np.frexp(p)[1],
    "funnel_left(p, q, 0)": lambda a, b, p, q: p,
    "funnel_left(p, q, 37)": lambda a, b, p, q: p << 5 | q >> 27,
    "prmt(p, q, 0x7061)": lambda a, b, p, q: (
        p >> 8 & 0xFF | q >> 8 & 0xFF00 | (p & 0xFF) << 16 | q >> 24 << 24
    ),
}
SPECIAL = np.array([0, 0x7F800000, 0x7FC00000, 0x7F800001, 0x7FFFFFFF, 1, 0x7FFFFF, 0x7F7FFFFF], np.uint32)


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32)


def extreme(choose, a, b):
    return np.where(np.isnan(a), b, np.where(np.isnan(b), a, choose(a, b)))


def both_signs(values):
    return np.concatenate([values, values | 1 << 31])


def per_word(type):
    return 4 if type.bits == 6 else 32 // type.bits


def masks(target):
    return [1 << i for i in range(TARGETS[target].wave.bit_length() - 1)]


@cache
def kernels(target):
    """One source that uses every word of the target's header."""
    words = "".join(f"out[{k}] = {word};" for k, word in enumerate(WORDS))
    shuffles = "".join(f"out[{k}] = shuffle_xor<{mask}>(in[i]);" for k, mask in enumerate(masks(target)))
    start = "const u64 i = workgroup_x() * 128 + thread_index();"
    text = f"""
    KERNEL(128) void words(const u32* in, u32* out) {{
      {start} out += i * {len(WORDS)};
      const u32 p = in[2 * i], q = in[2 * i + 1];
      const float a = as_float(p), b = as_float(q);
      {words}
    }}
    KERNEL(128) void shuffles(const u32* in, u32* out) {{
      {start} out += i * {len(masks(target))}; {shuffles}
    }}
    CONSTANT u32 offsets[2] = {{1000, 2000}};
    KERNEL(128) void reverse(const u32* in, u32* out) {{
      alignas(16) SHARED u32 all[128];
      const auto mirrored = [&] {{ return all[127 - thread_index()]; }};
      {start} all[thread_index()] = in[i];
      barrier();
      out[i] = mirrored() + offsets[workgroup_x()];
    }}"""
    for type in TARGETS[target].native:
        count = per_word(type)
        text += f"""
        KERNEL(128) void to_{type}(const float* in, u32* out) {{
          {start} out[i] = pack_{type}(in + i * {count});
        }}
        KERNEL(128) void from_{type}(const u32* in, float* out) {{
          {start} unpack_{type}(in[i], out + i * {count});
        }}"""
    return text


@pytest.fixture(params=[*TARGETS, pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    """(target, a function that gives a kernel's output: a row of `width` for each row of its input)."""
    target = gpu(0).target.name if request.param == "gpu" else request.param

    def run(kernel, rows, width):
        padded = np.resize(rows, (-(-len(rows) // 128) * 128, *rows.shape[1:]))
        out = np.zeros((len(padded), width), np.uint32)
        launch = toys.launch(kernel, "x", "out", workgroups=(len(padded) // 128, 1, 1), threads=128)
        execute = toys.run_on_gpu if request.param == "gpu" else toys.simulate
        execute(toys.program(target, kernels(target), launch), x=padded, out=out)
        return out[: len(rows)]

    return TARGETS[target], run


def decoded(type):
    codes = np.arange(1 << type.bits).astype(np.uint16 if type.bits == 16 else np.uint8)
    return codes.view(ML_DTYPES[type.name]).astype(np.float32)


def edges_of(type):
    """The bits of each value and midpoint, of their neighbours in float32, and of the specials."""
    finite = decoded(type)[: type.largest_code + 1].astype(float)
    beyond = 2 * finite[-1] - finite[-2]
    edges = bits(np.concatenate([finite, (finite + np.append(finite[1:], beyond)) / 2, [beyond]]))
    return both_signs(np.concatenate([edges, edges + 1, edges[1:] - 1, np.repeat(SPECIAL, 9)]))


@np.errstate(all="ignore")
def test_packing_is_the_languages_rounding(machine):
    target, run = machine
    for type in target.native:
        inputs, count = edges_of(type), per_word(type)
        values = np.resize(np.random.default_rng(0).permutation(inputs), (len(inputs) // count + 1, count))
        values = values.view(np.float32)
        clamped = values.clip(-type.largest, type.largest) if type.saturates else values
        codes = clamped.astype(ML_DTYPES[type.name]).view(np.uint16 if type.bits == 16 else np.uint8)
        codes = np.where(np.isnan(values), type.nan_code, codes).astype(np.uint64)
        expected = (codes << np.arange(count, dtype=np.uint64) * type.bits).sum(1)
        np.testing.assert_array_equal(run(f"to_{type}", values, 1)[:, 0], expected, type.name)


@np.errstate(all="ignore")
def test_unpacking_gives_every_codes_value(machine):
    target, run = machine
    for type in target.native:
        count = per_word(type)
        codes = (np.arange(1 << type.bits)[:, None] + np.arange(count) * 3) % (1 << type.bits)
        got = run(f"from_{type}", (codes << np.arange(count) * type.bits).sum(1).astype(np.uint32), count)
        expected = decoded(type)[codes]
        same = np.where(np.isnan(expected), np.isnan(got.view(np.float32)), got == bits(expected))
        assert same.all(), type.name


@np.errstate(all="ignore")
def test_the_vocabulary_means_the_same_everywhere(machine):
    _, run = machine
    values = both_signs(
        np.append(SPECIAL, bits([0.3, 0.5, 1, 1.5, 2.5, 1 + 2**-12, 1 + 2**-11, 3, 2**31, 1e-20]))
    )
    pairs = np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)
    p, q = pairs.T.copy()
    for got, (word, oracle) in zip(run("words", pairs, len(WORDS)).T, WORDS.items(), strict=True):
        expected = oracle(p.view(np.float32), q.view(np.float32), p, q).astype(np.int64).astype(np.uint32)
        nans = (
            np.isnan(got.view(np.float32)) & np.isnan(expected.view(np.float32)) & word.startswith("as_bits")
        )
        np.testing.assert_array_equal(got[~nans], expected[~nans], word)


def test_a_shuffle_reads_the_lane_that_differs_by_the_mask(machine):
    target, run = machine
    threads = np.arange(256, dtype=np.uint32)
    got = run("shuffles", threads * 7, len(masks(target.name)))
    np.testing.assert_array_equal(got, (threads[:, None] ^ masks(target.name)) * 7)


def test_shared_arrays_constants_and_lambdas(machine):
    _, run = machine
    threads = np.arange(256, dtype=np.uint32)
    np.testing.assert_array_equal(
        run("reverse", threads, 1)[:, 0], (threads ^ 127) + threads // 128 * 1000 + 1000
    )


@pytest.mark.parametrize(("exp", "man", "stride"), [(3, 2, 8), (2, 3, 8), (2, 1, 4)])
@np.errstate(all="ignore")
def test_the_conversions_in_software_for_blackwell_without_its_suffix(exp, man, stride):
    type = TYPES[f"e{exp}m{man}"]
    text = f"""#include <minifloats.h>
    KERNEL(64) void both(const float* x, u32* codes, u32* halves) {{
      const u32 i = workgroup_x() * 64 + thread_index();
      codes[i] = minifloat_code<{exp}, {man}>(x[i]);
      halves[i] = minifloats_to_f16x2<{exp}, {man}, {stride}>(i % {1 << type.bits} | codes[i] << {stride});
    }}"""
    x, (codes, halves) = np.resize(edges_of(type), 1024).view(np.float32), np.zeros((2, 1024), np.uint32)
    launch = toys.launch("both", "x", "codes", "halves", workgroups=(16, 1, 1))
    toys.simulate(toys.program("sm_90", text, launch), x=x, codes=codes, halves=halves)
    expected = np.nan_to_num(x, nan=np.inf).clip(-type.largest, type.largest).astype(ML_DTYPES[type.name])
    np.testing.assert_array_equal(codes, expected.view(np.uint8))
    values = np.stack([np.resize(decoded(type), 1024), expected.astype(np.float32)], 1)
    np.testing.assert_array_equal(halves, values.astype(np.float16).view(np.uint32)[:, 0])


INSTRUCTIONS = {
    "gfx90a": "quad_perm:[1,0,3,2] row_half_mirror row_ror:8 swizzle(SWAP,16) ds_bpermute_b32 v_cvt_f16_f32",
    "gfx942": "v_cvt_pk_fp8_f32 v_cvt_pk_bf8_f32 v_cvt_pk_f32_fp8 v_med3_f32 v_div_fixup_f32",
    "gfx950": "v_permlane16_swap v_permlane32_swap v_cvt_scalef32_pk_fp4_f32 v_cvt_pk_bf16_f32",
    "gfx1100": "row_xmask:4 v_permlanex16_b32 v_cvt_f16_f32",
    "gfx1250": "row_xmask:4 v_permlanex16_b32 v_cvt_pk_fp8_f32 v_cvt_pk_f32_bf8",
    "gfx1201": "row_xmask:4 v_permlanex16_b32 v_cvt_pk_fp8_f32 v_cvt_pk_f32_bf8",
}


@pytest.mark.parametrize("target", [name for name, t in TARGETS.items() if t.family is Family.CUDA])
def test_nvrtc_builds_every_word(target):
    cubin = compile_source(toys.source(target, kernels(target)))
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.to_{type}".encode() in cubin for type in TARGETS[target].native)


@pytest.mark.skipif(not shutil.which("llvm-objdump-22"), reason="needs LLVM")
@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_amd_code_has_the_instructions_that_are_modelled(target):
    binary = compile_source(toys.source(target, kernels(target)))
    listing = subprocess.run(
        ["llvm-objdump-22", "-d", "-"], input=binary, capture_output=True
    ).stdout.decode()
    assert [word for word in INSTRUCTIONS[target].split() if word not in listing] == []
    assert "scratch_" not in listing
    assert "v_fma_mix" not in listing
    # LLVM 21 swaps the selectors of an FP4 word's middle bytes, so only the outer two may be used.
    assert set(re.findall(r"v_cvt_scalef32_pk_f32_fp4 .*op_sel:(\S+)", listing)) <= {"[1,1,0]"}
