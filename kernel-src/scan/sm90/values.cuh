// v, z, y and their gradients, which bulk copies move through tiles in shared memory. A warp reads and writes only its
// own 16 columns of a tile.
#pragma once

#include "device/sm90/signal.cuh"
#include "scan/sweeps/weights.cuh"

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

  MAMBA3_DEVICE ValueFragment<C> load() const {
    Fragment words;
#pragma unroll
    for (int i = 0; i < C::T / 16; ++i) load_matrices<true>(words.x + 4 * i, piece(i));
    ValueFragment<C> fragment;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) fragment.x[k] = {words.at(k, 0), words.at(k, 1)};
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
      if (bulk::elect())
        bulk::store_box(shared_address(this), map, unit.first_column, chunk.start, unit.head, chunk.batch);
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
    bulk::commit_stores(), bulk::await_reads();
    __syncwarp();
  }

 private:
  MAMBA3_DEVICE uint32_t piece(int block) const {
    return piece_address<kTransposed>(*reinterpret_cast<const Tile*>(this), warp(), block);
  }
};

// The parameters on the values' side, in shared memory. With half = z mimo_z / 2 the gate is half (1 + tanh(half)), so
// `o` has the product of mimo_o and `half_z`.
template <class C, bool = C::R == 1>
struct Factors {
  RankTable<C::R> v, o, half_z;
  float D;

  MAMBA3_DEVICE void fill(const Problem& p, const Unit& unit) {
    const MimoReader entry{p, unit};
    v.fill([&](int h, int r) { return entry(p.in.mimo_v, h, r); });
    o.fill([&](int h, int r) { return 0.5f * entry(p.in.mimo_z, h, r) * entry(p.in.mimo_o, h, r); });
    half_z.fill([&](int h, int r) { return 0.5f * entry(p.in.mimo_z, h, r); });
    if (threadIdx.x == 0) D = read_or(0, p.in.D, unit.head);
  }
};

// One rank has constants in place of those tables, and Mamba-2 a D for each column.
template <class C>
struct Factors<C, true> : Mimo<C, true> {
  typename Mimo<C, true>::template Constant<1> o;
  float D;

  MAMBA3_DEVICE void fill(const Problem& p, const Unit& unit) {
    if constexpr (C::kMamba2) Mimo<C, true>::fill(p, unit);
    if (threadIdx.x == 0) D = C::kMamba2 ? 0 : read_or(0, p.in.D, unit.head);
  }
};

// The sum over ranks of a matrix times a table.
template <class C>
MAMBA3_DEVICE PerValue<C> sum_ranks(const Accumulator& matrix, const PerRank<C::R>& factor) {
  PerValue<C> sums;
  for_elements<C>(matrix, [&](int r, int k, int h, int e, float x) {
    float& sum = sums.x[k][h][e];
    sum = r == 0 ? x * factor.x[h][r] : fmaf(x, factor.x[h][r], sum);
  });
  return sums;
}

// X, each rank's copy of v.
template <class C>
MAMBA3_DEVICE Fragment spread_values(const ValueFragment<C>& v, const Factors<C>& factors) {
  if constexpr (C::R == 1) {
    Fragment X;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) X.at(k, 0) = v.x[k].x, X.at(k, 1) = v.x[k].y;
    return X;
  } else {
    return pack(spread(v.numbers(), factors.v));
  }
}

// X times a weight for each token.
template <class C>
MAMBA3_DEVICE Fragment weigh_values(const ValueFragment<C>& v, const Factors<C>& factors, const float* weights) {
  return pack(spread(scaled(v.numbers(), own_tokens<C>(weights)), factors.v));
}

}  // namespace mamba3::sm90
