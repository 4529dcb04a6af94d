// Models of the matrix instructions, from the operand layouts in the vendors' manuals.

#include <machine.h>

namespace Simulator {
namespace {

// The `count` 16-bit values that another lane holds in `words`, a step of `stride` words apart.
void fetch(Type type, float* values, const u32* words, int stride, int count, u32 lane) {
  for (int i = 0; i < count; i += 2) {
    const u32 word = exchange(words[i / 2 * stride], lane);
    values[i] = widen(type, word & 0xffff), values[i + 1] = widen(type, word >> 16);
  }
}

// Products are exact, and their sum is rounded once.
float accumulate(float sum, const float* a, const float* b) {
  double total = sum;
  for (int k = 0; k < 16; k++) total += double(a[k]) * b[k];
  return total;
}

}  // namespace

// Four lanes share rows g and g + 8 of A, and column g of B. Each has two columns of both rows of sums.
void mma_16x8x16(Type type, float* sums, const u32* a, const u32* b) {
  const u32 group = thread % 32 / 4, member = thread % 4;
  float rows[2][16], columns[2][16];
  for (int i = 0; i < 2; i++)
    for (int other = 0; other < 4; other++) {
      fetch(type, rows[i] + 4 * other, a + i, 2, 4, 4 * group + other);
      fetch(type, columns[i] + 4 * other, b, 1, 4, 4 * (2 * member + i) + other);
    }
  for (int i = 0; i < 4; i++) sums[i] = accumulate(sums[i], rows[i / 2], columns[i % 2]);
}

// Lane n has a part of row n % 16 of A and of that column of B, and consecutive rows of that column of sums.
// This is CDNA's MFMA with 64 lanes, and RDNA 4's WMMA with 32.
void mfma_16x16x16(Type type, u32 lanes, float* sums, const u32* a, const u32* b) {
  const u32 lane = thread % lanes, share = 256 / lanes;
  float row[16], column[16];
  for (u32 part = 0; part < lanes / 16; part++) fetch(type, column + share * part, b, 1, share, 16 * part + lane % 16);
  for (u32 i = 0; i < share; i++) {
    for (u32 part = 0; part < lanes / 16; part++) fetch(type, row + share * part, a, 1, share, 16 * part + lane / 16 * share + i);
    sums[i] = accumulate(sums[i], row, column);
  }
}

}  // namespace Simulator
