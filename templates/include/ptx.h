// NVIDIA's instructions, one to a function. The simulator replaces this file with models of them.
#pragma once

#define DEVICE static __device__ __forceinline__
// Takes the threads of a thread block, and optionally how many blocks must fit a multiprocessor.
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__)
#define SHARED __shared__
#define CONSTANT static __device__ const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define CHECK_ACCESS(address, bytes, alignment)

#ifdef __CUDA_ARCH__
#define ARCH (__CUDA_ARCH__ / 10)
#else
// nvcc's pass for the host has no architecture. It parses the kernels and compiles none, so it is shown everything.
#define ARCH 1000
#endif

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 workgroup_x() { return blockIdx.x; }
DEVICE u32 workgroup_y() { return blockIdx.y; }
DEVICE u32 workgroup_z() { return blockIdx.z; }
DEVICE void barrier() { __syncthreads(); }
DEVICE u32 shfl_bfly(u32 v, int mask) { return __shfl_xor_sync(~0u, v, mask); }
DEVICE u32 shuffle(u32 v, u32 lane) { return __shfl_sync(~0u, v, lane); }
DEVICE u32 count_lanes(bool holds) { return __popc(__ballot_sync(~0u, holds)); }

// A kernel may be launched before the one ahead of it in the stream has ended. This waits until that one's stores can be
// seen, and only then lets the next kernel be launched, so no kernel ever runs beside any but its neighbours.
#if ARCH >= 90
DEVICE void take_turn_in_stream() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// To save registers, the assembler may put a load after the first use of another, and the thread then waits for memory
// twice. It moves nothing across this instruction, which does nothing the second time.
DEVICE void keep_loads_together() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
// No load sinks below this one, but the addresses of later loads may rise above it.
DEVICE void keep_loads_early() { __syncwarp(); }
#endif

DEVICE void prefetch(const u8* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float v) { return __float_as_uint(v); }
DEVICE double as_double(u64 bits) { return __longlong_as_double(bits); }
DEVICE int leading_zeros(u32 v) { return __clz(v); }
DEVICE u32 funnel_left(u32 high, u32 low, int count) { return __funnelshift_l(low, high, count); }

// A digit of 8 or more repeats its byte's sign. __byte_perm would spend an instruction on ruling that out.
DEVICE u32 prmt(u32 low, u32 high, u32 selector) { asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector)); return low; }

// The compiler merges this into the conversion that makes the low half.
DEVICE u32 join_halves(u16 low, u16 high) { u32 r; asm("mov.b32 %0, {%1, %2};" : "=r"(r) : "h"(low), "h"(high)); return r; }

// One instruction, where the compiler would spend two on the two constants.
DEVICE u32 and_xor(u32 v, u32 mask, u32 bits) { asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(v) : "r"(mask), "r"(bits)); return v; }

DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float magnitude(float v) { return fabsf(v); }
DEVICE float square_root(float v) { return __fsqrt_rn(v); }
DEVICE float round_even(float v) { return rintf(v); }
DEVICE float round_down(float v) { return floorf(v); }
DEVICE float round_up(float v) { return ceilf(v); }
DEVICE float round_zero(float v) { return truncf(v); }

// Within a unit in the last place, unless it or `v` is subnormal.
DEVICE float rough_reciprocal(float v) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v)); return v; }
// Into [0, 1]; NaN gives +0.
DEVICE float saturate(float v) { return __saturatef(v); }
// To the nearest even integer, saturating; NaN gives 0.
DEVICE i32 nearest_int(float v) { return __float2int_rn(v); }
// The same toward zero.
DEVICE i32 truncated_int(float v) { return __float2int_rz(v); }

// In all four -0 < +0. The first two pass over a NaN, and the others return it. Of two constant zeros, a compiler may
// fold the first two to their first argument.
DEVICE float max_number(float a, float b) { return fmaxf(a, b); }
DEVICE float min_number(float a, float b) { return fminf(a, b); }
DEVICE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// Two values at a time. The third gives abs(a) * b + c, saturated as above.
DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) { asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a; }
DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) { asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a; }
DEVICE u32 fma_abs_sat_f16x2(u32 a, u32 b, u32 c) {
  asm("{.reg .b32 t; abs.f16x2 t, %0; fma.rn.sat.f16x2 %0, t, %1, %2;}" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The greater or the lesser of each half, or NaN. Of the third only the magnitudes count.
#define EXTREME(name, text) DEVICE u32 name(u32 a, u32 b) { asm(text " %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
EXTREME(max_nan_f16x2, "max.NaN.f16x2")
EXTREME(max_nan_bf16x2, "max.NaN.bf16x2")
EXTREME(min_nan_f16x2, "min.NaN.f16x2")
EXTREME(min_nan_bf16x2, "min.NaN.bf16x2")
#if ARCH >= 86
EXTREME(max_abs_f16x2, "max.NaN.xorsign.abs.f16x2")
EXTREME(max_abs_bf16x2, "max.NaN.xorsign.abs.bf16x2")
#endif

// Shifts a word up, and fills the gap with two integers that saturate at BITS of 8, 4 or 2.
template <int BITS, bool SIGNED> DEVICE u32 cvt_pack(i32 low, i32 high, u32 word) {
#define AS(type) asm("cvt.pack.sat." type ".s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(low), "r"(high))
  if constexpr (BITS == 8) { if constexpr (SIGNED) AS("s8"); else AS("u8"); }
  if constexpr (BITS == 4) { if constexpr (SIGNED) AS("s4"); else AS("u4"); }
  if constexpr (BITS == 2) { if constexpr (SIGNED) AS("s2"); else AS("u2"); }
#undef AS
  return word;
}

// Adds the products of the two halves of `weights` with the low two bytes, or the high two.
DEVICE u32 dot_low_bytes(u32 weights, u32 bytes, u32 sum) { asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes)); return sum; }
DEVICE u32 dot_high_bytes(u32 weights, u32 bytes, u32 sum) { asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes)); return sum; }

// Two values to two codes, the first in the low bits. Six-bit codes take a byte each.
#define NARROW(name, result, constraint, text) \
  DEVICE u32 name(float low, float high) { result r; asm(text : constraint(r) : "f"(low), "f"(high)); return r; }
// Two codes to two f16.
#define WIDEN(name, text) \
  DEVICE u32 name(u16 codes) { u32 r; asm(text : "=r"(r) : "h"(codes)); return r; }

NARROW(cvt_f16x2, u32, "=r", "cvt.rn.f16x2.f32 %0, %2, %1;")
NARROW(cvt_rz_f16x2, u32, "=r", "cvt.rz.f16x2.f32 %0, %2, %1;")
NARROW(cvt_bf16x2, u32, "=r", "cvt.rn.bf16x2.f32 %0, %2, %1;")
DEVICE float cvt_f32_f16(u16 code) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(code)); return r; }

#if ARCH >= 89
NARROW(cvt_e4m3x2, u16, "=h", "cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;")
NARROW(cvt_e5m2x2, u16, "=h", "cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;")
WIDEN(cvt_f16x2_e4m3x2, "cvt.rn.f16x2.e4m3x2 %0, %1;")
WIDEN(cvt_f16x2_e5m2x2, "cvt.rn.f16x2.e5m2x2 %0, %1;")
#endif

// Only a target with a suffix, such as sm_100a, has these. CUDA 12.8 lacks the first of the macros.
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
NARROW(cvt_e3m2x2, u16, "=h", "cvt.rn.satfinite.e3m2x2.f32 %0, %2, %1;")
NARROW(cvt_e2m3x2, u16, "=h", "cvt.rn.satfinite.e2m3x2.f32 %0, %2, %1;")
NARROW(cvt_e2m1x2, u16, "=h", "{.reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %2, %1; cvt.u16.u8 %0, t;}")
WIDEN(cvt_f16x2_e3m2x2, "cvt.rn.f16x2.e3m2x2 %0, %1;")
WIDEN(cvt_f16x2_e2m3x2, "cvt.rn.f16x2.e2m3x2 %0, %1;")
WIDEN(cvt_f16x2_e2m1x2, "{.reg .b8 t; cvt.u8.u16 t, %1; cvt.rn.f16x2.e2m1x2 %0, t;}")
#elif ARCH >= 100
// `nvcc -arch=sm_100a` also compiles for plain sm_100, so that later GPUs can run the result.
#include <minifloats.h>
#define IN_SOFTWARE(exp, man, stride)                                                    \
  DEVICE u32 cvt_e##exp##m##man##x2(float low, float high) {                             \
    return minifloat_code<exp, man>(low) | minifloat_code<exp, man>(high) << stride;     \
  }                                                                                      \
  DEVICE u32 cvt_f16x2_e##exp##m##man##x2(u16 codes) { return minifloats_to_f16x2<exp, man, stride>(codes); }

IN_SOFTWARE(3, 2, 8)
IN_SOFTWARE(2, 3, 8)
IN_SOFTWARE(2, 1, 4)
#endif
