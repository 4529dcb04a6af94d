// Quotients from reciprocals. qdsl/codegen/tiled/division.py says where each is as good as a true division.
#pragma once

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

// A reciprocal in two parts of one sign. `b` is 0, not finite, or from 2^-120 to 2^100. The product of either part with
// anything has the right sign, and is 0, infinite or NaN where the quotient is. The roundings err by 7.5 * 2^-45 at
// most. The sum is made 5 * 2^-45 too large, because the reciprocal of all ones lies only 2^-48 above a tie.
DEVICE float reciprocal_high(float b) { return rough_reciprocal(b) * (1.0f - 0x1p-21f); }

DEVICE float reciprocal_low(float b) {
  const float high = reciprocal_high(b), shortfall = fused(-b, high, 1.0f);
  return high * max_number(fused(shortfall, shortfall, shortfall) + 0x5p-45f, 0x1p-25f);
}

DEVICE float reciprocal_sum(float b) { return reciprocal_high(b) + reciprocal_low(b); }

DEVICE float split_quotient(float a, float high, float low) { return fused(a, high, a * low); }

// The factor that brings any divisor into that range. A dividend times it overflows only if the quotient does, and
// loses bits only if that is below 2^-62.
DEVICE float rescaling(float b) { return magnitude(b) < 0x1p-32f ? 0x1p32f : 0x1p-32f; }
DEVICE float rescaled(float b) { return b * rescaling(b); }
