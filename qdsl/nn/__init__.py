"""Layers: quantized weights for inference, and quantized GEMMs for training."""

from qdsl.nn.experts import Experts
from qdsl.nn.linear import Linear
from qdsl.nn.loading import load
from qdsl.nn.recipes import Recipe, recipe
from qdsl.nn.swapping import swap
from qdsl.nn.training import TrainingLinear, training_matmul

__all__ = ["Experts", "Linear", "Recipe", "TrainingLinear", "load", "recipe", "swap", "training_matmul"]
