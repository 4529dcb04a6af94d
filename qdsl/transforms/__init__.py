"""Graph transforms: jobs derived from other jobs and recipes. Nothing here imports torch."""
