"""The tiled path: a thread block owns a tile, and its threads hold the values in registers.

A fragment says which bits of an element's row and column number a thread's registers, and which its lane and
warp. A coarser grid does not depend on the low bits. Each operation is local, a shuffle or a trip through
shared memory, according to where the bits that it combines live.
"""
