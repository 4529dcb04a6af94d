// Barriers in shared memory, and the copies that they wait for.
//
// A copy poisons its destination when it starts, and lands as late as it can: when a warp waits for its barrier, and
// all have arrived there. So a stage that is read before its wait, or refilled while in use, gives wrong bytes.
#include <simulator.h>
#include <string.h>

#include <vector>

namespace Simulator {
namespace {

struct Copy {
  u8* to;
  const u8* from;  // null gives zeros
  u32 bytes;
};

struct Barrier {
  u32 count, absent, phase;
  long long bytes;  // that are expected, less those that have been started
  std::vector<Copy> copies;
};

Barrier barriers[MAX_SHARED / 8];
std::vector<Copy> unheld[MAX_THREADS];

u8* in_shared(u32 address, u32 bytes, u32 alignment) {
  u8* const pointer = shared + (address - SHARED_START);
  check_shared(pointer, bytes, alignment);
  return pointer;
}

Barrier& barrier_at(u32 address) { return barriers[(in_shared(address, 8, 8) - shared) / 8]; }

Copy started(u8* to, const u8* from, u32 bytes, u32 alignment) {
  check_shared(to, bytes, alignment);
  if (from) check_access(from, bytes, alignment);
  memset(to, 0xff, bytes);  // NaN in most types
  return {to, from, bytes};
}

bool lands(void* waited_for, u32 parity) {
  Barrier& barrier = *static_cast<Barrier*>(waited_for);
  if (barrier.phase == parity && barrier.count && !barrier.absent && !barrier.bytes) {
    for (const Copy& copy : barrier.copies) copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    barrier.copies.clear();
    barrier.absent = barrier.count, barrier.phase ^= 1;
  }
  return barrier.phase != parity;
}

}  // namespace

void reset_pipeline(u32 shared_bytes, u32 threads) {
  for (u32 i = 0; i < shared_bytes / 8; i++) barriers[i].count = barriers[i].absent = 0;
  for (u32 i = 0; i < threads; i++) unheld[i].clear();
}

void init_barrier(u32 barrier, u32 count) { barrier_at(barrier) = {count, count}; }

void arrive_expecting(u32 address, u32 bytes) {
  Barrier& barrier = barrier_at(address);
  if (!barrier.absent) return fault("more arrive at a barrier than it counts");
  barrier.absent--, barrier.bytes += bytes;
  if (barrier.copies.empty()) lands(&barrier, barrier.phase);
}

void arrive(u32 barrier) { arrive_expecting(barrier, 0); }
void wait(u32 barrier, u32 parity) { sleep_until(lands, &barrier_at(barrier), parity); }
bool has_ended(u32 barrier, u32 parity) { return barrier_at(barrier).phase != parity; }

void start_copy(u8* to, const u8* from, u32 bytes, bool wanted) { unheld[thread].push_back(started(to, wanted ? from : nullptr, bytes, bytes)); }

void hold_for_copies(u32 barrier) {
  std::vector<Copy>& copies = barrier_at(barrier).copies;
  copies.insert(copies.end(), unheld[thread].begin(), unheld[thread].end());
  unheld[thread].clear();
}

void copy_run(u32 to, const u8* from, u32 bytes, u32 address) {
  if (!bytes || bytes % 16) return fault("a bulk copy of %u bytes", bytes);
  Barrier& barrier = barrier_at(address);
  barrier.copies.push_back(started(in_shared(to, bytes, 16), from, bytes, 16)), barrier.bytes -= bytes;
}

// A box, swizzled over its width. What lies outside the tensor is zero.
void copy_box(u32 to, const TensorMap& map, u32 byte, u32 row, u32 address) {
  if (map.row_bytes % 16 || byte % 16 || !map.box_rows || map.box_rows > 256) return fault("a tensor map that the driver would refuse");
  Barrier& barrier = barrier_at(address);
  u8* const box = in_shared(to, map.box_rows * map.box_bytes, 8 * map.box_bytes);
  for (u32 at = 0; at < map.box_rows * map.box_bytes; at += 16) {
    const u64 down = row + at / map.box_bytes, across = byte + at % map.box_bytes;
    const u8* const from = down < map.rows && across < map.row_bytes ? map.start + down * map.row_bytes + across : nullptr;
    barrier.copies.push_back(started(box + swizzled(at, map.box_bytes), from, 16, 16)), barrier.bytes -= 16;
  }
}

// Four lanes share each row.
void load_matrices(u32* words, u32 row, u32 count) {
  for (u32 i = 0; i < count; i++) memcpy(words + i, in_shared(exchange(row, 8 * i + thread % 32 / 4), 16, 16) + thread % 4 * 4, 4);
}

}  // namespace Simulator
