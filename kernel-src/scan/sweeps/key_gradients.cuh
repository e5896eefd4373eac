// From dQ or dK in registers to the angle's gradient, and back through the turn.
#pragma once

#include "scan/sweeps/keys.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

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
