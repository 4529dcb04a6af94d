"""The C header: against the stand-in driver here, and with real memory on the GPU."""

import ctypes
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import qdsl
from qdsl import emulator, lang
from qdsl.codegen.program import Address, Launch, TensorMap
from qdsl.codegen.targets import TARGETS
from qdsl.dispatch.backends import simulated
from qdsl.model.calls import SCRATCH, SLOTS, Call, Strides
from qdsl.model.numbers import BF16, F32
from qdsl.runtime.aot.c_header import APIS, c_header
from qdsl.runtime.aot.gemm_sets import gemm_sets
from qdsl.runtime.aot.kernel_sets import kernel_sets
from qdsl.runtime.compile.compilers import compile_source
from qdsl.runtime.simulator.simulation import simulator
from tests.support.library import bytes_of, stored
from tests.support.tensors import normal
from tests.support.toys import gpu

# Two launches, scratch, a number, a seed, and names that C has uses for.
SPEC = """
format awkward {
  input gain = 2
  input stream per column
  errno: f32 per tensor = amax(x * stream) / 448
  int: e4m3 round stochastic = x * stream * gain / errno
  decode = int * errno
}
"""
ROWS, COLS = 37, 96

# As much of a vendor's header as the launch header needs.
DECLARATIONS = """
typedef struct Module* {module};
typedef struct Function* {function};
typedef struct Stream* {stream};
typedef enum {{ {success}, {invalid} }} {status};
{status} {prefix}ModuleLoadData({module}*, const void*);
{status} {prefix}ModuleGetFunction({function}*, {module}, const char*);
{status} {launch}({function}, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, {stream},
                  void**, void**);
int cuCtxSetCurrent(int*);
typedef unsigned long cuuint64_t;
typedef unsigned cuuint32_t;
typedef struct __attribute__((aligned(64))) {{ cuuint64_t opaque[16]; }} CUtensorMap;
enum {{
  CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0, CU_TENSOR_MAP_INTERLEAVE_NONE = 0, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
  CU_TENSOR_MAP_SWIZZLE_64B = 2, CU_TENSOR_MAP_SWIZZLE_128B = 3, CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
}};
{status} cuFuncSetAttribute({function}, int, int);
{status} cuTensorMapEncodeTiled(CUtensorMap*, int, cuuint32_t, void*, const cuuint64_t*, const cuuint64_t*,
                                const cuuint32_t*, const cuuint32_t*, int, int, int, int);
"""
ON_THE_STAND_IN = r"""
#include <errno.h>
#include <stdio.h>
#include "kernels.h"

int main(void) {
  int context = 0;
  kernels k;
  cuCtxSetCurrent(&context);
  if (kernels_load(&k, "\177ELF")) return 1;
#define LAUNCH(cols, x) \
  kernels_launch(&k, 0, 37, cols, (void*)x, 0.5f, (void*)2000, 7, (void*)4000, (void*)6000, (void*)8000)
  if (LAUNCH(96, 1600)) return 2;
  if (LAUNCH(96, 1604) != 1 || LAUNCH(95, 1600) != 1) return 3;
  printf("%d %d %d\n", (int)kernels_errno_bytes(37, 96), (int)kernels_int_bytes(37, 96),
         (int)kernels_scratch_bytes(37, 96));
}
"""
WRITTEN = """
stage levelled {
  input gains[_]
  let level per tensor = 1
  for i in range(5) { level = mean(abs(x - level)) * gains[i] }
  yield x / level
}
format paged { data: i8 = x  decode = data  record page per 16x96 = data }
format cache = levelled | paged
"""
WRITING = r"""
#include "kernels.h"

int main(void) {
  int context = 0;
  kernels k;
  cuCtxSetCurrent(&context);
  if (kernels_load(&k, "\177ELF")) return 1;
#define WRITE(slots) \
  kernels_launch(&k, 0, 37, 96, (void*)1600, (void*)2000, (void*)4000, slots, 11, (void*)6000, (void*)8000)
  return WRITE(63) != 1 || WRITE(64);
}
"""
MULTIPLYING = r"""
#include <stdio.h>
#include "kernels.h"

int main(void) {
  int context = 0;
  kernels k;
  cuCtxSetCurrent(&context);
  if (kernels_load(&k, "\177ELF")) return 1;
#define MULTIPLY(tokens) \
  kernels_launch(&k, 0, 128, 4096, (void*)1600, (void*)2000, (void*)4000, tokens, (void*)6000, (void*)8000)
  if (MULTIPLY(0) != 1 || MULTIPLY(1ull << 40) != 1 || MULTIPLY(21)) return 2;
  printf("%d\n", (int)kernels_scratch_bytes(128, 4096));
}
"""
ON_THE_GPU = r"""
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include "kernels.h"

static void check(CUresult status) { if (status) std::cerr << "error " << status, exit(1); }

static std::string read(const char* path) {
  std::stringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

static void* upload(const std::string& bytes) {
  CUdeviceptr address;
  check(cuMemAlloc(&address, bytes.size() + 1));
  if (bytes.size()) check(cuMemcpyHtoD(address, bytes.data(), bytes.size()));
  return (void*)address;
}

int main() {
  CUdevice device;
  CUcontext context;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));
  kernels k;
  check(kernels_load(&k, read("binary").data()));
  std::string scale(kernels_errno_bytes(37, 96), '?'), data(kernels_int_bytes(37, 96), '?');
  void *scale_at = upload(scale), *data_at = upload(data);
  void* scratch = upload(std::string(kernels_scratch_bytes(37, 96), '?'));
  void *x = upload(read("x")), *weights = upload(read("stream"));
  check(kernels_launch(&k, nullptr, 37, 96, x, 0.5f, weights, 7, scale_at, data_at, scratch));
  check(cuMemcpyDtoH(scale.data(), (CUdeviceptr)scale_at, scale.size()));
  check(cuMemcpyDtoH(data.data(), (CUdeviceptr)data_at, data.size()));
  std::cout << scale << data;
}
"""
CALL = Call(ROWS, COLS, {"x": Strides(0, COLS, 1), "stream": Strides(0, 0, 1)})


def write_header(folder, target):
    kernels = next(kernel_sets(lang.parse(SPEC).recipe(F32), F32, COLS, target))
    (folder / "kernels.h").write_text(c_header(kernels, "kernels", "binary"))
    return kernels


def run(folder, *command, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def compile_engine(folder, library, language, kernels, engine):
    """Against the stand-in driver, which logs each launch."""
    api = APIS[kernels.program.source.target.family]
    declarations = DECLARATIONS.format(**api)
    (folder / api["header"]).parent.mkdir(exist_ok=True)
    (folder / api["header"]).write_text(
        f'extern "C" {{{declarations}}}' if language == "c++" else declarations
    )
    (folder / "engine").write_text(engine)
    warnings = "-Wall", "-Wextra", "-Wpedantic", "-Werror"
    run(folder, "c++", *warnings, "-I.", "-x", language, "engine", "-x", "none", library)


def assert_launches_as_python(folder, library, language, kernels, engine, call, words, printed=()):
    """`words` are the engine's arguments."""
    compile_engine(folder, library, language, kernels, engine)
    program, expected, counts = kernels.program, ["load 0"], {}
    for launch in program.launches(call):
        args = (words[arg.buffer] + arg.offset if isinstance(arg, Address) else arg for arg in launch.args)
        expected.append(" ".join(map(str, (launch.kernel, 0, 0, *launch.workgroups, launch.threads, *args))))
        counts[f"ARGS_OF_{launch.kernel}"] = str(len(launch.args))
    assert len(counts) > 1
    assert run(folder, "./a.out", env=os.environ | counts).decode().splitlines() == [*expected, *printed]


@pytest.mark.parametrize(("target", "language"), [("sm_90", "c++"), ("gfx950", "c")])
def test_the_header_makes_the_launches_that_python_makes(tmp_path, library, target, language):
    kernels = write_header(tmp_path, TARGETS[target])
    words = {"x": 1600, "gain": 0x3F000000, "stream": 2000, "seed": 7, "errno": 4000, "int": 6000}
    sizes = f"4 {ROWS * COLS} {kernels.program.scratch_bytes(CALL)}"
    arguments = kernels, ON_THE_STAND_IN, CALL, words | {SCRATCH: 8000}, [sizes]
    assert_launches_as_python(tmp_path, library, language, *arguments)


def test_so_does_that_of_a_write_with_a_table_and_a_loop_of_launches(tmp_path, library):
    sets = kernel_sets(lang.parse(WRITTEN).recipe(F32), F32, COLS, TARGETS["sm_90"], indexed=True)
    kernels = next(each for each in sets if each.name.startswith("write"))
    (tmp_path / "kernels.h").write_text(c_header(kernels, "kernels", "binary"))
    call = Call(ROWS, COLS, {"x": Strides(0, COLS, 1)}, tables={"gains": (11,)}, indexed_rows=64)
    words = {"x": 1600, "gains": 2000, SLOTS: 4000, "page": 6000, SCRATCH: 8000}
    assert len(kernels.program.launches(call)) > 5
    assert_launches_as_python(tmp_path, library, "c", kernels, WRITING, call, words)


def test_the_launch_of_a_matmul_gives_the_product(tmp_path, library):
    """The stand-in logs it, and the simulator makes it."""
    format, target = qdsl.load("mxfp4"), simulated("sm_90")
    (kernels,) = gemm_sets(format.definition.recipe(BF16), BF16, 128, 4096, target, [16])
    (tmp_path / "kernels.h").write_text(c_header(kernels, "kernels", "binary"))
    compile_engine(tmp_path, library, "c", kernels, MULTIPLYING)
    (own,) = kernels.program.launches(kernels.call)
    log = run(tmp_path, "./a.out", env=os.environ | {f"ARGS_OF_{own.kernel}": str(len(own.args))})
    _, (_, shared), *maps, (_, _, _, *words), (scratch,) = (
        line.split() for line in log.decode().splitlines()
    )

    names, words = {1600: "x", 2000: "scale", 4000: "data", 6000: "out"}, list(map(int, words))
    args = (
        word
        if not isinstance(arg, Address)
        else Address(names[word])
        if word in names
        else Address(SCRATCH, word - 8000)
        for arg, word in zip(own.args, words[4:], strict=True)
    )
    maps = tuple(TensorMap(names[int(start)], *map(int, sizes)) for _, start, *sizes in maps)
    launch = Launch(own.kernel, tuple(words[:3]), words[3], tuple(args), int(shared), maps)
    program = replace(kernels.program, launches=lambda _: [launch], scratch_bytes=lambda _: int(scratch))
    w, x = format.quantize(normal(128, 4096)), torch.eye(4096, dtype=torch.bfloat16)[::200]
    buffers = {name: stored(w, name).copy() for name in w} | {"x": bytes_of(x.contiguous())}
    buffers["out"] = np.zeros(21 * 128 * 2, np.uint8)
    simulator(target).run(program, kernels.call, buffers)
    assert torch.equal(torch.from_numpy(buffers["out"]).view(x.dtype).view(21, 128), w.dequantize().T[::200])


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit's headers")
def test_a_cpp_program_gets_the_emulators_bytes(tmp_path):
    kernels = write_header(tmp_path, gpu(0).target)
    random = np.random.default_rng(0)
    inputs = {"x": random.standard_normal(ROWS * COLS, np.float32), "stream": random.random(COLS, np.float32)}
    for name, values in inputs.items():
        values.tofile(tmp_path / name)
    (tmp_path / "binary").write_bytes(compile_source(kernels.program.source))
    (tmp_path / "engine.cpp").write_text(ON_THE_GPU)
    ctypes.CDLL("libcuda.so.1")  # wherever the loader finds it, the linker may not
    driver = next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)
    run(tmp_path, "nvcc", "-std=c++17", "-c", "engine.cpp")
    run(tmp_path, "c++", "engine.o", driver)

    outputs = {"errno": np.zeros(4, np.uint8), "int": np.zeros(ROWS * COLS, np.uint8)}
    buffers = {name: values.view(np.uint8) for name, values in inputs.items()} | {"gain": 0.5, "seed": 7}
    emulator.run(kernels.job, CALL, buffers | outputs)
    assert run(tmp_path, "./a.out") == b"".join(output.tobytes() for output in outputs.values())
