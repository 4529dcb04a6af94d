// AMD's instructions for the GEMM, under the names of NVIDIA's. The simulator replaces this file with models of them.
#pragma once

#define MEMBER __attribute__((device))

namespace Gemm {

struct TensorMap;

extern __attribute__((shared, aligned(1024))) u8 shared[];
DEVICE u32 address_of(const void* in_shared) { return static_cast<const u8*>(in_shared) - shared; }
DEVICE u8* pointer_to(u32 address) { return shared + address; }

DEVICE u32 block_count() { return __builtin_amdgcn_grid_size_x() / THREADS; }
DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE bool in_any_lane(bool holds) { return count_lanes(holds); }

// Of bytes below 128.
DEVICE u32 distance_u8x4(u32 a, u32 b) {
  const u32 biased = (a | 0x80808080) - b, is_less = ~biased >> 7 & 0x01010101;
  return ((biased & 0x7f7f7f7f) ^ is_less * 0x7f) + is_less;
}

// A barrier is a word whose top bit turns over when a power of two of waves have arrived, and what each adds to it.
DEVICE u32* words_of(u32 barrier) { return reinterpret_cast<u32*>(shared + barrier); }
DEVICE void init_barrier(u32 barrier, u32 count) { words_of(barrier)[0] = 0, words_of(barrier)[1] = 0x80000000 / count; }
DEVICE void arrive(u32 barrier) {
  __hip_atomic_fetch_add(words_of(barrier), words_of(barrier)[1], __ATOMIC_RELEASE, 3);  // in the workgroup's scope
}
DEVICE bool has_ended(u32 barrier, u32 parity) { return __hip_atomic_load(words_of(barrier), __ATOMIC_ACQUIRE, 3) >> 31 != parity; }
DEVICE void wait(u32 barrier, u32 parity) {
  while (!has_ended(barrier, parity)) __builtin_amdgcn_s_sleep(1);
}

// These copies go through registers, and have landed when the wave next arrives at a barrier.
template <int BYTES> DEVICE void start_copy(u8* to, const u8* from, bool wanted = true) {
  u32 words[BYTES / 4] = {};
  if (wanted) load<BYTES, BYTES>(words, from);
  copy_out<BYTES, BYTES>(to, words);
}
DEVICE void hold_for_copies(u32) {}

// Between workgroups. The fences of `count_up` act for the whole wave, in the agent's scope.
DEVICE void publish(float* to, const float* v) { __builtin_memcpy(__builtin_assume_aligned(to, 16), v, 16); }
DEVICE void collect(float* v, const float* from) { __builtin_memcpy(v, __builtin_assume_aligned(from, 16), 16); }
DEVICE u64 read_counter(const u64* counter) { return __hip_atomic_load(counter, __ATOMIC_RELAXED, 4); }
DEVICE void replace_counter(u64* counter, u64 old, u64 value) {
  __hip_atomic_compare_exchange_strong(counter, &old, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED, 4);
}
DEVICE u64 count_up(u64* counter) { return __hip_atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL, 4); }

#define PASTED_(a, b, c, d) a##b##c##d
#define PASTED(a, b, c, d) PASTED_(a, b, c, d)
#define FOR_e4m3 _fp8
#define FOR_e4m3fnuz _fp8
#define FOR_e5m2 _bf8
#define FOR_e5m2fnuz _bf8
#define IS_f16 1

// A wave adds the product of 16 rows of weights and 16 tokens to its sums.
#ifdef __GFX11__
template <class Sum> DEVICE void wmma_of_whole_rows(Sum* d, const u32* a, const u32* b) {
#if INTEGER_SUMS
  typedef int Operand __attribute__((ext_vector_type(4)));
#elif PASTED(IS_, X_TYPE, , )
  typedef _Float16 Operand __attribute__((ext_vector_type(16)));
#else
  typedef short Operand __attribute__((ext_vector_type(16)));
#endif
  typedef Sum Sums __attribute__((ext_vector_type(8)));
  Operand w, x;
  Sums sums;
  __builtin_memcpy(&w, a, sizeof w), __builtin_memcpy(&x, b, sizeof x), __builtin_memcpy(&sums, d, sizeof sums);
#if INTEGER_SUMS
  sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, w, true, x, sums, false);
#else
  sums = PASTED(__builtin_amdgcn_wmma_f32_16x16x16_, X_TYPE, _w32, )(w, x, sums);
#endif
  __builtin_memcpy(d, &sums, sizeof sums);
}
#else
template <class Sum> DEVICE void multiply_add(Sum* d, const u32* a, const u32* b) {
  constexpr int SHARE = 256 / WAVE_LANES;
#if X_BYTES == 1 && WAVE_LANES == 64
  typedef long Operand;
#elif X_BYTES == 1
  typedef int Operand __attribute__((ext_vector_type(2)));
#elif PASTED(IS_, X_TYPE, , )
  typedef _Float16 Operand __attribute__((ext_vector_type(SHARE)));
#else
  typedef short Operand __attribute__((ext_vector_type(SHARE)));
#endif
  typedef Sum Sums __attribute__((ext_vector_type(SHARE)));
  Operand w, x;
  Sums sums;
  __builtin_memcpy(&w, a, sizeof w), __builtin_memcpy(&x, b, sizeof x), __builtin_memcpy(&sums, d, sizeof sums);
#if WAVE_LANES == 64
#if INTEGER_SUMS
  sums = __builtin_amdgcn_mfma_i32_16x16x32_i8(w, x, sums, 0, 0, 0);
#elif X_BYTES == 1
  sums = PASTED(__builtin_amdgcn_mfma_f32_16x16x32, PASTED(FOR_, W_TYPE, , ), PASTED(FOR_, X_TYPE, , ), )(w, x, sums, 0, 0, 0);
#elif PASTED(IS_, X_TYPE, , )
  sums = __builtin_amdgcn_mfma_f32_16x16x16f16(w, x, sums, 0, 0, 0);
#else
  sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(w, x, sums, 0, 0, 0);
#endif
#elif INTEGER_SUMS
  sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, w, true, x, sums, false);
#elif X_BYTES == 1
  sums = PASTED(__builtin_amdgcn_wmma_f32_16x16x16, PASTED(FOR_, W_TYPE, , ), PASTED(FOR_, X_TYPE, , ), _w32_gfx12)(w, x, sums);
#else
  sums = PASTED(__builtin_amdgcn_wmma_f32_16x16x16_, X_TYPE, _w32_gfx12, )(w, x, sums);
#endif
  __builtin_memcpy(d, &sums, sizeof sums);
}
#endif

}  // namespace Gemm
