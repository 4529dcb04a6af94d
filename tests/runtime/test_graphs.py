"""Calls of two launches that are made often, on a stand-in for CUDA's driver."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from qdsl.codegen.program import Address
from qdsl.model.calls import SCRATCH
from qdsl.runtime.gpu.devices import Buffer
from qdsl.runtime.gpu.driver import Cuda
from qdsl.runtime.gpu.graphs import PATIENCE, SCRATCH_BYTES
from tests.support.machines import ADD, ADDRESS, CALLERS_SCRATCH, STREAMS, Machine
from tests.support.toys import CALL, launch, program

LAUNCHES = launch("add", "x", SCRATCH, 5), launch("other", Address(SCRATCH, 16), "out", "x", threads=96)


@pytest.fixture
def machine(library, capfd):
    return Machine(Cuda(ctypes.CDLL(str(library))), "sm_90", capfd)


def repeated(machine, launches=LAUNCHES, nbytes=SCRATCH_BYTES):
    return machine.prepare(0, *launches, scratch=nbytes)


def warm(machine, run):
    """The addresses that it allocates."""
    for _ in range(PATIENCE):
        run(1, 2)
    log = machine.log()
    assert ("graph",) not in log
    return [line[1] for line in log if line[::2] == ("allocate", SCRATCH_BYTES)]


def expected(machine, x, out, scratch=CALLERS_SCRATCH):
    where = 0, machine.streams[0], 1, 1, 1
    return [("add", *where, 64, x, scratch, 5), ("other", *where, 96, scratch + 16, out, x)]


def test_a_graph_follows_the_arguments(machine):
    (scratch,) = warm(machine, run := repeated(machine))
    for x, out in (3, 4), (3, 4), (ADDRESS, 4), (3, 4):
        run(x, out)
        assert machine.log() == [("graph",), *expected(machine, x, out, scratch)]


def test_a_graph_follows_the_grid(machine):
    launches = LAUNCHES[0], launch("other", Address(SCRATCH, 16), "out", "x", workgroups=(7, 1, 1))
    prepared = machine.gpus[0].prepare(
        program("sm_90", ADD, *launches), CALL, dict.fromkeys(["x", "out"], Buffer(0))
    )
    warm(machine, lambda *_: prepared())
    prepared.func(*prepared.args[:-3], 9, 2, 1)
    assert [line[3:6] for line in machine.log()] == [(), (1, 1, 1), (9, 2, 1)]


def test_each_stream_has_its_own_graphs_which_share_their_scratch(machine):
    runs, scratches = [repeated(machine), repeated(machine)], {}
    for stream in 0, STREAMS:
        machine.streams[0] = stream
        (scratches[stream],) = warm(machine, runs[0]) + warm(machine, runs[1])
    for machine.streams[0], scratch in scratches.items():
        for run in runs:
            run(3, 4)
            assert machine.log() == [("graph",), *expected(machine, 3, 4, scratch)]


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("change", ["device", "capture", "green context"])
def test_kernels_go_one_by_one_where_a_graph_would_be_wrong(machine, change, is_warm, monkeypatch):
    run = repeated(machine)
    warm(machine, run) if is_warm else machine.log()
    if change == "device":
        machine.driver.set_context(machine.driver.context(1))
    else:
        monkeypatch.setenv("STAND_IN_CAPTURING" if change == "capture" else "STAND_IN_GREEN", "1")
    for x in range(2 * PATIENCE):
        run(x, 4)
        assert machine.log() == expected(machine, x, 4)


@pytest.mark.parametrize("want", ["one launch", "more scratch", "free memory", "a stream of its own"])
def test_some_calls_never_get_a_graph(machine, want, monkeypatch):
    launches = LAUNCHES[:1] if want == "one launch" else LAUNCHES
    run = repeated(machine, launches, SCRATCH_BYTES + (want == "more scratch"))
    if want == "a stream of its own":
        machine.streams[0] = 2  # which is another in each thread
    if want == "free memory":
        monkeypatch.setenv("STAND_IN_FULL", "1")
    assert warm(machine, run) == []
    run(3, 4)
    assert machine.log() == expected(machine, 3, 4)[: len(launches)]


def test_threads_on_one_stream_keep_their_arguments(machine):
    run, context = repeated(machine), machine.driver.context(0)
    with ThreadPoolExecutor(4, initializer=machine.driver.set_context, initargs=[context]) as threads:
        list(threads.map(run, range(400), range(1000, 1400)))
    log = machine.log()
    assert ("graph",) in log
    assert sorted(line[-2:] for line in log if line[0] == "other") == [(1000 + i, i) for i in range(400)]


def test_a_graph_is_freed_with_its_launcher(machine):
    warm(machine, run := repeated(machine))
    del run
    assert machine.log() == [("destroy",)]
