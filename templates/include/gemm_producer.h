// The GEMM's producers: warps that take turns at filling the ring's stages.
#pragma once

namespace Gemm {

// One more than there are stages could come to a barrier two phases early.
constexpr int WORKERS = THREADS / LANES - WARPS < STAGES ? THREADS / LANES - WARPS : STAGES;

template <int BYTES, int PIECE> DEVICE void copy_later(u8* to, const u8* from) {
  UNROLL for (int at = 0; at < BYTES; at += PIECE) start_copy<PIECE>(to + at, from + at);
}

// Where a stage's activations begin.
DEVICE u32 x_row(const Problem& p, const Job& job, const Place& place) { return job.token + COLUMN_GROUPS * place.chunk * p.m; }
DEVICE u32 x_byte(const Place& place) { return COLUMN_GROUPS ? 0 : place.chunk * 128 * X_BYTES; }

#if TMA
// Where the weights of a stage begin in a tensor map.
struct Box { const TensorMap* map; u32 byte, row; };
DEVICE void copy_run(u32 to, const Box& from, u32, u32 barrier) { copy_box(to, *from.map, from.byte, from.row, barrier); }
DEVICE void prefetch_run(const Box& from, u32) { prefetch_box(*from.map, from.byte, from.row); }

// Starts the copies of the activations and of the runs, and returns their bytes in the lane that leads.
template <class Runs> DEVICE u32 start_copies(const Problem& p, const Job& job, const Place& place, const Ring& ring, const Runs& runs, u32, bool leads) {
  u32 expected = p.height * 128 * X_BYTES;
  if (leads) {
    runs(place, [&](u32 offset, auto from, u32 bytes) { copy_run(ring.stage + W_AT + offset, from, bytes, ring.full()), expected += bytes; });
    UNROLL for (int i = 0; i < X_BYTES; i++)
      copy_box(ring.stage + x_offset(0, 128 * i), *p.x_map, x_byte(place) + 128 * i, x_row(p, job, place), ring.full());
  }
  return expected;
}
#else
// As with the TMA, columns past K are zero, and the rows of absent tokens may hold anything.
template <class Runs> DEVICE u32 start_copies(const Problem& p, const Job& job, const Place& place, const Ring& ring, const Runs& runs, u32 lane, bool) {
  u8* const stage = pointer_to(ring.stage);
  runs(place, [&](u32 offset, const u8* from, u32 bytes) {
    _Pragma("unroll 4") for (u32 at = 16 * lane; at < bytes; at += 16 * LANES) start_copy<16>(stage + W_AT + offset + at, from + at);
  });
  constexpr int ACROSS = 8 * X_BYTES, DOWN = LANES / ACROSS;
  const u32 byte = lane % ACROSS * 16, column = x_byte(place) + byte;
  const bool is_there = !RAGGED_K || column < p.k * X_BYTES;
  const u8* const from = p.x + u64(x_row(p, job, place)) * p.x_stride + (is_there ? column : 0);
  _Pragma("unroll 4") for (u32 token = lane / ACROSS; token < job.tokens; token += DOWN)
    start_copy<16>(stage + x_offset(token, byte), from + u64(token) * p.x_stride, is_there);
  return 0;
}
#endif

DEVICE float x_scale(const Problem& p, u32 token, u32 block) {
  return as_float(read_bytes<4, 4>(p.x_scales + 4 * (u64(token) * p.token_stride + u64(block) * p.block_stride)));
}

// A short ring has no time to lose on loading scales, so if their stage is not free yet they are loaded meanwhile.
constexpr bool LOADS_AHEAD = STAGES <= 4;

// One warp fills a stage, once the consumers have given it back.
template <class Format> DEVICE void fill_stage(const Problem& p, const Job& job, u32 number, const Ring& ring, const Format& format, u32 lane) {
  const Place place = {job.place.matrix, job.place.row, job.place.chunk + number};
  u8* const stage = pointer_to(ring.stage);
#if TMA
  const bool leads = is_elected();
#else
  const bool leads = lane == 0;
#endif
  u32 expected = 0;
  bool is_claimed = false;
  const auto claim = [&] {
    if (is_claimed) return;
    wait(ring.empty(), ring.parity ^ 1);
    expected = start_copies(p, job, place, ring, format.runs, lane, leads), is_claimed = true;
    format.scatter(place, stage + W_AT, lane);
  };
  if (!LOADS_AHEAD || in_any_lane(has_ended(ring.empty(), ring.parity ^ 1))) claim();
#if X_BLOCK
  constexpr int SHARE = (TOKENS + LANES - 1) / LANES;
  float x_scales[X_SCALES * SHARE];
  UNROLL for (int i = 0; i < X_SCALES * SHARE; i++) {
    const u32 block = least(place.chunk * 128 / X_BLOCK + i / SHARE, (p.k - 1) / X_BLOCK);
    x_scales[i] = x_scale(p, job.token + least(i % SHARE * LANES + lane, job.tokens - 1), block);
  }
#endif
  const bool is_marked = format.hand_over(place, stage + W_AT, lane, claim);
#if X_BLOCK
  if (SCALES_MERGED) sync_warp();
  UNROLL for (int part = 0; part < PARTS; part++) UNROLL for (int i = 0; i < X_SCALES * SHARE; i++) {
    const float* const of_rows = reinterpret_cast<const float*>(stage + W_AT) + i / SHARE * ROWS + part * ROWS / PARTS;
    float* const to = reinterpret_cast<float*>(stage + X_SCALES_AT) + (part * X_SCALES + i / SHARE) * TOKENS;
    if (i % SHARE * LANES + lane < TOKENS) to[i % SHARE * LANES + lane] = SCALES_MERGED ? *of_rows * x_scales[i] : x_scales[i];
  }
#endif
  const bool is_unusual = MARKS && in_any_lane(is_marked);
  if (MARKS && leads) *reinterpret_cast<u32*>(stage + MARK_AT) = is_unusual;
  if (COPIES_BY_LANES) hold_for_copies(ring.full());
#if TMA
  if (leads) arrive_expecting(ring.full(), expected);
#endif
  arrive_together(ring.full(), TMA ? !leads : lane < ARRIVALS);
}

// Every worker walks through all of the thread block's jobs.
template <class Format> DEVICE void produce(const Problem& p, const Format& format, u32 worker, u32 lane) {
#if TMA
  prefetch_map(*p.x_map);
  bool has_waited = GROUPED || COLUMN_GROUPS;  // whose jobs depend on the offsets
  if (has_waited) wait_for_earlier_kernels(), let_next_kernel_start();
#endif
  Ring ring;
  ring.advance(worker);
  u32 number = worker, slot = 0;  // of the worker's next stage, counted from the job's first
  for_each_job(p, lane, [&](const Job& job) {
#if TMA
    if (!has_waited) {  // a prefetch is safe even if the earlier kernel is still writing the weights
      if (worker < least(job.stages, 2) && is_elected())
        format.runs(Place{job.place.matrix, job.place.row, job.place.chunk + worker}, [](u32, auto from, u32 bytes) { prefetch_run(from, bytes); });
      wait_for_earlier_kernels(), let_next_kernel_start();
      has_waited = true;
    }
#endif
    if (number == 0) {  // a job comes with its first stage
      wait(ring.empty(), ring.parity ^ 1);
      if (lane == 0) job_at(slot) = job;
    }
    NO_UNROLL for (; number < job.stages; number += WORKERS, ring.advance(WORKERS)) fill_stage(p, job, number, ring, format, lane);
    number -= job.stages, slot = next_job(slot);
  });
  if (number == 0) {
    wait(ring.empty(), ring.parity ^ 1);
    if (lane == 0) job_at(slot).stages = 0;
    arrive_together(ring.full(), lane < ARRIVALS);
  }
}

}  // namespace Gemm
