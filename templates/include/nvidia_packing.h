// A word of codes at a time, for the types that no instruction of NVIDIA's converts to.
#pragma once

constexpr u32 EACH_BYTE = 0x01010101;

// 0xff in each byte whose top bit is set, and 0 in the others.
DEVICE u32 top_bits(u32 bytes) { return prmt(bytes, 0, 0xba98); }

// The same for each byte that is at least LEAST, where none is over 127.
template <u32 LEAST> DEVICE u32 bytes_from(u32 bytes) { return LEAST > 127 ? 0 : top_bits(bytes + (0x80 - LEAST) * EACH_BYTE); }

template <int BYTE> DEVICE u32 byte_of_each(const u32* four) {
  constexpr u32 BOTH = 0x40 + BYTE * 0x11;
  return prmt(prmt(four[0], four[1], BOTH), prmt(four[2], four[3], BOTH), 0x5410);
}

// Four bytes that hold codes of BITS, without the gaps between those.
template <int BITS> DEVICE u32 close_gaps(u32 bytes) {
  constexpr u32 WEIGHTS = 1 | 1 << (16 + BITS);
  if constexpr (BITS == 8) return bytes;
  else if constexpr (BITS <= 5) return dot_high_bytes(WEIGHTS << 2 * BITS, bytes, dot_low_bytes(WEIGHTS, bytes, 0));
  else return dot_low_bytes(WEIGHTS, bytes, dot_high_bytes(WEIGHTS, bytes, 0) << 2 * BITS);
}

// The codes of 3 to 8 bits that make a group, from a function that gives four of them in bytes.
template <int BITS, u32 (*IN_BYTES)(const float*)> DEVICE u32 pack_from_bytes(const float* v) {
  if constexpr (BITS > 4) return close_gaps<BITS>(IN_BYTES(v));
  else return close_gaps<BITS>(IN_BYTES(v)) + (close_gaps<BITS>(IN_BYTES(v + 4)) << 4 * BITS);
}

// Integers that saturate at 8, 4 or 2 bits.
template <int BITS, bool SIGNED = false> DEVICE u32 pack_counts(const u32* counts) {
  u32 word = 0;
  UNROLL for (int i = 32 / BITS - 2; i >= 0; i -= 2) word = cvt_pack<BITS, SIGNED>(counts[i], counts[i + 1], word);
  return word;
}

// The same from values.
template <int BITS, bool SIGNED, i32 (*ROUND)(float)> DEVICE u32 pack_integers(const float* v) {
  u32 counts[32 / BITS];
  UNROLL for (int i = 0; i < 32 / BITS; i++) counts[i] = ROUND(v[i]);
  return pack_counts<BITS, SIGNED>(counts);
}

// Four integers of 3 to 7 bits. Inverted, a negative byte saturates as a positive one does.
template <int BITS, bool SIGNED, i32 (*ROUND)(float)> DEVICE u32 integers_in_bytes(const float* v) {
  constexpr u32 BEYOND = 1 << (BITS - SIGNED);
  const u32 bytes = pack_integers<8, true, ROUND>(v), negative = top_bits(bytes), sizes = bytes ^ negative;
  const u32 saturated = (sizes | bytes_from<BEYOND>(sizes)) & (BEYOND - 1) * EACH_BYTE;
  return SIGNED ? and_xor(negative, (2 * BEYOND - 1) * EACH_BYTE, saturated) : saturated & ~negative;
}

// Sets the last of f16's 11 significant bits if any after it is set. Cut off there, a value keeps its side of every tie.
DEVICE float sticky(float v) { return as_float(as_bits(v) | ((as_bits(v) + 0x1fff) & 0x2000)); }

// e2m1 by f16 arithmetic, two values at a time. SHORT ones have at most its 11 significant bits. The code is piecewise
// linear in the magnitude, and rounded by summing it as a subnormal. A NaN has lost its sign in the conversion.
template <bool SHORT> DEVICE u32 pack_e2m1_by_halves(const float* v) {
  constexpr u32 BOTH = 0x10001, HALF = 0x3800, MINUS_ONE = 0xbc00, MINUS_TWO = 0xc000, HIGH_BYTES = 0x7351;
  u32 pairs[4], word = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 pair = pairs[i] = SHORT ? cvt_f16x2(v[i], v[i + 4]) : cvt_rz_f16x2(sticky(v[i]), sticky(v[i + 4]));
    u32 codes = fma_f16x2(fma_abs_sat_f16x2(pair, HALF * BOTH, 0), 4 * BOTH, 0);
    codes = fma_f16x2(fma_abs_sat_f16x2(pair, HALF * BOTH, MINUS_ONE * BOTH), 2 * BOTH, codes);
    codes = fma_f16x2(fma_abs_sat_f16x2(pair, HALF * BOTH, MINUS_TWO * BOTH), BOTH, codes);
    word += codes << 4 * i;
  }
  word = and_xor(prmt(pairs[0], pairs[2], HIGH_BYTES) >> 4, 0x08 * EACH_BYTE, word);
  return and_xor(prmt(pairs[1], pairs[3], HIGH_BYTES), 0x80 * EACH_BYTE, word);
}

#if ARCH >= 89
// Doubled, a value has the same code in e4m3, but for the largest, which is found by converting it undoubled.
DEVICE u32 pack_e4m3fnuz_by_fp8(const float* v) {
  constexpr u32 SIZES = 0x7f * EACH_BYTE;
  const float doubled[4] = {v[0] * 2.0f, v[1] * 2.0f, v[2] * 2.0f, v[3] * 2.0f};
  const u32 bytes = pack_e4m3(doubled), halved = pack_e4m3(v) & SIZES, nans = bytes_from<0x7f>(halved);
  const u32 sizes = (bytes | bytes_from<0x77>(halved)) & SIZES, signs = bytes & (sizes + SIZES) & ~SIZES;  // 0 has none
  return ((sizes | signs) & ~nans) | (nans & ~SIZES);
}

// Four codes of BITS, from the codes of their magnitudes, which saturate here, and the signs of four FP8 codes.
template <int BITS> DEVICE u32 with_signs(u32 sizes, u32 fp8, u32 cleared = 0) {
  constexpr u32 SIGN = 1 << (BITS - 1);
  return and_xor(fp8 >> (8 - BITS), SIGN * EACH_BYTE, (sizes | bytes_from<SIGN>(sizes)) & ~cleared & (SIGN - 1) * EACH_BYTE);
}

// Four floats with no NaN and the mantissa of an FP8 type. Scaled by the difference of the biases, a value has the same
// magnitude's code in both, so only the saturation, NaN and the place of the sign need mending.
template <int BITS, int MANTISSA, int BIAS> DEVICE u32 floats_in_bytes(const float* v) {
  const float factor = as_float((127 + BIAS - (MANTISSA == 3 ? 7 : 15)) << 23);
  const float scaled[4] = {v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor};
  const u32 bytes = MANTISSA == 3 ? pack_e4m3(scaled) : pack_e5m2(scaled), sizes = bytes & 0x7f * EACH_BYTE;
  return with_signs<BITS>(sizes, bytes, bytes_from<0x7f>(sizes));
}

// Four floats with no NaN whose values lie evenly, 2^STEP apart: a sign and an integer. The sum with 0 keeps a product
// by 1 from being dropped, since the conversion of two at once takes no magnitude.
template <int BITS, int STEP> DEVICE u32 steps_in_bytes(const float* v) {
  float steps[4];
  UNROLL for (int i = 0; i < 4; i++) steps[i] = fused(magnitude(v[i]), as_float((127 - STEP) << 23), 0.0f);
  return with_signs<BITS>(pack_integers<8, true, nearest_int>(steps), pack_e4m3(v));
}

// Four floats with no NaN and any mantissa. Added to a large multiple of its binade, a magnitude is rounded, and its steps
// are counted in the low byte. The multiple's last bits take the least binade's steps away again.
template <int BITS, int MANTISSA, int BIAS> DEVICE u32 sums_in_bytes(const float* v) {
  constexpr u32 LEAST = 128 - BIAS, LARGEST = ((LEAST - 1) << MANTISSA) + (1 << (BITS - 1)) - 1;
  const float large = as_float((150 - MANTISSA) << 23 | (-LEAST << MANTISSA & 0xff));
  u32 codes[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const float a = min_number(magnitude(v[i]), as_float(LARGEST << (23 - MANTISSA)));
    const u32 binade = as_bits(max_number(a, as_float(LEAST << 23))) & 0x7f800000;
    codes[i] = as_bits(fused(as_float(binade), large, a)) + (binade >> (23 - MANTISSA));
  }
  const u32 fp8 = pack_e4m3(v), sizes = byte_of_each<0>(codes) & ~bytes_from<0x7f>(fp8 & 0x7f * EACH_BYTE);
  return and_xor(fp8 >> (8 - BITS), EACH_BYTE << (BITS - 1), sizes);
}

// A group of floats with no NaN, from their values and the words whose top bytes are the codes of their magnitudes.
template <int BITS> DEVICE u32 pack_top_bytes(const float* v, const u32* words) {
  u32 word = 0;
  UNROLL for (int i = 0; i < (BITS > 4 ? 4 : 8); i += 4) {
    const u32 sizes = byte_of_each<3>(words + i);
    word += close_gaps<BITS>(and_xor(pack_e4m3(v + i) >> (8 - BITS), EACH_BYTE << (BITS - 1), sizes)) << i * BITS;
  }
  return word;
}
#endif
