// Models of NVIDIA's instructions, in place of include/ptx.h.
#pragma once

#include <portable.h>

#define ARCH (__CUDA_ARCH__ / 10)

DEVICE u32 shfl_bfly(u32 v, int mask) { return Simulator::exchange(v, (thread_index() ^ mask) % 32); }
DEVICE u32 shuffle(u32 v, u32 lane) { return Simulator::exchange(v, lane % 32); }

#if ARCH >= 90
DEVICE void take_turn_in_stream() {}
DEVICE void keep_loads_together() {}
DEVICE void keep_loads_early() {}
#endif

DEVICE void prefetch(const u8* address) { CHECK_ACCESS(address, 1, 1); }

DEVICE u32 join_halves(u16 low, u16 high) { return low | u32(high) << 16; }
DEVICE u32 dot_low_bytes(u32 weights, u32 bytes, u32 sum) { return sum + (weights & 0xffff) * (bytes & 0xff) + (weights >> 16) * (bytes >> 8 & 0xff); }
DEVICE u32 dot_high_bytes(u32 weights, u32 bytes, u32 sum) { return dot_low_bytes(weights, bytes >> 16, sum); }
DEVICE u32 and_xor(u32 v, u32 mask, u32 bits) { return (v & mask) ^ bits; }

using Simulator::fma_bf16x2, Simulator::fma_f16x2, Simulator::fma_abs_sat_f16x2;

DEVICE float maximum(float a, float b) { return a != a || b != b ? as_float(0x7fffffff) : max_number(a, b); }
DEVICE float minimum(float a, float b) { return a != a || b != b ? as_float(0x7fffffff) : min_number(a, b); }

#define NARROW(name, type, stride) \
  DEVICE u32 name(float low, float high) { return Simulator::narrow(Simulator::NVIDIA, Simulator::type, stride, low, high); }
#define WIDEN(name, type, stride) \
  DEVICE u32 name(u16 codes) { return cvt_f16x2(widen(Simulator::type, codes), widen(Simulator::type, codes >> stride)); }

NARROW(cvt_f16x2, F16, 16)
NARROW(cvt_bf16x2, BF16, 16)

DEVICE u32 cvt_rz_f16(float v) {
  const u32 nearest = cvt_f16x2(v, 0.0f);
  return nearest - (magnitude(cvt_f32_f16(nearest)) > magnitude(v));
}
DEVICE u32 cvt_rz_f16x2(float low, float high) { return cvt_rz_f16(low) | cvt_rz_f16(high) << 16; }

#define EXTREME(name, type, choose)                                                                   \
  DEVICE u32 name(u32 a, u32 b) {                                                                     \
    const auto half = [=](int shift) { return choose(widen(type, a >> shift), widen(type, b >> shift)); }; \
    return Simulator::narrow(Simulator::NVIDIA, type, 16, half(0), half(16));                         \
  }
EXTREME(max_nan_f16x2, Simulator::F16, maximum)
EXTREME(max_nan_bf16x2, Simulator::BF16, maximum)
EXTREME(min_nan_f16x2, Simulator::F16, minimum)
EXTREME(min_nan_bf16x2, Simulator::BF16, minimum)
#if ARCH >= 86
DEVICE float with_both_signs(float a, float b) {
  return as_float(as_bits(maximum(magnitude(a), magnitude(b))) | ((as_bits(a) ^ as_bits(b)) & 0x80000000));
}
EXTREME(max_abs_f16x2, Simulator::F16, with_both_signs)
EXTREME(max_abs_bf16x2, Simulator::BF16, with_both_signs)
#endif

template <int BITS, bool SIGNED> DEVICE u32 cvt_pack(i32 low, i32 high, u32 word) {
  constexpr i32 MASK = (1 << BITS) - 1, TOP = MASK >> SIGNED, BOTTOM = TOP - MASK;
  const auto code = [](i32 v) { return u32((v < BOTTOM ? BOTTOM : v > TOP ? TOP : v) & MASK); };
  return word << 2 * BITS | code(high) << BITS | code(low);
}

#if ARCH >= 89
NARROW(cvt_e4m3x2, E4M3, 8)
NARROW(cvt_e5m2x2, E5M2, 8)
WIDEN(cvt_f16x2_e4m3x2, E4M3, 8)
WIDEN(cvt_f16x2_e5m2x2, E5M2, 8)
#endif

#if ARCH >= 100
NARROW(cvt_e3m2x2, E3M2, 8)
NARROW(cvt_e2m3x2, E2M3, 8)
NARROW(cvt_e2m1x2, E2M1, 4)
WIDEN(cvt_f16x2_e3m2x2, E3M2, 8)
WIDEN(cvt_f16x2_e2m3x2, E2M3, 8)
WIDEN(cvt_f16x2_e2m1x2, E2M1, 4)
#endif
