// v, z, y and their gradients, which bulk copies move through tiles in shared memory. A warp reads and writes only its
// own 16 columns of a tile.
#pragma once

#include "device/sm90/signal.cuh"
#include "scan/sweeps/values.cuh"

namespace mamba3::sm90 {

MAMBA3_DEVICE Unit unit_in_order(const Problem& p, int index) {
  Unit unit(p, index, false);
  unit.in_order = true;
  return unit;
}

// token x column, in the swizzle of a Tile.
template <class C>
struct alignas(1024) ValueTile {
  uint16_t bits[C::T * kUnitWidth];

  // ---- By a warpgroup

  // With zeros from `tokens` on, where the tile may hold another sequence's NaN.
  MAMBA3_DEVICE ValueFragment<C> load(int tokens) const {
    Fragment words;
#pragma unroll
    for (int i = 0; i < C::T / 16; ++i) load_matrices<true>(words.x + 4 * i, piece(i));
    ValueFragment<C> fragment;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) fragment.x[k] = {words.at(k, 0), words.at(k, 1)};
    if (!MAMBA3_SELDOM(tokens < C::T)) return fragment;
    const int remaining = opaque(tokens) - 2 * lane_column();
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) {
      const uint32_t kept = 8 * k + 1 < remaining ? ~0u : 8 * k < remaining ? 0xffffu : 0;
      fragment.x[k].x &= kept, fragment.x[k].y &= kept;
    }
    return fragment;
  }

  MAMBA3_DEVICE void store(const PerValue<C>& values) {
    const auto fragment = ValueFragment<C>::template round<Bf16>(values);
#pragma unroll
    for (int i = 0; i < C::T / 16; ++i) {
      const uint2 first = fragment.x[2 * i], second = fragment.x[2 * i + 1];
      const uint32_t words[] = {first.x, first.y, second.x, second.y};
      store_matrices<true>(piece(i), words);
    }
  }

  // ---- By one thread

  MAMBA3_DEVICE void fetch(const TensorMap& map, const Chunk& chunk, const Unit& unit, uint32_t barrier) {
    bulk::copy_box(shared_address(this), map, unit.first_column, chunk.start, unit.head, chunk.batch, barrier);
  }

  // ---- By one warp

  // Starts to write the chunk's tokens to `rows`. A box would also write those past the end of a partial chunk.
  MAMBA3_DEVICE void write(const Problem& p, const TensorMap& map, const Rows& rows, const Chunk& chunk,
                           const Unit& unit) const {
    if (!MAMBA3_SELDOM(count(chunk) < C::T)) {
      if (bulk::elect()) bulk::store_box(shared_address(this), map, unit.first_column, chunk.start, unit.head, chunk.batch);
      return;
    }
    const int own = opaque(lane()), column = unit.first_column + own % 8 * 8;
#pragma unroll 1
    for (int t = own / 8; t < count(chunk) && column < p.P; t += 4) {
      *reinterpret_cast<uint4*>(row(rows, chunk.batch, chunk.start + t, unit.head) + 2 * column) =
          reinterpret_cast<const uint4*>(bits)[swizzle(t, own % 8) / 16];
    }
    fence_tiles();
  }

  // After this a bulk copy may refill the tiles that the warp has written out.
  static MAMBA3_DEVICE void await_writes() {
    bulk::await_stores();
    __syncwarp();
  }

 private:
  MAMBA3_DEVICE uint32_t piece(int block) const {
    return piece_address<kTransposed>(*reinterpret_cast<const Tile*>(this), warp(), block);
  }
};

// X, each rank's copy of v.
template <class C>
MAMBA3_DEVICE Fragment spread_values(const ValueFragment<C>& v, const Mimo<C>& mimo) {
  if constexpr (C::kMamba2) {
    Fragment X;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) X.at(k, 0) = v.x[k].x, X.at(k, 1) = v.x[k].y;
    return X;
  } else {
    return pack(spread(v.numbers(), mimo.v));
  }
}

}  // namespace mamba3::sm90
