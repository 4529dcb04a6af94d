"""Programs for plain calls, and what the real compilers make of them."""

import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest

from qdsl import lang
from qdsl.codegen import generate
from qdsl.codegen.targets import TARGETS, Family
from qdsl.model import jobs
from qdsl.model.calls import Call, Strides
from qdsl.model.numbers import BF16
from qdsl.runtime.aot.kernel_sets import dense_call, plain_jobs
from qdsl.runtime.compile.compilers import compile_source

LARGE = 16384, 8192


def definition(spec):
    return lang.parse(spec) if "{" in spec else lang.load(spec)


def job_of(spec, verb="quantize", dtype=BF16):
    found = list(plain_jobs(definition(spec).recipe(dtype), dtype))
    return {"quantize": found[0], "dequantize": found[-1], "dual": jobs.dual(found[0], found[0])}[verb]


def program_of(job, target="sm_90", shape=LARGE):
    """The target is a Target, or the name of one in the table."""
    return generate(job, dense_call(job, *shape), TARGETS.get(target, target))


def gemm_call(shape, tokens):
    return Call(*shape, {"x": Strides(0, shape[1], 1)}, tokens=tokens)


def multiplying(spec, target, tokens=1, dtype=BF16, shape=LARGE):
    job = jobs.multiply(definition(spec).recipe(dtype), dtype, jobs.Product(dtype))
    return generate(job, gemm_call(shape, tokens), TARGETS.get(target, target))


class Usage(NamedTuple):
    registers: int
    scratch_bytes: int  # for each thread: its stack, spills included


def usage(program):
    """Of each kernel."""
    if program.source.target.family is Family.CUDA:
        text = _inspect(program, _cuda_tool("cuobjdump"), "--dump-resource-usage")
        found = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
        return [Usage(int(registers), int(stack) + int(local)) for registers, stack, local in found]
    text = _inspect(program, _llvm_tool("llvm-readelf"), "--notes")
    columns = (re.findall(rf"\.{key}: +(\d+)", text) for key in ("vgpr_count", "private_segment_fixed_size"))
    return [Usage(*map(int, numbers)) for numbers in zip(*columns, strict=True)]


def disassembly(program):
    if program.source.target.family is Family.CUDA:
        return _inspect(program, _cuda_tool("nvdisasm"), "--print-code")
    return _inspect(program, _llvm_tool("llvm-objdump"), "--disassemble")


def _inspect(program, *command):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.bin")
        path.write_bytes(compile_source(program.source))
        return subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout


def _cuda_tool(name):
    return next(file for file in metadata.files(f"nvidia-cuda-{name}") if file.name == name).locate()


def _llvm_tool(name):
    return shutil.which(f"{name}-22") or shutil.which(name) or pytest.skip(f"needs {name}")
