"""The memory through which a call's kernels hand values on."""

from collections import deque
from collections.abc import Callable

import torch
from torch import _C, Tensor

from qdsl.api import memory
from qdsl.api.views import BYTE, contiguous

Run = Callable[..., None]

# A call that needs more than this takes the GPU longer than the host.
_MOST_KEPT_BYTES = 4096


def with_scratch(launch: Run, nbytes: int, device: torch.device) -> Run:
    """The launch, less its first argument, which is the address of that memory."""
    allocate = memory.allocator(contiguous(BYTE, (nbytes,)), device)

    def fresh(*words: int) -> None:
        scratch = allocate()
        launch(scratch.data_ptr(), *words)

    if device.type != "cuda" or nbytes > _MOST_KEPT_BYTES:
        return fresh
    stream, index = _C._cuda_getCurrentRawStream, device.index
    idle: deque[Tensor] = deque()

    def kept(*words: int) -> None:
        """The default stream is never captured and runs calls in turn, so only threads need their own."""
        if stream(index):
            return fresh(*words)
        try:
            scratch = idle.pop()
        except IndexError:
            scratch = allocate()
        launch(scratch.data_ptr(), *words)
        return idle.append(scratch)

    return kept
