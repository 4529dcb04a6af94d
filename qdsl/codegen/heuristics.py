"""The generator's tuned thresholds. They change a kernel's speed, and never a bit that it stores.

All were fitted on an H100, and every target uses them. The facts of a GPU are in targets.py, and what
`qdsl bench --tune` may choose otherwise is in tuning.py.
"""

from typing import NamedTuple

from qdsl.model.grids import Block

# Variants

# Up to this many elements a launch is bound by latency, and threads with little to do finish sooner.
FEW_ELEMENTS = 1 << 21
# Row counts fall into three classes at most, so that a server stops compiling.
ROW_MULTIPLES = 128, 16, 1
# Up to this many tokens for each matrix, a GEMM needs only one of NVIDIA's instructions for each operand.
FEW_TOKENS = 8
# A grid whose blocks have at most this many elements carries a large share of the traffic.
PER_ELEMENT_BLOCK = 8

# Tiles

# 512 threads of 64 values, which leaves each thread 128 registers.
LARGEST_TILE = 1 << 15
# A tile that needs more threads than this gives each thread more values instead.
MOST_THREADS = 512
# A tile grows this far so that its stores fill whole sectors.
SECTOR_FILLING_TILE = 1 << 13

# Values in a thread: enough for several loads in flight.
ELEMENTS = 32
# A small matrix needs more threads to occupy the GPU.
ELEMENTS_WHEN_SMALL = 8
# A transposing access needs a square of registers. This is also the most that whole bytes may ask for.
ELEMENTS_WHEN_TRANSPOSING = 64
# A loop keeps several values for each element, and a thread has registers for a block of this many.
ELEMENTS_WHEN_SEARCHING = 32
# Neighbours in a thread: a vector of 8-bit codes. Longer runs leave each load half of its sectors.
RUN = 16

# Warps in a thread block: small blocks overlap each other's latencies better.
WARPS = 4
# Byte outputs in both orientations need a large square to fill cache lines.
WARPS_WHEN_TRANSPOSING = 8
# A decoder's gather waits for its indices, so its blocks are smaller still.
WARPS_WHEN_GATHERING = 2

# An access shapes the tile if it has at least this share of the cells of the heaviest.
HEAVY_SHARE = 1 / 8
# What is gathered is mostly in the cache, and counts this much as traffic.
GATHER_COST = 1 / 4
# The cost of a tile's shape, in loads of whole sectors: a store, a run of just a sector, and an idle lane.
STORE_COST, SHORT_RUN_COST, IDLE_COST = 2, 1 / 2, 1 / 2

# Reductions that are larger than a tile

# The elements of a flat tile that leaves partial results, and the same in a small matrix.
FLAT_TILE, FLAT_TILE_WHEN_SMALL = 8192, 4096
# A flat tile is this wide even if lanes are idle at the edge, or there would be too many partial results.
FLAT_TILE_COLS = 256
# Squares suit any orientation: the largest block that one reduces whole, and its part of a larger block.
LARGEST_SQUARE, SQUARE = Block(128, 128), Block(64, 128)

# Choices between instruction sequences

# A longer `sum_in_order` is left to one thread for each block, since every lane would repeat its steps.
LONGEST_SUM_IN_ORDER = 512
# A `pick` in registers costs a select for each choice.
MOST_CHOICES = 16
# From this many values for each divisor, a shared reciprocal beats a division of each.
VALUES_FOR_A_RECIPROCAL = 4
# From this many codes in a thread, a table is kept in the lanes and read by shuffles.
CODES_FOR_A_TABLE_IN_LANES = 8
# From this many lanes that repeat a scale's arithmetic, they share it. Two would not pay for the shuffles.
LANES_TO_SHARE_SCALES = 4
# Each thread folds up to this many partial results of other warps by itself. More are spread over lanes.
MOST_PARTIALS_IN_A_THREAD = 8

# Shared memory

# What a kernel may declare. It is CUDA's limit without opting in, and lets several thread blocks be resident.
SHARED_BYTES = 48 << 10
# The share of the kernel's traffic that a staged store must save to pay for its barrier.
STAGING_GAIN = 1 / 20
# A tensor is put together in shared memory if a vector would take this many stores, and it takes this room.
STORES_FOR_A_RECORD_BUFFER, RECORD_BUFFER_BYTES = 3, SHARED_BYTES // 2
# The most thread blocks that a limit on registers asks to be resident; no GPU schedules fewer.
MOST_RESIDENT = 16

# The general path

GENERAL_THREADS = 256
# One thread reduces a block of up to this many values. A warp takes a larger one, and 1024 threads a tensor.
MOST_VALUES_FOR_A_THREAD = 32
# Loads of a reduction that are in flight together.
REDUCTION_UNROLL = 4
# Tokens that share each decoded weight in the scalar GEMM.
SCALAR_GEMM_TOKENS = 8
# Thread blocks that clear the bytes after the last group of rows: about one for each multiprocessor.
CLEARING_BLOCKS = 128

# The small-M GEMM

# Tokens that share each decoded weight, unless there are few.
SMALL_M_TOKENS = 16
# The most weights that a thread decodes in a turn of the K loop.
SMALL_M_VALUES = 256
# Floats that follow each token's partial sums in shared memory, so that lanes meet different banks.
SMALL_M_PADDING = 4
# Decoding is simple if it reads at most codes, scales and zero points.
SIMPLE_DECODING_READS = 3


class SmallMConfig(NamedTuple):
    """The sizes of a small-M GEMM kernel."""

    rows: int = 32  # of weights in a tile, which share each load of the activations
    warps: int = 4
    run: int = 32  # columns that a thread decodes in a turn
    turns: int = 1  # that are unrolled, so that their loads are in flight together
    registers: int | None = None  # to which a thread is held


# Decoding that is not simple needs the registers that more rows would take.
COMPLEX_DECODING = SmallMConfig(rows=16)

# With few tokens. Given no limit on registers, the compiler saves them by loading late.
FEW_TOKENS_WIDE_CODES = SmallMConfig(turns=2, registers=128)
# A table of products is built once for a block, so a thread takes a longer run.
FEW_TOKENS_BY_TABLE = SmallMConfig(run=64, turns=2)
# Narrow or unaligned codes are bound by decoding, and want many warps.
FEW_TOKENS_NARROW_CODES = SmallMConfig(warps=8)
# If rows are interleaved in memory a turn loads less of each, so two are in flight.
FEW_TOKENS_INTERLEAVED_ROWS = SmallMConfig(warps=8, turns=2)

# With more tokens. Left alone, the compiler spends registers until too few warps hide the latency.
MANY_TOKENS_WIDE_CODES = SmallMConfig(registers=256)
MANY_TOKENS_NARROW_CODES = SmallMConfig(registers=128)
WARPS_WHEN_UNALIGNED = 8
# For a layout that has more rows in a cache line than a usual tile. More would leave too few thread blocks.
MANY_TOKENS_TALL_TILES = SmallMConfig(rows=64, registers=256)
