"""The text of the kernels."""
