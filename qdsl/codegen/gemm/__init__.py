"""The GEMM's kernels. docs/gemm.md is the guide, and templates/include/gemm.h the skeleton.

`decoding` shares a format's decode between the producer and the consumer warps, `configs` lists the tiles
that suit it, and `costs` chooses one for a call. `kernel` then writes the format's part, with `staging` for
what lies in shared memory and `packed` for decodes that work on several values at once.
"""
