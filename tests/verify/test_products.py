"""The fuzzer's products: clean for the real pipeline, and not for one with a planted fault."""

from dataclasses import replace

import pytest

from qdsl import lang
from qdsl.model import jobs
from qdsl.model.numbers import BF16
from qdsl.verify import products, random_specs
from qdsl.verify.input_limits import Limits
from qdsl.verify.strategies import drawn
from qdsl.verify.subjects import Kernels
from tests.support.programs import gemm_call

SIMULATORS = "sim:sm_90", "sim:gfx942", "sim:sm_80", "sim:gfx1201", "sim:gfx950"
SLOW = pytest.mark.full


def faults_of(text, backend, count, seed=0):
    kernels = Kernels(backend)
    cases = list(products.cases(lang.parse(text), kernels, count, seed, Limits()))
    return {str(case): fault for case in cases if (fault := products.fault(case, kernels))}, len(cases)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[SLOW] * (seed > 2)) for seed in range(100)])
@pytest.mark.sampled(3)
def test_random_specs(seed):
    assert not faults_of(drawn(random_specs.specs(), seed), SIMULATORS[seed % 5], 2, seed)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 140))
def test_random_specs_on_the_gpu(seed):
    assert not faults_of(drawn(random_specs.specs(), seed), "gpu", 2, seed)[0]


@pytest.mark.parametrize(
    "body",
    [
        "data: u4 = x  decode = code(bf16, data)",
        "columns[0:32] { a: i8 = x  decode = a }  columns[32:160] { b: e2m1 = x  decode = b }",
    ],
    ids=["an integer that is not the stored one", "ranges of columns"],
)
def test_awkward_decodes(body):
    assert faults_of(f"format f {{ {body} }}", "sim:sm_90", 2, seed=2) == ({}, 2)


class Faulty(Kernels):
    """Kernels with some text of a header replaced."""

    def __init__(self, backend, header, old, new):
        super().__init__(backend)
        self.edit = header, old, new

    def program(self, job, call):
        program, (header, old, new) = super().program(job, call), self.edit
        headers = dict(program.source.headers)
        assert headers[header].count(old) == 1
        headers[header] = headers[header].replace(old, new)
        return replace(program, source=replace(program.source, headers=headers))


PLANTED = {
    "no wait for a full stage": (
        "gemm_consumer.h",
        "    wait(ring.full(), ring.parity);\n    const u8*",
        "const u8*",
    ),
    "no wait for an empty one": (
        "gemm_producer.h",
        "    wait(ring.empty(), ring.parity ^ 1);\n    expected",
        "expected",
    ),
    "a wrong stage": ("gemm_producer.h", "job.place.chunk + number}", "job.place.chunk + number / 2 * 2}"),
    "a lost K tail": ("gemm_work.h", "depth = tiles_of(p.k, 128)", "depth = p.k / 128"),
    "a lost piece": ("gemm_consumer.h", "others = job.pieces - keeps", "others = job.pieces - keeps - 1"),
}
OF_WGMMA = {
    "no wait for the last wgmma": ("gemm_consumer.h", "  wgmma_wait<0>();\n", ""),
    "a stage given back too soon": (
        "gemm_consumer.h",
        "if (PENDING) held = ring.empty();",
        "if (PENDING) give_back(ring.empty(), lane);",
    ),
}


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        *(("sim:sm_90", fault) for fault in PLANTED | OF_WGMMA),
        *(pytest.param(backend, fault, marks=SLOW) for backend in SIMULATORS[1:3] for fault in PLANTED),
    ],
)
def test_a_planted_fault_is_caught(backend, fault):
    job = jobs.multiply(lang.load("mxfp4").recipe(BF16), BF16, jobs.Product(BF16))
    case = products.Case(job, gemm_call((64, 8160), 8))
    assert products.fault(case, Kernels(backend)) is None
    found = products.fault(case, Faulty(backend, *(PLANTED | OF_WGMMA)[fault]))
    assert found.startswith("row ") or "fault in the" in found
