// Runs a launch: one workgroup at a time, one wave at a time, one lane at a time.
//
// A wave runs all the way to its next barrier or wait before another starts, and a lane to its next shuffle, so
// whatever is read without a barrier is stale or poison. Every other workgroup runs them in reverse.
#include <signal.h>
#include <simulator.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <utility>

namespace Simulator {

u32 thread, workgroup[3], workgroups;

enum Stop { AT_SHUFFLE, AT_BARRIER, ASLEEP, RETURNED };
static const char* const STOPS[] = {"is at a shuffle", "is at a barrier", "is at a wait", "has returned"};

static struct Lane {
  Stop stop;
  u64 site;
  u32 shuffles;
  u32 offers[2];  // a lane may offer its next value before the others have taken its last
  bool (*is_over)(void*, u32);
  u32 number;
} lanes[MAX_THREADS];
static void* offered[MAX_THREADS];

static const Launch* launch;
static bool reversed;  // the order of waves, and of their lanes
static char message[4096];  // empty until a fault

static void describe(const char* what) {
  const char* format = "%s, workgroup (%u, %u, %u), thread %u: %s";
  snprintf(message, sizeof message, format, launch->name, workgroup[0], workgroup[1], workgroup[2], thread, what);
}

void fault(const char* format, ...) {
  static char what[1024];
  va_list args;
  va_start(args, format);
  vsnprintf(what, sizeof what, format, args);
  va_end(args);
  describe(what);
  switch_fiber(thread, SCHEDULER);
}

static void stop(Stop why) {
  lanes[thread].stop = why;
  lanes[thread].site = why == RETURNED ? 0 : call_site(thread);
  switch_fiber(thread, SCHEDULER);
}

void barrier() { stop(AT_BARRIER); }

u32 exchange(u32 value, u32 source) {
  const u32 turn = lanes[thread].shuffles++ % 2;
  lanes[thread].offers[turn] = value;
  stop(AT_SHUFFLE);
  return lanes[thread - thread % launch->wave_lanes + source].offers[turn];
}

u32 wave_lanes() { return launch->wave_lanes; }
void sync_warp() { stop(AT_SHUFFLE); }

void together(void* offer, void (*act)(void* const*)) {
  offered[thread] = offer;
  stop(AT_SHUFFLE);
  const u32 lane = thread % wave_lanes();
  if (lane == (reversed ? wave_lanes() - 1 : 0)) act(offered + thread - lane);
}

u32 count_lanes(bool holds) {
  u32 own = holds;
  together(&own, [](void* const* offers) {
    u32 count = 0;
    for (u32 i = 0; i < wave_lanes(); i++) count += *static_cast<u32*>(offers[i]);
    for (u32 i = 0; i < wave_lanes(); i++) *static_cast<u32*>(offers[i]) = count;
  });
  return own;
}

void sleep_until(bool (*is_over)(void*, u32), void* what, u32 number) {
  lanes[thread].is_over = is_over, offered[thread] = what, lanes[thread].number = number;
  stop(ASLEEP);
}

// The caller removes the arguments, so a kernel may be passed more than it takes.
template <size_t... I> static void call_kernel(std::index_sequence<I...>) {
  ((void (*)(decltype(u64(I))...))launch->kernel)(launch->args[I]...);
}

static void lane_main() {
  call_kernel(std::make_index_sequence<MAX_ARGS>());
  stop(RETURNED);
}

// Whether `count` threads, `step` apart, have stopped in the same place.
static bool converged(u32 first, u32 count, u32 step) {
  for (u32 i = 1; i < count; i++) {
    const Lane &one = lanes[first], &other = lanes[thread = first + i * step];
    if (other.stop == one.stop && other.site == one.site) continue;
    char what[256];
    const char* theirs = other.stop == one.stop ? "is at another" : STOPS[one.stop];
    snprintf(what, sizeof what, "divergence: it %s, but thread %u %s", STOPS[other.stop], first, theirs);
    describe(what);
    return false;
  }
  return true;
}

static u64 nth(u64 i, u64 count, bool reversed) { return reversed ? count - 1 - i : i; }

static bool run_wave(u32 first) {
  do {
    for (u32 i = 0; i < launch->wave_lanes; i++) {
      thread = first + nth(i, launch->wave_lanes, reversed);
      switch_fiber(SCHEDULER, thread);
      if (*message) return false;
    }
    if (!converged(first, launch->wave_lanes, 1)) return false;
  } while (lanes[first].stop == AT_SHUFFLE);
  return true;
}

// Runs every wave until it has returned, or is at a barrier.
static bool run_waves(u32 waves) {
  for (bool is_first = true, any_ran = true;; is_first = false) {
    const bool was_stuck = !any_ran;
    bool any_sleep = any_ran = false;
    for (u32 i = 0; i < waves; i++) {
      const u32 first = thread = nth(i, waves, reversed) * launch->wave_lanes;
      const Lane& lane = lanes[first];
      if (is_first || (lane.stop == ASLEEP && lane.is_over(offered[first], lane.number))) {
        if (!run_wave(first)) return false;
        any_ran = true;
      } else if (lane.stop == ASLEEP && was_stuck) {
        return describe("deadlock: it waits for a phase that nobody will end"), false;
      }
      any_sleep |= lane.stop == ASLEEP;
    }
    if (!any_sleep) return true;
  }
}

static bool run_workgroup() {
  const u32 waves = launch->threads / launch->wave_lanes;
  poison_shared(reversed ? 0xff : 0x7f, launch->shared_bytes);  // as floats, NaN and nearly the largest
  if (launch->shared_bytes) reset_pipeline(launch->shared_bytes, launch->threads), reset_matrices();
  for (u32 i = 0; i < launch->threads; i++) lanes[i].shuffles = 0, start_fiber(i, lane_main);
  do {
    if (!run_waves(waves) || !converged(0, waves, launch->wave_lanes)) return false;
  } while (lanes[0].stop == AT_BARRIER);
  return true;
}

// While one lives, a kernel's crash is a fault like any other, and spares the process.
class CrashHandler {
  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  struct sigaction old_actions[4];
  stack_t old_stack;

 public:
  CrashHandler() {
    static char spare[1 << 17];  // the lane's own stack may be what overflowed
    const stack_t stack = {spare, 0, sizeof spare};
    sigaltstack(&stack, &old_stack);
    struct sigaction action = {};
    action.sa_handler = [](int signal) { fault("crash: %s", strsignal(signal)); };
    action.sa_flags = SA_ONSTACK | SA_NODEFER;  // the handler never returns to unblock the signal
    for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &action, &old_actions[i]);
  }

  ~CrashHandler() {
    for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &old_actions[i], nullptr);
    sigaltstack(&old_stack, nullptr);
  }
};

const char* run(const Launch& next, u32 order) {
  const CrashHandler handler;
  launch = &next;
  *message = 0;
  workgroups = next.workgroups[0];
  const u64 x = next.workgroups[0], y = next.workgroups[1], count = x * y * next.workgroups[2];
  for (u64 i = 0; i < count; i++) {
    const u64 index = nth(i, count, order & 2);
    workgroup[0] = index % x, workgroup[1] = index / x % y, workgroup[2] = index / x / y;
    reversed = (order + i) & 1;
    if (!run_workgroup()) return message;
  }
  return nullptr;
}

}  // namespace Simulator
