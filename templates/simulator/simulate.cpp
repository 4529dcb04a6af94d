// The simulator's entry: runs a plan, which is text. A place is an offset from `arena`, modulo 2^64.
//
//   ORDER WAVE_LANES BUFFERS
//   NAME PLACE BYTES                                  for each buffer
//   KERNEL X Y Z THREADS SHARED_BYTES ARGS ARG...     for each launch
//
// An argument is 0 NUMBER, or 1 PLACE, or for a tensor map 2 PLACE ROW_BYTES ROWS BOX_BYTES BOX_ROWS.
#include <dlfcn.h>
#include <simulator.h>
#include <stdio.h>
#include <stdlib.h>

using namespace Simulator;

// Null without ASan.
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace {

struct Reader {
  const char* text;
  char* arena;

  u64 number() { return strtoull(text, (char**)&text, 10); }

  bool word(const char* format, char* into) {
    int length = 0;
    sscanf(text, format, into, &length);
    text += length;
    return length;
  }

  void read(Buffer& buffer) {
    word("%255s%n", buffer.name);
    buffer.start = (char*)(u64(arena) + number());
    buffer.bytes = number();
  }

  bool read(Launch& launch) {
    if (!word("%1023s%n", launch.name)) return false;
    for (u32& count : launch.workgroups) count = number();
    launch.threads = number();
    launch.shared_bytes = number();
    for (u64 i = 0, args = number(); i < args; i++) {
      const u64 kind = number();
      launch.args[i] = (kind ? u64(arena) : 0) + number();
      if (kind == 2) launch.maps[i] = {(const u8*)launch.args[i], number(), number(), number(), number()}, launch.args[i] = u64(launch.maps + i);
    }
    return true;
  }
};

}  // namespace

const char* simulate(const char* path, const char* plan, char* arena) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return dlerror();
  Reader reader = {plan, arena};
  Launch launch = {};
  const u32 order = reader.number();
  launch.wave_lanes = reader.number();
  const u64 count = reader.number();
  Buffer* buffers = new Buffer[count];
  for (u64 i = 0; i < count; i++) {
    reader.read(buffers[i]);
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(buffers[i].start, buffers[i].bytes);
  }
  set_memory(*(Image*)dlsym(library, "SIMULATOR_IMAGE"), buffers, count);
  const char* failure = nullptr;
  while (!failure && reader.read(launch)) {
    launch.kernel = dlsym(library, launch.name);
    failure = launch.kernel ? run(launch, order) : "a launch names a kernel that the source lacks";
  }
  delete[] buffers;
  dlclose(library);
  return failure;
}
