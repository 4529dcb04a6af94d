"""Layers: quantized weights for inference, and quantized products for training."""

from qdsl.nn.linear import Linear
from qdsl.nn.recipes import Recipe, recipe
from qdsl.nn.swapping import load, swap
from qdsl.nn.training import TrainingLinear, training_matmul

__all__ = ["Linear", "Recipe", "TrainingLinear", "load", "recipe", "swap", "training_matmul"]
