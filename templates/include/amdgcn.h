// AMD's instructions, one to a function. The simulator replaces this file with models of them.
#pragma once

#define DEVICE static inline __attribute__((device, always_inline))
#define KERNEL(threads, ...) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define SHARED __attribute__((shared))
#define CONSTANT static __attribute__((device)) const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define CHECK_ACCESS(address, bytes, alignment)

#ifdef __GFX9__
#define WAVE_LANES 64
#else
#define WAVE_LANES 32
#endif

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 workgroup_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 workgroup_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 workgroup_z() { return __builtin_amdgcn_workgroup_id_z(); }

// The instruction alone orders no memory.
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

template <int CONTROL> DEVICE u32 mov_dpp(u32 v) { return __builtin_amdgcn_update_dpp(0u, v, CONTROL, 0xf, 0xf, true); }
template <int PATTERN> DEVICE u32 ds_swizzle(u32 v) { return __builtin_amdgcn_ds_swizzle(v, PATTERN); }
DEVICE u32 ds_bpermute(u32 address, u32 v) { return __builtin_amdgcn_ds_bpermute(address, v); }

#if WAVE_LANES == 32
DEVICE u32 permlanex16(u32 v, u32 low, u32 high) { return __builtin_amdgcn_permlanex16(v, v, low, high, false, false); }
#endif

#if WAVE_LANES == 64
DEVICE u32 count_lanes(bool holds) { return __builtin_popcountll(__builtin_amdgcn_ballot_w64(holds)); }
#else
DEVICE u32 count_lanes(bool holds) { return __builtin_popcount(__builtin_amdgcn_ballot_w32(holds)); }
#endif

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float v) { return __builtin_bit_cast(u32, v); }
DEVICE double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE int leading_zeros(u32 v) { return v ? __builtin_clz(v) : 32; }

DEVICE u32 funnel_left(u32 high, u32 low, int count) {
  return count & 31 ? __builtin_amdgcn_alignbit(high, low, -count) : high;
}

// The selector has a nibble for each byte, as NVIDIA's has; the instruction wants a byte for each.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  const u32 pairs = (selector & 0x77) | (selector & 0x7700) << 8;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float magnitude(float v) { return __builtin_fabsf(v); }
DEVICE float square_root(float v) { return __builtin_sqrtf(v); }
DEVICE float round_even(float v) { return __builtin_rintf(v); }
DEVICE float round_down(float v) { return __builtin_floorf(v); }
DEVICE float round_up(float v) { return __builtin_ceilf(v); }
DEVICE float round_zero(float v) { return __builtin_truncf(v); }

// Within a unit in the last place, unless it or `v` is subnormal.
DEVICE float rough_reciprocal(float v) { return __builtin_amdgcn_rcpf(v); }
// Toward zero or to the nearest even integer, saturating; NaN gives 0. A cast would be undefined out of range.
DEVICE i32 truncated_int(float v) { i32 r; asm("v_cvt_i32_f32 %0, %1" : "=v"(r) : "v"(v)); return r; }
DEVICE i32 nearest_int(float v) { return truncated_int(round_even(v)); }

// In all four -0 < +0. The first two pass over a NaN, once it is quiet, and the others return one of any sign.
DEVICE float quieted(float v) { return __builtin_canonicalizef(v); }
DEVICE float max_number(float a, float b) { return __builtin_fmaxf(quieted(a), quieted(b)); }
DEVICE float min_number(float a, float b) { return __builtin_fminf(quieted(a), quieted(b)); }
#if __has_builtin(__builtin_elementwise_maximum)
DEVICE float maximum(float a, float b) { return __builtin_elementwise_maximum(a, b); }
DEVICE float minimum(float a, float b) { return __builtin_elementwise_minimum(a, b); }
#else
DEVICE float maximum(float a, float b) { return __builtin_isunordered(a, b) ? a + b : max_number(a, b); }
DEVICE float minimum(float a, float b) { return __builtin_isunordered(a, b) ? a + b : min_number(a, b); }
#endif

// Into [0, 1]; NaN gives +0.
DEVICE float saturate(float v) { return min_number(max_number(v, 0.0f), 1.0f); }
DEVICE float med3(float a, float b, float c) { return __builtin_amdgcn_fmed3f(a, b, c); }

struct Floats { float low, high; };

// Hides where a value came from, or the compiler would merge a product and its conversion into v_fma_mix.
DEVICE float opaque(float v) { asm("" : "+v"(v)); return v; }

// Two values to two codes, the first in the low bits.
template <class Half> DEVICE u32 cvt_pk_halves(float low, float high) {
  typedef float Wide __attribute__((ext_vector_type(2)));
  typedef Half Narrow __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(u32, __builtin_convertvector(Wide{opaque(low), opaque(high)}, Narrow));
}

DEVICE u32 cvt_pk_f16_f32(float low, float high) { return cvt_pk_halves<_Float16>(low, high); }
DEVICE float cvt_f32_f16(u16 code) { return __builtin_bit_cast(_Float16, code); }

// PART is the half of `word`, or for fp4 the byte, that holds the two codes. Narrowing keeps the rest.
#define NARROW(name, ...) \
  template <int PART> DEVICE u32 name(u32 word, float low, float high) { return __builtin_amdgcn_##name(__VA_ARGS__); }
#define WIDEN(name, ...) \
  template <int PART> DEVICE Floats name(u32 word) { auto r = __builtin_amdgcn_##name(__VA_ARGS__); return {r[0], r[1]}; }

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
NARROW(cvt_pk_fp8_f32, low, high, word, PART)
NARROW(cvt_pk_bf8_f32, low, high, word, PART)
WIDEN(cvt_pk_f32_fp8, word, PART)
WIDEN(cvt_pk_f32_bf8, word, PART)
#endif

#ifdef __gfx950__
DEVICE u32 cvt_pk_bf16_f32(float low, float high) { return cvt_pk_halves<__bf16>(low, high); }
NARROW(cvt_scalef32_pk_fp4_f32, word, low, high, 1.0f, PART)
WIDEN(cvt_scalef32_pk_f32_fp4, word, 1.0f, PART)

// The odd runs of 16 or 32 lanes in `a` change places with the even runs in `b`.
DEVICE void permlane16_swap(u32& a, u32& b) {
  const auto r = __builtin_amdgcn_permlane16_swap(a, b, false, false);
  a = r[0], b = r[1];
}

DEVICE void permlane32_swap(u32& a, u32& b) {
  const auto r = __builtin_amdgcn_permlane32_swap(a, b, false, false);
  a = r[0], b = r[1];
}
#endif

#undef NARROW
#undef WIDEN
