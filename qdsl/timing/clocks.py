"""Device time and host time."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from torch import Tensor

# Inputs rotate until they are several times any GPU's cache.
_ROTATION_BYTES = 1 << 29
_ROTATIONS = range(4, 65)


def rotations(nbytes: int) -> int:
    """How many inputs of a size to time in turn."""
    return min(max(_ROTATION_BYTES // max(nbytes, 1), _ROTATIONS[0]), _ROTATIONS[-1])


def device_us(call: Callable[[Any], object], inputs: Sequence[Any], rounds: int = 11) -> float:
    """The median time of one call, from replays of a graph that makes one on each input."""
    call(inputs[0])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            outputs = [call(each) for each in inputs]  # kept, so that each has its own memory
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [before.elapsed_time(after) for before, after in pairwise(events)]
    count = len(outputs)
    del outputs, graph
    torch.cuda.empty_cache()
    return float(statistics.median(times)) * 1e3 / count


def host_us(call: Callable[[Any], object], inputs: Sequence[Any], calls: int = 200, rounds: int = 9) -> float:
    """The host's median time for an eager call, on inputs in turn. A round is too short to fill the queue."""
    times, operands = [], list(islice(cycle(inputs), calls))
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for operand in operands:
            call(operand)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6 / calls


def copy_bytes_per_us(inputs: Sequence[Tensor]) -> float:
    """The bandwidth of a copy, counting the bytes that it reads and those that it writes."""
    return 2 * inputs[0].nbytes / device_us(torch.clone, inputs)
