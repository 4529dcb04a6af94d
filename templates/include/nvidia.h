// What a kernel needs of an NVIDIA target.
//
// pack_T rounds as many values as fit a word to nearest even, with the language's saturation and NaN
// code; unpack_T is its inverse.
#pragma once

#include <integers.h>
#include <ptx.h>

template <int MASK> DEVICE u32 shuffle_xor(u32 v) { return shfl_bfly(v, MASK); }

DEVICE u32 pack_f16(const float* v) { return cvt_f16x2(v[0], v[1]); }
DEVICE u32 pack_bf16(const float* v) { return cvt_bf16x2(v[0], v[1]); }
DEVICE void unpack_f16(u32 word, float* v) { v[0] = cvt_f32_f16(word), v[1] = cvt_f32_f16(word >> 16); }
DEVICE void unpack_bf16(u32 word, float* v) { v[0] = as_float(word << 16), v[1] = as_float(word & 0xffff0000); }

// Arithmetic on the two halves of a word. Adding -0 changes no product.
enum class Half { F16, BF16 };

template <Half TYPE> DEVICE u32 fused_halves(u32 a, u32 b, u32 c) { return TYPE == Half::F16 ? fma_f16x2(a, b, c) : fma_bf16x2(a, b, c); }
template <Half TYPE> DEVICE u32 multiply_halves(u32 a, u32 b) { return fused_halves<TYPE>(a, b, 0x80008000); }
template <Half TYPE> DEVICE u32 add_halves(u32 a, u32 b) { return fused_halves<TYPE>(b, TYPE == Half::F16 ? 0x3c003c00 : 0x3f803f80, a); }
template <Half TYPE> DEVICE u32 subtract_halves(u32 a, u32 b) { return fused_halves<TYPE>(b, TYPE == Half::F16 ? 0xbc00bc00 : 0xbf80bf80, a); }
DEVICE u32 scale_bf16_pair(u32 pair, float power) { return multiply_halves<Half::BF16>(pair, join_halves(as_bits(power) >> 16, as_bits(power) >> 16)); }

template <Half TYPE> DEVICE u32 highest_halves(u32 a, u32 b) { return TYPE == Half::F16 ? max_nan_f16x2(a, b) : max_nan_bf16x2(a, b); }
template <Half TYPE> DEVICE u32 lowest_halves(u32 a, u32 b) { return TYPE == Half::F16 ? min_nan_f16x2(a, b) : min_nan_bf16x2(a, b); }
// The signs of the result mean nothing.
template <Half TYPE> DEVICE u32 amax_halves(u32 a, u32 b) {
#if ARCH >= 86
  return TYPE == Half::F16 ? max_abs_f16x2(a, b) : max_abs_bf16x2(a, b);
#else
  return highest_halves<TYPE>(a & 0x7fff7fff, b & 0x7fff7fff);
#endif
}

template <u32 (*COMBINE)(u32, u32), int COUNT> DEVICE u32 fold_halves(const u32* words) {
  if constexpr (COUNT == 1) return words[0];
  else return COMBINE(fold_halves<COMBINE, COUNT / 2>(words), fold_halves<COMBINE, COUNT / 2>(words + COUNT / 2));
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

#include <nvidia_packing.h>
