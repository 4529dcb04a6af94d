// NVIDIA's instructions for the GEMM, one to a function. The simulator replaces this file with models of them.
#pragma once

#define MEMBER __device__
#define TENSOR_MAP const __grid_constant__ Gemm::TensorMap
#define QUOTED_(word) #word
#define QUOTED(word) QUOTED_(word)

namespace Gemm {

struct alignas(64) TensorMap { u64 opaque[16]; };

extern __shared__ __align__(1024) u8 shared[];
DEVICE u32 address_of(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }
DEVICE u8* pointer_to(u32 address) { return static_cast<u8*>(__cvta_shared_to_generic(address)); }

DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE bool in_any_lane(bool holds) { return __any_sync(~0u, holds); }

DEVICE u32 distance_u8x4(u32 a, u32 b) { asm("vabsdiff4.u32.u32.u32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0)); return a; }
// One half of a word, in both halves. Written so, the choice becomes part of the next instruction.
template <int HALF> DEVICE u32 twice(u32 pair) {
  if (HALF) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
  else asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
  return pair;
}

// Barriers in shared memory. A phase ends when `count` have arrived, and the copies that it is held for have landed.
DEVICE void init_barrier(u32 barrier, u32 count) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(count) : "memory"); }
DEVICE void arrive(u32 barrier) { asm volatile("{.reg .b64 t; mbarrier.arrive.shared.b64 t, [%0];}" :: "r"(barrier) : "memory"); }
// For the end of the phase whose number has this parity.
DEVICE void wait(u32 barrier, u32 parity) {
#if ARCH >= 90
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(barrier), "r"(parity) : "memory");
#else
  asm volatile("{.reg .pred p; AGAIN: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p nanosleep.u32 32; @!p bra AGAIN;}"
               :: "r"(barrier), "r"(parity) : "memory");
#endif
}

DEVICE bool has_ended(u32 barrier, u32 parity) {
  u32 yes;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(yes) : "r"(barrier), "r"(parity) : "memory");
  return yes;
}

// A copy to shared memory that lands later. If it is not `wanted`, zeros land.
template <int BYTES> DEVICE void start_copy(u8* to, const u8* from, bool wanted = true) {
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(address_of(to)), "l"(from), "r"(16 * wanted) : "memory");
  else asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" :: "r"(address_of(to)), "l"(from), "n"(BYTES), "r"(BYTES * wanted) : "memory");
}
// Keeps the barrier's phase open until the copies that this thread has started have landed.
DEVICE void hold_for_copies(u32 barrier) { asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(barrier) : "memory"); }

// Two or four matrices of 8 x 16 bytes, whose rows the lanes point to.
template <int COUNT> DEVICE void load_matrices(u32* w, u32 row) {
  if constexpr (COUNT == 2) asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(row) : "memory");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(row) : "memory");
}

// Between thread blocks. The sums pass through L2, and `count_up` orders them.
DEVICE void publish(float* to, const float* v) {
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(to), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
}
DEVICE void collect(float* v, const float* from) {
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(from) : "memory");
}
DEVICE u64 read_counter(const u64* counter) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
  return value;
}
DEVICE void replace_counter(u64* counter, u64 old, u64 value) {
  asm volatile("{.reg .b64 t; atom.relaxed.gpu.global.cas.b64 t, [%0], %1, %2;}" :: "l"(counter), "l"(old), "l"(value) : "memory");
}
DEVICE u64 count_up(u64* counter) {
  u64 old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(counter) : "memory");
  return old;
}

// Tensor cores. A step is 32 bytes deep.
#if INTEGER_SUMS
#define IN_OUT "+r"
#define SUM_TYPE ".s32"
#define IMMEDIATES ""
#else
#define IN_OUT "+f"
#define SUM_TYPE ".f32"
#if X_BYTES == 1
#define IMMEDIATES ", 1, 1"
#else
#define IMMEDIATES ", 1, 1, 0"
#endif
#endif
#if X_BYTES == 1
#define STEP_SHAPE "k32"
#else
#define STEP_SHAPE "k16"
#endif
#define OPERAND_TYPES SUM_TYPE "." QUOTED(W_TYPE) "." QUOTED(X_TYPE)

// A warp adds the product of 16 rows of weights and 8 tokens to its sums.
template <class Sum> DEVICE void multiply_add(Sum* d, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8" STEP_SHAPE ".row.col" OPERAND_TYPES SUM_TYPE " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : IN_OUT(d[0]), IN_OUT(d[1]), IN_OUT(d[2]), IN_OUT(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if TMA
// `nvcc -arch=sm_90a` also compiles for plain sm_90, which lacks some of these. No GPU runs that code.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define HOPPER(...) asm volatile("trap;")
#endif

// True in one lane of the warp.
DEVICE bool is_elected() {
  u32 yes;
  HOPPER("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(yes));
  return yes;
}

// Copies by the TMA. The barrier's phase stays open until as many bytes have landed as its arrivals expect.
DEVICE void fence_async_proxy() { HOPPER("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  HOPPER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
DEVICE void copy_run(u32 to, const u8* from, u32 bytes, u32 barrier) {
  HOPPER("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
         :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
DEVICE void copy_box(u32 to, const TensorMap& map, u32 byte, u32 row, u32 barrier) {
  HOPPER("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
         :: "r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier) : "memory");
}
DEVICE void prefetch_run(const u8* from, u32 bytes) { HOPPER("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes) : "memory"); }
DEVICE void prefetch_box(const TensorMap& map, u32 byte, u32 row) {
  HOPPER("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" :: "l"(&map), "r"(byte), "r"(row) : "memory");
}
DEVICE void prefetch_map(const TensorMap& map) { HOPPER("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// The kernel may start before the one ahead of it in the stream has ended.
DEVICE void wait_for_earlier_kernels() { HOPPER("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { HOPPER("griddepcontrol.launch_dependents;" ::: "memory"); }

template <int COUNT> DEVICE void raise_registers() { HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> DEVICE void lower_registers() { HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }

// Two warpgroups hand a turn to and fro, by the hardware's barriers 1 and 2.
DEVICE void await_turn(u32 warpgroup) { asm volatile("bar.sync %0, 256;" :: "r"(1 + warpgroup) : "memory"); }
DEVICE void pass_turn(u32 warpgroup) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - warpgroup) : "memory"); }

// Keeps the compiler from moving a register's other uses across this point.
DEVICE void pin(float& v) { asm volatile("" : "+f"(v) :: "memory"); }
DEVICE void pin(i32& v) { asm volatile("" : "+r"(v) :: "memory"); }
// An operand also gets a new name. Steps in place share one with the load of its codes, which an earlier wgmma may run
// across, and then NVRTC 13.5 waits for every wgmma. The move itself is optimized away.
DEVICE void pin(u32& operand) { asm volatile("mov.b32 %0, %1;" : "=r"(operand) : "r"(operand) : "memory"); }
DEVICE void wgmma_fence() { HOPPER("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { HOPPER("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { HOPPER("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// For each number of tokens: the sums as operands, their numbers, and the numbers of the operands that follow.
#define FOUR(i) IN_OUT(d[i]), IN_OUT(d[i + 1]), IN_OUT(d[i + 2]), IN_OUT(d[i + 3])
#define EIGHT(i) FOUR(i), FOUR(i + 4)
#define SIXTEEN(i) EIGHT(i), EIGHT(i + 8)
#define SUMS_8 FOUR(0)
#define SUMS_16 EIGHT(0)
#define SUMS_32 SIXTEEN(0)
#define SUMS_48 SUMS_32, EIGHT(16)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_80 SUMS_64, EIGHT(32)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define SUMS_144 SUMS_128, EIGHT(64)
#define SUMS_176 SUMS_144, SIXTEEN(72)
#define SUMS_192 SUMS_128, SIXTEEN(64), SIXTEEN(80)
#define SUMS_208 SUMS_192, EIGHT(96)
#define SUMS_256 SUMS_192, SIXTEEN(96), SIXTEEN(112)
#define TEN(n) ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define NAMES_8 "%0, %1, %2, %3"
#define TO_10 NAMES_8 ", %4, %5, %6, %7, %8, %9"
#define TO_40 TO_10 TEN(1) TEN(2) TEN(3)
#define TO_90 TO_40 TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 TO_10 ", %10, %11, %12, %13, %14, %15"
#define NAMES_48 TO_10 TEN(1) ", %20, %21, %22, %23"
#define NAMES_64 TO_10 TEN(1) TEN(2) ", %30, %31"
#define NAMES_80 TO_40
#define NAMES_96 TO_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 TO_40 TEN(4) TEN(5) ", %60, %61, %62, %63"
#define NAMES_144 TO_40 TEN(4) TEN(5) TEN(6) ", %70, %71"
#define NAMES_176 TO_40 TEN(4) TEN(5) TEN(6) TEN(7) ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 TO_90 ", %90, %91, %92, %93, %94, %95"
#define NAMES_208 TO_90 TEN(9) ", %100, %101, %102, %103"
#define NAMES_256 TO_90 TEN(9) TEN(10) TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_8 WGMMA(8, 4, 5, 6, 7, 8, 9)
#define WGMMA_16 WGMMA(16, 8, 9, 10, 11, 12, 13)
#define WGMMA_32 WGMMA(32, 16, 17, 18, 19, 20, 21)
#define WGMMA_48 WGMMA(48, 24, 25, 26, 27, 28, 29)
#define WGMMA_64 WGMMA(64, 32, 33, 34, 35, 36, 37)
#define WGMMA_80 WGMMA(80, 40, 41, 42, 43, 44, 45)
#define WGMMA_96 WGMMA(96, 48, 49, 50, 51, 52, 53)
#define WGMMA_128 WGMMA(128, 64, 65, 66, 67, 68, 69)
#define WGMMA_144 WGMMA(144, 72, 73, 74, 75, 76, 77)
#define WGMMA_176 WGMMA(176, 88, 89, 90, 91, 92, 93)
#define WGMMA_192 WGMMA(192, 96, 97, 98, 99, 100, 101)
#define WGMMA_208 WGMMA(208, 104, 105, 106, 107, 108, 109)
#define WGMMA_256 WGMMA(256, 128, 129, 130, 131, 132, 133)
#define WGMMA(n, a0, a1, a2, a3, tile, adds)                                                               \
  HOPPER("{.reg .pred p; setp.ne.u32 p, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n STEP_SHAPE OPERAND_TYPES   \
         " {" NAMES_##n "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #tile ", p" IMMEDIATES ";}"            \
         : SUMS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x), "r"(u32(keeps)))
#define PASTED_(a, b) a##b
#define PASTED(a, b) PASTED_(a, b)

// Four warps start to multiply 64 rows of weights by the TOKENS that `x` describes, and add the sums that they keep.
template <class Sum> DEVICE void wgmma(Sum* d, const u32* a, u64 x, bool keeps) { PASTED(WGMMA_, TOKENS); }
#endif

}  // namespace Gemm
