"""Quantized tensors on disk: single files, and whole models converted shard by shard."""

from qdsl.checkpoints.conversion import convert
from qdsl.checkpoints.files import load_file, save_file
from qdsl.checkpoints.folders import load_folder
from qdsl.checkpoints.layers import choose_layers, quantize_weight

__all__ = ["choose_layers", "convert", "load_file", "load_folder", "quantize_weight", "save_file"]
