// Models of the instructions that are more than a line, after the vendors' manuals.
#include <math.h>
#include <simulator.h>

namespace Simulator {

constexpr u32 NONE = ~0u;

// `largest`, `infinity` and `nan` are codes without their sign. A type with no -0 has its NaN there.
static const struct Format {
  int bits, mantissa, bias;
  u32 largest, infinity, nan;
  u32 sign() const { return 1u << (bits - 1); }
  bool has_negative_zero() const { return nan != sign(); }
} FORMATS[] = {
    {16, 10, 15, 0x7bff, 0x7c00, 0x7e00},  // F16
    {16, 7, 127, 0x7f7f, 0x7f80, 0x7fc0},  // BF16
    {8, 3, 7, 0x7e, NONE, 0x7f},           // E4M3
    {8, 2, 15, 0x7b, 0x7c, 0x7e},          // E5M2
    {8, 3, 8, 0x7f, NONE, 0x80},           // E4M3_FNUZ
    {8, 2, 16, 0x7f, NONE, 0x80},          // E5M2_FNUZ
    {6, 2, 3, 0x1f, NONE, NONE},           // E3M2
    {6, 3, 1, 0x1f, NONE, NONE},           // E2M3
    {4, 1, 1, 0x7, NONE, NONE},            // E2M1
};

static double power_of_two(int exponent) { return __builtin_bit_cast(double, u64(exponent + 1023) << 52); }

// The nearest even code to a magnitude, were the exponent unbounded.
static u32 round_magnitude(const Format& format, float v) {
  const int own = (__builtin_bit_cast(u32, v) >> 23) - 127, least = 1 - format.bias;
  const int exponent = own > least ? own : least;
  return ((exponent - least) << format.mantissa) + u32(rint(v * power_of_two(format.mantissa - exponent)));
}

// NVIDIA gives one positive code for every NaN, a number where the type has no other, and saturates
// below 16 bits. AMD keeps a NaN's sign, and saturates only a type that has neither Inf nor NaN.
static u32 narrow_one(Vendor vendor, const Format& format, float v) {
  const u32 sign = signbit(v) ? format.sign() : 0;
  if (v != v) return vendor == NVIDIA ? format.sign() - 1 : sign | (format.nan == NONE ? format.largest : format.nan);
  const u32 code = isinf(v) ? NONE : round_magnitude(format, fabsf(v));
  if (code <= format.largest) return code || format.has_negative_zero() ? sign | code : 0;
  if (vendor == NVIDIA ? format.bits < 16 : format.nan == NONE) return sign | format.largest;
  return sign | (format.infinity == NONE ? format.nan : format.infinity);
}

u32 narrow(Vendor vendor, Type type, int stride, float low, float high) {
  return narrow_one(vendor, FORMATS[type], low) | narrow_one(vendor, FORMATS[type], high) << stride;
}

float widen(Type type, u32 code) {
  const Format& format = FORMATS[type];
  const u32 rest = code & (format.sign() - 1), exponent = rest >> format.mantissa;
  const u32 steps = exponent ? rest - ((exponent - 1) << format.mantissa) : rest;
  float v = steps * power_of_two(int(exponent ? exponent : 1) - format.bias - format.mantissa);
  if (rest > format.largest) v = rest == format.infinity ? INFINITY : NAN;
  if (!(code & format.sign())) return v;
  return rest || format.has_negative_zero() ? -v : -NAN;
}

float extreme(bool greatest, float a, float b) {
  if (a != a || b != b) return a != a ? b : a;
  const bool a_is_less = a < b || (a == b && signbit(a));
  return a_is_less == greatest ? b : a;
}

// Rounded to odd, so that a second rounding to 16 bits is as if it were the only one.
static float fused_halves(Type type, u32 a, u32 b, u32 c) {
  const long double exact = (long double)widen(type, a) * widen(type, b) + widen(type, c);
  const float nearest = exact;
  const bool is_done = nearest == exact || nearest != nearest || __builtin_bit_cast(u32, nearest) & 1;
  return is_done ? nearest : nextafterf(nearest, exact > nearest ? INFINITY : -INFINITY);
}

static u32 fused_pairs(Type type, u32 a, u32 b, u32 c) {
  return narrow(NVIDIA, type, 16, fused_halves(type, a, b, c), fused_halves(type, a >> 16, b >> 16, c >> 16));
}

u32 fma_bf16x2(u32 a, u32 b, u32 c) { return fused_pairs(BF16, a, b, c); }
u32 fma_f16x2(u32 a, u32 b, u32 c) { return fused_pairs(F16, a, b, c); }

u32 fma_abs_sat_f16x2(u32 a, u32 b, u32 c) {
  const u32 pair = fma_f16x2(a & 0x7fff7fff, b, c);
  const auto saturated = [](float v) { return v > 1 ? 1 : v > 0 ? v : 0; };
  return narrow(NVIDIA, F16, 16, saturated(widen(F16, pair)), saturated(widen(F16, pair >> 16)));
}

i32 nearest_int(float v) { return v != v ? 0 : i32(fmin(fmax(rint(double(v)), -0x1p31), 0x1p31 - 1)); }

// A digit of 8 or more takes the byte's sign, eight times over.
u32 prmt(u32 low, u32 high, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; i++) {
    const u32 digit = selector >> 4 * i, byte = (u64(high) << 32 | low) >> 8 * (digit & 7) & 0xff;
    word |= (digit & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return word;
}

u32 dpp_source(int control, u32 lane) {
  const u32 row = lane & ~15u, amount = control & 15;
  if (control < 0x100) return (lane & ~3u) | (control >> 2 * (lane % 4) & 3);  // quad_perm
  if (control > 0x120 && control < 0x130) return row | ((lane - amount) & 15);  // row_ror
  if (control == 0x140) return row | (15 - lane % 16);                          // row_mirror
  if (control == 0x141) return (lane & ~7u) | (7 - lane % 8);                   // row_half_mirror
  if (control >= 0x160 && control < 0x170) return lane ^ amount;                // row_xmask
  fault("DPP control %#x is not modelled", control);
  return lane;
}

}  // namespace Simulator
