// What the parts of the simulator ask of one another.
#pragma once

#include <machine.h>

namespace Simulator {

constexpr int MAX_THREADS = 1024, MAX_ARGS = 64, MAX_SHARED = 256 << 10;

struct Buffer {
  char name[256];
  char* start;
  u64 bytes;
};

struct Launch {
  char name[1024];
  void* kernel;
  u32 workgroups[3], threads, wave_lanes, shared_bytes;
  u64 args[MAX_ARGS];
  TensorMap maps[8];  // that the first arguments may point to
};

// Ends the launch. Only a lane may call it.
__attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

// Gives the first fault's description, or null. Bit 0 of `order` reverses the threads, and bit 1 the workgroups.
const char* run(const Launch& launch, u32 order);

void set_memory(const Image& image, const Buffer* buffers, u64 count);
void poison_shared(u8 byte, u32 launched_bytes);
void check_shared(const u8* address, u64 bytes, u64 alignment);
inline u32 swizzled(u32 address, u32 width = 128) { return address ^ address / 128 % (width / 16) * 16; }

// Before each workgroup.
void reset_pipeline(u32 shared_bytes, u32 threads);
void reset_matrices();

// Every lane of the wave calls these two. The first calls `act` once, with what each lane offers, before any goes on.
// The second lets the other waves run, and goes on once `is_over(what, number)`.
void together(void* offer, void (*act)(void* const* offers));
void sleep_until(bool (*is_over)(void*, u32), void* what, u32 number);
u32 wave_lanes();

// Fibers 0 to MAX_THREADS - 1 are lanes, and SCHEDULER is the thread that called the simulator.
constexpr u32 SCHEDULER = MAX_THREADS;
void start_fiber(u32 fiber, void (*entry)());
void switch_fiber(u32 from, u32 to);
// A number that differs between two chains of calls.
u64 call_site(u32 fiber);

}  // namespace Simulator

extern "C" const char* simulate(const char* library, const char* plan, char* arena);
