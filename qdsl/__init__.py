"""A compiler for quantization formats."""
