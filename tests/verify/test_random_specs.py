from collections import Counter
from functools import cache
from itertools import product
from random import Random

import pytest

from qdsl import lang
from qdsl.codegen import generate
from qdsl.codegen.targets import TARGETS
from qdsl.model import graph
from qdsl.model.calls import Call, Stacking
from qdsl.model.grids import Pad, Split
from qdsl.model.numbers import BF16, Exponent, Float, Integer, Mode, Table
from qdsl.runtime.compile.compilers import compile_source
from qdsl.verify import fuzzing, specs
from qdsl.verify.cases import Setup, Verb, is_legal, job_of, periods
from qdsl.verify.evidence import Inconclusive
from qdsl.verify.marshalling import lay_out
from qdsl.verify.strategies import drawn
from qdsl.verify.subjects import Kernels
from tests.support.fuzzing import ANYTHING, assert_clean

SIMULATORS = ["sim:sm_90", "sim:gfx950", "sim:sm_100a", "sim:gfx942", "sim:gfx1201"]


@cache
def random_spec(seed):
    return lang.parse(drawn(specs(), seed))


def assert_random_spec_clean(seed, backend):
    try:
        assert_clean(random_spec(seed), backend, 15)
    except Inconclusive as reason:
        pytest.skip(str(reason))


def constructs(recipe):
    for node in graph.walk([recipe.decode, *(field.codes for field in recipe.fields)]):
        yield from (type(node), *map(type, node.grid.frame.steps))
        yield from (getattr(node, name, None) for name in ("op", "kind", "mode"))
        yield type(getattr(node, "type", None))
        yield "odd block" if node.grid.block.cols % 3 == 0 else None
    for tensor in recipe.tensors:
        yield "record" if tensor.record else None
        yield from ("plane" for plane in tensor.planes if plane.low)
        yield from ("backwards" for plane in tensor.planes for axis in plane.layout.order if axis.backwards)
        yield "nested record" if tensor.nesting else None
    yield from ("given array" for _ in recipe.arrays)
    yield from ("indexed input" for _ in recipe.tables)


@pytest.mark.full
def test_random_specs_use_the_whole_language():
    seen = Counter(c for seed in range(150) for c in constructs(random_spec(seed).recipe(BF16)))
    nodes = {kind for kind in graph.Node.__subclasses__() if kind.__module__ == graph.__name__}
    nodes -= {graph.Transpose, graph.Codes, graph.HasRow}  # only jobs have these
    nodes = nodes - {graph.LoopVariable} | {graph.Turn, graph.Carried}
    expected = {*nodes, *graph.Op, *graph.Reduction, *Mode, Float, Exponent, Integer, Table, Pad, Split}
    expected |= {"odd block", "record", "nested record", "plane", "backwards", "given array", "indexed input"}
    assert expected - set(seen) == set()


@pytest.mark.parametrize("count", [30, pytest.param(150, marks=pytest.mark.full)])
def test_any_division_into_groups_has_room(count):
    random = Random(0)
    jobs = (job_of(random_spec(seed), Setup(0, 0, Verb.DUAL)) for seed in range(count))
    for job in (job for job in jobs if is_legal(job, 1, 3 * periods(job)[1])):
        for tensor, most in product((output.tensor for output in job.outputs), [0, 1, 2, 9, 70, 300]):
            sizes, cols = [random.randint(0, most) for _ in range(random.randint(1, 9))], 3 * periods(job)[1]
            room = Call(sum(sizes), cols, stacking=Stacking.OFFSETS, matrices=len(sizes)).nbytes(tensor)
            assert sum(tensor.nbytes(rows, cols) for rows in sizes) <= room, (tensor, sizes)


def seeds(quick):
    return [pytest.param(n, marks=() if n < quick else pytest.mark.full) for n in range(500)]


@pytest.mark.parametrize("seed", seeds(quick=10))
@pytest.mark.sampled(2)
def test_simulated(seed):
    assert_random_spec_clean(seed, SIMULATORS[seed % len(SIMULATORS)])


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
@pytest.mark.parametrize("seed", seeds(quick=8))
@pytest.mark.sampled(4)
def test_the_gpus_compilers_take_them(seed, target):
    """The host's compiler, which the simulator uses, accepts more."""
    for case in fuzzing.cases(random_spec(seed), Kernels(f"sim:{target}"), 15, 0, ANYTHING):
        program = generate(case.launched, lay_out(case)[0], TARGETS[target])
        assert compile_source(program.source).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(quick=32))
def test_on_the_gpu(seed):
    assert_random_spec_clean(seed, "gpu")
