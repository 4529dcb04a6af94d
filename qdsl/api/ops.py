"""Importing this registers all of qdsl's torch ops, as a process that runs an exported program must."""

import qdsl.dispatch.backward
import qdsl.dispatch.ops
import qdsl.gemm.ops  # noqa: F401
