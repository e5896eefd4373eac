// From dQ or dK in registers to the gradients of the angle and of q or k.
#pragma once

#include "scan/sweeps/keys.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

// One block of a chunk's running sum over the units of a slice, in the layout of slice_offset. The same thread
// reads and writes each element.
template <class C>
struct SliceSum {
  static constexpr int kRanks = C::R == 1 ? 1 : 2;  // that one vector holds
  static constexpr int kTokenElements = C::kBlocks * 4 * C::R;
  struct alignas(8 * kRanks) Vector {
    uint32_t x[kRanks][2];
  };

  // Calls body(vector, k, j) for each of this thread's vectors; it holds j and, if there are two, j + K.
  template <class Body>
  static MAMBA3_DEVICE void each(uint2* plane, int block, Body body) {
    uint2* first = in_global(plane) + (lane_row() * kTokenElements + kRanks * lane_column());
#pragma unroll
    for (int k = 0; k < C::K; ++k) {
#pragma unroll
      for (int r = 0; r < C::R; r += kRanks) {
        body(*reinterpret_cast<Vector*>(first + 8 * k * kTokenElements + 4 * (block * C::R + r)), k, r * C::K + k);
      }
    }
  }

  // Zeros for tokens from `tokens` on.
  static MAMBA3_DEVICE Packed load(uint2* plane, int block, int tokens) {
    Packed sum{};
    each(plane, block, [&](const Vector& stored, int k, int j) {
      if (8 * k + lane_row() >= tokens) return;
      const Vector vector = stored;
#pragma unroll
      for (int i = 0; i < 2 * kRanks; ++i) sum.at(j + i / 2 * C::K, i % 2) = vector.x[i / 2][i % 2];
    });
    return sum;
  }

  static MAMBA3_DEVICE void store(uint2* plane, int block, int tokens, const Packed& before, const Sums& own) {
    Packed sum = pack(own);
#pragma unroll
    for (int i = 0; i < 16; ++i) sum.x[i] = transpose_matrix(sum.x[i]);
    each(plane, block, [&](Vector& stored, int k, int j) {
      Vector vector;
#pragma unroll
      for (int i = 0; i < 2 * kRanks; ++i) {
        const int at = 2 * (j + i / 2 * C::K) + i % 2;
        vector.x[i / 2][i % 2] = Bf16::add(sum.x[at], before.x[at]);
      }
      if (8 * k + lane_row() < tokens) stored = vector;
    });
  }

  // Asks L2 for this warp's plane of the chunk, one line a lane.
  static MAMBA3_DEVICE void prefetch(const uint2* plane, int tokens) {
    if (16 * lane() < tokens * kTokenElements) prefetch_to_l2(plane + 16 * lane());
  }
};

// The gradient of one block of a chunk's angles, which the reverse sweep adds to the forward one's.
template <class C>
struct AngleSum {
  template <class Body>
  static MAMBA3_DEVICE void each(float* block, int tokens, Body body) {
    float* first = in_global(block) + (2 * lane_column() * kBlockPairs + threadIdx.x / 4);
    const int remaining = tokens - 2 * lane_column();
#pragma unroll
    for (int i = 0; i < 2 * C::K; ++i) {
      const int t = i / 2 * 8 + i % 2;
      if (t < remaining) body(first[t * kBlockPairs], i / 2, i % 2);
    }
  }

  static MAMBA3_DEVICE PerToken<C> load(float* block, int tokens) {
    PerToken<C> sum{};
    each(block, tokens, [&](float& stored, int k, int e) { sum.x[k][e] = stored; });
    return sum;
  }

  static MAMBA3_DEVICE void store(float* block, int tokens, const PerToken<C>& sum) {
    each(block, tokens, [&](float& stored, int k, int e) { stored = sum.x[k][e]; });
  }
};

// Adds the angle's gradient to `angle`, and turns `gradient` back. `keys` holds the rounded values that the products
// saw: only on those do a query's and a key's terms cancel as they should.
template <class C>
MAMBA3_DEVICE void turn_back(Sums& gradient, const Packed& keys, const Turns<C>& turns, PerToken<C>& angle) {
  const Sums turned = unpack(keys);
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
