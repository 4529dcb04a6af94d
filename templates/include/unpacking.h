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

// Eight 16-bit codes, with their low bytes and their high bytes apart so that prmt can choose among them.
struct Palette { u32 low[2], high[2]; };

DEVICE Palette make_palette(const u32* pairs) {
  return {{prmt(pairs[0], pairs[1], 0x6420), prmt(pairs[2], pairs[3], 0x6420)},
          {prmt(pairs[0], pairs[1], 0x7531), prmt(pairs[2], pairs[3], 0x7531)}};
}

// Eight 4-bit codes, each a sign and a place in the palette, to four pairs of 16-bit codes.
DEVICE void look_up(const Palette& palette, u32 word, u32* pairs) {
  UNROLL for (int i = 0; i < 2; i++) {
    const u32 places = (word & 0x77777777) >> 16 * i;
    const u32 signs = prmt(word << 4, word, i ? 0x7362 : 0x5140);
    const u32 low = prmt(palette.low[0], palette.low[1], places);
    const u32 high = and_xor(signs, 0x80808080, prmt(palette.high[0], palette.high[1], places));
    pairs[2 * i] = prmt(low, high, 0x5140), pairs[2 * i + 1] = prmt(low, high, 0x7362);
  }
}
