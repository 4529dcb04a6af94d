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

// Two factors of 2^n, because one alone would leave float32's range at either end.
DEVICE float exponential(float v) {
  const float t = minimum(maximum(v, -104.0f), 89.0f);
  const float shifted = fused(t, 1.44269504f, 12582912.0f), n = shifted - 12582912.0f;
  const float r = fused(n, 2.12194440e-4f, fused(n, -0.693359375f, t));
  float p = fused(0.0013820911f, r, 0.00836867f);
  p = fused(fused(fused(p, r, 0.041668262f), r, 0.16666521f), r, 0.49999994f);
  p = fused(fused(p, r, 1.0f), r, 1.0f);
  const u32 half = as_bits(shifted) >> 1, rest = as_bits(shifted) - half;
  return p * as_float((half << 23) + 0x3f800000) * as_float((rest << 23) + 0x3f800000);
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

// a / b from r = 1 / b, rounded correctly (Brisebarre, Muller and Raina, 2004) if both are tame, and either
// `a` is not tiny or the quotient is above 2^-40. A smaller one stays that small and keeps its sign.
DEVICE float quotient(float a, float b, float r) {
  const float estimate = a * r;
  return fused(-fused(estimate, b, -a), r, estimate);
}

// The same without a branch, for any `a` and `b` of 11 significant bits where `b` is tame, 0 or not finite.
// Their quotient lies 2^-36 or more from a tie, so a rough reciprocal will do. The product alone gets 0 and
// infinity right.
DEVICE float short_quotient(float a, float b) {
  const float r = rough_reciprocal(b), corrected = quotient(a, b, r);
  return magnitude(corrected) > 0.0f ? corrected : a * r;
}

DEVICE bool is_tame_divisor(float b) { return as_bits(b) - as_bits(0x1p-60f) <= as_bits(0x1p60f) - as_bits(0x1p-60f); }
DEVICE bool is_tame_dividend(float a) { return magnitude(a) <= 0x1p60f; }
DEVICE bool is_not_tiny(float a) { return 2 * as_bits(a) - 1 >= 2 * as_bits(0x1p-60f) - 1; }  // 0 is not

// A magnitude to the nearest even with MANTISSA bits. Adding a large power of two leaves room for just those.
template <int MANTISSA> DEVICE float to_digits(float a, float least_normal) {
  const float binade = max_number(as_float(as_bits(a) & 0x7f800000), least_normal), large = 1 << (23 - MANTISSA);
  return fused(binade, -large, fused(binade, large, a));
}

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

// The code of a magnitude that lies `fraction` / 2^32 of the way from `code` to the next.
template <Mode MODE> DEVICE u32 rounded(u32 code, u32 fraction, bool negative, u32 random) {
  if (MODE == EVEN) return code + (fraction > 0x80000000 - (code & 1));
  if (MODE == AWAY) return code + (fraction >= 0x80000000);
  if (MODE == TOWARD) return code + (fraction > 0x80000000);
  if (MODE == STOCHASTIC) return code + (fraction > (random | 0xff));
  return code + (fraction && !truncates<MODE>(negative));
}

DEVICE u32 mix_bits(u32 h) {
  h = (h ^ h >> 16) * 0x7feb352d;
  h = (h ^ h >> 15) * 0x846ca68b;
  return h ^ h >> 16;
}

DEVICE u32 random_bits(u64 seed, u32 salt, u32 row, u32 col) {
  const u32 key = mix_bits(mix_bits(u32(seed) ^ salt) + u32(seed >> 32));
  return mix_bits(mix_bits(key + row) ^ col * 0x9e3779b9);
}
