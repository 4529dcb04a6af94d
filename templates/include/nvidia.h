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

// Arithmetic on the two halves of a word. Adding -0 changes no product.
enum class Half { F16, BF16 };

template <Half TYPE> DEVICE u32 fused_halves(u32 a, u32 b, u32 c) { return TYPE == Half::F16 ? fma_f16x2(a, b, c) : fma_bf16x2(a, b, c); }
template <Half TYPE> DEVICE u32 multiply_halves(u32 a, u32 b) { return fused_halves<TYPE>(a, b, 0x80008000); }
template <Half TYPE> DEVICE u32 add_halves(u32 a, u32 b) { return fused_halves<TYPE>(b, TYPE == Half::F16 ? 0x3c003c00 : 0x3f803f80, a); }
template <Half TYPE> DEVICE u32 subtract_halves(u32 a, u32 b) { return fused_halves<TYPE>(b, TYPE == Half::F16 ? 0xbc00bc00 : 0xbf80bf80, a); }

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

// A word of integers of 8, 4 or 2 bits, rounded to nearest even.
template <int BITS, bool SIGNED> DEVICE u32 pack_integers(const float* v) {
  u32 word = 0;
  UNROLL for (int i = 32 / BITS - 2; i >= 0; i -= 2) word = cvt_pack<BITS, SIGNED>(nearest_int(v[i]), nearest_int(v[i + 1]), word);
  return word;
}

// Sets the last of f16's 11 significant bits if any after it is set. Cut off there, a value keeps its side of every tie.
DEVICE float sticky(float v) { return as_float(as_bits(v) | ((as_bits(v) + 0x1fff) & 0x2000)); }

// Without an instruction for e2m1, f16 arithmetic does two values at a time. SHORT ones have at most its 11
// significant bits. The code is piecewise linear in the magnitude, and rounded by summing it as a subnormal.
template <bool SHORT> DEVICE u32 pack_e2m1_by_halves(const float* v) {
  constexpr u32 BOTH = 0x10001, HALF = 0x3800, MINUS_ONE = 0xbc00, MINUS_TWO = 0xc000;
  u32 magnitudes = 0, signs = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 pair = SHORT ? cvt_f16x2(v[i], v[i + 4]) : cvt_rz_f16x2(sticky(v[i]), sticky(v[i + 4]));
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

// Doubled, a value has the same code in e4m3, but for the largest, which is found by converting it undoubled.
DEVICE u32 pack_e4m3fnuz_by_fp8(const float* v) {
  constexpr u32 EACH = 0x01010101, SIZES = 0x7f * EACH, TOP_BITS = 0xba98;
  const float doubled[4] = {v[0] * 2.0f, v[1] * 2.0f, v[2] * 2.0f, v[3] * 2.0f};
  const u32 bytes = pack_e4m3(doubled), halved = pack_e4m3(v) & SIZES;
  const u32 is_largest = prmt(halved + (0x80 - 0x77) * EACH, 0, TOP_BITS), nans = prmt(halved + EACH, 0, TOP_BITS);
  const u32 sizes = (bytes | is_largest) & SIZES, signs = bytes & (sizes + SIZES) & ~SIZES;  // 0 has none
  return ((sizes | signs) & ~nans) | (nans & ~SIZES);
}

// Four codes of a float with no NaN and the mantissa of an FP8 type. Scaled by the difference of the biases, a value
// has the same magnitude's code in both, so only the saturation, NaN and the place of the sign need mending.
template <int BITS, int MANTISSA, int BIAS> DEVICE u32 pack_by_fp8(const float* v) {
  constexpr u32 EACH = 0x01010101, SIGN = 1 << (BITS - 1), TOP_BITS = 0xba98;
  const float factor = as_float((127 + BIAS - (MANTISSA == 3 ? 7 : 15)) << 23);
  const float scaled[4] = {v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor};
  const u32 bytes = MANTISSA == 3 ? pack_e4m3(scaled) : pack_e5m2(scaled), sizes = bytes & 0x7f * EACH;
  const u32 too_large = prmt(sizes + (0x80 - SIGN) * EACH, 0, TOP_BITS), nans = prmt(sizes + EACH, 0, TOP_BITS);
  const u32 codes = and_xor(bytes >> (8 - BITS), SIGN * EACH, (bytes | too_large) & ~nans & (SIGN - 1) * EACH);
  const u32 pairs = codes - (codes >> 8 & 0x00ff00ff) * (0x100 - (1 << BITS));
  return pairs - (pairs >> 16) * (0x10000 - (1 << 2 * BITS));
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
