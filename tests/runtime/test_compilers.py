"""Which compiler is chosen among those that wheels bring, and what the real hiprtc and nvcc accept."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import qdsl
from qdsl.codegen import generate
from qdsl.codegen.targets import TARGETS
from qdsl.model.calls import Stacking
from qdsl.runtime.aot.kernel_sets import dense_call
from tests.support import toys
from tests.support.programs import job_of, multiplying, program_of

MOCK = Path(__file__).parents[1] / "support" / "mock_rtc.cpp"
ELF = b"\x7fELF"


class Site:
    """A folder of installed packages, and processes that see it."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
            "QDSL_CACHE_DIR": str(folder / "cache"),
        }

    def install(self, name, *flags):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["c++", "-shared", "-fPIC", *flags, MOCK, "-o", self.folder / name], check=True)

    def install_backend(self, name, binary):
        self.install(name, f'-DBACKEND="{binary}"', "-Wl,-soname,libbackend.so.3")

    def python(self, *args):
        done = subprocess.run(
            [sys.executable, *args], cwd=self.folder, env=self.environment, capture_output=True
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    def compile(self, target):
        (self.folder / "source").write_text('extern "C" __attribute__((global)) void k() {}')
        self.python("-m", "qdsl.runtime", target, "k", "binary", "source")
        return (self.folder / "binary").read_bytes()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_hiprtc_gets_the_comgr_beside_it_and_a_new_comgr_compiles_afresh(site):
    site.install("torch/lib/libhiprtc.so", "-DKIND=hiprtc")
    for binary in ("old", "new"):
        site.install_backend("torch/lib/libamd_comgr.so", binary)
        assert site.compile("gfx942") == binary.encode()


def test_clang_takes_over_from_a_hiprtc_that_dies_or_does_not_load(site):
    toys.need_compiler("gfx950")
    (site.folder / "torch/lib").mkdir(parents=True)
    (site.folder / "torch/lib/libhiprtc.so").write_text("not a library")
    site.install("_rocm_sdk_core/lib/libhiprtc.so.7", "-DKIND=hiprtc")
    site.install_backend("_rocm_sdk_core/lib/libamd_comgr.so", "mock")
    assert site.compile("gfx950").startswith(ELF)
    assert site.compile("gfx942") == b"mock"


def test_a_cuda_12_torch_gets_its_own_nvrtc_unimported_for_the_targets_that_it_knows(site):
    site.install("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "-DKIND=nvrtc")
    site.install_backend("nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.6", "twelve")
    (site.folder / "torch").mkdir()
    (site.folder / "torch/version.py").write_text("cuda = '12.6'")
    assert site.compile("sm_90") == b"twelve"
    assert site.python("-m", "qdsl.runtime", "sm_100a").startswith("nvrtc 13.")


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    """A site with the real hiprtc of ROCm 6.3.3, laid out as AMD's wheels are."""
    site = Site(tmp_path_factory.mktemp("rocm"))
    command = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(
        [*command, "--prefix", site.folder / "_rocm_sdk_core", "hip-runtime-amd=6.3.3"], check=True
    )
    return site


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba, to install hiprtc")
class TestRealHiprtc:
    COMPILE = """
import sys
from qdsl.runtime.compile.compilers import compile_source
from tests.support.programs import job_of, multiplying, program_of

target, *names = sys.argv[1:]
jobs = [job_of(name, verb) for name in names for verb in ("quantize", "dequantize")]
for program in [*(program_of(job, target) for job in jobs), multiplying("gptq_int4", target)]:
    assert compile_source(program.source).startswith(b"\\x7fELF")
"""

    @pytest.mark.parametrize(("share", "target"), list(enumerate(["gfx90a", "gfx942", "gfx1201"])))
    def test_it_compiles_the_library(self, rocm, share, target):
        assert rocm.python("-m", "qdsl.runtime", target).startswith("hiprtc")
        rocm.python("-c", self.COMPILE, target, "mxfp4(block = 1x25)", *qdsl.formats()[share::3])

    def test_qdsl_build_uses_it_and_goes_on_to_clang_for_a_target_that_kills_it(self, rocm):
        rocm.python("-m", "qdsl", "build", "fp3", "--cols", "64", "--target", "gfx942", "--target", "gfx950")
        for target, kind in (("gfx942", "hiprtc"), ("gfx950", "clang")):
            binaries = rocm.folder.glob(f"cache/builds/*fp3-{target}-*/*.bin")
            assert {binary.name.partition("-")[0] for binary in binaries} == {kind}


def stacked(spec, stacking):
    job = job_of(spec)
    return generate(job, replace(dense_call(job, 256, 512), stacking=stacking, matrices=3), TARGETS["sm_90"])


KINDS_OF_SOURCE = {
    "fp8": lambda: program_of(job_of("mxfp8")),
    "fp4": lambda: program_of(job_of("mxfp4"), "sm_100a"),
    "fp6 decode": lambda: program_of(job_of("mxfp6", "dequantize"), "sm_120a"),
    "dual": lambda: program_of(job_of("mxfp8_swizzled", "dual"), "sm_89"),
    "table": lambda: program_of(job_of("nf4"), "sm_80"),
    "stochastic": lambda: program_of(job_of("rms_norm | mxfp4(mode = stochastic)")),
    "general path": lambda: program_of(job_of("mxfp4(block = 1x25)")),
    "groups": lambda: stacked("fp8_per_tensor", Stacking.OFFSETS),
    "matmul": lambda: multiplying("mxfp8", "sm_90"),
}


def assert_nvcc_compiles(source, folder):
    """With the flags that docs/deployment.md gives."""
    for name, text in {**source.headers, "kernels.cu": source.text}.items():
        (folder / name).write_text(text)
    arch = source.target.architecture if "gemm.h" in source.headers else source.target.name
    flags = "-c", "-std=c++17", "--fmad=false", f"-arch={arch}", "-I."
    done = subprocess.run(["nvcc", *flags, "kernels.cu"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")


@needs_nvcc
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("fp8", "fp4") else pytest.mark.full)
        for kind in KINDS_OF_SOURCE
    ],
)
def test_nvcc_compiles_each_kind_of_source(kind, tmp_path):
    assert_nvcc_compiles(KINDS_OF_SOURCE[kind]().source, tmp_path)


@needs_nvcc
@pytest.mark.full
@pytest.mark.parametrize("name", qdsl.formats())
def test_nvcc_compiles_the_library(name, tmp_path):
    for verb, target in (("quantize", "sm_100a"), ("dequantize", "sm_90")):
        assert_nvcc_compiles(program_of(job_of(name, verb), target).source, tmp_path)
