// The 6-bit and 4-bit conversions of ptx.h in software, with the same results as the instructions.
#pragma once

// To nearest even, saturating. NaN gives the largest positive value.
template <int EXP, int MAN> DEVICE u32 minifloat_code(float v) {
  constexpr int LEAST = 2 - (1 << (EXP - 1));  // the exponent of the subnormals
  constexpr u32 SIGN = 1u << (EXP + MAN);
  const float size = min_number(magnitude(v), 32.0f);  // above the largest of every type
  const int own = int(as_bits(size) >> 23) - 127, exponent = own > LEAST ? own : LEAST;
  const u32 code = ((exponent - LEAST) << MAN) + nearest_int(size * as_float((127 + MAN - exponent) << 23));
  return (code < SIGN ? code : SIGN - 1) | (v == v && as_bits(v) >> 31 ? SIGN : 0);
}

// Two codes, STRIDE bits apart, to two f16. In the fields of an f16 they are off only by the bias.
template <int EXP, int MAN, int STRIDE> DEVICE u32 minifloats_to_f16x2(u32 codes) {
  constexpr u32 BOTH = 0x10001, SIGN = 1u << (EXP + MAN), FACTOR = (31 - (1 << (EXP - 1))) << 10;
  const u32 pair = (codes | codes << (16 - STRIDE)) & (2 * SIGN - 1) * BOTH;
  const u32 magnitudes = fma_f16x2((pair & (SIGN - 1) * BOTH) << (10 - MAN), FACTOR * BOTH, 0);
  return magnitudes | (pair & SIGN * BOTH) << (15 - EXP - MAN);
}
