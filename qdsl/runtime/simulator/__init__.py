"""The simulator, which runs a kernel's own text on the CPU."""
