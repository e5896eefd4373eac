// Mamba-2's sums for the gradients of dt and adt, in place of token_sums.cuh's. DecaySums in stages.h names them.
#pragma once

#include "scan/sweeps/token_sums.cuh"

namespace mamba3 {

// One chunk's, in shared memory. A barrier lies between the ways of adding and `store`.
template <class C>
struct DecayShares {
  Shares<kWarps> carried[C::T];    // through the carried state, by warp
  Shares<kWarps> remainder[C::T];  // and through what rounding dropped of it, where that is taken
  Shares<kWarps> whole;            // the whole chunk's, without the rounding of the state
  Shares<kWarps> as_query[C::T];   // inside the chunk: sum_j M[t, j], by warp
  float as_key[C::T], diagonal[C::T];

  MAMBA3_DEVICE void clear_remainder() {
    if (threadIdx.x < C::T) remainder[threadIdx.x] = {};
  }

  MAMBA3_DEVICE void add_whole(float own) {
    const float sum = sum_lanes(own);
    if (lane() == 0) whole.x[warp()] = sum;
  }

  // Masks A and dA. The reverse sweep also takes the sums inside the chunk, by key and by query.
  template <bool Reverse>
  MAMBA3_DEVICE void mask_and_add(Accumulator& rA, Accumulator& rdA, const Weights<C>& weights, float) {
    float by_key[2] = {}, on[2] = {}, by_query[2 * C::kTokenGroups] = {};
    for_mask<C, Reverse>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
      const float product = rA.at(k, h, e) * rdA.at(k, h, e);
      rA.at(k, h, e) *= entry.weight, rdA.at(k, h, e) *= entry.weight;
      by_key[h] = fmaf(product, entry.decay, by_key[h]);
      if (entry.diagonal) {
        on[h] = product;
      } else {
        by_query[2 * k + e] = fmaf(product, entry.weight, by_query[2 * k + e]);
      }
    });
    if constexpr (!Reverse) return;
    share_by_warp<C>(by_query, as_query);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int t = 16 * warp() + 8 * h + lane_row();
      by_key[h] = sum_lanes(by_key[h], 4), on[h] = sum_lanes(on[h], 4);
      if (lane_column() == 0) as_key[t] = by_key[h], diagonal[t] = on[h];
    }
  }

  template <bool Reverse>
  MAMBA3_DEVICE void store(const TokenSums& all, int64_t first, const Weights<C>& weights, int tokens) const {
    constexpr int kShare = C::T / kWarps;
    const DecaySums& sums = all.mamba2;
    const int t = kShare * warp() + lane() % kShare;
    const bool own = lane() < kShare && t < tokens;
    if constexpr (Reverse) {
      const float decay = weights.decay_after(t);
      const float dlater = fmaf(carried[t].sum() + remainder[t].sum(), decay, as_key[t]);
      const float write = t == tokens - 1 ? whole.sum() : fmaf(weights.later[t], dlater, -as_query[t].sum());
      store_if(own, sums.dt + first + t, dlater + diagonal[t]);
      store_if(own, sums.write + first + t, write);
    } else {
      store_if(own, sums.read + first + t, (t == 0 ? whole : carried[t]).sum());
    }
  }
};

}  // namespace mamba3
