// The GEMM: out[M, N] = x[M, K] times the transpose of quantized weights [N, K], or of each group's own.
//
// A thread block is persistent. Its producer warps cut the work into jobs, and fill a ring of stages, each 128 columns
// deep. Its consumer warps decode the weights in registers, and multiply them by the activations in shared memory.
// docs/gemm.md gives the reasons.
//
// The source defines the settings that gemm_tiles.h lists, and brings the format as functions:
//   runs(place, copy)                     calls copy(offset, address or Box, bytes) for each field that one copy brings in
//   scatter(place, stage, lane)           brings in the other codes
//   hand_over(place, stage, lane, claim)  computes the scales, calls claim() before it stores any, and tells if one is unusual
//   decoder()                             computes a consumer's constants, and returns a function:
//   decode(place, stage, is_usual, take)  calls take(operands, strip, batch) for all of a warp's weights, in order
//   bias(index), pack(values)             read the bias, and round a word of results
#pragma once

#ifdef __GFX11__
#include <gemm_rdna3.h>
#endif
#include <gemm_tiles.h>
#include <gemm_work.h>
#include <gemm_producer.h>
#include <gemm_consumer.h>
#include <gemm_codes.h>

namespace Gemm {

template <class Runs, class Scatter, class HandOver> struct Loaders { const Runs& runs; const Scatter& scatter; const HandOver& hand_over; };

template <class Runs, class Scatter, class HandOver, class Decoder, class Bias, class Pack>
DEVICE void run(const Problem& p, const Runs& runs, const Scatter& scatter, const HandOver& hand_over, const Decoder& decoder, const Bias& bias, const Pack& pack) {
  const u32 lane = thread_index() % LANES, warp = uniform(thread_index() / LANES);
  if (thread_index() < STAGES) {
    const Ring ring = {address_of(shared) + thread_index() * STAGE_BYTES};
    init_barrier(ring.full(), ARRIVALS), init_barrier(ring.empty(), WARPS * ARRIVALS);
#if TMA
    fence_async_proxy();
#endif
  }
  barrier();
  if (warp >= WARPS) {
#if CONSUMER_REGISTERS
    lower_registers<504 - 2 * CONSUMER_REGISTERS>();  // three warpgroups begin with 168 each
#endif
    if (warp - WARPS < WORKERS) produce(p, Loaders<Runs, Scatter, HandOver>{runs, scatter, hand_over}, warp - WARPS, lane);
  } else {
#if CONSUMER_REGISTERS
    raise_registers<CONSUMER_REGISTERS>();
#endif
    // What was computed before that can lie only in the first registers, which wgmma's crowd out.
    consume(p, decoder(), bias, pack, warp, CONSUMER_REGISTERS ? kept(lane) : lane);
  }
}

}  // namespace Gemm
