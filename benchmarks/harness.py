"""What the benchmarks share."""

import json
import multiprocessing
import os
from pathlib import Path

import torch


def warm(run, cases):
    """Runs each case once in other processes, so that compilers work side by side and fill their caches."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of its own
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), 16)) as pool:
        pool.starmap(run, cases, chunksize=1)


def save(path, **results):
    if path:
        about = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
        Path(path).write_text(json.dumps(about | results, indent=1))
