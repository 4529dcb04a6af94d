// Models of NVIDIA's instructions for the GEMM, in place of include/gemm_ptx.h.
#pragma once

#include <gemm_portable.h>

#define TENSOR_MAP const Gemm::TensorMap&

namespace Gemm {

using Simulator::hold_for_copies, Simulator::arrive_expecting, Simulator::copy_run, Simulator::copy_box;
using Simulator::wgmma_fence, Simulator::wgmma_commit;

template <int HALF> DEVICE u32 twice(u32 pair) { return (pair >> 16 * HALF & 0xffff) * 0x10001; }
template <int BYTES> DEVICE void start_copy(u8* to, const u8* from, bool wanted = true) { Simulator::start_copy(to, from, BYTES, wanted); }
template <int COUNT> DEVICE void load_matrices(u32* words, u32 row) { Simulator::load_matrices(words, row, COUNT); }
DEVICE void multiply_add(void* d, const u32* a, const u32* b) { Simulator::mma(TYPES, d, a, b); }

DEVICE bool is_elected() { return sync_warp(), thread_index() % 32 == 0; }
DEVICE void fence_async_proxy() {}
DEVICE void prefetch_run(const u8* from, u32 bytes) { CHECK_ACCESS(from, bytes, 16); }
DEVICE void prefetch_box(const TensorMap&, u32, u32) {}
DEVICE void prefetch_map(const TensorMap&) {}
DEVICE void wait_for_earlier_kernels() {}
DEVICE void let_next_kernel_start() {}
template <int COUNT> DEVICE void raise_registers() {}
template <int COUNT> DEVICE void lower_registers() {}
DEVICE void await_turn(u32) {}
DEVICE void pass_turn(u32) {}
template <class T> DEVICE void pin(T&) {}
template <int PENDING> DEVICE void wgmma_wait() { Simulator::wgmma_wait(PENDING); }
DEVICE void wgmma(void* d, const u32* a, u64 x, bool keeps) { Simulator::wgmma(TYPES, TOKENS, d, a, x, keeps); }

}  // namespace Gemm
