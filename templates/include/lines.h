// Vectors in lines of bytes that begin and end anywhere, as rows of an odd width do. Memory still moves in aligned
// pieces, which are shifted in registers, and only those at a line's ends are taken apart.
#pragma once

// The aligned pieces of WIDE bytes around a vector, where only PIECE divides its `skew` from the first.
template <int BYTES, int PIECE, int WIDE> struct Around {
  static constexpr int PIECES = (BYTES + 2 * WIDE - PIECE - 1) / WIDE, WORDS = PIECES * WIDE / 4;
  u32 words[WORDS + WIDE / 4], skew;
};

// Those of the vector at `aligned + skew`, as in a record of 18 bytes. The buffer must consist of whole pieces.
template <int BYTES, int PIECE, int WIDE> DEVICE void fetch_pieces(Around<BYTES, PIECE, WIDE>& around, const u8* aligned, u32 skew) {
  around.skew = skew;
  UNROLL for (int i = 0; i < around.PIECES; i++)
    if (i * WIDE < skew + BYTES) load<WIDE, WIDE>(around.words + i * WIDE / 4, aligned + i * WIDE);
}

template <int BYTES, int PIECE, int WIDE> DEVICE void take_vector(u32* words, Around<BYTES, PIECE, WIDE>& around) {
  UNROLL for (int step = WIDE / 8; step && 4 * step >= PIECE; step /= 2)
    UNROLL for (int i = 0; i < around.WORDS; i++) {
      const u32 own = around.words[i], later = around.words[i + step];  // a choice of addresses would put the array in memory
      around.words[i] = around.skew & 4 * step ? later : own;
    }
  UNROLL for (int i = 0; 4 * i < BYTES; i++)
    words[i] = PIECE < 4 ? prmt(around.words[i], around.words[i + 1], 0x3210 + around.skew % 4 * 0x1111) : around.words[i];
}

// The vector that begins `before` bytes into a line, with zeros past its end. Nothing outside the line is read.
template <int UNIT, int BYTES, int PIECE, int WIDE>
DEVICE void fetch_from_line(Around<BYTES, PIECE, WIDE>& around, const u8* address, u64 before, u64 length) {
  const u32 skew = u64(address) % WIDE / PIECE * PIECE, room = lesser(length - before, around.PIECES * WIDE);
  if (skew <= before && (skew + BYTES + WIDE - 1) / WIDE * WIDE <= skew + room) return fetch_pieces(around, address - skew, skew);
  UNROLL for (int i = 0; i < BYTES / UNIT; i++)
    if (i * UNIT < room) deposit<8 * UNIT>(around.words, i, read_bytes<UNIT, UNIT>(address + i * UNIT));
}

// A word of codes, with zeros after the first `count`, of which there is one at least.
template <int BITS> DEVICE u32 first_codes(u32 word, u64 count) { return count < 32 / BITS ? word & ~(~0u << count * BITS) : word; }

// A line goes from shared to global memory in two parts. This is one aligned piece, the first from byte `n` on.
DEVICE void forward_middle(u8* line, const u8* shared, u32 length, u32 n) {
  Around<16, 1, 16> around = {{}, u32(-u64(line) % 16)};
  if (n + around.skew + 16 > length) return;
  u32 words[4];
  copy_in<16, 16>(around.words, shared + n);
  if (around.skew) copy_in<16, 16>(around.words + 4, shared + n + 16);
  take_vector(words, around);
  store<16, 16>(line + around.skew + n, words);
}

// The rest is at most 32 bytes, of which this is number `n`: 16 before those pieces, and 16 after.
DEVICE void forward_ends(u8* line, const u8* shared, u32 length, u32 n) {
  const u32 head = lesser(-u64(line) % 16, length), byte = n < 16 ? n : length - (length - head) % 16 + n % 16;
  if (byte >= (n < 16 ? head : length)) return;
  const u32 word = shared[byte];
  store<1, 1>(line + byte, &word);
}
