// Fibers: a stack for each lane, and a switch between them.
#include <simulator.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace Simulator {

// Pages are only committed when touched. The lowest of each stack faults.
constexpr u64 STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16;

static char* map_stacks() {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* all = (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  for (u32 i = 0; i < MAX_THREADS; i++) mprotect(all + i * STACK_BYTES, GUARD_BYTES, PROT_NONE);
  return all;
}

static char* const stacks = map_stacks();

static char* stack_bottom(u32 fiber) { return stacks + fiber * STACK_BYTES + GUARD_BYTES; }
// Staggered, or the tops of all the stacks would share one set of the processor's cache.
static char* stack_top(u32 fiber) { return stacks + (fiber + 1) * STACK_BYTES - fiber % 256 * 320; }

#if defined(__x86_64__) && !defined(USE_UCONTEXT)

// swapcontext makes a system call, and takes fifty times as long.
extern "C" void simulator_switch_stacks(void*** save, void** resume);
asm(R"(
  .pushsection .text
simulator_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

static void** stack_pointers[MAX_THREADS + 1];

void start_fiber(u32 fiber, void (*entry)()) {
  // As the switch leaves it: six registers, where to resume, and a return address for `entry`.
  void** frame = stack_pointers[fiber] = (void**)stack_top(fiber) - 8;
  for (int i = 0; i < 8; i++) frame[i] = i == 6 ? (void*)entry : nullptr;
}

void switch_fiber(u32 from, u32 to) { simulator_switch_stacks(&stack_pointers[from], stack_pointers[to]); }

// Kernels are built without optimisation, so each frame starts with the one before and a return address.
u64 call_site(u32 fiber) {
  u64 hash = 0;
  for (void** frame = (void**)__builtin_frame_address(0); frame; frame = (void**)frame[0])
    hash = hash * 0x9e3779b97f4a7c15 + u64(frame[1]);
  return hash;
}

#else

static ucontext_t contexts[MAX_THREADS + 1];

void start_fiber(u32 fiber, void (*entry)()) {
  getcontext(&contexts[fiber]);
  contexts[fiber].uc_stack.ss_sp = stack_bottom(fiber);
  contexts[fiber].uc_stack.ss_size = stack_top(fiber) - stack_bottom(fiber);
  makecontext(&contexts[fiber], entry, 0);
}

void switch_fiber(u32 from, u32 to) { swapcontext(&contexts[from], &contexts[to]); }

// The depth of the stack tells fewer places apart, but needs no knowledge of frames.
u64 call_site(u32 fiber) { return stack_top(fiber) - (char*)__builtin_frame_address(0); }

#endif

}  // namespace Simulator
