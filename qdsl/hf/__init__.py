"""qdsl in transformers. Importing this registers the method `qdsl` with `from_pretrained`."""

from qdsl.checkpoints.extras import require

require("transformers", "qdsl.hf")

from qdsl.hf.config import QdslConfig  # noqa: E402
from qdsl.hf.quantizer import QdslQuantizer  # noqa: E402

__all__ = ["QdslConfig", "QdslQuantizer"]
