// From the words that hold weights' codes straight to the tensor cores' operands, two or four values at a time.
//
// Places count bits from the start of the words, and are constants once loops are unrolled. A lane's codes may lie some
// bytes further into each word: `own` is that many, times 0x1111, or Nothing.
#pragma once

namespace Gemm {

struct Nothing {};
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector, u32 own) { return prmt(low, high, selector + own); }
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector, Nothing) { return selector == 0x3210 ? low : prmt(low, high, selector); }

// The words that begin `shift` bits after an address in shared memory.
template <int WORDS> DEVICE void load_shifted(u32* words, const u8* address, u32 shift) {
  u32 around[WORDS + 1] = {};
  copy_in<4 * WORDS + 4, 4>(around, address + shift / 32 * 4);
  UNROLL for (int i = 0; i < WORDS; i++) words[i] = (u64(around[i + 1]) << 32 | around[i]) >> shift % 32;
}

// A code at the bottom of a word, with anything above it.
template <int BITS> DEVICE u32 bits_from(const u32* words, int place) {
  const int word = place / 32, shift = place % 32;
  return shift + BITS > 32 ? funnel_left(words[word + 1], words[word], 32 - shift) : words[word] >> shift;
}

// The word that has a code in the byte where it begins. If it `moves`, it is at the bottom of that byte.
template <int BITS> DEVICE u32 word_with(const u32* words, int place, bool moves) {
  const int word = place / 32, shift = moves ? place % 8 : 0;
  return place % 32 + BITS > 32 ? funnel_left(words[word + 1], words[word], 32 - shift) : words[word] >> shift;
}

// Two codes in a word's halves, at these bits: alone, and with anything around them.
struct Pair { u32 word, unmasked; int low, high; };

// FLIPPED is XORed into each. With a HIGHEST bit they come at the same one, and may reach into the next byte from there.
template <int BITS, u32 FLIPPED, int HIGHEST, class Own> DEVICE Pair pair_at(const u32* words, Own own, int first, int second) {
  const bool is_level = first % 8 == second % 8, is_fixed = sizeof(Own) == sizeof(Nothing);
  const bool straddles = first % 8 + BITS > 8 || second % 8 + BITS > 8;
  // Then two bytes of each are picked, and one shift serves both.
  const bool is_wide = straddles && is_level && is_fixed && first % 32 + BITS <= 32 && second % 32 + BITS <= 32;
  const bool moves = !is_wide && (straddles || (HIGHEST && !is_level)), is_one_word = first / 32 == second / 32 && !moves;
  const int a = first / 8 % 4, b = second / 8 % 4 + 4 * !is_one_word, shift = is_wide && first % 8 > HIGHEST ? first % 8 : 0;
  const u32 selector = a == 0 && b == 2 && is_fixed ? 0x3210 : a * 0x11 + b * 0x1100 + is_wide * 0x1010;
  const u32 both = pick_bytes(word_with<BITS>(words, first, moves), word_with<BITS>(words, second, moves), selector, own) >> shift;
  const int low = moves ? 0 : first % 8 - shift, high = moves ? 0 : second % 8 - shift;
  const u32 ones = 1 << low | 0x10000 << high, mask = ((1 << BITS) - 1) * ones;
  return {FLIPPED ? and_xor(both, mask, FLIPPED * ones) : both & mask, both, low, high};
}

// Four codes alone at the bottom of a word's bytes, with FLIPPED XORed into each.
template <int BITS, u32 FLIPPED, class Own> DEVICE u32 quad_at(const u32* words, Own own, int a, int b, int c, int d) {
  const int places[4] = {a, b, c, d}, shift = a % 8;
  // If they lie alike in their bytes, one shift serves them all, and the bytes serve other registers too.
  const bool alike = b % 8 == shift && c % 8 == shift && d % 8 == shift && shift + BITS <= 8;
  u32 sources[4];
  int kinds[4], selector = 0, second = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    sources[i] = word_with<BITS>(words, places[i], !alike), kinds[i] = places[i] / 32 * 8 + places[i] % 8;
    second = kinds[i] != kinds[0] ? i : second;
  }
  bool has_two = true;
  UNROLL for (int i = 0; i < 4; i++) {
    has_two = has_two && (kinds[i] == kinds[0] || kinds[i] == kinds[second]) && places[i] % 32 + BITS <= 32;
    selector += (places[i] / 8 % 4 + 4 * (kinds[i] != kinds[0])) << 4 * i;
  }
  const auto two = [&](int i) { return pick_bytes(sources[i], sources[i + 1], places[i] / 8 % 4 + (places[i + 1] / 8 % 4 + 4) * 16, own); };
  const u32 bytes = has_two ? pick_bytes(sources[0], sources[second], selector, own) : prmt(two(0), two(2), 0x5410);
  const u32 codes = bytes >> (alike ? shift : 0), mask = ((1 << BITS) - 1) * 0x01010101u;
  return FLIPPED ? and_xor(codes, mask, FLIPPED * 0x01010101) : codes & mask;
}

// Small floats in the fields of wider ones, where they are off only by the bias. `place` is that of the codes in each
// part of the word, and the wider type has BITS of which MANTISSA are that.
template <int EXP, int MAN, int BITS, int MANTISSA> DEVICE u32 widen_floats(u32 codes, int place, u32 unmasked) {
  constexpr u32 EACH = BITS == 16 ? 0x10001 : 0x01010101, SIGNS = EACH << (BITS - 1);
  constexpr u32 MAGNITUDES = ((1 << (EXP + MAN)) - 1 << (MANTISSA - MAN)) * EACH;
  const int to_sign = BITS - 1 - EXP - MAN - place, to_magnitude = MANTISSA - MAN - place;
  if (to_sign - to_magnitude > EXP + MAN) return codes * ((1u << to_sign) + (1u << to_magnitude)) & (SIGNS | MAGNITUDES);
  return and_xor(unmasked << to_sign, SIGNS, unmasked << to_magnitude & MAGNITUDES);
}
template <int EXP, int MAN> DEVICE u32 floats_as_e4m3(u32 codes) { return widen_floats<EXP, MAN, 8, 3>(codes, 0, codes); }

// Codes less a zero point, as int8. `offset` is 128 less the zero point, times 0x01010101.
DEVICE u32 integers_as_i8(u32 codes, u32 offset) { return (codes + offset) ^ 0x80808080; }
// The same as e4m3, whose codes up to 16 are evenly spaced. `zero` is the zero point in each byte.
DEVICE u32 integers_as_e4m3(u32 codes, u32 zero) { return and_xor(zero + 0x7f7f7f7f - codes, 0x80808080, distance_u8x4(codes, zero)); }

// A float that takes part in a division is unusual unless it lies from 2^-32 to 2^32, or is a 0 that it may be.
template <bool MAY_BE_ZERO> struct Magnitudes {
  DEVICE u32 merged(u32 marks, u32 bits) { return marks | (2 * bits - (127 - 32 << 24) > 64 << 24 && (!MAY_BE_ZERO || 2 * bits)); }
  DEVICE bool is_unusual(u32 marks) { return marks; }
};

#ifndef WAVE_LANES
// The two 16-bit types. Their subnormals count in steps, as integers do.
struct F16 {
  static constexpr int MANTISSA = 10, BIAS = 15;
  DEVICE u32 fma(u32 a, u32 b, u32 c) { return fma_f16x2(a, b, c); }
  DEVICE u32 pack(float low, float high) { return cvt_f16x2(low, high); }
  DEVICE void unpack(u32 word, float* v) { unpack_f16(word, v); }
};
struct Bf16 {
  static constexpr int MANTISSA = 7, BIAS = 127;
  DEVICE u32 fma(u32 a, u32 b, u32 c) { return fma_bf16x2(a, b, c); }
  DEVICE u32 pack(float low, float high) { return cvt_bf16x2(low, high); }
  DEVICE void unpack(u32 word, float* v) { unpack_bf16(word, v); }
};
constexpr u32 MINUS_ZEROS = 0x80008000;
template <class T> DEVICE u32 power_of_two(int exponent) { return T::BIAS + exponent << T::MANTISSA; }
template <class T> DEVICE u32 product(u32 a, u32 b) { return T::fma(a, b, MINUS_ZEROS); }
template <class T, int SHIFT> DEVICE u32 raised(u32 pair) { return product<T>(pair, power_of_two<T>(SHIFT) * 0x10001); }

// The selected halves of the entries that two codes name. Each lane holds one, and a shuffle ignores the higher bits.
template <int BITS> DEVICE u32 looked_up(u32 entry, const u32* words, int first, int second, u32 selector) {
  return prmt(shuffle(entry, bits_from<BITS>(words, first)), shuffle(entry, bits_from<BITS>(words, second)), selector);
}

// The factors that a bit chooses between. Usually the first is the constant 1, and the bit is only a product's predicate.
template <class T> struct Switch {
  bool is_one;
  u32 off, on;
  DEVICE Switch of(float off, float on) { return {off == 1, T::pack(off, off), kept(T::pack(on, on))}; }
  MEMBER u32 times(u32 pair, const u32* words, int place) const {
    const bool is_on = words[place / 32] & 1u << place % 32;
    return !is_one ? product<T>(pair, is_on ? on : off) : is_on ? product<T>(pair, on) : pair;
  }
};

// Codes less a zero point, over 2^(MANTISSA - 1): read as subnormals, they can be raised no further in one step.
template <class T> DEVICE u32 offset_of(float zero) { return T::pack(zero / -(1 << (T::MANTISSA - 1)), zero / -(1 << (T::MANTISSA - 1))); }
template <class T> DEVICE u32 integers_as(Pair codes, u32 offset) {
  return T::fma(codes.word, power_of_two<T>(T::BIAS - codes.low) | power_of_two<T>(T::BIAS - codes.high) << 16, offset);
}
template <class T, int EXP, int MAN> DEVICE u32 floats_as(Pair codes) { return widen_floats<EXP, MAN, 16, T::MANTISSA>(codes.word, codes.low, codes.unmasked); }

// A factor is a word for values that are too small by 2^SHIFT. Its upper half is their scale times that power. Where
// that does not fit, the factor is unusual, and holds the scale in a way that takes longer to use.
//
// These are for any scale of few digits. With a REST, the lower half has what bf16 had no room for, and its product
// is exact, so that the result is rounded once. An unusual one is the scale as a float32 whose last bit is set.
template <class T, int SHIFT, bool REST, bool ALWAYS_FITS> struct Factors {
  DEVICE u32 of(float scale) {
    const float raised = scale * as_float(127 + SHIFT << 23), top = as_float(as_bits(raised) & 0xffff0000);
    u32 word = REST ? prmt(as_bits(top == raised ? 0.0f : raised - top), as_bits(raised), 0x7632) : as_bits(raised);
    bool fits = ALWAYS_FITS || magnitude(raised) < INFINITE;
    if (T::MANTISSA == 10) {
      float back[2];
      word = T::pack(0, raised), T::unpack(word, back), fits = fits && back[1] == raised;
    }
    return fits ? word : as_bits(scale) | 1;
  }
  DEVICE bool is_unusual(u32 factor) { return factor & 1; }
  DEVICE u32 merged(u32 a, u32 b) { return a | b; }  // unusual if either is
  DEVICE u32 times(u32 pair, u32 factor) {
    return T::fma(pair, twice<1>(factor), REST ? product<T>(pair, twice<0>(factor)) : MINUS_ZEROS);
  }
  DEVICE u32 times_any(u32 pair, u32 factor) {
    float v[2];
    T::unpack(raised<T, SHIFT>(pair), v);
    return is_unusual(factor) ? T::pack(v[0] * as_float(factor - 1), v[1] * as_float(factor - 1)) : times(pair, factor);
  }
};

// These are for the codes of e8m0 scales, in bf16. The exponent of an unusual one runs on into the sign.
template <int SHIFT> struct Exponents {
  DEVICE u32 of(u32 code) { return code * 0x800000 + (SHIFT << 23); }
  DEVICE bool is_unusual(u32 factor) { return factor >= 0x7f800000; }
  DEVICE u32 merged(u32 a, u32 b) { return a > b ? a : b; }
  DEVICE u32 times(u32 pair, u32 factor) { return product<Bf16>(pair, twice<1>(factor)); }
  DEVICE u32 times_any(u32 pair, u32 factor) {
    const u32 rest = factor == of(255) ? 0x7fc00000 : factor - (SHIFT << 23);
    return is_unusual(factor) ? times(times(pair, 127 + SHIFT << 23), rest) : times(pair, factor);
  }
};
#endif

}  // namespace Gemm
