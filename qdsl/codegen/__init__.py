"""From a job to the source of its kernels."""
