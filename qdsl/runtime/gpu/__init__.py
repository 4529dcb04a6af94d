"""Loading kernels and launching them, through the CUDA driver or the HIP runtime."""
