// The GEMM's work, and how it is cut into jobs for the thread blocks.
#pragma once

namespace Gemm {

struct Problem {
  const TensorMap* x_map;
  const u8 *x, *x_scales, *offsets;
  u8 *out, *counters, *partials;
  u32 m, n, k, experts;
  u32 x_stride;                      // in bytes. Up to a multiple of 16, zeros follow a token's columns
  u32 token_stride, block_stride;    // of x_scales
  u32 height;                        // tokens to a tile, at most TOKENS: the TMA is slow with rows that a tensor lacks
  u32 segment;                       // its stages, if SEGMENTED
  u32 splits;                        // the most parts of a tile, or if SEGMENTED their number
  u32 split_cost;                    // what one more part costs a thread block, in stages
};

// The weights of a stage: their expert, their first row, and the number of their 128 columns.
struct Place { u32 matrix, row, chunk; };

// Some consecutive stages of one tile. Each of a tile's `parts` leaves a piece of its sums. If SEGMENTED, every segment
// does, except that the first part adds up its own.
struct alignas(16) Job {
  u32 stages, goes_on;  // 0 stages end the thread block. If it goes on, the next job is the same tile's next segment
  u32 token, tokens;
  Place place;
  u32 tile, parts, piece, pieces, first_slot;
};

// They follow the ring. A job is read until its tile is stored, which is after its stages were given back.
constexpr int JOBS = STAGES + 1;
DEVICE Job& job_at(u32 number) { return reinterpret_cast<Job*>(shared + RING_BYTES)[number]; }
DEVICE u32 next_job(u32 number) { return number + 1 == JOBS ? 0 : number + 1; }

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 tiles_of(u32 size, u32 tile) { return (size + tile - 1) / tile; }
// a / b, exact below 2^21. True divisions would delay a thread block's first copy by a microsecond.
DEVICE u32 divided(u32 a, u32 b) { return (a + 0.5f) * rough_reciprocal(b); }
DEVICE u32 divided_up(u32 a, u32 b) { return divided(a + b - 1, b); }

// The tiles that do not fill a last wave are `odd`. They are laid `pitch` stages apart, and cut into `parts` of `share`
// stages. The other tiles stay whole. Parts, and then whole tiles, go round the thread blocks.
struct Cut { u32 odd, parts, share, pitch; };

// qdsl/codegen/gemm/costs.py follows this.
DEVICE Cut cut_work(const Problem& p, u32 tiles, u32 depth) {
  const u32 blocks = block_count(), odd = tiles - divided(tiles, blocks) * blocks, room = odd ? divided(blocks, odd) : 1;
  const u32 share = SEGMENTED ? divided_up(depth, p.splits * p.segment) * p.segment : divided_up(depth, least(room, p.splits));
  const u32 pieces = divided_up(depth, share), stream = divided_up(odd * depth, blocks);
  if (SEGMENTED && divided_up(odd * pieces, blocks) * (share + p.split_cost) >= depth) return {0, 0, share, depth};
  if (!SEGMENTED && odd && room < p.splits && stream + p.split_cost < share) return {odd, divided_up(odd * depth, stream), stream, depth};
  return {odd, odd * pieces, share, pieces * share};
}

DEVICE u32 end_of_group(const Problem& p, int expert) { return expert < 0 ? 0 : read_offset(p.offsets, expert, p.m); }
DEVICE u32 tiles_between(u32 begin, u32 end) { return tiles_of(end - least(begin, end), TOKENS); }  // the height is TOKENS or M

// The tiles of tokens. Each lane counts those of a run of experts, and `before` gets those of the lower lanes.
DEVICE u32 count_token_tiles(const Problem& p, u32 lane, u32& before) {
  if (!GROUPED) return tiles_of(p.m, TOKENS);
  const u32 run = tiles_of(p.experts, LANES);
  u32 own = 0;
  NO_UNROLL for (u32 e = lane * run; e < least(lane * run + run, p.experts); e++)
    own += tiles_between(end_of_group(p, e - 1), end_of_group(p, e));
  u32 through = own;
  UNROLL for (u32 gap = 1; gap < LANES; gap *= 2) {
    const u32 lower = shuffle(through, lane - gap);
    if (lane >= gap) through += lower;
  }
  before = through - own;
  return shuffle(through, LANES - 1);
}

// Tiles of tokens that are taken together, so that their activations stay in L2.
constexpr int BAND = 1024 / TOKENS;

// Sets the job's tokens, expert and first row from its tile.
DEVICE void locate(const Problem& p, Job& job, u32 token_tiles, u32 before) {
  const u32 row_tiles = tiles_of(p.n, ROWS), band = divided(job.tile, BAND * row_tiles), inside = job.tile - band * BAND * row_tiles;
  const u32 width = least(BAND, token_tiles - band * BAND), row_tile = divided(inside, width);
  u32 token_tile = band * BAND + inside - row_tile * width, expert = 0, begin = 0, end = p.m;
  if (GROUPED) {
    const u32 owner = count_lanes(before <= token_tile) - 1;
    token_tile -= shuffle(before, owner);
    for (expert = owner * tiles_of(p.experts, LANES), begin = end_of_group(p, expert - 1);; begin = end, expert++) {
      end = end_of_group(p, expert);
      if (token_tile < tiles_between(begin, end)) break;
      token_tile -= tiles_between(begin, end);
    }
  }
  job.place.matrix = expert, job.place.row = row_tile * ROWS;
  job.token = begin + token_tile * p.height, job.tokens = least(end - job.token, p.height);
}

// Groups of columns are never cut. An empty one takes any stage, and has no parts.
template <class Take> DEVICE void for_each_tile_of_groups(const Problem& p, const Take& take) {
  const u32 token_tiles = tiles_of(p.m, TOKENS), tiles = token_tiles * tiles_of(p.n, ROWS);
  for (u32 tile = workgroup_x(); tile < tiles * p.experts; tile += block_count()) {
    const u32 group = divided(tile, tiles), begin = group ? read_offset(p.offsets, group - 1, p.k) : 0;
    const u32 stages = read_offset(p.offsets, group, p.k) - begin;
    Job job = {stages ? stages : 1};
    job.tile = tile - group * tiles, job.parts = stages != 0, job.place.chunk = stages ? begin : 0;
    locate(p, job, token_tiles, 0);
    job.place.matrix = group;
    take(job);
  }
}

// Calls `take` with each of this thread block's jobs, in order.
template <class Take> DEVICE void for_each_job(const Problem& p, u32 lane, const Take& take) {
  if (COLUMN_GROUPS) return for_each_tile_of_groups(p, take);
  u32 before = 0;
  const u32 token_tiles = count_token_tiles(p, lane, before), tiles = token_tiles * tiles_of(p.n, ROWS), depth = tiles_of(p.k, 128);
  const Cut cut = cut_work(p, tiles, depth);
  for (u32 part = workgroup_x(); part < cut.parts + tiles - cut.odd; part += block_count()) {
    const bool is_part = part < cut.parts;
    u32 tile = is_part ? divided(part * cut.share, cut.pitch) : part - cut.parts + cut.odd;
    u32 first = is_part ? part * cut.share - tile * cut.pitch : 0;
    u32 left = is_part ? least(cut.share, (cut.pitch == depth ? cut.odd - tile : 1) * depth - first) : depth;
    const auto piece_at = [&](u32 stage) { return is_part && stage >= cut.share ? divided(stage - cut.share, p.segment) + 1 : 0; };
    do {
      Job job;
      job.stages = least(left, SEGMENTED && (!KEEPS_TOTAL || first) ? p.segment : depth - first), left -= job.stages, job.goes_on = SEGMENTED && left;
      const u32 first_part = divided(tile * cut.pitch, cut.share), last_part = divided(tile * cut.pitch + depth - 1, cut.share);
      job.tile = tile, job.parts = is_part ? last_part - first_part + 1 : 1;
      job.piece = SEGMENTED ? piece_at(first) : part - first_part, job.pieces = SEGMENTED ? piece_at(depth - 1) + 1 : job.parts;
      job.first_slot = !SEGMENTED ? tile + first_part : is_part ? block_count() + tile * job.pieces : workgroup_x();
      job.place.chunk = first;
      locate(p, job, token_tiles, before);
      take(job);
      first = SEGMENTED ? first + job.stages : 0, tile += !SEGMENTED;
    } while (left);
  }
}

}  // namespace Gemm
