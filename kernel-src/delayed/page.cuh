// One head's page: its state as of the last write, and a ring of the tokens since. ops/delayed/pages.py has the same
// layout. With C = window + 1 entries, and R rounded up to a power of two, its parts are in this order:
//
//   upper    (P, N)     the state, rounded to bfloat16, in the order of mma.sync's fragments
//   lower    (P, N)     what that rounding took from the float32's bits. Only a lossless pool has it
//   keys     (C, R, N)  with their bias and rotation; bfloat16 in a bfloat16 pool, and else float32
//   values   (C, P)     before mimo_v, in the pool's dtype
//   angles   (C, Na)    float32, with Na rounded up to 4
//   scalars  (C)
//   mimo_v   (R, P)     float32, so that the page alone gives the complete state
#pragma once

#include <utility>

#include "delayed.h"
#include "device/values.cuh"

namespace mamba3 {

// A token adds `now` X^T K to the state, and `late` times the same of the token before, which it also decays.
struct alignas(16) Scalars {
  float adt, now, late, unused;
};

constexpr int round_up(int x, int multiple) { return (x + multiple - 1) / multiple * multiple; }
constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::Float32 ? 4 : 2; }

// Gives out consecutive parts of a buffer, each 16-byte aligned.
struct Offsets {
  int bytes = 0;
  int take(int size) { return std::exchange(bytes, bytes + round_up(size, 16)); }
};

struct PageLayout {
  int entries, rank_shift, angle_count, key_bytes;
  int lower, keys, values, angles, scalars, mimo_v;

  explicit PageLayout(const DelayedPool& p)
      : entries(p.window + 1),
        rank_shift((p.R > 1) + (p.R > 2) + (p.R > 4)),
        angle_count(round_up(p.Na, 4)),
        key_bytes(p.dtype == Dtype::Bfloat16 ? 2 : 4) {
    Offsets page{2 * p.P * p.N};
    lower = page.take(p.lossless * 2 * p.P * p.N);
    keys = page.take((entries << rank_shift) * p.N * key_bytes);
    values = page.take(entries * p.P * bytes_of(p.dtype));
    angles = page.take(entries * angle_count * 4);
    scalars = page.take(entries * sizeof(Scalars));
    mimo_v = page.bytes;
  }
};

MAMBA3_DEVICE Mark& mark_of(const DelayedPool& pool, int64_t slot, int head) {
  return *reinterpret_cast<Mark*>(pool.marks.data + slot * pool.marks.batch + head * pool.marks.head);
}

// Whatever the memory holds, the result names entries inside the ring.
MAMBA3_DEVICE Mark bounded(Mark mark, const DelayedPool& pool) {
  mark.start = min(max(mark.start, 0), pool.window), mark.count = min(max(mark.count, 0), pool.window + 1);
  mark.drafted = min(max(mark.drafted, 0), min(mark.count, kLongestDraft));
  return mark;
}

// A lane's share of 16 x 16 elements of the state. Lane 4g + c has columns 2c and 2c + 1 of the rows g and g + 8, and
// then the same 8 columns on. That is both the left operand of one product and the sums of two.
struct StateFragment {
  float x[8];

  MAMBA3_DEVICE StateFragment() {}

  MAMBA3_DEVICE StateFragment(uint4 upper, uint4 lower) {
    const uint32_t high[] = {upper.x, upper.y, upper.z, upper.w}, low[] = {lower.x, lower.y, lower.z, lower.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[2 * i] = __uint_as_float((high[i] << 16) + static_cast<int16_t>(low[i]));
      x[2 * i + 1] = __uint_as_float((high[i] & 0xffff0000u) + (static_cast<int32_t>(low[i]) >> 16));
    }
  }

  // Rounds up where the lower half and `carry(i)` pass 2^16. That has 16 bits for each element of word i.
  template <class Carry>
  MAMBA3_DEVICE uint4 upper(Carry carry) const {
    return words([&](int i) {
      const uint32_t both = carry(i);
      return __byte_perm(bits(2 * i) + (both & 0xffff), bits(2 * i + 1) + (both >> 16), 0x7632);
    });
  }

  MAMBA3_DEVICE uint4 nearest_upper() const {
    return upper([](int) { return 0x80008000u; });
  }

  MAMBA3_DEVICE uint4 lower() const {
    return words([&](int i) { return __byte_perm(bits(2 * i), bits(2 * i + 1), 0x5410); });
  }

 private:
  // A carry would turn the hardware's NaN into a zero.
  MAMBA3_DEVICE uint32_t bits(int i) const { return x[i] != x[i] ? 0x7fc00000u : __float_as_uint(x[i]); }

  template <class Word>
  static MAMBA3_DEVICE uint4 words(Word word) {
    return {word(0), word(1), word(2), word(3)};
  }
};

// MurmurHash3's finaliser.
MAMBA3_DEVICE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

}  // namespace mamba3
