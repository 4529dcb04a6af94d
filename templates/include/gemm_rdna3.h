// RDNA 3's WMMA, under the name and with the operands of RDNA 4's.
#pragma once

namespace Gemm {

// A lane brings half of a row. The instruction wants all of it, alike in both halves of the wave.
template <int WORDS> DEVICE void with_other_half(u32* whole, const u32* own) {
  UNROLL for (int i = 0; i < WORDS; i++) {
    const u32 mine = own[i], theirs = shuffle_xor<16>(mine);
    whole[i] = thread_index() & 16 ? theirs : mine, whole[WORDS + i] = thread_index() & 16 ? mine : theirs;
  }
}

template <class Sum> DEVICE void multiply_add(Sum* d, const u32* a, const u32* b) {
  constexpr int WORDS = 2 * X_BYTES;
  u32 w[2 * WORDS], x[2 * WORDS];
  with_other_half<WORDS>(w, a), with_other_half<WORDS>(x, b);
  wmma_of_whole_rows(d, w, x);
}

}  // namespace Gemm
