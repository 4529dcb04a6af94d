"""What the benchmarks share."""

import json
import multiprocessing
import os
from collections import ChainMap
from pathlib import Path

import torch


def warm(run, cases):
    """Runs each case once in other processes, so that compilers work side by side and fill their caches."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of its own
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), 16)) as pool:
        pool.starmap(run, cases, chunksize=1)


def in_turns(prepare, measure, cases):
    """Each case's measurement. Processes prepare them side by side, and then measure one at a time."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, count = multiprocessing.get_context("spawn"), min(os.cpu_count(), 16)
    with context.Manager() as manager, context.Pool(count) as pool:
        waiting = manager.Queue()
        for case in (*cases, *[None] * count):
            waiting.put(case)
        shared = prepare, measure, waiting, manager.Barrier(count), manager.Lock()
        return dict(ChainMap(*pool.starmap(_take_turn, [shared] * count, chunksize=1)))


def _take_turn(prepare, measure, waiting, prepared, turn):
    try:
        own = [(prepare(*case), case)[1] for case in iter(waiting.get, None)]
    finally:
        prepared.wait()
    with turn:
        return {case: measure(*case) for case in own}


def save(path, **results):
    if path:
        about = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
        Path(path).write_text(json.dumps(about | results, indent=1))
