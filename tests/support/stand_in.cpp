// Stands in for both vendors' drivers, with two devices. It runs nothing, and logs each load and launch.
//
// The environment says how many arguments a kernel takes, if not three (ARGS_OF_name), whether a graph is
// being captured (STAND_IN_CAPTURING), whether streams belong to a green context (STAND_IN_GREEN) and whether
// memory has run out (STAND_IN_FULL).
// Device d owns the hundred streams from 2^40 + 100 d on.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <vector>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200, NO_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, CAPTURING = 900 };

struct Module { int device; };
struct Config { unsigned x, y, z, threads, block_y, block_z, shared; uint64_t stream; void* attributes; unsigned count; };
struct Function { int device; const char* name; unsigned most_shared; };
constexpr uint64_t MAP_MARK = 0xfeedfacefeedface;
struct Map { uint64_t mark, start, row_bytes, rows, box_bytes, box_rows; };
struct NodeFields { Function* f; unsigned x, y, z, threads, block_y, block_z, shared; void **args, **extra; };
struct Node { NodeFields fields; std::vector<uint64_t> values; };
using Graph = std::vector<Node>;  // a chain, whose nodes' handles count from 1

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
  if (f->device != device || (stream > 2 && (stream - (1ull << 40)) / 100 != device)) return INVALID_HANDLE;
  if (!x || y > 65535 || z > 65535 || threads > 1024) return INVALID_VALUE;
  usleep(1);  // lets other threads in before the arguments are read
  char line[2048];
  int n = sprintf(line, "%s %d %lu %u %u %u %u", f->name, device, stream, x, y, z, threads);
  for (int i = 0; i < count_args(f->name); i++) n += sprintf(line + n, " %lu", *(uint64_t*)args[i]);
  dprintf(1, "%s\n", line);
  return 0;
}

static Node copy_node(const NodeFields* fields) {
  Node node{*fields};
  for (int i = 0; i < count_args(fields->f->name); i++) node.values.push_back(*(uint64_t*)fields->args[i]);
  return node;
}

// Logs a launch's shared memory, and the maps that come first among the arguments of one that has some.
static void** after_maps(unsigned shared, void** args) {
  if (shared) dprintf(1, "shared %u\n", shared);
  for (const Map* map; shared && *(uint64_t*)*args == MAP_MARK; args++)
    map = (const Map*)*args, dprintf(1, "map %lu %lu %lu %lu %lu\n", map->start, map->row_bytes, map->rows, map->box_bytes, map->box_rows);
  return args;
}

#define LAUNCH(name, device)                                                                                     \
  int name(Function* f, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y, unsigned block_z, \
           unsigned shared, uint64_t stream, void** args, void** extra) {                                        \
    if (block_y != 1 || block_z != 1 || shared > f->most_shared || extra) return INVALID_VALUE;                  \
    return launch(device, f, x, y, z, threads, stream, after_maps(shared, args));                                \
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
  if (c->count) {
    const int* attribute = (const int*)c->attributes;
    if (c->count != 1 || attribute[0] != 6 || attribute[2] != 1) return INVALID_VALUE;
  }
  return cuLaunchKernel(f, c->x, c->y, c->z, c->threads, c->block_y, c->block_z, c->shared, c->stream, args, extra);
}
int cuFuncSetAttribute(Function* f, int attribute, int value) {
  if (attribute == 8) f->most_shared = value;
  return attribute == 8 ? (value > 227 * 1024 ? INVALID_VALUE : 0) : attribute == 9 && value <= 100 ? 0 : INVALID_VALUE;
}
int cuTensorMapEncodeTiled(Map* map, int type, unsigned rank, uint64_t start, const uint64_t* sizes, const uint64_t* strides,
                           const unsigned* box, const unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
  const bool is_aligned = (uint64_t)map % 64 == 0 && start % 16 == 0 && strides[0] % 16 == 0;
  const bool is_plain = type == 0 && rank == 2 && strides[0] == sizes[0] && steps[0] == 1 && steps[1] == 1 && !interleave && !fill;
  if (!is_aligned || !is_plain || swizzle < 1 || swizzle > 3 || promotion > 3 || box[0] != 16u << swizzle || box[1] - 1 > 255) return INVALID_VALUE;
  return *map = {MAP_MARK, start, sizes[0], sizes[1], box[0], box[1]}, 0;
}
int cuStreamGetCtx(uint64_t stream, int** found) {
  static int green;
  return *found = getenv("STAND_IN_GREEN") ? &green : stream > 2 ? &contexts[(stream - (1ull << 40)) / 100] : context, 0;
}
int cuStreamIsCapturing(uint64_t, int* status) { return *status = !!getenv("STAND_IN_CAPTURING"), 0; }
int cuMemAlloc_v2(uint64_t* address, size_t size) {
  if (getenv("STAND_IN_FULL")) return OUT_OF_MEMORY;
  return *address = (uint64_t)malloc(size), dprintf(1, "allocate %lu %zu\n", *address, size), 0;
}
int cuGraphCreate(Graph** graph, unsigned flags) { return *graph = new Graph, flags ? INVALID_VALUE : 0; }
int cuGraphAddKernelNode(size_t* node, Graph* graph, const size_t* after, size_t count, const NodeFields* fields) {
  if (count != !graph->empty() || (count && *after != graph->size())) return INVALID_VALUE;
  return graph->push_back(copy_node(fields)), *node = graph->size(), 0;
}
int cuGraphInstantiateWithFlags(Graph** instance, Graph* graph, uint64_t flags) { return *instance = new Graph(*graph), flags ? INVALID_VALUE : 0; }
int cuGraphExecKernelNodeSetParams(Graph* instance, size_t node, const NodeFields* fields) { return instance->at(node - 1) = copy_node(fields), 0; }
int cuGraphLaunch(Graph* instance, uint64_t stream) {
  dprintf(1, "graph\n");
  for (auto& [n, values] : *instance) {
    std::vector<void*> args;
    for (auto& value : values) args.push_back(&value);
    if (int status = cuLaunchKernel(n.f, n.x, n.y, n.z, n.threads, n.block_y, n.block_z, n.shared, stream, args.data(), n.extra)) return status;
  }
  return 0;
}
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* instance) { return dprintf(1, "destroy\n"), delete instance, 0; }

int hipGetDevice(int* current) { return *current = device, 0; }
int hipSetDevice(int next) { return next < 2 ? (device = next, 0) : INVALID_DEVICE; }
int hipStreamIsCapturing(uint64_t, int* status) { return *status = !!getenv("STAND_IN_CAPTURING"), 0; }
int hipModuleLoadData(Module** m, const void* image) { return load(device, m, image); }
int hipModuleGetFunction(Function** f, Module* m, const char* name) { return find(f, m, name); }
int hipModuleUnload(Module* m) { return delete m, 0; }
const char* hipGetErrorString(int) { return "the stand-in refuses"; }
LAUNCH(hipModuleLaunchKernel, device)
}
