"""Measures formats over shapes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from qdsl.api.formats import Format
from qdsl.errors import QdslError
from qdsl.runtime.compile.tunings import tuned_program
from qdsl.timing import clocks, tuner
from qdsl.timing.workloads import TimedCall, activations, can_encode, needed_bytes, products, workload

_DECODING = TimedCall.DEQUANTIZE, TimedCall.MATMUL


@dataclass(frozen=True)
class Measurement:
    """One row of `qdsl bench`."""

    format: str
    call: str
    rows: int
    cols: int
    device_us: float
    of_copy: float  # the bytes that the call needs over its time, as a share of a copy's of the same `x`
    host_us: float
    kernels: tuple[str, ...]


def card() -> str:
    if not torch.cuda.is_available():
        raise QdslError("timing needs a GPU, and torch sees none")
    return torch.cuda.get_device_name()


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise QdslError("the GPU has too little free memory to time this shape; try a smaller one") from error


def sweep(
    formats: Sequence[Format],
    verbs: Sequence[TimedCall],
    shape: tuple[int, int],
    dtype: torch.dtype,
    given: Collection[str] = (),
    tune: bool = False,
    weight_rows: int = 4096,
) -> Iterator[Measurement]:
    xs = activations(shape, dtype)
    copy = clocks.copy_bytes_per_us(xs)
    for fmt in formats:
        for verb in (verb for verb in verbs if verb in _DECODING or can_encode(fmt)):
            is_product = verb is TimedCall.MATMUL
            work = products(fmt, xs[0], weight_rows) if is_product else workload(fmt, verb, xs, given)
            if tune:
                tuner.tune(work)
            site = work.plan()
            device = clocks.device_us(work.call, work.inputs)
            host = clocks.host_us(work.call, work.inputs, calls=200 if device < 20 else 10)
            of_copy = needed_bytes(site) / device / copy
            yield Measurement(fmt.name, verb, *shape, device, of_copy, host, tuned_program(*site).summary)
