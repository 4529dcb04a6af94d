"""Compiles programs, keeps the binaries, and runs them on a GPU or in the simulator."""

from qdsl.runtime.compilers import compile_source
from qdsl.runtime.devices import Device, gpu
from qdsl.runtime.simulation import Simulator, simulator

__all__ = ["Device", "Simulator", "compile_source", "gpu", "simulator"]
