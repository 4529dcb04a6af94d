// What a kernel needs of an NVIDIA target.
//
// pack_T rounds as many values as fit a word to nearest even, with the language's saturation and NaN
// code; unpack_T is its inverse.
#pragma once

#include <integers.h>
#include <ptx.h>

template <int MASK> DEVICE u32 shuffle_xor(u32 v) { return shfl_bfly(v, MASK); }

DEVICE u32 join_halves(u32 low, u32 high) { return prmt(low, high, 0x5410); }

DEVICE u32 pack_f16(const float* v) { return cvt_f16x2(v[0], v[1]); }
DEVICE u32 pack_bf16(const float* v) { return cvt_bf16x2(v[0], v[1]); }
DEVICE void unpack_f16(u32 word, float* v) { v[0] = cvt_f32_f16(word), v[1] = cvt_f32_f16(word >> 16); }
DEVICE void unpack_bf16(u32 word, float* v) { v[0] = as_float(word << 16), v[1] = as_float(word & 0xffff0000); }

// Without an instruction for e2m1, f16 arithmetic does two values at a time. They must have at most its 11
// significant bits. The code is piecewise linear in the magnitude, and rounded by summing it as a subnormal.
DEVICE u32 pack_e2m1_by_halves(const float* v) {
  constexpr u32 BOTH = 0x10001, HALF = 0x3800, MINUS_ONE = 0xbc00, MINUS_TWO = 0xc000;
  u32 magnitudes = 0, signs = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 pair = cvt_f16x2(v[i], v[i + 4]);
    u32 codes = fma_f16x2(fma_abs_sat_f16x2(pair, HALF * BOTH, 0), 4 * BOTH, 0);
    codes = fma_f16x2(fma_abs_sat_f16x2(pair, HALF * BOTH, MINUS_ONE * BOTH), 2 * BOTH, codes);
    codes = fma_f16x2(fma_abs_sat_f16x2(pair, HALF * BOTH, MINUS_TWO * BOTH), BOTH, codes);
    magnitudes += codes << 4 * i;
    signs = and_xor(min_f16x2(pair, 0), 0x8000 * BOTH, signs >> 4);
  }
  return magnitudes | signs;
}

#if ARCH >= 89
DEVICE u32 pack_e4m3(const float* v) { return join_halves(cvt_e4m3x2(v[0], v[1]), cvt_e4m3x2(v[2], v[3])); }
DEVICE u32 pack_e5m2(const float* v) { return join_halves(cvt_e5m2x2(v[0], v[1]), cvt_e5m2x2(v[2], v[3])); }

DEVICE void unpack_e4m3(u32 word, float* v) {
  UNROLL for (int i = 0; i < 2; i++) unpack_f16(cvt_f16x2_e4m3x2(word >> 16 * i), v + 2 * i);
}

DEVICE void unpack_e5m2(u32 word, float* v) {
  UNROLL for (int i = 0; i < 2; i++) unpack_f16(cvt_f16x2_e5m2x2(word >> 16 * i), v + 2 * i);
}
#endif

#if ARCH >= 100
// These types have no NaN. The instructions give the largest value for one, and the language +0.
DEVICE float number(float v) { return v == v ? v : 0.0f; }

// Between four 6-bit codes in four bytes and the same in 24 bits.
DEVICE u32 squeeze(u32 w) { return (w & 0x3f) | (w >> 2 & 0xfc0) | (w >> 4 & 0x3f000) | (w >> 6 & 0xfc0000); }
DEVICE u32 spread(u32 w) { return (w & 0x3f) | (w & 0xfc0) << 2 | (w & 0x3f000) << 4 | (w & 0xfc0000) << 6; }

DEVICE u32 pack_e3m2(const float* v) {
  return squeeze(join_halves(cvt_e3m2x2(number(v[0]), number(v[1])), cvt_e3m2x2(number(v[2]), number(v[3]))));
}

DEVICE u32 pack_e2m3(const float* v) {
  return squeeze(join_halves(cvt_e2m3x2(number(v[0]), number(v[1])), cvt_e2m3x2(number(v[2]), number(v[3]))));
}

DEVICE u32 pack_e2m1(const float* v) {
  u32 word = 0;
  UNROLL for (int i = 0; i < 4; i++) word |= cvt_e2m1x2(number(v[2 * i]), number(v[2 * i + 1])) << 8 * i;
  return word;
}

DEVICE void unpack_e3m2(u32 word, float* v) {
  UNROLL for (int i = 0; i < 2; i++) unpack_f16(cvt_f16x2_e3m2x2(spread(word) >> 16 * i), v + 2 * i);
}

DEVICE void unpack_e2m3(u32 word, float* v) {
  UNROLL for (int i = 0; i < 2; i++) unpack_f16(cvt_f16x2_e2m3x2(spread(word) >> 16 * i), v + 2 * i);
}

DEVICE void unpack_e2m1(u32 word, float* v) {
  UNROLL for (int i = 0; i < 4; i++) unpack_f16(cvt_f16x2_e2m1x2(word >> 8 * i & 0xff), v + 2 * i);
}
#endif
