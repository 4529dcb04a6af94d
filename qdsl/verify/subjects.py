"""What is held to the emulator: here, the generated kernels on a GPU or in a simulator."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import prod
from typing import ClassVar, Protocol

import numpy as np
import torch

from qdsl import codegen
from qdsl.codegen.heuristics import FEW_ELEMENTS
from qdsl.codegen.program import Program
from qdsl.codegen.tuning import Tuning
from qdsl.dispatch.backends import find_backend, float_bits, gpu_of
from qdsl.errors import QdslError
from qdsl.model import jobs
from qdsl.model.calls import SCRATCH, SEED, Call, Stacking
from qdsl.runtime.compile.builds import MissingCompiler
from qdsl.runtime.compile.tunings import tuning_for
from qdsl.runtime.gpu.devices import Buffer, Device
from qdsl.runtime.simulator.simulation import SCRATCH_POISON, simulator
from qdsl.verify import deadlines, footprints
from qdsl.verify.cases import Case
from qdsl.verify.evidence import Inconclusive
from qdsl.verify.marshalling import POISON, Buffers, lay_out

_GUARD_BYTES = 256
_GENERAL_THREADS, _TILED_THREADS = 1 << 17, 1 << 14  # that are simulated in a few tenths of a second
_MOST_THREADS = 1 << 19


class Fault(Exception):
    """The subject gave no result: it crashed, wrote out of bounds or could not be built."""


class Crash(Fault):
    """A fault after which the process cannot use its GPU again."""


class Subject(Protocol):
    """An implementation of formats that is compared with the emulator."""

    takes_plain_calls_only: ClassVar[bool]

    @property
    def name(self) -> str: ...

    @property
    def ignores_padding(self) -> bool: ...

    def cost(self, case: Case) -> float:
        """The time that a case would take, as a share of what one may usually take."""

    def run(self, case: Case, call: Call, buffers: Buffers) -> None:
        """Writes the outputs into `buffers`."""


def default_backend() -> str:
    return "gpu" if torch.cuda.is_available() else "sim:sm_90"


class Kernels:
    """The generated kernels of a backend. They get no self-check, whose fallback would hide a fault."""

    takes_plain_calls_only: ClassVar[bool] = False
    ignores_padding = False

    def __init__(self, backend: str) -> None:
        self.name, self._backend = backend, find_backend(backend, torch.device("cpu"))
        if not self._backend.on_gpu and not self._backend.simulated:
            raise QdslError("the emulator is what kernels are compared with; choose 'gpu' or 'sim:TARGET'")
        if self._backend.on_gpu and not torch.cuda.is_available():
            raise QdslError("torch finds no GPU here; a backend such as 'sim:sm_90' runs on the CPU")
        target = self._backend.simulated or _gpu().target
        self.target = target.portable if self._backend.portable else target
        self._run = _run_on_gpu if self._backend.on_gpu else simulator(target).run

    def cost(self, case: Case) -> float:
        if self._backend.on_gpu:
            return 0
        with suppress(Fault), _faults():  # `run` reports them
            call, _ = lay_out(case)
            program = self._program(case, call)
            usual = _GENERAL_THREADS if program.general_because else _TILED_THREADS
            return _threads(program, call) / max(usual, call.rows * call.cols // 8)
        return 0

    def run(self, case: Case, call: Call, buffers: Buffers) -> None:
        with _faults():
            program = self._program(case, call)
            if not self._backend.on_gpu and _threads(program, call) > _most_threads(case, program):
                raise Inconclusive(f"it has too many threads to simulate on [{call.rows}, {call.cols}]")
            self._run(program, call, buffers)

    def _program(self, case: Case, call: Call) -> Program:
        job = jobs.fitted(case.launched, call)
        if case.setup.as_if_large and call.rows:
            call = replace(call, rows=call.rows + FEW_ELEMENTS)
        return self.program(job, call)

    def launch(self, program: Program, call: Call, buffers: Buffers) -> None:
        with _faults():
            self._run(program, call, buffers)

    def program(self, job: jobs.Job, call: Call) -> Program:
        with deadlines.generating():
            tuning = Tuning(general=True) if self._backend.general else tuning_for(job, call, self.target)
            return codegen.generate(job, call, self.target, tuning)


def _threads(program: Program, call: Call) -> int:
    """The threads of a call. A simulator pays for each, however little of its tile the matrix fills."""
    first = 1 if call.stacking is Stacking.OFFSETS else 0  # locating the groups costs next to nothing
    return sum(prod(one.workgroups) * one.threads for one in program.launches(call)[first:])


def _most_threads(case: Case, program: Program) -> int:
    """The threads that are simulated in some seconds, or as many as the case's own size accounts for."""
    work = footprints.of_job(case.job, case.setup.rows, case.setup.cols).work
    return len(case.matrices) * max(_MOST_THREADS, work if program.general_because else work // 32)


@contextmanager
def _faults() -> Iterator[None]:
    """Turns a failure of the compiler into a finding, since every legal call must compile and run."""
    try:
        yield
    except (Fault, Inconclusive, MissingCompiler, MemoryError):
        raise
    except Exception as error:
        raise Fault(f"{type(error).__name__}: {error}") from error


def _gpu() -> Device:
    return gpu_of(torch.device("cuda"))


def _run_on_gpu(program: Program, call: Call, buffers: Buffers) -> None:
    """Runs a program with each buffer between guard bytes, as in the simulator."""
    arrays = {name: value for name, value in buffers.items() if isinstance(value, np.ndarray)}
    arrays[SCRATCH] = np.full(program.scratch_bytes(call), SCRATCH_POISON, np.uint8)
    words = {name: v if name == SEED else float_bits(v) for name, v in buffers.items() if name not in arrays}
    starts = {name: _GUARD_BYTES + call.alignment.get(name, 0) for name in arrays}
    guarded = {
        name: torch.from_numpy(np.pad(data, (starts[name], _GUARD_BYTES), constant_values=POISON)).cuda()
        for name, data in arrays.items()
    }
    words |= {name: tensor.data_ptr() + starts[name] for name, tensor in guarded.items()}
    _gpu().prepare(program, call, {name: Buffer(word) for name, word in words.items()})()
    wait_for_gpu()
    for name, tensor in guarded.items():
        before, arrays[name][:], after = np.split(tensor.cpu().numpy(), [starts[name], -_GUARD_BYTES])
        if (before != POISON).any() or (after != POISON).any():
            raise Fault(f"a kernel wrote outside '{name}'")


def wait_for_gpu() -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise Crash(str(error).splitlines()[0]) from error
