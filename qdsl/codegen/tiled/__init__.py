"""The tiled path: a workgroup owns a tile, and its threads hold the values in registers.

Every side is a power of two, so an element of the tile is a set of bits of its row and column. A fragment
says which of those bits number a thread's registers, and which its lane and wave. A coarser grid simply
does not depend on the low bits, and each operation is local, a shuffle or a trip through shared memory
according to where the bits that it moves live.
"""
