// Models of AMD's instructions for the GEMM, in place of include/gemm_amdgcn.h.
#pragma once

#include <gemm_portable.h>

namespace Gemm {

template <int BYTES> DEVICE void start_copy(u8* to, const u8* from, bool wanted = true) {
  u32 words[BYTES / 4] = {};
  if (wanted) load<BYTES, BYTES>(words, from);
  copy_out<BYTES, BYTES>(to, words);
}
DEVICE void hold_for_copies(u32) {}

#ifdef __GFX11__
DEVICE void wmma_of_whole_rows(void* d, const u32* a, const u32* b) { Simulator::wmma_of_rdna3(TYPES, d, a, b); }
#else
DEVICE void multiply_add(void* d, const u32* a, const u32* b) { Simulator::mfma(TYPES, d, a, b); }
#endif

}  // namespace Gemm
