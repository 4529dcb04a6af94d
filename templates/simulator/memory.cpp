// The memory that a kernel may touch.
#include <simulator.h>
#include <string.h>

namespace Simulator {

static Image image;
static const Buffer *first, *last;

alignas(1024) u8 shared[MAX_SHARED];
static u32 shared_bytes;

void set_memory(const Image& library, const Buffer* buffers, u64 count) {
  image = library, first = buffers, last = buffers + count;
}

// Byte by byte, because ASan would object to a memset across its red zones.
__attribute__((no_sanitize_address)) void poison_shared(u8 byte, u32 launched_bytes) {
  memset(shared, byte, shared_bytes = launched_bytes);
  for (volatile char* p = image.shared; p < image.end; p++) *p = byte;
}

static bool inside(u64 address, u64 bytes, const char* start, u64 size) {
  return bytes <= size && address - u64(start) <= size - bytes;
}

static u64 distance(u64 address, const Buffer& buffer) {
  const u64 start = u64(buffer.start), end = start + buffer.bytes;
  return address < start ? start - address : address < end ? 0 : address - end + 1;
}

static void refuse(const char* what, u64 address, u64 bytes) {
  const Buffer* nearest = first;
  for (const Buffer* buffer = first; buffer != last; buffer++)
    if (distance(address, *buffer) < distance(address, *nearest)) nearest = buffer;
  if (nearest == last) return fault("%s access of %llu bytes", what, bytes);
  const long long offset = address - u64(nearest->start);
  fault("%s access of %llu bytes at byte %lld of '%s', which has %llu", what, bytes, offset, nearest->name, nearest->bytes);
}

void check_shared(const u8* address, u64 bytes, u64 alignment) {
  const char* what = u64(address) & (alignment - 1) ? "misaligned" : inside(u64(address), bytes, (char*)shared, shared_bytes) ? nullptr : "out-of-bounds";
  if (what) fault("%s access of %llu bytes at byte %ld of shared memory, which has %u", what, bytes, address - shared, shared_bytes);
}

void check_access(const void* pointer, u64 bytes, u64 alignment) {
  const u64 address = u64(pointer);
  if (inside(address, 1, (char*)shared, MAX_SHARED)) return check_shared((const u8*)pointer, bytes, alignment);
  if (address & (alignment - 1)) return refuse("misaligned", address, bytes);
  for (const Buffer* buffer = first; buffer != last; buffer++)
    if (inside(address, bytes, buffer->start, buffer->bytes)) return;
  if (!inside(address, bytes, image.start, image.end - image.start)) refuse("out-of-bounds", address, bytes);
}

}  // namespace Simulator
