// v and z whose rows are not aligned to 16 bytes, as a bulk copy would need. Each row comes with the bytes between it
// and the aligned address before it, and whoever loads it skips those.
#pragma once

#include "scan/sm90/values.cuh"

namespace mamba3::sm90 {

// The Config of a sweep that takes such rows.
template <class C>
struct Unaligned : C {};

template <class C>
constexpr bool kUnaligned = false;
template <class C>
constexpr bool kUnaligned<Unaligned<C>> = true;

// The elements to skip in a chunk's first eight rows. Each later row is aligned as the eighth before it.
using Skipped = uint8_t[8];

template <class C>
struct alignas(1024) UnalignedTile {
  static constexpr int kPieces = kUnitWidth / 8 + 1;  // of a row

  uint16_t bits[C::T][8 * kPieces];

  // By one warp, which arrives at `barrier` once for each lane's copies, and once more. Past the chunk's end and past P
  // there are zeros.
  MAMBA3_DEVICE void fetch(const Problem& p, const Rows& rows, const Chunk& chunk, const Unit& unit, Skipped& skipped,
                           uint32_t barrier) {
    const int width = 2 * min(p.P - unit.first_column, kUnitWidth), t = lane() / 4, piece = lane() % 4;
    const char* const own = row(rows, chunk.batch, chunk.start + t, unit.head) + 2 * unit.first_column;
    const int before = static_cast<int>(reinterpret_cast<uintptr_t>(own) % 16);
    if (piece == 0) skipped[t] = before / 2;
    const char* source = own - before + 16 * piece;
#pragma unroll 2
    for (int first = 0; first < C::T; first += 8, source += 8 * int64_t{rows.token}) {
      const int remaining = first + t < count(chunk) ? before + width - 16 * piece : 0;
      const uint32_t target = shared_address(&bits[first + t][8 * piece]);
#pragma unroll
      for (int i = 0; i < kPieces; i += 4)
        copy_async_bytes_if(i + piece < kPieces, target + 16 * i, source + 16 * i, min(max(remaining - 16 * i, 0), 16));
      // A row's four lanes ask for the next chunk's row at bytes 0, 44, 88 and 132, which span its 144.
      prefetch_to_l2_if(chunk.start + C::T + first + t < p.S, source + C::T * int64_t{rows.token} + 28 * piece);
    }
    bulk::arrive_after_copies(barrier);
    __syncwarp();
    bulk::arrive_if(lane() == 0, barrier);
  }

  // By a warpgroup.
  MAMBA3_DEVICE ValueFragment<C> load(const Skipped& skipped) const {
    const int t = 2 * lane_column(), column = 16 * warp() + lane_row();
    const uint16_t *const even = &bits[t][skipped[t] + column], *const odd = &bits[t + 1][skipped[t + 1] + column];
    const auto two = [&](int offset) { return __byte_perm(even[offset], odd[offset], 0x5410); };
    ValueFragment<C> fragment;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) fragment.x[k] = {two(64 * kPieces * k), two(64 * kPieces * k + 8)};
    return fragment;
  }
};

}  // namespace mamba3::sm90
