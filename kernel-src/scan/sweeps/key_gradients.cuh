// From dQ or dK in registers to the gradients of the angle, the bias and q or k.
#pragma once

#include "scan/slices.cuh"
#include "scan/sweeps/keys.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

// One block of a chunk's running sum over the units of a slice. The same thread reads and writes each element.
template <class C>
struct SliceSum {
  static constexpr int kRanks = C::R == 1 ? 1 : 2;  // that one vector holds
  struct alignas(8 * kRanks) Vector {
    uint32_t x[kRanks][2];
  };
  Vector* first;
  int remaining;

  MAMBA3_DEVICE SliceSum(const Problem& p, uint2* dkeys, int slice, int block, const Chunk& chunk)
      : first(reinterpret_cast<Vector*>(
            dkeys + slice_offset(p, slice, 4 * block + warp(), first_token(p, chunk) + lane_row(), 0, lane_column()))),
        remaining(count(chunk) - lane_row()) {}

  // Calls body(vector, j) for each vector that exists; it holds j and, if there are two, j + K.
  template <class Body>
  MAMBA3_DEVICE void each(Body body) const {
#pragma unroll
    for (int k = 0; k < C::K; ++k) {
      if (8 * k >= remaining) continue;
#pragma unroll
      for (int r = 0; r < C::R; r += kRanks) body(first[(32 * k * C::R + 4 * r) / kRanks], r * C::K + k);
    }
  }

  MAMBA3_DEVICE Packed load(bool started) const {
    Packed sum{};
    if (!started) return sum;
    each([&](const Vector& stored, int j) {
      const Vector vector = stored;
#pragma unroll
      for (int i = 0; i < 2 * kRanks; ++i) sum.at(j + i / 2 * C::K, i % 2) = vector.x[i / 2][i % 2];
    });
    return sum;
  }

  MAMBA3_DEVICE void store(const Packed& before, const Sums& own) const {
    Packed sum = pack(own);
#pragma unroll
    for (int i = 0; i < 16; ++i) sum.x[i] = Bf16::add(transpose_matrix(sum.x[i]), before.x[i]);
    each([&](Vector& stored, int j) {
      Vector vector;
#pragma unroll
      for (int i = 0; i < 2 * kRanks; ++i) vector.x[i / 2][i % 2] = sum.at(j + i / 2 * C::K, i % 2);
      stored = vector;
    });
  }
};

// Asks L2 for a chunk's running sums, one line a thread.
template <class C>
MAMBA3_DEVICE void prefetch_slice_sum(const Problem& p, const uint2* dkeys, int slice, const Chunk& chunk) {
  const int block = lane() / 16, t = lane() % 16 * (C::T / 16);
  if (block < C::kBlocks && t < count(chunk)) {
    prefetch_to_l2(dkeys + slice_offset(p, slice, 4 * block + warp(), first_token(p, chunk) + t, 0, 0));
  }
}

// The gradient of one block of a chunk's angles, which the reverse sweep adds to the forward one's.
template <class C>
struct AngleSum {
  float* first;
  int stride, remaining;

  MAMBA3_DEVICE AngleSum(const Problem& p, float* turn, const Unit& unit, int block, const Chunk& chunk)
      : first(turn + (int64_t{unit.index} * p.tokens + first_token(p, chunk) + 2 * lane_column()) * turned_pairs(p) +
              kBlockPairs * block + threadIdx.x / 4),
        stride(turned_pairs(p)),
        remaining(count(chunk) - 2 * lane_column()) {}

  template <class Body>
  MAMBA3_DEVICE void each(Body body) const {
#pragma unroll
    for (int i = 0; i < 2 * C::K; ++i) {
      const int t = i / 2 * 8 + i % 2;
      if (t < remaining) body(first[t * stride], i / 2, i % 2);
    }
  }

  MAMBA3_DEVICE PerToken<C> load() const {
    PerToken<C> sum{};
    each([&](float& stored, int k, int e) { sum.x[k][e] = stored; });
    return sum;
  }

  MAMBA3_DEVICE void store(const PerToken<C>& sum) const {
    each([&](float& stored, int k, int e) { stored = sum.x[k][e]; });
  }
};

// Adds the angle's gradient to `angle`, and turns `gradient` back. `keys` holds the rounded values that the products
// saw: only on those do a query's and a key's terms cancel as they should.
template <class C>
MAMBA3_DEVICE void turn_back(Sums& gradient, const Tile& keys, const Turns<C>& turns, PerToken<C>& angle) {
  const Sums turned = unpack(load<kTransposed>(keys));
  for_elements<C>(gradient, [&](int r, int k, int h, int e, float& da) {
    if (h == 1) return;
    const int j = r * C::K + k;
    float& db = gradient.at(j, 1, e);
    angle.x[k][e] = fmaf(db, turned.at(j, 0, e), fmaf(-da, turned.at(j, 1, e), angle.x[k][e]));
    const float2 back = turns.at[k][e].undo(da, db);
    da = back.x, db = back.y;
  });
}

}  // namespace mamba3
