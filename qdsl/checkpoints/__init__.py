"""Quantized tensors on disk: single files, and whole models converted shard by shard.

`layers` decides which weights of a model are quantized, and `routes` what each is called on disk.
"""

from qdsl.checkpoints.chunked import quantize_weight
from qdsl.checkpoints.conversion import convert
from qdsl.checkpoints.files import load_file, save_file
from qdsl.checkpoints.folders import load_folder
from qdsl.checkpoints.layers import choose_layers

__all__ = ["choose_layers", "convert", "load_file", "load_folder", "quantize_weight", "save_file"]
