// Codes in words, and words in memory. Code i of a little-endian bit stream starts at bit i * BITS.
#pragma once

template <int BITS> DEVICE u32 extract(const u32* words, int i) {
  const int word = i * BITS / 32, shift = i * BITS % 32;
  const u32 carried = shift + BITS > 32 ? words[word + 1] << (32 - shift) : 0;
  return (words[word] >> shift | carried) & ~0u >> (32 - BITS);
}

// The code's place must hold zeros.
template <int BITS> DEVICE void deposit(u32* words, int i, u32 code) {
  const int word = i * BITS / 32, shift = i * BITS % 32;
  words[word] += code << shift;
  if (shift + BITS > 32) words[word + 1] += code >> (32 - shift);
}

// What one instruction moves.
template <int BYTES> struct alignas(BYTES) Piece { u32 parts[BYTES / 4]; };
template <> struct Piece<2> { u16 parts[1]; };
template <> struct Piece<1> { u8 parts[1]; };

// Between BYTES of memory and words, which start as zeros, in aligned pieces.
template <int BYTES, int PIECE> DEVICE void copy_in(u32* words, const u8* address) {
  CHECK_ACCESS(address, BYTES, PIECE);
  constexpr int PART = PIECE < 4 ? PIECE : 4, PARTS = PIECE / PART;
  UNROLL for (int i = 0; i < BYTES / PIECE; i++) {
    const Piece<PIECE> piece = reinterpret_cast<const Piece<PIECE>*>(address)[i];
    UNROLL for (int k = 0; k < PARTS; k++) deposit<8 * PART>(words, i * PARTS + k, piece.parts[k]);
  }
}

template <int BYTES, int PIECE> DEVICE void copy_out(u8* address, const u32* words) {
  CHECK_ACCESS(address, BYTES, PIECE);
  constexpr int PART = PIECE < 4 ? PIECE : 4, PARTS = PIECE / PART;
  UNROLL for (int i = 0; i < BYTES / PIECE; i++) {
    Piece<PIECE> piece;
    UNROLL for (int k = 0; k < PARTS; k++) piece.parts[k] = extract<8 * PART>(words, i * PARTS + k);
    reinterpret_cast<Piece<PIECE>*>(address)[i] = piece;
  }
}

// The same for global memory.
template <int BYTES, int PIECE> DEVICE void load(u32* words, const u8* address) { copy_in<BYTES, PIECE>(words, address); }

template <int BYTES, int PIECE> DEVICE void store(u8* address, const u32* words) { copy_out<BYTES, PIECE>(address, words); }

// A moderate number in any float type, for a vector that lies beyond the edge.
template <int WORDS> DEVICE void fill_with_floats(u32 (&words)[WORDS]) {
  UNROLL for (int i = 0; i < WORDS; i++) words[i] = 0x3c3c3c3c;
}

template <int BYTES> DEVICE void forward(u8* address, const u8* shared) {
  u32 words[BYTES / 4] = {};
  copy_in<BYTES, BYTES>(words, shared);
  store<BYTES, BYTES>(address, words);
}

// For the end of a row, where `room` bytes are left.
template <int BYTES> DEVICE void store_some(u8* address, const u32* words, u64 room) {
  UNROLL for (int i = 0; i < BYTES; i++) {
    const u32 byte = extract<8>(words, i);
    if (i < room) store<1, 1>(address + i, &byte);
  }
}

template <int BYTES, int PIECE> DEVICE u32 read_bytes(const u8* address) {
  u32 word = 0;
  load<BYTES, PIECE>(&word, address);
  return word;
}

// A code that starts at any bit. Only the bytes that it lies in are touched.
template <int BITS> DEVICE u32 read_bits(const u8* stream, u64 offset) {
  const u32 shift = offset % 8;
  u64 window = 0;
  UNROLL for (int i = 0; i < (BITS + 14) / 8; i++)
    if (8 * i < shift + BITS) window |= u64(read_bytes<1, 1>(stream + offset / 8 + i)) << 8 * i;
  return window >> shift & ~0u >> (32 - BITS);
}

DEVICE u64 read_seed(const u8* address) {
  return read_bytes<4, 4>(address) | u64(read_bytes<4, 4>(address + 4)) << 32;
}

// Entry `number` of a vector of int32, clamped to between 0 and `most`.
DEVICE u64 read_offset(const u8* vector, u64 number, u64 most) {
  const i32 entry = read_bytes<4, 4>(vector + 4 * number);
  return entry < 0 ? 0 : lesser(entry, most);
}

constexpr u64 NO_ROW = ~0ull;

// Entry `number` of a vector of int32 or int64. A negative one is beyond any count of rows.
template <int BYTES> DEVICE u64 read_row(const u8* vector, u64 number) {
  u32 words[2] = {};
  load<BYTES, BYTES>(words, vector + BYTES * number);
  return BYTES == 4 ? u64(i64(i32(words[0]))) : u64(words[1]) << 32 | words[0];
}

// The same where each entry stands for a run of rows, of which there are `count`.
template <int BYTES> DEVICE u64 read_row(const u8* vector, u64 row, u64 run, u64 count) {
  const u64 entry = read_row<BYTES>(vector, row / run);
  return entry < count / run ? entry * run + row % run : NO_ROW;
}
