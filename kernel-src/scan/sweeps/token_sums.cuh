// The sums of M = A * dA * mask, of A and dA before their mask, along a token's row, from which the gradients of its
// weights follow. In reverse they leave out the token's own weight, whose gradient is wanted and may not be found by
// dividing by it.
#pragma once

#include "scan/sweeps/state.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

template <int Count>
struct alignas(4 * Count) Shares {
  float x[Count];

  MAMBA3_DEVICE float sum() const {
    const Shares copy = *this;
    float total = copy.x[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) total += copy.x[i];
    return total;
  }
};

// Sums each of a thread's numbers for its tokens (k, e) over the warp's rows, and leaves the warp's share for each
// token.
template <class C>
MAMBA3_DEVICE void share_by_warp(float (&sums)[2 * C::kTokenGroups], Shares<kWarps> (&shares)[C::T]) {
  sum_and_deal<2 * C::kTokenGroups, 4>(sums);
#pragma unroll
  for (int i = 0; i < (C::kTokenGroups + 3) / 4; ++i) {
    const int dealt = lane_row() * C::kTokenGroups / 4 + i, t = dealt / 2 * 8 + 2 * lane_column() + dealt % 2;
    if (lane_row() * C::kTokenGroups % 4 == 0) shares[t].x[warp()] = sums[i];
  }
}

// <S Q^T, in * dY> for each token.
template <class C>
MAMBA3_DEVICE void share_carried(const Accumulator& read, const Accumulator& scaled_dY,
                                 Shares<kWarps> (&shares)[C::T]) {
  float sums[2 * C::kTokenGroups] = {};
  for_elements<C>(read, [&](int r, int k, int h, int e, float x) {
    sums[2 * k + e] = fmaf(x, scaled_dY.at(r * C::kTokenGroups + k, h, e), sums[2 * k + e]);
  });
  share_by_warp<C>(sums, shares);
}

// <dS K^T, X> for each token, with the first already gathered over the ranks by mimo_v.
template <class C>
MAMBA3_DEVICE void share_carried(const PerValue<C>& read, const PerValue<C>& v, Shares<kWarps> (&shares)[C::T]) {
  float sums[2 * C::kTokenGroups] = {};
#pragma unroll
  for (int i = 0; i < 4 * C::kTokenGroups; ++i) {
    const int k = i / 4, h = i / 2 % 2, e = i % 2;
    sums[2 * k + e] = fmaf(read.x[k][h][e], v.x[k][h][e], sums[2 * k + e]);
  }
  share_by_warp<C>(sums, shares);
}

// One chunk's, in shared memory. A barrier lies between filling them and `store`.
template <class C>
struct TokenShares {
  Shares<kWarps> carried[C::T];                // through the carried state, by warp
  Shares<C::R> earlier[C::T], diagonal[C::T];  // inside the chunk, by rank

  // Masks A and dA, and meanwhile takes the sums inside the chunk.
  template <bool Reverse>
  MAMBA3_DEVICE void mask_and_add(Accumulator& rA, Accumulator& rdA, const Weights<C>& weights, float D) {
    const Skip<C> skip(D);
    float off[2] = {}, on[2] = {};
    for_mask<C, Reverse>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
      float product = rA.at(k, h, e) * rdA.at(k, h, e);
#pragma unroll
      for (int j = k; j < 8; j += C::kTokenGroups) {
        if (j > k) product = fmaf(rA.at(j, h, e), rdA.at(j, h, e), product);
        skip.mask(rA, j, h, e, entry.weight);
        rdA.at(j, h, e) *= entry.weight;
      }
      if constexpr (Reverse) {
        off[h] = fmaf(product, entry.decay, off[h]);
        if (entry.diagonal) on[h] = product;
      } else if (!entry.diagonal) {
        off[h] = fmaf(product, entry.weight, off[h]);
      }
    });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = 16 * warp() + 8 * h + lane_row();
      off[h] = sum_lanes(off[h], 4);
      if constexpr (Reverse) on[h] = sum_lanes(on[h], 4);
      if (lane_column() == 0) earlier[own % C::T].x[own / C::T] = off[h];
      if (Reverse && lane_column() == 0) diagonal[own % C::T].x[own / C::T] = on[h];
    }
  }

  template <bool Reverse>
  MAMBA3_DEVICE void store(const TokenSums& sums, int64_t first, const Weights<C>& weights, int tokens) const {
    constexpr int kShare = C::T / kWarps;
    const int t = kShare * warp() + lane() % kShare;
    const bool own = lane() < kShare && t < tokens;
    if constexpr (Reverse) {
      const float decay = weights.decay_after(t);
      store_if(own, sums.later + first + t, fmaf(carried[t].sum(), decay, earlier[t].sum()));
      store_if(own, sums.self + first + t, diagonal[t].sum());
    } else {
      store_if(own, sums.level + first + t, carried[t].sum() + earlier[t].sum());
    }
  }
};

// What all tokens from a checkpoint on add to the sums of those before it: this warp's share.
template <class C>
MAMBA3_DEVICE void store_boundary_products(const Problem& p, const Unit& unit, Carried<C>& gradient,
                                           const uint4* checkpoint, BoundaryProducts& boundary) {
  Checkpoint<C> kept[C::kPanels];
  gradient.each([&](int m, const Accumulator&) { kept[m] = Checkpoint<C>(checkpoint, m, unit); });
  float level = 0;
  gradient.each([&](int m, const Accumulator& dS) {
    const Accumulator S = kept[m].state();
#pragma unroll
    for (int i = 0; i < 32; ++i) level = fmaf(dS.x[i], S.x[i], level);
    if (C::kMamba2 || !is_rotated<C>(p, m)) return;
    float dtheta[8] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int a = i / 4 * 2, h = i / 2 % 2, e = i % 2;
      dtheta[a + e] += angle_gradient(dS.at(a, h, e), dS.at(a + 1, h, e), S.at(a, h, e), S.at(a + 1, h, e));
    }
    sum_and_deal<8, 4>(dtheta);
    boundary.dtheta[kPanelPairs * m + lane_row() / 2 * 8 + 2 * lane_column() + lane_row() % 2] = dtheta[0];
  });
  level = sum_lanes(level);
  if (lane() == 0) boundary.level[0] = level, boundary.level[1] = 0;
}

}  // namespace mamba3
