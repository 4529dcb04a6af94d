// The simulator as a program, since ASan must be there from a process's start, and ends it at a finding.
//
//   sanitized LIBRARY PLAN ARENA_BYTES < ARENA > ARENA
#include <sanitizer/asan_interface.h>
#include <simulator.h>
#include <stdio.h>
#include <stdlib.h>

// Lanes switch stacks without telling ASan, so their variables must stay on those stacks.
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0:detect_leaks=0"; }

int main(int, char** argv) {
  const size_t bytes = strtoull(argv[3], nullptr, 10);
  char* arena = (char*)aligned_alloc(16, bytes);
  if (fread(arena, 1, bytes, stdin) != bytes) return 1;
  ASAN_POISON_MEMORY_REGION(arena, bytes);
  if (const char* failure = simulate(argv[1], argv[2], arena)) {
    fputs(failure, stderr);
    return 1;
  }
  ASAN_UNPOISON_MEMORY_REGION(arena, bytes);
  return fwrite(arena, 1, bytes, stdout) != bytes;
}
