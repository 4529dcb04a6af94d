"""The language's definition, in NumPy. It shares the model with the code generator, but no arithmetic."""

from qdsl.emulator.arithmetic import EXP_COEFFICIENTS
from qdsl.emulator.calls import run
from qdsl.emulator.nodes import evaluate
from qdsl.emulator.numbers import decode, encode

__all__ = ["EXP_COEFFICIENTS", "decode", "encode", "evaluate", "run"]
