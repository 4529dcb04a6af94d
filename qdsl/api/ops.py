"""Importing this registers all of qdsl's torch ops, as a process that runs an exported program must."""

import qdsl.dispatch.backward
import qdsl.dispatch.ops  # noqa: F401
from qdsl.gemm.ops import matmul

__all__ = ["matmul"]
