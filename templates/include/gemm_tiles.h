// The GEMM's tile, and where it lies in shared memory and in registers. The source defines these settings:
//
//   TOKENS, WARPS, STRIPS  a tile is so many tokens by the rows of WARPS consumers, each with STRIPS strips of 16
//   THREADS, STAGES        the threads after the consumers' are producers
//   TMA, WARPGROUPS        whether it uses Hopper's copies, and its wgmma. CONSUMER_REGISTERS, unless 0, go to each consumer
//   W_TYPE, X_TYPE         what the tensor cores multiply, of X_BYTES each, into float32 or INTEGER_SUMS
//   BATCH                  the steps of the tensor cores whose weights are decoded together
//   WEIGHT_BYTES           of a stage, for the format's own use
//   COPIES_BY_LANES        whether any of a stage comes by start_copy
//   PERIOD                 unless 0, so many columns are summed from zero, and then scaled and added to the rest.
//                          The weights' scales are the stage's floats [128 / PERIOD][rows]
//   PERIOD_FACTOR          multiplies each period, and SUM_FACTOR their total
//   ROW_SCALES             whether neighbouring rows' scales may differ
//   SCALES_MERGED          unless 0, so many parts of a tile have one each, and a copy of the tokens' that is multiplied by it
//   TAKES_TURNS            whether two warpgroups start their periods in turn
//   X_BLOCK, TOKEN_SCALES  a token has a scale for so many columns, unless 0, or one for them all
//   MARKS                  whether `hand_over` may mark a stage as unusual
//   GROUPED, SEGMENTED     the weights are experts; K is summed in fixed segments, for batch invariance
//   KEEPS_TOTAL            whether the total of a tile's first segments stays in registers
//   COLUMN_GROUPS          groups of whole stages have a result each, and the activations lie stage after stage
//   RAGGED_K, ODD_N        K may be no multiple of 128, and N none of 2
//   OUT_BYTES              of a result
#pragma once

namespace Gemm {

// Of an instruction's sums, a lane has LANE_ROWS neighbouring rows by LANE_TOKENS neighbouring tokens, and TOKEN_LANES
// lanes lie along the tokens. Of its weights a lane has OPERAND_WORDS, and it is STEP_BYTES deep.
#ifdef WAVE_LANES
constexpr int LANES = WAVE_LANES, LANE_ROWS = 256 / LANES, LANE_TOKENS = 1, TOKEN_LANES = 16;
constexpr int OPERAND_WORDS = LANES == 32 && X_BYTES == 2 ? 4 : 2, STEP_BYTES = OPERAND_WORDS * LANES / 4;
DEVICE u32 byte_of_operand(int word, u32 lane) { return lane / 16 * 4 * OPERAND_WORDS + 4 * word; }
#else
constexpr int LANES = 32, LANE_ROWS = 2, LANE_TOKENS = 2, TOKEN_LANES = 4, OPERAND_WORDS = 4, STEP_BYTES = 32;
DEVICE u32 byte_of_operand(int word, u32 lane) { return word / 2 * 16 + lane % 4 * 4; }
#endif

constexpr int ROWS = 16 * STRIPS * WARPS, STEPS = 128 * X_BYTES / STEP_BYTES;
constexpr int STEP_TOKENS = LANE_TOKENS * TOKEN_LANES, STEP_SUMS = LANE_ROWS * LANE_TOKENS;
constexpr int OWN_TOKENS = TOKENS / TOKEN_LANES, SUMS = OWN_TOKENS * LANE_ROWS;

DEVICE u32 first_row_of(u32 warp, u32 lane) { return warp * STRIPS * 16 + lane / TOKEN_LANES * LANE_ROWS; }
DEVICE u32 first_token_of(u32 lane) { return lane % TOKEN_LANES * LANE_TOKENS; }
// How far a lane's own token lies after its first, and the number of that token's sum for one of its rows.
DEVICE int token_offset(int own) { return own / LANE_TOKENS * STEP_TOKENS + own % LANE_TOKENS; }
DEVICE int sum_of(int own, int row) { return own / LANE_TOKENS * STEP_SUMS + row * LANE_TOKENS + own % LANE_TOKENS; }

// A stage holds the activations, the weights, the scales of both, the producer's mark and two barriers.
constexpr int PERIODS = PERIOD ? 128 / PERIOD : 0, X_SCALES = !X_BLOCK ? 0 : X_BLOCK < 128 ? 128 / X_BLOCK : 1;
constexpr int PARTS = SCALES_MERGED ? SCALES_MERGED : 1;
constexpr int W_AT = TOKENS * 128 * X_BYTES, X_SCALES_AT = W_AT + WEIGHT_BYTES, MARK_AT = X_SCALES_AT + PARTS * X_SCALES * TOKENS * 4;
constexpr int FULL_AT = MARK_AT + 8, EMPTY_AT = FULL_AT + 8;
constexpr int STAGE_BYTES = (EMPTY_AT + 8 + 1023) / 1024 * 1024, RING_BYTES = STAGES * STAGE_BYTES;

// The activations are X_BYTES boxes of 128 bytes for each token, in the 128-byte swizzle that wgmma reads.
DEVICE u32 x_offset(u32 token, u32 byte) { return byte / 128 * TOKENS * 128 + token * 128 + (byte % 128 ^ token % 8 * 16); }

// The lanes of a warp that arrive at a barrier. On NVIDIA all do, which costs nothing, and race checkers can follow it.
#ifdef WAVE_LANES
constexpr int ARRIVALS = 1;
#else
constexpr int ARRIVALS = LANES;
#endif
DEVICE void arrive_together(u32 barrier, bool arrives) {
  sync_warp();
  if (arrives) arrive(barrier);
  sync_warp();
}

// A place in the ring. The parity tells its laps apart.
struct Ring {
  u32 stage = address_of(shared), parity = 0;
  MEMBER u32 full() const { return stage + FULL_AT; }
  MEMBER u32 empty() const { return stage + EMPTY_AT; }
  MEMBER void advance(u32 stages = 1) {
    stage += stages * STAGE_BYTES;
    if (stage >= RING_BYTES) stage -= RING_BYTES, parity ^= 1;  // the ring begins less than a stage into shared memory
  }
};

// The value, where the compiler can tell that all lanes agree.
DEVICE u32 uniform(u32 v) { return shuffle(v, 0); }
// The value, where the compiler would otherwise compute it afresh for each stage, or take it apart.
DEVICE u32 kept(u32 v) { return shuffle(v, thread_index() % LANES); }

}  // namespace Gemm
