"""From a job to the source of its kernels."""

from qdsl.codegen.generator import generate
from qdsl.codegen.tuning import Tuning

__all__ = ["Tuning", "generate"]
