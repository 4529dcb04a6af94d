"""The simulator runs what is right, and names what is wrong."""

import numpy as np
import pytest

from qdsl.codegen.program import Address
from qdsl.errors import QdslError
from qdsl.model.calls import SCRATCH
from qdsl.runtime.simulator import host, simulation
from tests.support.toys import launch, program, simulate

KERNELS = """
KERNEL(64) void read(const u8* p, u64 bytes, u32* out) { CHECK_ACCESS(p, bytes, bytes); *out = *p; }
KERNEL(64) void write(u8* p, u64 value) { *p = value; }
KERNEL(64) void store(u64* out, u64 value) { *out = value; }
KERNEL(64) void divide(u64* out, u64 by) { *out /= by; }
KERNEL(1024) void count(u32* out) {
  out[(workgroup_z() * 3 + workgroup_y()) * 2 + workgroup_x()] += thread_index();
}

DEVICE void wait() { barrier(); }
KERNEL(128) void diverge(u64 how) {
  const u32 t = thread_index();
  if (how == 0 && t != 5) barrier();
  if (how == 1 && t < 64) barrier();
  if (how == 2 && t != 70) shuffle_xor<1>(t);
  if (how == 3) t % 2 ? shuffle_xor<1>(t) : shuffle_xor<1>(0);
  if (how == 4) t < 64 ? wait() : wait();
  if (how == 5 && t < 64) shuffle_xor<1>(t);
}

KERNEL(128) void broadcast(u32* out, u64 writer, u64 wait) {
  SHARED u32 value;
  if (thread_index() == writer) value = 1;
  if (wait) barrier();
  out[workgroup_x() * 128 + thread_index()] = value;
}

KERNEL(64) void misbehave(u8* p, u64 how) {
  SHARED u32 shared[64];
  u32 local[4] = {}, *alias = shared;
  if (how == 1) alias[thread_index() + 1] = 0;
  if (how == 2) *p = local[thread_index()];
  if (how == 3) *p = 1u << thread_index();
  if (how == 4) *p = *(u32*)(p + 1);
  if (how == 5) *p = p[17];
  barrier();
  p[16] = shuffle_xor<2>(thread_index()) % 2 + 40 - thread_index() % 2;
}
"""


def run(*launches, target="gfx942", scratch=0, **buffers):
    simulate(program(target, KERNELS, *launches, scratch=scratch), **buffers)


def at_offset(offset, size):
    """Zeros whose address is `offset` modulo 16."""
    room = np.zeros(size + 32, np.uint8)
    return room[-room.ctypes.data % 16 + offset :][:size]


def test_every_thread_of_a_3d_grid_runs_once():
    out = np.zeros(24, np.uint32)
    run(launch("count", "out", workgroups=(2, 3, 4), threads=1024), out=out)
    assert out.tolist() == [1023 * 512] * 24


def test_a_kernel_takes_64_arguments():
    parameters = ", ".join(f"u64 a{i}" for i in range(63))
    body = "".join(f"out[{i}] = a{i};" for i in range(63))
    numbers, out = [2**64 - 1 - i for i in range(63)], np.zeros(63, np.uint64)
    text = f"KERNEL(64) void many(u64* out, {parameters}) {{ {body} }}"
    simulate(program("sm_90", text, launch("many", "out", *numbers)), out=out)
    assert out.tolist() == numbers


def test_numbers_arrive_as_their_bits():
    out = np.zeros(3, np.uint64)
    stores = [launch("store", Address("out", 8 * i), name) for i, name in enumerate(["eps", "gain", "seed"])]
    run(*stores, out=out, eps=-0.5, gain=2, seed=2**63 + 5)
    assert out.tolist() == [0xBF000000, 0x40000000, 2**63 + 5]


def test_scratch_starts_poisoned_and_lasts_between_launches():
    out = np.zeros(2, np.uint32)
    reads = [launch("read", Address(SCRATCH, i), 1, Address("out", 4 * i)) for i in range(2)]
    run(launch("write", SCRATCH, 9), *reads, scratch=2, out=out)
    assert out.tolist() == [9, simulation.SCRATCH_POISON]


def test_buffers_that_overlap_still_do():
    whole, out = np.zeros(64, np.uint8), np.zeros(1, np.uint32)
    launches = launch("write", "part", 7), launch("read", Address("whole", 21), 1, "out")
    run(*launches, part=whole[21:30], whole=whole, out=out)
    assert (out[0], whole[21]) == (7, 7)


def test_a_huge_sparse_buffer_is_used_in_place():
    huge = np.zeros(2**32 + 16, np.uint8)
    run(launch("write", Address("x", 2**32 + 3), 7), x=huge)
    assert (huge[3], huge[2**32 + 3]) == (0, 7)


@pytest.mark.parametrize(
    ("start", "offset", "message"),
    [
        (0, 32, "out-of-bounds access of 16 bytes at byte 32 of 'x', which has 40"),
        (0, -16, "out-of-bounds access of 16 bytes at byte -16 of 'x'"),
        (0, 8, "misaligned access of 16 bytes at byte 8 of 'x'"),
        (2, 0, "misaligned access of 16 bytes at byte 0 of 'x'"),
    ],
)
def test_a_stray_read_is_a_fault(start, offset, message):
    with pytest.raises(QdslError, match=rf"read, workgroup \(0, 0, 0\), thread \d+: {message}"):
        run(
            launch("read", Address("x", offset), 16, "out"),
            x=at_offset(start, 40),
            out=np.zeros(1, np.uint32),
        )


@pytest.mark.parametrize("offset", [-1, 5])
def test_an_unchecked_write_breaks_a_guard_and_loses_nothing(offset):
    x = np.zeros(5, np.uint8)
    with pytest.raises(QdslError, match=f"wrote out of bounds, at byte {offset} of 'x'"):
        run(launch("write", "x", 1), launch("write", Address("x", offset), 1), x=x)
    assert not x.any()


@pytest.mark.parametrize("crash", [launch("write", 0, 1), launch("divide", "x", 0)], ids=["null", "division"])
def test_a_crash_is_a_fault_and_the_simulator_goes_on(crash):
    x = np.ones(1, np.uint64)
    for _ in range(2):
        with pytest.raises(QdslError, match="crash"):
            run(crash, x=x)
    run(launch("store", "x", 5), x=x)
    assert x[0] == 5


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_divergence_is_a_fault_but_waves_may_shuffle_apart(target):
    for how in range(5):
        with pytest.raises(QdslError, match="divergence"):
            run(launch("diverge", how, threads=128), target=target)
    run(launch("diverge", 5, threads=128), target=target)


@pytest.mark.parametrize("writer", [0, 127])
def test_a_missing_barrier_shows_whoever_writes(writer):
    out = np.zeros(256, np.uint32)
    run(launch("broadcast", "out", writer, 1, workgroups=(2, 1, 1), threads=128), out=out)
    assert (out == 1).all()
    run(launch("broadcast", "out", writer, 0, workgroups=(2, 1, 1), threads=128), out=out)
    assert (out >= 0x7F7F7F7F).sum() == 127


@pytest.mark.parametrize(
    ("workgroups", "threads"), [((1, 65536, 1), 64), ((0, 1, 1), 64), ((2**26, 1, 1), 64), ((1, 1, 1), 96)]
)
def test_a_launch_past_the_limits_is_refused(workgroups, threads):
    with pytest.raises(QdslError, match="gfx942 cannot launch diverge"):
        run(launch("diverge", 9, workgroups=workgroups, threads=threads))


@pytest.mark.parametrize(
    ("target", "call", "expected"),
    [
        ("gfx950", "cvt_pk_fp8_f32<1>(0xabcd, 464, 465)", 0x7F7EABCD),
        ("gfx950", "cvt_pk_bf8_f32<0>(0, 1e9, -1e9)", 0xFC7C),
        ("gfx942", "cvt_pk_fp8_f32<0>(0, 1e9, -0.0f) | cvt_pk_fp8_f32<1>(0, 1, -1)", 0xC0400080),
        ("sm_100a", "cvt_e2m1x2(as_float(~0u), -1e9) | cvt_e3m2x2(as_float(~0u), 0) << 8", 0x1FF7),
    ],
)
def test_the_models_keep_the_instructions_quirks(target, call, expected):
    out = np.zeros(1, np.uint32)
    simulate(
        program(target, f"KERNEL(64) void k(u32* out) {{ *out = {call}; }}", launch("k", "out")), out=out
    )
    assert out[0] == expected


@pytest.mark.parametrize(
    ("how", "finding"),
    [
        (1, "global-buffer-overflow"),
        (2, "out of bounds"),
        (3, "shift exponent"),
        (4, "misaligned address"),
        (5, "use-after-poison"),
    ],
)
def test_the_sanitizers_find_more(monkeypatch, how, finding):
    monkeypatch.setenv("QDSL_SANITIZE", "1")
    x = at_offset(0, 17)
    run(launch("misbehave", "x", 0), x=x)
    assert x[16] == 40
    with pytest.raises(QdslError, match=finding):
        run(launch("misbehave", "x", how), x=x)


@pytest.mark.full
def test_the_portable_fibers_work_too(monkeypatch):
    monkeypatch.setenv("QDSL_SANITIZE", "1")  # for a process of its own
    monkeypatch.setattr(host, "SIMULATOR_FLAGS", (*host.SIMULATOR_FLAGS, "-DUSE_UCONTEXT"))
    monkeypatch.setattr(host, "SANITIZE_FLAGS", ("-fsanitize=undefined",))
    out = np.zeros(128, np.uint32)
    run(launch("broadcast", "out", 3, 1, threads=128), out=out)
    assert (out == 1).all()
    with pytest.raises(QdslError, match="divergence"):
        run(launch("diverge", 0, threads=128))
