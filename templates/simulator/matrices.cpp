// Models of the matrix instructions, from the operand layouts in the vendors' manuals.
//
// A wgmma takes its registers when it is issued. It reads shared memory, and writes its sums, only when a wait retires it.
#include <simulator.h>
#include <string.h>

#include <deque>
#include <vector>

namespace Simulator {
namespace {

// One lane's operands.
struct Operands {
  Types types;
  void* sums;
  u32 a[8], b[8];
  u32 tokens;
  u64 descriptor;
  bool keeps;
};

// A row of weights or of activations, as deep as one instruction.
struct Row {
  u8 bytes[32];
  float values[32];

  void put(u32 byte, const u32* words, u32 count) { memcpy(bytes + byte, words, 4 * count); }
  void widen_all(Type type, u32 depth) {
    for (u32 k = 0; k < depth; k++) values[k] = type == S8 ? (signed char)bytes[k] : type <= BF16 ? widen(type, bytes[2 * k] | bytes[2 * k + 1] << 8) : widen(type, bytes[k]);
  }
};

u32 bytes_of(Type type) { return type <= BF16 ? 2 : 1; }

// Products are exact, and their sum is rounded once. Hopper's FP8 instructions keep 13 bits after the point.
void accumulate(const Operands& lane, u32 number, const Row& a, const Row& b, u32 depth, bool is_narrow) {
  const bool is_integer = lane.types.weights == S8;
  u32& bits = static_cast<u32*>(lane.sums)[number];
  double total = !lane.keeps ? 0 : is_integer ? double(i32(bits)) : __builtin_bit_cast(float, bits);
  for (u32 k = 0; k < depth; k++) total += double(a.values[k]) * b.values[k];
  bits = is_integer ? u32(i32(total)) : __builtin_bit_cast(u32, float(total)) & (is_narrow ? ~0x3ffu : ~0u);
}

// NVIDIA's layout. Four lanes share rows g and g + 8 of A, and each has two columns of every eight of the sums.
void multiply_as_nvidia(const Operands* lanes, Row* b, u32 tokens, bool is_narrow) {
  const u32 depth = 32 / bytes_of(lanes->types.weights);
  Row a[16];
  for (u32 i = 0; i < 128; i++) a[i / 16 + i % 2 * 8].put(i % 4 / 2 * 16 + i / 4 % 4 * 4, lanes[i / 4].a + i % 4, 1);
  for (Row& row : a) row.widen_all(lanes->types.weights, depth);
  for (u32 token = 0; token < tokens; token++) b[token].widen_all(lanes->types.activations, depth);
  for (u32 lane = 0; lane < 32; lane++)
    for (u32 i = 0; i < tokens / 2; i++)
      accumulate(lanes[lane], i, a[lane / 4 + i / 2 % 2 * 8], b[i / 4 * 8 + lane % 4 * 2 + i % 2], depth, is_narrow);
}

std::vector<Operands> all_of(void* const* offers) {
  std::vector<Operands> lanes(wave_lanes());
  for (u32 i = 0; i < lanes.size(); i++) lanes[i] = *static_cast<Operands*>(offers[i]);
  return lanes;
}

struct Queue {
  std::deque<std::vector<Operands>> issued;
  std::deque<u32> groups;  // the size of each that was committed
  u32 open = 0;
  bool is_fenced = false;
} queues[MAX_THREADS / 32];

void retire(const std::vector<Operands>& lanes) {
  const u64 descriptor = lanes[0].descriptor;
  if (descriptor >> 32 != 0x40000040) return fault("only rows of 128 swizzled bytes are modelled");
  static Row b[256];
  for (u32 token = 0; token < lanes[0].tokens; token++)
    for (u32 byte = 0; byte < 32; byte += 16) {
      const u8* const from = shared + (swizzled(descriptor % 0x4000 * 16 + token * 128 + byte) - SHARED_START);
      check_shared(from, 16, 16);
      b[token].put(byte, reinterpret_cast<const u32*>(from), 4);
    }
  multiply_as_nvidia(lanes.data(), b, lanes[0].tokens, bytes_of(lanes[0].types.weights) == 1);
}

}  // namespace

void reset_matrices() {
  for (Queue& queue : queues) queue.issued.clear(), queue.groups.clear(), queue.open = queue.is_fenced = 0;
}

// Four lanes share column g of B.
void mma(Types types, void* sums, const u32* a, const u32* b) {
  Operands own = {types, sums, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}, 8, 0, true};
  together(&own, [](void* const* offers) {
    const std::vector<Operands> lanes = all_of(offers);
    Row b[8];
    for (u32 i = 0; i < 64; i++) b[i / 8].put(i % 2 * 16 + i / 2 % 4 * 4, lanes[i / 2].b + i % 2, 1);
    multiply_as_nvidia(lanes.data(), b, 8, false);
  });
}

// Lane n has a part of row n % 16 of A and of that column of B, and consecutive rows of that column of sums.
// This is CDNA's MFMA with 64 lanes, and RDNA 4's WMMA with 32.
void mfma(Types types, void* sums, const u32* a, const u32* b) {
  static const auto words = [](Types types) { return wave_lanes() == 32 && bytes_of(types.weights) == 2 ? 4u : 2u; };
  Operands own = {types, sums, {}, {}, 16, 0, true};
  memcpy(own.a, a, 4 * words(types)), memcpy(own.b, b, 4 * words(types));
  together(&own, [](void* const* offers) {
    const std::vector<Operands> lanes = all_of(offers);
    const Types types = lanes[0].types;
    const u32 count = words(types), depth = count * lanes.size() / 4 / bytes_of(types.weights), share = 256 / lanes.size();
    Row a[16], b[16];
    for (u32 i = 0; i < lanes.size(); i++) a[i % 16].put(i / 16 * 4 * count, lanes[i].a, count), b[i % 16].put(i / 16 * 4 * count, lanes[i].b, count);
    for (u32 i = 0; i < 16; i++) a[i].widen_all(types.weights, depth), b[i].widen_all(types.activations, depth);
    for (u32 i = 0; i < 256; i++) accumulate(lanes[i / share], i % share, a[i / share / 16 * share + i % share], b[i / share % 16], depth, false);
  });
}

// Lanes n and n + 16 both have all of row n of A and of column n of B. The first has the even rows of that column of sums.
void wmma_of_rdna3(Types types, void* sums, const u32* a, const u32* b) {
  Operands own = {types, sums, {}, {}, 16, 0, true};
  memcpy(own.a, a, 16 * bytes_of(types.weights)), memcpy(own.b, b, 16 * bytes_of(types.weights));
  together(&own, [](void* const* offers) {
    const std::vector<Operands> lanes = all_of(offers);
    Row a[16], b[16];
    for (u32 i = 0; i < 16; i++) {
      if (memcmp(lanes[i].a, lanes[i + 16].a, 32) || memcmp(lanes[i].b, lanes[i + 16].b, 32)) return fault("the halves of a wave give a WMMA different operands");
      a[i].put(0, lanes[i].a, 8), a[i].widen_all(lanes[0].types.weights, 16);
      b[i].put(0, lanes[i].b, 8), b[i].widen_all(lanes[0].types.activations, 16);
    }
    for (u32 i = 0; i < 256; i++) accumulate(lanes[i / 8], i % 8, a[i % 8 * 2 + i / 128], b[i / 8 % 16], 16, false);
  });
}

void wgmma(Types types, u32 tokens, void* sums, const u32* a, u64 descriptor, bool keeps) {
  Operands own = {types, sums, {a[0], a[1], a[2], a[3]}, {}, tokens, descriptor, keeps};
  together(&own, [](void* const* offers) {
    Queue& queue = queues[thread / 32];
    if (!queue.is_fenced) return fault("a wgmma reads registers with no fence since they were written");
    queue.issued.push_back(all_of(offers)), queue.open++;
  });
}

void wgmma_fence() {
  together(nullptr, [](void* const*) { queues[thread / 32].is_fenced = true; });
}

void wgmma_commit() {
  together(nullptr, [](void* const*) {
    Queue& queue = queues[thread / 32];
    queue.groups.push_back(queue.open), queue.open = queue.is_fenced = 0;
  });
}

void wgmma_wait(u32 pending) {
  sleep_until([](void*, u32) { return true; }, nullptr, 0);  // so that the other warps get ahead
  together(&pending, [](void* const* offers) {
    Queue& queue = queues[thread / 32];
    for (; queue.groups.size() > *static_cast<u32*>(offers[0]); queue.groups.pop_front())
      for (u32 i = 0; i < queue.groups.front(); i++) retire(queue.issued.front()), queue.issued.pop_front();
  });
}

}  // namespace Simulator
