"""Tests on several gloo ranks, which the test's own module forks when it is run as a script."""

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
    assert subprocess.run(command, cwd=root, env=env).returncode == 0


@contextmanager
def as_rank():
    """Runs its body in each of the ranks that `assert_ranks_pass` asked for, and gives their number."""
    import torch._dynamo  # noqa: F401, since each rank would otherwise spend seconds on it

    ranks = int(sys.argv[2])
    rank = next((rank for rank in range(1, ranks) if not os.fork()), 0)
    store = dist.FileStore(sys.argv[1], ranks)
    dist.init_process_group("gloo", store=store, world_size=ranks, rank=rank, timeout=timedelta(minutes=2))
    yield ranks
    dist.barrier()
    dist.destroy_process_group()
    assert rank or not any(os.wait()[1] for _ in range(1, ranks))
