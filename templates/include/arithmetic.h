// The language's functions, and the steps that its roundings share.
#pragma once

DEVICE u32 magnitude_bits(float v) { return as_bits(v) & 0x7fffffff; }

// 1 for a negative number or -0, and 0 for a NaN of either sign.
DEVICE u32 sign_bit(float v) { return as_bits(min_number(v, 0.0f)) >> 31; }

DEVICE float pow2_floor(float v) {
  const u32 bits = magnitude_bits(v);
  const u32 subnormal = bits & 0x80000000 >> leading_zeros(bits | 1);
  return as_float(bits < 0x800000 ? subnormal : bits <= 0x7f800000 ? bits & 0x7f800000 : bits);
}

DEVICE float pow2_ceil(float v) {
  const float below = pow2_floor(v);
  return below < magnitude(v) ? below * 2.0f : below;
}

// Code c is 2^(c - 127), so this keeps NaN, which is 255.
DEVICE u32 invert_exponent(u32 code) { return (254 - code) & 0xff; }

// Truncated and clamped below `count`; NaN gives 0.
DEVICE u64 clamp_index(float v, u64 count) {
  const u32 number = u32(min_number(max_number(v, 0.0f), 4294967040.0f));
  const u32 last = u32(lesser(count - 1, 0xffffffff));
  return number < last ? number : last;
}

// FACTOR, which is a power of two, times e^t / 2^n.
template <int FACTOR> DEVICE float exponential_of_rest(float t, float n) {
  const float r = fused(n, 2.12194440e-4f, fused(n, -0.693359375f, t));
  float p = fused(0.0013820911f * FACTOR, r, 0.00836867f * FACTOR);
  p = fused(fused(fused(p, r, 0.041668262f * FACTOR), r, 0.16666521f * FACTOR), r, 0.49999994f * FACTOR);
  return fused(fused(p, r, FACTOR), r, FACTOR);
}

// Two factors of 2^n, because one alone would leave float32's range at either end.
DEVICE float exponential(float v) {
  const float t = minimum(maximum(v, -104.0f), 89.0f), shifted = fused(t, 1.44269504f, 12582912.0f);
  const u32 half = as_bits(shifted) >> 1, rest = as_bits(shifted) - half;
  const float p = exponential_of_rest<1>(t, shifted - 12582912.0f);
  return p * as_float((half << 23) + 0x3f800000) * as_float((rest << 23) + 0x3f800000);
}

// The sum absorbs the low end, so one factor of 2^(n - 1) will do. The shift leaves its exponent in the last bits.
DEVICE float one_plus_exponential(float v) {
  constexpr float SHIFT = 12582912.0f + 126.0f;
  const float t = minimum(maximum(v, -80.0f), 89.0f), shifted = fused(t, 1.44269504f, SHIFT);
  return fused(exponential_of_rest<2>(t, shifted - SHIFT), as_float(as_bits(shifted) << 23), 1.0f);
}

// The exponent, and a polynomial in what is left, which lies within a factor of sqrt(2) of 1.
DEVICE float logarithm2(float v) {
  const bool is_subnormal = v < 0x1p-126f;
  const u32 bits = as_bits(is_subnormal ? v * 0x1p23f : v), exponent = (bits - 0x3f3504f3) & 0xff800000;
  const float f = as_float(bits - exponent) - 1.0f, whole = float((i32(exponent) >> 23) - 23 * is_subnormal);
  float p = fused(fused(fused(-0.07997227f, f, 0.1635261f), f, -0.19328612f), f, 0.20885016f);
  p = fused(fused(fused(p, f, -0.23979017f), f, 0.2883056f), f, -0.3606826f);
  p = fused(fused(fused(p, f, 0.48090374f), f, -0.7213475f), f, 1.442695f);
  if (v > 0.0f && v < INFINITE) return fused(p, f, whole);
  return v == 0.0f ? -INFINITE : v == INFINITE ? v : as_float(0x7fffffff);
}

// A magnitude to the nearest even with MANTISSA bits. Adding a large power of two leaves room for just those.
template <int MANTISSA> DEVICE float to_digits(float a, float least_normal) {
  const float binade = max_number(as_float(as_bits(a) & 0x7f800000), least_normal), large = 1 << (23 - MANTISSA);
  return fused(binade, -large, fused(binade, large, a));
}

// rint(v) + zero as an integer, or 0 if that is negative or NaN; from 2^24 on, only something as large. The bits of a
// subnormal count its multiple of the least. An even zero point moves no tie, and so is added before the rounding.
DEVICE u32 count_from(float v, float zero) { return as_bits(saturate(v * as_float(1) + zero * as_float(1))); }
DEVICE u32 count_from_even(float v, float zero) { return as_bits(saturate(fused(v, as_float(1), zero * as_float(1)))); }

template <u32 LARGEST> DEVICE u32 at_most(u32 count) { return count < LARGEST ? count : LARGEST; }

enum Mode { EVEN, AWAY, TOWARD, ZERO, DOWN, UP, STOCHASTIC };

template <Mode MODE> DEVICE bool truncates(bool negative) {
  return MODE == ZERO || MODE == (negative ? UP : DOWN);
}

// A neighbour of `v` that is no tie, where ties end in a 0 bit, and whose nearest is the one that MODE wants.
template <Mode MODE> DEVICE float untie(float v) {
  if (MODE == AWAY) return magnitude(v) < INFINITE ? as_float(as_bits(v) | 1) : v;
  if (MODE == TOWARD) return v != 0.0f ? as_float((as_bits(v) - 1) | 1) : v;
  return v;
}

// The same for a value of at most 11 significant bits, which is a tie or far from one.
template <Mode MODE> DEVICE float untie_short(float v) { return v * (MODE == AWAY ? 1.0f + 0x1p-22f : 1.0f - 0x1p-22f); }

// The code of a magnitude that lies `fraction` / 2^32 of the way from `code` to the next.
template <Mode MODE> DEVICE u32 rounded(u32 code, u32 fraction, bool negative, u32 random) {
  if (MODE == EVEN) return code + (fraction > 0x80000000 - (code & 1));
  if (MODE == AWAY) return code + (fraction >= 0x80000000);
  if (MODE == TOWARD) return code + (fraction > 0x80000000);
  if (MODE == STOCHASTIC) return code + (fraction > (random | 0xff));
  return code + (fraction && !truncates<MODE>(negative));
}

// The stochastic code of a magnitude, in the top byte: the random bits may carry 24 bits of fraction into it. NaN gives 0.
template <int MANTISSA, int BIAS> DEVICE u32 carried_at_random(float v, float largest, u32 random) {
  const float a = minimum(magnitude(v), largest), least_normal = as_float((128 - BIAS) << 23);
  const u32 normal = (as_bits(a) - ((127 - BIAS) << 23)) << (MANTISSA + 1);
  return (a >= least_normal ? normal : truncated_int(a * as_float((150 + BIAS + MANTISSA) << 23))) + (~random >> 8);
}

DEVICE u32 fold_bits(u32 h) { return h ^ h >> 16; }

DEVICE u32 mix_folded(u32 h) {
  h *= 0x7feb352d;
  return fold_bits((h ^ h >> 15) * 0x846ca68b);
}

DEVICE u32 mix_bits(u32 h) { return mix_folded(fold_bits(h)); }

DEVICE u32 random_bits(u64 seed, u32 salt, u32 row, u32 col) {
  const u32 key = mix_bits(mix_bits(u32(seed) ^ salt) + u32(seed >> 32));
  return mix_folded(fold_bits(mix_bits(key + row)) ^ fold_bits(col * 0x9e3779b9));  // each fold serves a row or a column
}
