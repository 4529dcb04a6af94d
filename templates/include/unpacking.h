// Values straight from the words that hold their codes.
#pragma once

// Integer code i, less `zero`. Left where it is, under the exponent that makes its lowest bit a one, a code
// needs no shift of its own. BITS is at most 8, and `zero` is a small integer, so each step is exact.
template <int BITS, int LOWEST> DEVICE float extract_integer(const u32* words, int i, float zero) {
  const int word = i * BITS / 32, start = i * BITS % 32, shift = start % 16;
  const u32 half = start + BITS > 32 ? funnel_left(words[word + 1], words[word], 16) : words[word] >> start / 16 * 16;
  const u32 origin = (150 - shift) << 23 | -LOWEST << shift;
  return as_float(and_xor(half, ((1 << BITS) - 1) << shift, origin)) - (as_float(origin) + zero);
}

// The same for a code that is in a word of its own. Without a sign it is a subnormal's bits, which products can scale.
template <int LOWEST> DEVICE float integer_minus(u32 code, float zero) {
  constexpr u32 ORIGIN = 150 << 23 | -LOWEST;
  if constexpr (LOWEST == 0) return fused(as_float(code) * 0x1p126f, 0x1p23f, -zero);
  else return as_float(code ^ ORIGIN) - (as_float(ORIGIN) + zero);
}
