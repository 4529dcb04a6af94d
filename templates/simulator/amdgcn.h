// Models of AMD's instructions, in place of include/amdgcn.h.
#pragma once

#include <portable.h>

#define OWN_LANE (thread_index() % WAVE_LANES)

template <int CONTROL> DEVICE u32 mov_dpp(u32 v) {
  static_assert(CONTROL < 0x150 || WAVE_LANES == 32, "only RDNA has this control");
  return Simulator::exchange(v, Simulator::dpp_source(CONTROL, OWN_LANE));
}

// Three masks of five bits (and, or, xor) act within each 32 lanes.
template <int PATTERN> DEVICE u32 ds_swizzle(u32 v) {
  static_assert(PATTERN < 0x8000, "only the mode with masks is modelled");
  const u32 source = ((OWN_LANE & PATTERN) | PATTERN >> 5) ^ PATTERN >> 10;
  return Simulator::exchange(v, (OWN_LANE & 32) | (source & 31));
}

DEVICE u32 ds_bpermute(u32 address, u32 v) { return Simulator::exchange(v, address / 4 % WAVE_LANES); }

#if WAVE_LANES == 32
// Each lane of a row has a nibble, which names a lane of the other row.
DEVICE u32 permlanex16(u32 v, u32 low, u32 high) {
  const u32 nibble = (u64(high) << 32 | low) >> OWN_LANE % 16 * 4 & 15;
  return Simulator::exchange(v, (~OWN_LANE & 16) | nibble);
}
#endif

DEVICE float maximum(float a, float b) { return a != a || b != b ? a + b : max_number(a, b); }
DEVICE float minimum(float a, float b) { return a != a || b != b ? a + b : min_number(a, b); }

// With a NaN among them, the least of the others.
DEVICE float med3(float a, float b, float c) {
  if (a != a || b != b || c != c) return min_number(min_number(a, b), c);
  return max_number(min_number(a, b), min_number(max_number(a, b), c));
}

struct Floats { float low, high; };

DEVICE u32 cvt_pk_f16_f32(float low, float high) { return narrow(Simulator::AMD, Simulator::F16, 16, low, high); }

#define CONVERSIONS(narrowing, widening, type, bits)                                       \
  template <int PART> DEVICE u32 narrowing(u32 word, float low, float high) {              \
    const u32 kept = word & ~(((1u << 2 * bits) - 1) << 2 * bits * PART);                  \
    return kept | narrow(Simulator::AMD, Simulator::type, bits, low, high) << 2 * bits * PART; \
  }                                                                                        \
  template <int PART> DEVICE Floats widening(u32 word) {                                   \
    const u32 codes = word >> 2 * bits * PART;                                             \
    return {widen(Simulator::type, codes), widen(Simulator::type, codes >> bits)};         \
  }

#if defined(__gfx942__)
CONVERSIONS(cvt_pk_fp8_f32, cvt_pk_f32_fp8, E4M3_FNUZ, 8)
CONVERSIONS(cvt_pk_bf8_f32, cvt_pk_f32_bf8, E5M2_FNUZ, 8)
#elif defined(__gfx950__) || defined(__GFX12__)
CONVERSIONS(cvt_pk_fp8_f32, cvt_pk_f32_fp8, E4M3, 8)
CONVERSIONS(cvt_pk_bf8_f32, cvt_pk_f32_bf8, E5M2, 8)
#endif

#ifdef __gfx950__
DEVICE u32 cvt_pk_bf16_f32(float low, float high) { return narrow(Simulator::AMD, Simulator::BF16, 16, low, high); }
CONVERSIONS(cvt_scalef32_pk_fp4_f32, cvt_scalef32_pk_f32_fp4, E2M1, 4)

#define SWAP_RUNS(run)                                   \
  DEVICE void permlane##run##_swap(u32& a, u32& b) {     \
    u32& moved = OWN_LANE & run ? a : b;                 \
    moved = Simulator::exchange(moved, OWN_LANE ^ run);  \
  }

SWAP_RUNS(16)
SWAP_RUNS(32)
#endif
