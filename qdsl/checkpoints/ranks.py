"""The processes that torchrun starts, or just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from qdsl.errors import QdslError

# A rank with no shard waits for all the others' work.
PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    local_index: int = 0

    @property
    def device(self) -> torch.device:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", self.local_index % torch.cuda.device_count())

    def wait_for_all(self) -> None:
        try:
            if self.count > 1:
                dist.barrier()
        except RuntimeError as error:
            raise QdslError(f"rank {self.index} stops because another rank has") from error


@contextmanager
def join_ranks() -> Iterator[Rank]:
    """This process's rank. Ranks exchange only the news that they are done, so they meet on the CPU."""
    if not dist.is_torchelastic_launched():
        yield Rank()
        return
    dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield Rank(dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"]))
    finally:
        dist.destroy_process_group()
