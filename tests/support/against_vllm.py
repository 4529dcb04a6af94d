"""vLLM's kernels for `qdsl fuzz --against`, each under the name of the preset that it is held to.

Run from the repository's root with PYTHONPATH=. and QDSL_VLLM_LIBRARY, as tests/specs/test_vllm.py describes.
"""

import os

import torch

from tests.specs.test_vllm import DYNAMIC

torch.ops.load_library(os.environ["QDSL_VLLM_LIBRARY"])
globals().update(DYNAMIC)
