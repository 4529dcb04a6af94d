// Reductions and butterflies over registers and lanes. All but the sum in order pair neighbours, level by level.
#pragma once

enum Reduction { AMAX, HIGHEST, LOWEST, PEAK, SUM, SUM_IN_ORDER };

// What changes no result when it comes last.
template <Reduction KIND> DEVICE float identity() {
  return KIND == HIGHEST ? -INFINITE : KIND == LOWEST ? INFINITE : KIND == SUM ? -0.0f : 0.0f;
}

template <Reduction KIND> DEVICE float combine(float first, float second) {
  if (KIND == AMAX) return maximum(magnitude(first), magnitude(second));
  if (KIND == HIGHEST) return maximum(first, second);
  if (KIND == LOWEST) return minimum(first, second);
  if (KIND == PEAK) return magnitude_bits(second) > magnitude_bits(first) ? second : first;
  return first + second;
}

template <Reduction KIND, int COUNT> DEVICE float fold(const float* v) {
  if constexpr (COUNT == 1) return v[0];
  else return combine<KIND>(fold<KIND, COUNT / 2>(v), fold<KIND, COUNT / 2>(v + COUNT / 2));
}

template <int COUNT> DEVICE float add_in_order(float sum, const float* v) {
  UNROLL for (int i = 0; i < COUNT; i++) sum += v[i];
  return sum;
}

template <int LANE> DEVICE float from_partner(float v) { return as_float(shuffle_xor<LANE>(as_bits(v))); }

// Over the lanes that differ in the given bits, nearest neighbours first. Each gets the result.
template <Reduction KIND, int LANE, int... FURTHER> DEVICE float across(float v) {
  const float other = from_partner<LANE>(v);
  v = KIND == PEAK && thread_index() & LANE ? combine<KIND>(other, v) : combine<KIND>(v, other);
  if constexpr (sizeof...(FURTHER) == 0) return v;
  else return across<KIND, FURTHER...>(v);
}

// Of values that some lanes all have, the one that this lane's bits number, the slowest first.
template <int LANE, int... FURTHER> DEVICE float own_share(const float* v) {
  constexpr int HALF = 1 << sizeof...(FURTHER);
  float low = v[0], high = v[1];
  if constexpr (HALF > 1) low = own_share<FURTHER...>(v), high = own_share<FURTHER...>(v + HALF);
  return thread_index() & LANE ? high : low;
}

DEVICE float from_lane(float v, u32 lane) { return as_float(shuffle(as_bits(v), lane)); }
DEVICE u32 from_lane(u32 v, u32 lane) { return shuffle(v, lane); }
DEVICE bool from_lane(bool v, u32 lane) { return shuffle(v, lane); }

// A binary search whose candidates are fetched by shuffles. At each level, lane r has the midpoint that rank r meets.
template <int BITS> struct Midpoints { float levels[BITS]; };

template <int BITS> DEVICE Midpoints<BITS> lane_midpoints(const float* midpoints) {
  Midpoints<BITS> own;
  UNROLL for (int k = 0; k < BITS; k++) own.levels[k] = midpoints[(thread_index() % (1 << BITS) >> k >> 1 << k << 1) + (1 << k) - 1];
  return own;
}

// How many midpoints lie below a value. NaN counts as 0.
template <int BITS> DEVICE u32 search_lanes(const Midpoints<BITS>& own, float v) {
  const float number = v == v ? v : 0.0f;
  float rank = number > own.levels[BITS - 1] ? as_float(1 << (BITS - 1)) : 0.0f;  // a subnormal's bits count
  UNROLL for (int k = BITS - 2; k >= 0; k--)
    rank = fused(float(number > from_lane(own.levels[k], as_bits(rank))), as_float(1 << k), rank);
  return as_bits(rank);
}

// The first of a pair gets the sum, and the second the difference. The product by 1 or -1 is exact.
DEVICE float butterfly(float own, float partner, bool is_second) {
  return fused(own, is_second ? -1.0f : 1.0f, partner);
}

// Value number `number`, truncated and clamped into range; NaN gives the first.
template <int COUNT> DEVICE float choose(const float* v, float number) {
  float chosen = v[0];
  UNROLL for (int i = 1; i < COUNT; i++) chosen = number >= i ? v[i] : chosen;
  return chosen;
}

// A sum of any number of values, one at a time. Level k waits with 2^k of them while bit k of the count is set.
struct Tree {
  float waiting[32];
  u32 count;
};

DEVICE void add_leaf(Tree& tree, float v) {
  const u32 changed = tree.count ^ (tree.count + 1);
  UNROLL for (int k = 0; k < 32; k++)
    if (changed >> k & 1) tree.waiting[k] = v = tree.count >> k & 1 ? tree.waiting[k] + v : v;
  tree.count++;
}

DEVICE float tree_sum(const Tree& tree) {
  float sum = identity<SUM>();
  UNROLL for (int k = 0; k < 32; k++)
    if (tree.count >> k & 1) sum = tree.waiting[k] + sum;
  return sum;
}
