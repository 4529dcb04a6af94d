// What a kernel needs of an AMD target.
//
// pack_T rounds as many values as fit a word to nearest even, with the language's saturation and NaN
// code; unpack_T is its inverse.
#pragma once

#include <integers.h>
#include <amdgcn.h>

// DPP moves data within a row of 16 lanes, as part of the instruction that uses it.
template <int MASK> constexpr int DPP_QUAD_XOR = MASK | (1 ^ MASK) << 2 | (2 ^ MASK) << 4 | (3 ^ MASK) << 6;
constexpr int DPP_ROW_ROR = 0x120, DPP_ROW_HALF_MIRROR = 0x141, DPP_ROW_XMASK = 0x160;

#if WAVE_LANES == 32
template <int MASK> DEVICE u32 xor_within_row(u32 v) { return mov_dpp<DPP_ROW_XMASK + MASK>(v); }
template <int MASK> DEVICE u32 xor_across_rows(u32 v) { return permlanex16(v, 0x76543210, 0xfedcba98); }
#else
template <int MASK> DEVICE u32 xor_within_row(u32 v) {
  if constexpr (MASK == 8) return mov_dpp<DPP_ROW_ROR + 8>(v);
  else if constexpr (MASK == 4) return mov_dpp<DPP_QUAD_XOR<3>>(mov_dpp<DPP_ROW_HALF_MIRROR>(v));  // 3 ^ 7
  else return mov_dpp<DPP_QUAD_XOR<MASK>>(v);
}

template <int MASK> DEVICE u32 xor_across_rows(u32 v) {
#ifdef __gfx950__
  u32 a = v, b = v;
  if constexpr (MASK == 16) permlane16_swap(a, b);
  else permlane32_swap(a, b);
  return a ^ b ^ v;  // one of the two is still v
#else
  if constexpr (MASK == 16) return ds_swizzle<MASK << 10 | 0x1f>(v);
  else return ds_bpermute((thread_index() % WAVE_LANES ^ MASK) * 4, v);
#endif
}
#endif

template <int MASK> DEVICE u32 shuffle_xor(u32 v) {
  static_assert(0 < MASK && MASK < WAVE_LANES && (MASK & (MASK - 1)) == 0, "the mask is one bit of a lane's index");
  if constexpr (MASK < 16) return xor_within_row<MASK>(v);
  else return xor_across_rows<MASK>(v);
}

DEVICE u32 shuffle(u32 v, u32 lane) { return ds_bpermute(lane * 4, v); }

DEVICE u32 and_xor(u32 v, u32 mask, u32 bits) { return (v & mask) ^ bits; }

// Puts CODE wherever the value was NaN, since the instructions keep its sign or do not say what they give.
// One comparison clears two values, and the branch is hardly ever taken.
template <int BITS, u32 CODE> DEVICE u32 mend_nans(u32 word, const float* v) {
  bool any = false;
  UNROLL for (int i = 0; i < 32 / BITS; i += 2) any = any || __builtin_isunordered(v[i], v[i + 1]);
  if (__builtin_expect(any, false)) {
    UNROLL for (int i = 0; i < 32 / BITS; i++)
      if (v[i] != v[i]) word = (word & ~(((1u << BITS) - 1) << BITS * i)) | CODE << BITS * i;
  }
  return word;
}

DEVICE void put(Floats pair, float* v) { v[0] = pair.low, v[1] = pair.high; }

DEVICE u32 pack_f16(const float* v) { return mend_nans<16, 0x7fff>(cvt_pk_f16_f32(v[0], v[1]), v); }
DEVICE void unpack_f16(u32 word, float* v) { v[0] = cvt_f32_f16(word), v[1] = cvt_f32_f16(word >> 16); }
DEVICE void unpack_bf16(u32 word, float* v) { v[0] = as_float(word << 16), v[1] = as_float(word & 0xffff0000); }

// The 8-bit conversions overflow to NaN or Inf, so the values are clamped first.
#define EIGHT_BITS(type, instruction, largest, nan_code)                                  \
  DEVICE u32 pack_##type(const float* v) {                                                \
    float c[4];                                                                           \
    UNROLL for (int i = 0; i < 4; i++) c[i] = med3(v[i], -largest, largest);              \
    const u32 low = cvt_pk_##instruction##_f32<0>(0, c[0], c[1]);                         \
    return mend_nans<8, nan_code>(cvt_pk_##instruction##_f32<1>(low, c[2], c[3]), v);     \
  }                                                                                       \
  DEVICE void unpack_##type(u32 word, float* v) {                                         \
    put(cvt_pk_f32_##instruction<0>(word), v);                                            \
    put(cvt_pk_f32_##instruction<1>(word), v + 2);                                        \
  }

#if defined(__gfx942__)
EIGHT_BITS(e4m3fnuz, fp8, 240.0f, 0x80)
EIGHT_BITS(e5m2fnuz, bf8, 57344.0f, 0x80)
#elif defined(__gfx950__) || defined(__GFX12__)
EIGHT_BITS(e4m3, fp8, 448.0f, 0x7f)
EIGHT_BITS(e5m2, bf8, 57344.0f, 0x7f)
#endif

#ifdef __gfx950__
DEVICE u32 pack_bf16(const float* v) { return mend_nans<16, 0x7fff>(cvt_pk_bf16_f32(v[0], v[1]), v); }

DEVICE u32 pack_e2m1(const float* v) {
  u32 word = cvt_scalef32_pk_fp4_f32<0>(0, v[0], v[1]);
  word = cvt_scalef32_pk_fp4_f32<1>(word, v[2], v[3]);
  word = cvt_scalef32_pk_fp4_f32<2>(word, v[4], v[5]);
  word = cvt_scalef32_pk_fp4_f32<3>(word, v[6], v[7]);
  return mend_nans<4, 0>(word, v);
}

// LLVM 21 swaps this instruction's byte selectors 1 and 2, so those bytes are shifted down to selector 0.
DEVICE void unpack_e2m1(u32 word, float* v) {
  put(cvt_scalef32_pk_f32_fp4<0>(word), v);
  put(cvt_scalef32_pk_f32_fp4<0>(word >> 8), v + 2);
  put(cvt_scalef32_pk_f32_fp4<0>(word >> 16), v + 4);
  put(cvt_scalef32_pk_f32_fp4<3>(word), v + 6);
}
#endif
