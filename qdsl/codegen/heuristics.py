"""The generator's tuned thresholds. They change a kernel's speed, and never a bit that it stores.

They were fitted on an H100 and an H200, and every target uses them. The facts of a GPU are in
targets.py, and what `qdsl bench --tune` may choose otherwise is in tuning.py.
"""

from qdsl.model.grids import Block

# Variants

# Up to this many elements a launch is bound by latency, and threads with little to do finish sooner.
FEW_ELEMENTS = 1 << 21
# Row counts fall into three classes at most, so that a server stops compiling.
ROW_MULTIPLES = 128, 16, 1
# A kernel that holds whole rows knows their width to this part of a power of two, and skips what lies beyond.
WIDTH_STEPS = 8
# A grid whose blocks have at most this many elements carries a large share of the traffic.
PER_ELEMENT_BLOCK = 8

# Tiles

# 512 threads of 64 values, which leaves each thread 128 registers.
LARGEST_TILE = 1 << 15
# A row that is reduced whole is worth twice as many threads, since it would otherwise be read twice.
LONGEST_ROW = 1 << 16
# A tile that needs more threads than this gives each thread more values instead.
MOST_THREADS = 512
# A tile grows this far so that its stores fill whole sectors. One that skips rows may grow to the largest.
SECTOR_FILLING_TILE = 1 << 13
# Tall blocks leave it short rows, in which codes that straddle words end inside a sector. It grows this far
# for a run of so many of them.
STRADDLING_TILE, STRADDLING_RUN = 1 << 14, 256

# Values in a thread: enough for several loads in flight.
ELEMENTS = 32
# More repay what a thread block costs besides: a search for its group, idle lanes, or a barrier of 16 warps.
ELEMENTS_WHEN_COSTLY, COSTLY_TILE = 64, 1 << 14
# A plain decoder is bound by its stores, which more threads keep in flight.
ELEMENTS_WHEN_DECODING = 16
# With narrower codes its thread blocks would end faster than the GPU starts them.
FEWEST_PLAIN_BITS = 3
# With codes of a byte it takes so few only if this many columns divide the width, and so none is masked.
FEWEST_PLAIN_COLS = 512
# It hides one slow load: of codes that spill over a word, or of scales that lie across its rows, unless
# they are so small a share of the cells that they are mostly in the cache.
MOST_SLOW_LOADS, UNCACHED_SHARE = 1, 1 / 256
# The operations on each element that memory still hides, and the most whose values leave room for more.
FEW_STEPS, MANY_STEPS = 4, 12
# A decoder with so many gathers of single codes spends much of its time on their addresses.
MANY_GATHERS = 3
# From this share of the cells on, scales that lie across a decoder's rows need a taller tile.
FINE_SHARE = 1 / 16
# A small matrix needs more threads to occupy the GPU.
ELEMENTS_WHEN_SMALL = 8
# A transposing access needs a square of registers. This is also the most that whole bytes may ask for.
ELEMENTS_WHEN_TRANSPOSING = 64
# A loop keeps several values for each element, and a thread has registers for a block of this many.
ELEMENTS_WHEN_SEARCHING = 32
# The registers with which no loop of the library spills, and no `pick`.
REGISTERS_WHEN_SEARCHING, REGISTERS_WHEN_PICKING = 255, 128
# Rows of these widths, rounded up to a power of two, are too short to leave out whole warps at their end, and
# long enough for a few lanes to fill sectors. A thread has room for so many of their values, and uses most.
SHORT_ROWS, ELEMENTS_OF_SHORT_ROWS = (512, 1024, 2048), 64
# The rows of a thread that reduces columns, or shares the division for each column among them.
ROWS_FOR_A_COLUMN = 8
# Neighbours in a thread: a vector of 8-bit codes. Longer runs leave each load half of its sectors.
RUN = 16
# If the ends of rows leave vectors of fewer values than this, it pays to cross them and shift what is moved.
FEWEST_NEIGHBOURS = 4
# Each such vector costs a piece more, and its store goes through shared memory, so longer ones do no harm.
RUN_WHEN_OVERHANGING = 32

# Warps in a thread block: small blocks overlap each other's latencies better.
WARPS = 4
# Byte outputs in both orientations need a large square to fill cache lines.
WARPS_WHEN_TRANSPOSING = 8
# A decoder needs a larger one if narrow codes run across its output.
WARPS_WHEN_DECODING_ACROSS = 16
# A decoder's gather waits for its indices, so its blocks are smaller still.
WARPS_WHEN_GATHERING = 2
# An encoder's gathers make its tile tall, and codes that straddle words need it wide as well.
WARPS_WHEN_STRADDLING = 8

# An access shapes the tile if it has at least this share of the cells of the heaviest.
HEAVY_SHARE = 1 / 8
# What is gathered is mostly in the cache, and counts this much as traffic.
GATHER_COST = 1 / 4
# The cost of a tile's shape, in loads of whole sectors: a store, a run of just a sector, and an idle lane.
STORE_COST, SHORT_RUN_COST, IDLE_COST = 2, 1 / 2, 1 / 2
# And a sector that two thread blocks each store a part of, as at the end of a row of records. From so many
# columns on, those are too few to matter.
SHARED_SECTOR_COST, RECORD_COLS = 8, 512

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
# So many lanes that repeat a scale's arithmetic share it. Two pay for the shuffles only if it divides.
LANES_TO_SHARE_SCALES, LANES_TO_SHARE_A_DIVISION = 4, 2
# Each thread folds up to this many partial results of other warps by itself. More are spread over lanes.
MOST_PARTIALS_IN_A_THREAD = 8

# Shared memory

# What a kernel may declare. It is CUDA's limit without opting in, and lets several thread blocks be resident.
SHARED_BYTES = 48 << 10
# The share of the kernel's traffic that a staged store must save to pay for its barrier.
STAGING_GAIN = 1 / 20
# A tensor is put together in shared memory if a vector would take this many stores, and it takes this room.
STORES_FOR_A_RECORD_BUFFER, RECORD_BUFFER_BYTES = 3, SHARED_BYTES // 2
# Vectors that overhang would otherwise be stored a byte at a time, so theirs may take nearly all.
LINE_BUFFER_BYTES = SHARED_BYTES * 7 // 8
# The most thread blocks that a limit on registers asks to be resident; no GPU schedules fewer.
MOST_RESIDENT = 16

# The general path

GENERAL_THREADS = 256
# One thread reduces a block of up to this many values. A warp takes a larger one, and 1024 threads a tensor.
MOST_VALUES_FOR_A_THREAD = 32
# Loads of a reduction that are in flight together: in every warp of a later pass, and in a pass of its own.
REDUCTION_UNROLL, REDUCTION_BATCH = 4, 8
# Tokens that share each decoded weight in the scalar GEMM.
SCALAR_GEMM_TOKENS = 8
# Thread blocks that clear the bytes after the last group of rows: at most about one for each multiprocessor.
CLEARING_BLOCKS, ELEMENTS_OF_A_CLEARING_BLOCK = 128, 1 << 18

# The GEMM. costs.py has the model by which a call chooses among its kernels.

# The columns along which a value is the same, if the producers compute it. The first is taken for which there
# is room, or else the last. Handing over a word for each weight would take so much shared memory.
COARSE_COLS, SHARED_FOR_A_HANDED_WORD = (4, 8, 16), 768 << 10
# The tokens of the tiles, for one and two sets of sums in registers.
WARPGROUP_TOKENS = {
    1: (8, 16, 32, 64, 96, 128, 192, 256),
    2: (8, 16, 32, 48, 64, 96, 128, 144),
}
# The sizes of groups scatter around a power of two, so a few of these tiles hold a little more than one.
EXPERT_TOKENS = {
    1: (8, 16, 32, 48, 80, 144, 176, 208),
    2: (8, 16, 32, 48, 80, 96, 128, 144),
}
WARP_TOKENS = {1: (8, 16, 32, 64, 128), 2: (8, 16, 32, 64)}
# Where a warp holds each operand twice, more would spill, and sooner if it waits for global memory.
TOKENS_WHEN_COPIED = {False: (16, 32), True: (16,)}
# The most tokens of a tile that may take mma.sync or more than two thread blocks, 64 rows, and 256 rows.
FEW_TOKENS, LOW_TOKENS, MOST_WIDE_TOKENS = 16, 64, 96
# With more of the producers' instructions for each operand, they hold a warpgroup up, and cannot also copy.
BUSY_PRODUCER, LADEN_PRODUCER = 1.6, 6
# From here on two warpgroups that scale their sums take turns, or both would leave the tensor cores at once.
FEWEST_TOKENS_IN_TURNS = 96
# With more tokens, scaling the sums of so many columns costs more than scaling the weights.
MOST_TOKENS_WITH_SCALED_SUMS = {16: 16, 32: 16, 64: 16, 128: 128}
# More tokens spill if a stage has several scales for each, or if experts have segments or a decode that is
# not plain. These too are for one and two sets of sums.
MOST_TOKENS_WHEN_TIGHT = {1: 176, 2: 128}
# The rows of weights for each multiprocessor from which tiles have 256, and the rows of the least tile.
WIDE_ROWS, GEMM_FEWEST_ROWS = 192, 64
# One field that decodes in so many instructions is light, and needs few registers. The next four ask that.
LIGHT_DECODING = 24
# The small thread blocks that fit a multiprocessor.
RESIDENT = {False: 3, True: 4}
# The registers for sums with two resident thread blocks, with one, and if its producers give up some.
SUMS_IN_HALF, SUMS_IN_OWN_SHARE = {False: 32, True: 64}, {False: 64, True: 80}
MOST_SUMS = {False: 96, True: 144}
# The registers that a consumer then has: fewer if the producers are busy.
CONSUMER_REGISTERS = {False: 216, True: 208}
# From so many sums on, a consumer that has only its own share decodes half as much at once.
SUMS_BESIDE_A_BATCH = 32
# A decode of more instructions is heavy, and leaves registers for the sums of so many tokens: fewer if it
# waits for global memory.
HEAVY_DECODING, MOST_TOKENS_WHEN_HEAVY = 72, {False: 128, True: 96}
# With more instructions still it spills from any tile, unless the producers can give it registers.
HEAVIEST_DECODING = 256
# Off Hopper, experts whose decode waits for global memory spill from a higher tile.
MOST_TOKENS_OF_SLOW_EXPERTS = 32
# The tokens whose total over segments fits the registers too: fewer if the decode is heavy, half as many off
# Hopper, and none where a warp holds each operand twice.
MOST_TOKENS_WITH_TOTAL = {False: 128, True: 32}
# More stages than this hide no more latency.
MOST_STAGES = 12
# The pieces into which K is cut. Each is a round trip to L2.
MOST_SPLITS = 8
# A consumer loads a field for a whole stage at once if that takes at most so many words for each strip.
WORDS_LOADED_AHEAD = 8
# The words that each lane of a producer loads at once, and those of one kind that it computes from them,
# where registers are short.
PRODUCER_WORDS, PRODUCER_RESULTS = 28, 32
# The vectors that each lane of a producer copies in one turn of its loop.
COPIES_IN_FLIGHT = 8
