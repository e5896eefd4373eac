// From dQ or dK in registers to the gradients of the angle and of the bias.
#pragma once

#include "scan/sweeps/keys.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

// The gradient of one panel of a chunk's angles, which the reverse sweep adds to the forward one's.
template <class C>
struct AngleSum {
  template <class Body>
  static MAMBA3_DEVICE void each(float* panel, int tokens, Body body) {
    float* first = panel + (2 * lane_column() * kPanelPairs + threadIdx.x / 4);
    const int remaining = tokens - 2 * lane_column();
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) {
      const int t = i / 2 * 8 + i % 2;
      body(t < remaining, first + t * kPanelPairs, i / 2, i % 2);
    }
  }

  static MAMBA3_DEVICE PerToken<C> load(float* panel, int tokens) {
    PerToken<C> sum{};
    each(panel, tokens,
         [&](bool exists, const float* address, int k, int e) { sum.x[k][e] = load_if(exists, address); });
    return sum;
  }

  static MAMBA3_DEVICE void store(float* panel, int tokens, const PerToken<C>& sum) {
    each(panel, tokens, [&](bool exists, float* address, int k, int e) { store_if(exists, address, sum.x[k][e]); });
  }
};

// The gradient of a bias: the sum over tokens, for each pair, side and rank. A product with a matrix of ones and zeros
// takes the sum, and leaves each panel and rank in a column of its own, so that it fits in four registers.
template <class C>
struct BiasSum {
  static constexpr int kSets = (C::kPanels * C::R + 7) / 8;  // two at R = 8
  float x[kSets][4] = {};                                    // (side, e) of column 8 set + 2c + e = panel * R + r

  MAMBA3_DEVICE void add(const Fragment& dkeys, int panel) { add_to(x[panel * C::R / 8], dkeys, panel); }

  // The running sum stays off the tensor cores, which truncate.
  MAMBA3_DEVICE void add(const Accumulator& dkeys, int panel) {
    float own[4] = {};
    add_to(own, pack_remainder(dkeys), panel), add_to(own, pack(dkeys), panel);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[0][i] += own[i];
  }

  // `target` is one head's (R, N).
  MAMBA3_DEVICE void store(const Problem& p, float* target) const {
#pragma unroll
    for (int i = 0; i < 4 * kSets; ++i) {
      const int column = i / 4 * 8 + 2 * lane_column() + i % 2, r = column % C::R,
                pair = column / C::R * kPanelPairs + threadIdx.x / 4;
      if (pair < p.pairs && r < p.R) target[r * p.N + pair_column(p, pair, i / 2 % 2)] = x[i / 4][i % 4];
    }
  }

 private:
  static MAMBA3_DEVICE void add_to(float (&sums)[4], const Fragment& dkeys, int panel) {
    constexpr uint32_t kOnes = 0x3f803f80;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = opaque(lane_row());
      const auto picks = [&](int j) { return column == (panel * C::R + j / C::kTokenGroups) % 8 ? kOnes : 0; };
      const uint32_t both[] = {picks(2 * i), picks(2 * i + 1)};
      warp_mma(sums, dkeys.x + 4 * i, both);
    }
  }
};

// Adds the angle's gradient to `angle`, and rotates `gradient` back. `keys` holds the rounded values that the products
// saw: only on those do a query's and a key's terms cancel as they should.
template <class C>
MAMBA3_DEVICE void rotate_back(Accumulator& gradient, const typename C::Fragment& keys, const Rotations<C>& rotations,
                               PerToken<C>& angle) {
  const Accumulator rotated = numbers(keys);
  for_elements<C>(gradient, [&](int r, int k, int h, int e, float& da) {
    if (h == 1) return;
    const int j = r * C::kTokenGroups + k;
    float& db = gradient.at(j, 1, e);
    angle.x[k][e] = fmaf(db, rotated.at(j, 0, e), fmaf(-da, rotated.at(j, 1, e), angle.x[k][e]));
    const float2 back = rotations.at[k][e].undo(da, db);
    da = back.x, db = back.y;
  });
}

}  // namespace mamba3
