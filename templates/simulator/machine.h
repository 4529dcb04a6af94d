// What a simulated kernel can ask of the simulator. No system header, since every kernel includes this.
#pragma once

#include <integers.h>

// The capital keeps it apart from the names of a spec, which never start with one.
namespace Simulator {

// scheduler.cpp
extern u32 thread, workgroup[3], workgroups;
void barrier();
// Every lane of the wave offers a value, and takes the one that lane `source` offered.
u32 exchange(u32 value, u32 source);
void sync_warp();
u32 count_lanes(bool holds);

// memory.cpp
// The shared memory that a launch asks for. As on NVIDIA, its addresses do not begin at 0.
constexpr u32 SHARED_START = 1024;
extern u8 shared[];
void check_access(const void* address, u64 bytes, u64 alignment);

// instructions.cpp
enum Type { F16, BF16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E3M2, E2M3, E2M1, S8 };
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
u32 dpp_source(int control, u32 lane);

// matrices.cpp
struct Types { Type weights, activations; };
void mma(Types types, void* sums, const u32* a, const u32* b);
void mfma(Types types, void* sums, const u32* a, const u32* b);
void wmma_of_rdna3(Types types, void* sums, const u32* a, const u32* b);
void wgmma(Types types, u32 tokens, void* sums, const u32* a, u64 descriptor, bool keeps);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(u32 pending);

// pipeline.cpp
struct TensorMap { const u8* start; u64 row_bytes, rows, box_bytes, box_rows; };
void init_barrier(u32 barrier, u32 count);
void arrive(u32 barrier);
void arrive_expecting(u32 barrier, u32 bytes);
void wait(u32 barrier, u32 parity);
bool has_ended(u32 barrier, u32 parity);
void start_copy(u8* to, const u8* from, u32 bytes, bool wanted);
void hold_for_copies(u32 barrier);
void copy_run(u32 to, const u8* from, u32 bytes, u32 barrier);
void copy_box(u32 to, const TensorMap& map, u32 byte, u32 row, u32 barrier);
void load_matrices(u32* words, u32 row, u32 count);

// Where a kernel's library lies in memory. Its only variables are the SHARED arrays.
struct Image { char *start, *shared, *end; };

}  // namespace Simulator
