// Stands in for both vendors' drivers, with two devices. It runs nothing, and logs each load and launch.
//
// The environment says how many arguments a kernel takes, if not three (ARGS_OF_name), and whether a graph is
// being captured (STAND_IN_CAPTURING). Device d owns the hundred streams from 2^40 + 100 d on.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, NO_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, CAPTURING = 900 };

struct Module { int device; };
struct Config { unsigned x, y, z, threads, block_y, block_z, shared; uint64_t stream; void* attributes; unsigned count; };
struct Function { int device; const char* name; };

static int contexts[2] = {0, 1};
static thread_local int* context;  // CUDA's threads start with none
static thread_local int device;    // and HIP's with device 0
static thread_local int capture_mode;

static int load(int device, Module** module, const void* image) {
  if (memcmp(image, "\177ELF", 4)) return INVALID_IMAGE;
  *module = new Module{device};
  dprintf(1, "load %d\n", device);
  return 0;
}

static int find(Function** function, Module* module, const char* name) {
  if (!strcmp(name, "absent")) return NOT_FOUND;
  *function = new Function{module->device, strdup(name)};
  return 0;
}

static int count_args(const char* kernel) {
  char variable[512];
  snprintf(variable, sizeof variable, "ARGS_OF_%s", kernel);
  return getenv(variable) ? atoi(getenv(variable)) : 3;
}

static int launch(int device, Function* f, unsigned x, unsigned y, unsigned z, unsigned threads, uint64_t stream, void** args) {
  if (f->device != device || (stream && (stream - (1ull << 40)) / 100 != device)) return INVALID_HANDLE;
  if (!x || y > 65535 || z > 65535 || threads > 1024) return INVALID_VALUE;
  usleep(1);  // lets other threads in before the arguments are read
  char line[2048];
  int n = sprintf(line, "%s %d %lu %u %u %u %u", f->name, device, stream, x, y, z, threads);
  for (int i = 0; i < count_args(f->name); i++) n += sprintf(line + n, " %lu", *(uint64_t*)args[i]);
  dprintf(1, "%s\n", line);
  return 0;
}

#define LAUNCH(name, device)                                                                                     \
  int name(Function* f, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y, unsigned block_z, \
           unsigned shared, uint64_t stream, void** args, void** extra) {                                        \
    return block_y != 1 || block_z != 1 || shared || extra ? INVALID_VALUE : launch(device, f, x, y, z, threads, stream, args); \
  }

extern "C" {
int cuInit(unsigned flags) { return flags ? INVALID_VALUE : 0; }
int cuDeviceGet(int* found, int index) { return *found = index, index < 2 ? 0 : INVALID_DEVICE; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 8 : attribute == 76 ? 9 : -1, 0; }
int cuDevicePrimaryCtxRetain(int** primary, int index) { return *primary = &contexts[index], 0; }
int cuCtxGetCurrent(int** current) { return *current = context, 0; }
int cuCtxSetCurrent(int* next) { return context = next, 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { int old = capture_mode; return capture_mode = *mode, *mode = old, 0; }
int cuModuleLoadData(Module** m, const void* image) { return !context ? NO_CONTEXT : getenv("STAND_IN_CAPTURING") && capture_mode != 2 ? CAPTURING : load(*context, m, image); }
int cuModuleGetFunction(Function** f, Module* m, const char* name) { return find(f, m, name); }
int cuModuleUnload(Module* m) { return delete m, 0; }
int cuGetErrorString(int, const char** text) { return *text = "the stand-in refuses", 0; }
LAUNCH(cuLaunchKernel, context ? *context : -1)
int cuLaunchKernelEx(const Config* c, Function* f, void** args, void** extra) {
  return c->count ? INVALID_VALUE : cuLaunchKernel(f, c->x, c->y, c->z, c->threads, c->block_y, c->block_z, c->shared, c->stream, args, extra);
}

int hipGetDevice(int* current) { return *current = device, 0; }
int hipSetDevice(int next) { return next < 2 ? (device = next, 0) : INVALID_DEVICE; }
int hipStreamIsCapturing(uint64_t, int* status) { return *status = !!getenv("STAND_IN_CAPTURING"), 0; }
int hipModuleLoadData(Module** m, const void* image) { return load(device, m, image); }
int hipModuleGetFunction(Function** f, Module* m, const char* name) { return find(f, m, name); }
int hipModuleUnload(Module* m) { return delete m, 0; }
const char* hipGetErrorString(int) { return "the stand-in refuses"; }
LAUNCH(hipModuleLaunchKernel, device)
}
