"""Programs for plain calls, and what the real compilers make of them."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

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
    return lang.parse(spec) if "format " in spec else lang.load(spec)


def job_of(spec, verb="quantize", dtype=BF16):
    found = list(plain_jobs(definition(spec).recipe(dtype), dtype))
    return {"quantize": found[0], "dequantize": found[-1], "dual": jobs.dual(found[0], found[0])}[verb]


def program_of(job, target="sm_90", shape=LARGE):
    """The target is a Target, or the name of one in the table."""
    return generate(
        job, dense_call(job, shape[0], job.fixed_shape[1] or shape[1]), TARGETS.get(target, target)
    )


def gemm_call(shape, tokens):
    return Call(*shape, {"x": Strides(0, shape[1], 1)}, tokens=tokens)


def multiplying(spec, target, tokens=1, dtype=BF16, shape=LARGE):
    job = jobs.multiply(definition(spec).recipe(dtype), dtype, jobs.Product(dtype, rounds_weights=False))
    return generate(job, gemm_call(shape, tokens), TARGETS.get(target, target))


def together(programs):
    """The programs as one source, since a compiler or a disassembler takes longer to start than to work."""
    sources = [program.source for program in programs]
    includes = re.findall(r"^#include .*\n", sources[0].text, re.MULTILINE)
    parts = (f"namespace part{number} {{\n{source.text}}}\n" for number, source in enumerate(sources))
    return replace(sources[0], name="together", text="".join([*includes, *parts]))


def scratch_bytes(source):
    """For each kernel, by name: a thread's stack, spills included."""
    if source.target.family is Family.CUDA:
        text = _inspect(source, _cuda_tool("cuobjdump"), "--dump-resource-usage")
        found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
        return {name: int(stack) + int(local) for name, stack, local in found}
    text = _inspect(source, _llvm_tool("llvm-readelf"), "--notes")
    found = re.findall(r"\.private_segment_fixed_size: +(\d+).*?\.symbol: +(\w+)", text, re.DOTALL)
    return {name: int(size) for size, name in found}


def disassembly(source):
    """For each kernel, by name: its instructions."""
    if source.target.family is Family.CUDA:
        text = _inspect(source, _cuda_tool("nvdisasm"), "--print-code", "--no-dataflow")
    else:
        text = _inspect(source, _llvm_tool("llvm-objdump"), "--disassemble")
    parts = re.split(r"^(?:\.text\.|[0-9a-f]+ <)(\w+)>?:$", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def instructions(program):
    """Those of all its kernels."""
    return "".join(disassembly(program.source).values())


def _inspect(source, *command):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.bin")
        path.write_bytes(compile_source(source))
        return subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout


def _cuda_tool(name):
    return next(file for file in metadata.files(f"nvidia-cuda-{name}") if file.name == name).locate()


def _llvm_tool(name):
    return shutil.which(f"{name}-22") or shutil.which(name) or pytest.skip(f"needs {name}")
