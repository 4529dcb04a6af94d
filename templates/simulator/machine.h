// What a simulated kernel can ask of the simulator. No system header, since every kernel includes this.
#pragma once

#include <integers.h>

// The capital keeps it apart from the names of a spec, which never start with one.
namespace Simulator {

// scheduler.cpp
extern u32 thread, workgroup[3];
void barrier();
// Every lane of the wave offers a value, and takes the one that lane `source` offered.
u32 exchange(u32 value, u32 source);

// memory.cpp
void check_access(const void* address, u64 bytes, u64 alignment);

// instructions.cpp
enum Type { F16, BF16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E3M2, E2M3, E2M1 };
enum Vendor { NVIDIA, AMD };
// Two values to two codes, `stride` bits apart, as that vendor's instruction rounds them; and one back.
u32 narrow(Vendor vendor, Type type, int stride, float low, float high);
float widen(Type type, u32 code);
float extreme(bool greatest, float a, float b);
i32 nearest_int(float v);
u32 prmt(u32 low, u32 high, u32 selector);
u32 fma_bf16x2(u32 a, u32 b, u32 c);
u32 fma_f16x2(u32 a, u32 b, u32 c);
u32 fma_abs_sat_f16x2(u32 a, u32 b, u32 c);
u32 min_f16x2(u32 a, u32 b);
u32 dpp_source(int control, u32 lane);

// matrices.cpp
void mma_16x8x16(Type type, float* sums, const u32* a, const u32* b);
void mfma_16x16x16(Type type, u32 lanes, float* sums, const u32* a, const u32* b);

// Where a kernel's library lies in memory. Its only variables are the SHARED arrays.
struct Image { char *start, *shared, *end; };

}  // namespace Simulator
