"""Ahead-of-time builds: a folder of sources, binaries and C headers."""
