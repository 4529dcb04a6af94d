// The words that gemm_ptx.h and gemm_amdgcn.h have in common, for the host.
#pragma once

#define MEMBER
#define PASTED_(a, b) a##b
#define PASTED(a, b) PASTED_(a, b)

namespace Gemm {

using Simulator::TensorMap, Simulator::sync_warp;
using Simulator::init_barrier, Simulator::arrive, Simulator::wait, Simulator::has_ended;

constexpr u8* shared = Simulator::shared;
DEVICE u32 address_of(const void* in_shared) { return static_cast<const u8*>(in_shared) - shared + Simulator::SHARED_START; }
DEVICE u8* pointer_to(u32 address) { return shared + (address - Simulator::SHARED_START); }

DEVICE u32 block_count() { return Simulator::workgroups; }
DEVICE bool in_any_lane(bool holds) { return count_lanes(holds); }

DEVICE u32 distance_u8x4(u32 a, u32 b) {
  u32 word = 0;
  for (int shift = 0; shift < 32; shift += 8) word |= __builtin_abs(int(a >> shift & 255) - int(b >> shift & 255)) << shift;
  return word;
}

DEVICE void publish(float* to, const float* v) { store<16, 16>(reinterpret_cast<u8*>(to), reinterpret_cast<const u32*>(v)); }
DEVICE void collect(float* v, const float* from) { CHECK_ACCESS(from, 16, 16), __builtin_memcpy(v, from, 16); }
DEVICE u64 read_counter(const u64* counter) { return CHECK_ACCESS(counter, 8, 8), *counter; }
DEVICE void replace_counter(u64* counter, u64 old, u64 value) { *counter = read_counter(counter) == old ? value : *counter; }
DEVICE u64 count_up(u64* counter) { return CHECK_ACCESS(counter, 8, 8), (*counter)++; }

constexpr Simulator::Type TYPE_f16 = Simulator::F16, TYPE_bf16 = Simulator::BF16, TYPE_s8 = Simulator::S8;
constexpr Simulator::Type TYPE_e4m3 = Simulator::E4M3, TYPE_e4m3fnuz = Simulator::E4M3_FNUZ;
constexpr Simulator::Type TYPE_e5m2 = Simulator::E5M2, TYPE_e5m2fnuz = Simulator::E5M2_FNUZ;
constexpr Simulator::Types TYPES = {PASTED(TYPE_, W_TYPE), PASTED(TYPE_, X_TYPE)};

}  // namespace Gemm
