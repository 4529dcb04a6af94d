// The GEMM's consumers: warps that decode and multiply, add up the pieces of a tile, and store it.
#pragma once

namespace Gemm {

typedef float Sums[STRIPS][SUMS];
#define EACH_SUM UNROLL for (int s = 0; s < STRIPS; s++) UNROLL for (int i = 0; i < SUMS; i++)

#if INTEGER_SUMS
typedef i32 Narrow;
#else
typedef float Narrow;
#endif

constexpr int PERIOD_STEPS = PERIOD ? STEPS / PERIODS : STEPS;
// Whether a batch runs on while the next stage begins. ptxas lets the loop overwrite the operands of a lone batch.
constexpr bool PENDING = WARPGROUPS && !PERIOD;
static_assert(!PENDING || STEPS * STRIPS >= 2 * BATCH);
// With one branch for an unusual stage, and not one for each batch, a few warps overlap more of their instructions.
// That takes registers, which small thread blocks and high tiles lack.
constexpr bool BRANCHES_ONCE = MARKS && TMA && WARPS == 8 && (STRIPS == 2 || !WARPGROUPS);

// What a consumer's lane keeps at hand: its first row in a tile, and where it loads activations and their scales.
struct Consumer { u32 warp, lane, first_row, x_scales, x; };

DEVICE void give_back(u32 empty, u32 lane) { arrive_together(empty, empty && (ARRIVALS > 1 || lane == 0)); }

// Whatever the codes past K decode to, they must add nothing.
DEVICE void clear_tail(u32* operands, int first_step, int bytes_left, u32 lane) {
  UNROLL for (int i = 0; i < BATCH * OPERAND_WORDS; i++) {
    const int own = bytes_left - (first_step + i / OPERAND_WORDS) * STEP_BYTES - int(byte_of_operand(i % OPERAND_WORDS, lane));
    operands[i] &= own >= 4 ? ~0u : own <= 0 ? 0 : (1u << 8 * own) - 1;
  }
}

#if WARPGROUPS
DEVICE u32 own_x(u32) { return 0; }

// Starts a batch, and waits for the one before it. If `restarts`, the sums begin from zero.
template <class Sum> DEVICE void multiply_batch(Sum* sums, u32* operands, u32 stage, int first_step, bool restarts, const Consumer& own) {
  // Rows of 128 swizzled bytes, with 1024 bytes between groups of eight. It counts in 16 bytes.
  const u64 x = 0x40000040ull << 32 | stage / 16 % 0x4000;
  UNROLL for (int i = 0; i < BATCH * 4; i++) pin(operands[i]);
#if TAKES_TURNS
  if (first_step % PERIOD_STEPS == 0) await_turn(own.warp / 4);
#endif
  wgmma_fence();
  UNROLL for (int i = 0; i < BATCH; i++) wgmma(sums, operands + 4 * i, x + x_offset(0, (first_step + i) * 32) / 16, i || !restarts);
  wgmma_commit();
#if TAKES_TURNS
  if ((first_step + BATCH) % PERIOD_STEPS == 0) pass_turn(own.warp / 4);
#endif
  wgmma_wait<1>();
}

template <class Sum> DEVICE void finish_batches(Sum* sums, int count) {
  wgmma_wait<0>();
  UNROLL for (int i = 0; i < count; i++) pin(sums[i]);
}
#else
// A lane loads the activations of so many steps at once, from this byte of them on.
#ifdef WAVE_LANES
constexpr int LOADED_STEPS = 1;
DEVICE u32 own_x(u32 lane) { return x_offset(lane % STEP_TOKENS, byte_of_operand(0, lane)); }
DEVICE void load_x(u32* x, u32 address) { copy_in<4 * OPERAND_WORDS, 4 * OPERAND_WORDS>(x, pointer_to(address)); }
#else
constexpr int LOADED_STEPS = 2 - BATCH % 2;
DEVICE u32 own_x(u32 lane) { return x_offset(lane % STEP_TOKENS, lane / 8 % (2 * LOADED_STEPS) * 16); }
DEVICE void load_x(u32* x, u32 address) { load_matrices<2 * LOADED_STEPS>(x, address); }
#endif

template <class Sum> DEVICE void multiply_batch(Sum* sums, u32* operands, u32 stage, int first_step, bool restarts, const Consumer& own) {
  UNROLL for (int i = 0; i < SUMS; i++) sums[i] = restarts ? 0 : sums[i];
  UNROLL for (int i = 0; i < BATCH; i += LOADED_STEPS) UNROLL for (int j = 0; j < TOKENS / STEP_TOKENS; j++) {
    const u32 byte = (first_step + i) * STEP_BYTES;
    u32 x[OPERAND_WORDS] = {};
    load_x(x, stage + x_offset(j * STEP_TOKENS, byte / 128 * 128) + (own.x ^ byte % 128));
    UNROLL for (int k = 0; k < LOADED_STEPS; k++) multiply_add(sums + j * STEP_SUMS, operands + (i + k) * OPERAND_WORDS, x + 2 * k);
  }
}

template <class Sum> DEVICE void finish_batches(Sum*, int) {}
#endif

// A period's sums, and the scales of their rows and tokens.
struct Period { Narrow sums[SUMS]; u32 rows[LANE_ROWS], tokens[OWN_TOKENS]; };

DEVICE void load_scales(Period& period, const u8* stage, int strip, int number, const Consumer& own) {
  UNROLL for (u32& word : period.rows) word = 0;
  if (!SCALES_MERGED) copy_in<4 * LANE_ROWS, LANE_ROWS < 4 ? 8 : 16>(period.rows, stage + W_AT + 4 * (number * ROWS + own.first_row + 16 * strip));
#if X_BLOCK
  if (strip && X_SCALES == 1) return;  // the tokens' are those of the strip before
  const u8* const scales = stage + X_SCALES_AT + 4 * (number * PERIOD / X_BLOCK * TOKENS + own.x_scales);
  UNROLL for (u32& word : period.tokens) word = 0;
  UNROLL for (int j = 0; j < OWN_TOKENS; j += LANE_TOKENS) copy_in<4 * LANE_TOKENS, 4 * LANE_TOKENS>(period.tokens + j, scales + 4 * token_offset(j));
#endif
}

// Makes up for operands that are too small. The rows' scales are fewer than the sums, but a huge one has no room.
DEVICE void apply_factor(Period& period) {
  bool is_huge = false;
  UNROLL for (u32 word : period.rows) is_huge |= magnitude(as_float(word)) > 0x1p64f;
  if ((SUMS <= 8 && !X_BLOCK) || in_any_lane(is_huge)) UNROLL for (Narrow& sum : period.sums) sum *= PERIOD_FACTOR;
  else UNROLL for (u32& word : period.rows) word = as_bits(as_float(word) * PERIOD_FACTOR);
}

DEVICE void promote(float* sums, const Period& period) {
  UNROLL for (int j = 0; j < OWN_TOKENS; j++) UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    const float of_row = as_float(period.rows[ROW_SCALES ? r : 0]), of_token = as_float(period.tokens[j]);
    const float scale = SCALES_MERGED ? of_token : X_BLOCK ? of_row * of_token : of_row;
    sums[sum_of(j, r)] = fused(float(period.sums[sum_of(j, r)]), scale, sums[sum_of(j, r)]);
  }
}

template <class Decode>
DEVICE void multiply_stages(const Problem& p, Sums& sums, Place place, u32 stages, Ring& ring, const Decode& decode, const Consumer& own) {
  const u32 lane = own.lane;
  EACH_SUM sums[s][i] = 0;
  Sums total = {};  // of the earlier segments
  u32 in_segment = p.segment;  // the stages that are left
  u32 held = 0;  // the barrier of the stage that a pending batch still reads
  Period last = {};  // is promoted only while the next one's weights are loaded, which wgmmas hold up
  NO_UNROLL do {
    wait(ring.full(), ring.parity);
    const u8* const stage = pointer_to(ring.stage);
    const bool is_usual = !MARKS || !in_any_lane(*reinterpret_cast<const u32*>(stage + MARK_AT));
    const u32 bytes_left = (p.k - 128 * place.chunk) * X_BYTES;
    const auto take = [&](u32* operands, int strip, int batch) {
      const int step = batch * BATCH;
      if (RAGGED_K && bytes_left < 128 * X_BYTES) clear_tail(operands, step, bytes_left, lane);
#if PERIOD
      const bool begins = step % PERIOD_STEPS == 0, ends = (step + BATCH) % PERIOD_STEPS == 0;
      if (begins) promote(sums[(strip + STRIPS - !step) % STRIPS], last);
      multiply_batch(last.sums, operands, ring.stage, step, begins, own);
      if (ends) load_scales(last, stage, strip, step / PERIOD_STEPS, own), finish_batches(last.sums, SUMS);
      if (ends && PERIOD_FACTOR != 1) apply_factor(last);
#else
      if (KEEPS_TOTAL && strip == 0 && batch == 0 && !in_segment--) {
        finish_batches(sums[0], STRIPS * SUMS), in_segment = p.segment - 1;
        EACH_SUM total[s][i] += sums[s][i], sums[s][i] = 0;
      }
      multiply_batch(sums[strip], operands, ring.stage, step, false, own);
      if (PENDING && strip == 0 && batch == 0) give_back(held, lane);
#endif
    };
    if (!BRANCHES_ONCE) {
      decode(place, stage + W_AT, is_usual, take);
    } else if (is_usual) {
      decode(place, stage + W_AT, true, take);
    } else {  // no wgmma runs into this branch or out of it, so ptxas may give it other registers
      if (PENDING) finish_batches(sums[0], STRIPS * SUMS);
      decode(place, stage + W_AT, false, take);
      if (PENDING) finish_batches(sums[0], STRIPS * SUMS);
    }
    if (PENDING) held = ring.empty();
    else give_back(ring.empty(), lane);
    ring.advance(), place.chunk++;
  } while (--stages);
  if (PERIOD) promote(sums[STRIPS - 1], last);
  if (PENDING) finish_batches(sums[0], STRIPS * SUMS), give_back(held, lane);
  if (KEEPS_TOTAL) EACH_SUM sums[s][i] += total[s][i];
}

// A counter lies in scratch memory that nobody has cleared. It counts only while its upper 56 bits hold this mark, which
// the first part to find something else puts there, and the last part takes away.
constexpr u64 COUNTING = 0xb5ad4eceda1ce200;
DEVICE u64* counter_of(const Problem& p, const Job& job, u32 warp) { return reinterpret_cast<u64*>(p.counters) + job.tile * WARPS + warp; }

// A slot of scratch memory holds a tile's sums, in vectors of four for each lane.
constexpr int VECTORS = STRIPS * SUMS / 4, VECTOR = 4 * LANES, SLOT = WARPS * VECTORS * VECTOR;
DEVICE float* own_slots(const Problem& p, const Job& job, u32 warp, u32 lane) {
  return reinterpret_cast<float*>(p.partials) + u64(job.first_slot) * SLOT + (warp * VECTORS * VECTOR + lane * 4);
}
DEVICE void publish_sums(float* slot, const Sums& sums) {
  UNROLL for (int v = 0; v < VECTORS; v++) publish(slot + v * VECTOR, &sums[4 * v / SUMS][4 * v % SUMS]);
}

// Leaves a segment in L2 if another follows. Where there are no registers for a total, the first piece grows there.
DEVICE void end_segment(const Problem& p, const Job& job, Sums& sums, u32 warp, u32 lane) {
  float* const slot = own_slots(p, job, warp, lane) + job.piece * SLOT;
  if (!KEEPS_TOTAL && uniform(!job.piece && job.place.chunk)) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      float earlier[4];
      collect(earlier, slot + v * VECTOR);
      UNROLL for (int i = 0; i < 4; i++) sums[4 * v / SUMS][4 * v % SUMS + i] += earlier[i];
    }
  }
  if (uniform(job.goes_on)) publish_sums(slot, sums);
}

// A warp leaves its last piece of a tile in L2. The last to do so adds them all in the order of K, and returns true.
// `found` is what the counter held at any time since the kernel began.
DEVICE bool join(const Problem& p, const Job& job, Sums& sums, u64 found, u32 warp, u32 lane) {
  // Up to eight loads are in flight: SPAN vectors of each of TOGETHER pieces.
  constexpr int SPAN = VECTORS < 8 ? VECTORS : 8, TOGETHER = 8 / SPAN;
  float* const slots = own_slots(p, job, warp, lane);
  u64* const counter = counter_of(p, job, warp);
  publish_sums(slots + job.piece * SLOT, sums);
  sync_warp();
  u32 arrived = 0;
  if (lane == 0) {
    if (found >> 8 != COUNTING >> 8) replace_counter(counter, found, COUNTING);
    arrived = count_up(counter) % 256 + 1;
    if (arrived == job.parts) *counter = 0;
  }
  if (uniform(arrived) != job.parts) return false;
  sync_warp();
  // The first two pieces may be added in either order, so their owner need not read its own again.
  const bool keeps = job.piece < 2;
  const u32 own = keeps ? job.piece : ~0u, others = job.pieces - keeps;
  EACH_SUM sums[s][i] = keeps ? sums[s][i] : 0;
  NO_UNROLL for (u32 other = 0; other < others; other += TOGETHER)
    UNROLL for (int first = 0; first < VECTORS; first += SPAN) {
      float v[TOGETHER][SPAN * 4] = {};
      UNROLL for (int j = 0; j < TOGETHER; j++)
        if (j == 0 || other + j < others)
          UNROLL for (int i = 0; i < SPAN && first + i < VECTORS; i++)
            collect(v[j] + 4 * i, slots + (other + j + (other + j >= own)) * SLOT + (first + i) * VECTOR);
      UNROLL for (int j = 0; j < TOGETHER; j++)
        UNROLL for (int i = 0; i < SPAN * 4 && first + i / 4 < VECTORS; i++) sums[(first * 4 + i) / SUMS][(first * 4 + i) % SUMS] += v[j][i];
    }
  return true;
}

// Straight from the registers: a lane's rows are neighbours, so a few lanes fill a sector.
template <class Bias, class Pack>
DEVICE void store_tile(const Problem& p, const Job& job, const Sums& sums, const Bias& bias, const Pack& pack, u32 first_row, u32 lane) {
  const u32 row = job.place.row + first_row, token = first_token_of(lane);
  float biases[STRIPS][LANE_ROWS], scales[OWN_TOKENS];
  UNROLL for (int s = 0; s < STRIPS; s++) UNROLL for (int r = 0; r < LANE_ROWS; r++)
    biases[s][r] = bias(u64(job.place.matrix) * p.n + least(row + 16 * s + r, p.n - 1));
  UNROLL for (int j = 0; j < OWN_TOKENS; j++)
    scales[j] = TOKEN_SCALES ? x_scale(p, job.token + least(token + token_offset(j), job.tokens - 1), 0) * SUM_FACTOR : SUM_FACTOR;
  u8* const corner = p.out + ((u64(COLUMN_GROUPS * job.place.matrix) * p.m + job.token + token) * p.n + row) * OUT_BYTES;
  UNROLL for (int j = 0; j < OWN_TOKENS; j++) UNROLL for (int s = 0; s < STRIPS; s++) UNROLL for (int r = 0; r < LANE_ROWS; r += 2) {
    const float v[2] = {sums[s][sum_of(j, r)] * scales[j] + biases[s][r], sums[s][sum_of(j, r + 1)] * scales[j] + biases[s][r + 1]};
    const u32 words[2] = {pack(v), OUT_BYTES == 4 ? pack(v + 1) : pack(v) >> 16}, below = 16 * s + r;
    u8* const to = corner + (u64(token_offset(j)) * p.n + below) * OUT_BYTES;
    const bool is_wanted = token + token_offset(j) < job.tokens && row + below < p.n;
    if (!ODD_N && is_wanted) store<2 * OUT_BYTES, 2 * OUT_BYTES>(to, words);
    if (ODD_N && is_wanted) store<OUT_BYTES, OUT_BYTES>(to, words);
    if (ODD_N && is_wanted && row + below + 1 < p.n) store<OUT_BYTES, OUT_BYTES>(to + OUT_BYTES, words + 1);
  }
}

// With segments, high tiles have no registers to hold the thread's place and the job, so both are found afresh.
template <class Bias, class Pack>
DEVICE void finish_job(const Problem& p, const Job& announced, Sums& sums, u64 found, const Bias& bias, const Pack& pack, const Consumer& own) {
  const u32 thread = SEGMENTED ? kept(thread_index()) : 0, warp = SEGMENTED ? thread / LANES : own.warp, lane = SEGMENTED ? thread % LANES : own.lane;
  const Job copy = announced, &job = SEGMENTED ? announced : copy;
  if (SEGMENTED) end_segment(p, job, sums, warp, lane);
  if (SEGMENTED && uniform(job.goes_on)) return;
  if (COLUMN_GROUPS) EACH_SUM sums[s][i] = job.parts ? sums[s][i] : 0;
  if (COLUMN_GROUPS || uniform(job.parts) == 1 || join(p, job, sums, found, warp, lane))
    store_tile(p, job, sums, bias, pack, SEGMENTED ? first_row_of(warp, lane) : own.first_row, lane);
}

DEVICE void clear_rows_in_no_group(const Problem& p) {
  const u32 zero = 0;
  for (u32 token = end_of_group(p, p.experts - 1) + workgroup_x(); token < p.m; token += block_count())
    for (u32 row = thread_index(); row < p.n; row += WARPS * LANES) store<OUT_BYTES, OUT_BYTES>(p.out + (u64(token) * p.n + row) * OUT_BYTES, &zero);
}

template <class Decode, class Bias, class Pack>
DEVICE void consume(const Problem& p, const Decode& decode, const Bias& bias, const Pack& pack, u32 warp, u32 lane) {
#if TMA
  wait_for_earlier_kernels();
#endif
#if TAKES_TURNS
  if (warp >= 4) pass_turn(1);
#endif
  if (GROUPED) clear_rows_in_no_group(p);
  const u32 x_scales = X_BLOCK ? kept(warp * PARTS / WARPS * X_SCALES * TOKENS + first_token_of(lane)) : 0;
  const Consumer own = {warp, lane, kept(first_row_of(warp, lane)), x_scales, WARPGROUPS ? 0 : kept(own_x(lane))};
  Ring ring;
  for (u32 slot = 0;; slot = next_job(slot)) {
    wait(ring.full(), ring.parity);
    const Job& job = job_at(slot);
    const u32 stages = uniform(job.stages);
    if (!stages) return;
    const u64 found = job.parts > 1 && lane == 0 ? read_counter(counter_of(p, job, warp)) : 0;
    const Place place = {job.place.matrix, job.place.row, RAGGED_K ? uniform(job.place.chunk) : job.place.chunk};
    Sums sums;
    multiply_stages(p, sums, place, stages, ring, decode, own);
    finish_job(p, job, sums, found, bias, pack, own);
    sync_warp();
  }
}

}  // namespace Gemm
