// The memory that a kernel may touch.
#include <simulator.h>

namespace Simulator {

static Image image;
static const Buffer *first, *last;

void set_memory(const Image& library, const Buffer* buffers, u64 count) {
  image = library, first = buffers, last = buffers + count;
}

// Byte by byte, because ASan would object to a memset across its red zones.
__attribute__((no_sanitize_address)) void poison_shared(u8 byte) {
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

void check_access(const void* pointer, u64 bytes, u64 alignment) {
  const u64 address = u64(pointer);
  if (address & (alignment - 1)) return refuse("misaligned", address, bytes);
  for (const Buffer* buffer = first; buffer != last; buffer++)
    if (inside(address, bytes, buffer->start, buffer->bytes)) return;
  if (!inside(address, bytes, image.start, image.end - image.start)) refuse("out-of-bounds", address, bytes);
}

}  // namespace Simulator
