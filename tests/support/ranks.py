"""Tests on several gloo ranks, each of which runs the test's own module as a script."""

import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def assert_ranks_pass(module, ranks, folder):
    command = [sys.executable, "-m", module, str(folder / "store"), str(ranks)]
    root, env = Path(__file__).parents[2], os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    workers = [subprocess.Popen([*command, str(rank)], cwd=root, env=env) for rank in range(ranks)]
    assert [worker.wait() for worker in workers] == [0] * ranks


@contextmanager
def as_rank():
    """Joins the group that `assert_ranks_pass` started this process for, and gives its size."""
    ranks, rank = map(int, sys.argv[2:])
    store = dist.FileStore(sys.argv[1], ranks)
    dist.init_process_group("gloo", store=store, world_size=ranks, rank=rank, timeout=timedelta(minutes=2))
    yield ranks
    dist.barrier()
    dist.destroy_process_group()
