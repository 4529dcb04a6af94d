// The words that ptx.h and amdgcn.h have in common, for the host.
#pragma once

#include <machine.h>

#define DEVICE static inline
#define KERNEL(...) extern "C"
#define SHARED static
#define CONSTANT static const
#define UNROLL
#define NO_UNROLL
#define CHECK_ACCESS(address, bytes, alignment) Simulator::check_access(address, bytes, alignment)

// The linker defines these three.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];
extern "C" const Simulator::Image SIMULATOR_IMAGE = {__ehdr_start, __bss_start, _end};

using Simulator::barrier, Simulator::count_lanes, Simulator::nearest_int, Simulator::prmt;

DEVICE u32 thread_index() { return Simulator::thread; }
DEVICE u32 workgroup_x() { return Simulator::workgroup[0]; }
DEVICE u32 workgroup_y() { return Simulator::workgroup[1]; }
DEVICE u32 workgroup_z() { return Simulator::workgroup[2]; }

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float v) { return __builtin_bit_cast(u32, v); }
DEVICE double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE int leading_zeros(u32 v) { return v ? __builtin_clz(v) : 32; }
DEVICE u32 funnel_left(u32 high, u32 low, int count) { return (u64(high) << 32 | low) << (count & 31) >> 32; }

DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float magnitude(float v) { return __builtin_fabsf(v); }
DEVICE float square_root(float v) { return __builtin_sqrtf(v); }
DEVICE float round_even(float v) { return __builtin_rintf(v); }
DEVICE float round_down(float v) { return __builtin_floorf(v); }
DEVICE float round_up(float v) { return __builtin_ceilf(v); }
DEVICE float round_zero(float v) { return __builtin_truncf(v); }
DEVICE i32 truncated_int(float v) { return nearest_int(round_zero(v)); }

// Always a unit off, above or below, so that no kernel comes to rely on more than the manuals promise.
DEVICE float rough_reciprocal(float v) {
  const float r = 1 / v;
  return __builtin_isnormal(r) ? as_float(as_bits(r) + (__builtin_parity(as_bits(v)) ? 1 : -1)) : r;
}

DEVICE float saturate(float v) { return v > 1 ? 1 : v > 0 ? v : 0; }
DEVICE float max_number(float a, float b) { return Simulator::extreme(true, a, b); }
DEVICE float min_number(float a, float b) { return Simulator::extreme(false, a, b); }
DEVICE float cvt_f32_f16(u16 code) { return Simulator::widen(Simulator::F16, code); }
