// Models of NVIDIA's instructions, in place of include/ptx.h.
#pragma once

#include <portable.h>

#define ARCH (__CUDA_ARCH__ / 10)

DEVICE u32 shfl_bfly(u32 v, int mask) { return Simulator::exchange(v, (thread_index() ^ mask) % 32); }
DEVICE u32 shuffle(u32 v, u32 lane) { return Simulator::exchange(v, lane % 32); }

DEVICE u32 and_xor(u32 v, u32 mask, u32 bits) { return (v & mask) ^ bits; }

using Simulator::fma_bf16x2, Simulator::fma_f16x2, Simulator::fma_abs_sat_f16x2, Simulator::min_f16x2;

DEVICE float maximum(float a, float b) { return a != a || b != b ? as_float(0x7fffffff) : max_number(a, b); }
DEVICE float minimum(float a, float b) { return a != a || b != b ? as_float(0x7fffffff) : min_number(a, b); }

#define NARROW(name, type, stride) \
  DEVICE u32 name(float low, float high) { return Simulator::narrow(Simulator::NVIDIA, Simulator::type, stride, low, high); }
#define WIDEN(name, type, stride) \
  DEVICE u32 name(u16 codes) { return cvt_f16x2(widen(Simulator::type, codes), widen(Simulator::type, codes >> stride)); }

NARROW(cvt_f16x2, F16, 16)
NARROW(cvt_bf16x2, BF16, 16)

#if ARCH >= 89
NARROW(cvt_e4m3x2, E4M3, 8)
NARROW(cvt_e5m2x2, E5M2, 8)
WIDEN(cvt_f16x2_e4m3x2, E4M3, 8)
WIDEN(cvt_f16x2_e5m2x2, E5M2, 8)
#endif

#if ARCH >= 100
NARROW(cvt_e3m2x2, E3M2, 8)
NARROW(cvt_e2m3x2, E2M3, 8)
NARROW(cvt_e2m1x2, E2M1, 4)
WIDEN(cvt_f16x2_e3m2x2, E3M2, 8)
WIDEN(cvt_f16x2_e2m3x2, E2M3, 8)
WIDEN(cvt_f16x2_e2m1x2, E2M1, 4)
#endif
