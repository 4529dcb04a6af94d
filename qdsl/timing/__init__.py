"""Timing and tuning on a GPU."""
