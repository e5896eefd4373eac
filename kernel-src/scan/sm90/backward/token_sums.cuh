// The sums of M = A * dA * mask along each token's row and column, which the two tile sweeps take one each.
#pragma once

#include "scan/sm90/mask.cuh"
#include "scan/sweeps/token_sums.cuh"

namespace mamba3::sm90 {

// One chunk's, in shared memory. A barrier lies between filling them and `store`.
template <class C>
struct FusedShares {
  Shares<kWarps> read[C::T], written[C::T];     // <S Q^T, dY> and <dS K^T, X>, by warp
  Shares<kWarps> as_key[C::T];                  // inside the chunk, without the key's own weight
  Shares<C::R> as_query[C::T], diagonal[C::T];  // inside the chunk, by rank
  Shares<kWarps> through[C::kPanels];           // Mamba-2's <dS, S>

  // Masks A and dA, and meanwhile takes the sums inside the chunk. `store_scores` is called as soon as it may be.
  template <class StoreScores>
  MAMBA3_DEVICE void mask_and_add(Accumulator& rA, Accumulator& rdA, const CausalMask<C>& mask,
                                  StoreScores store_scores) {
    float by_query[2] = {}, on[2] = {}, by_key[2 * C::kTokenGroups] = {};
    mask.apply(rA, rdA, [&](int k, int h, int e, const MaskEntry& entry, float product) {
      by_key[2 * k + e] = fmaf(product, entry.decay, by_key[2 * k + e]);
      if (entry.diagonal) {
        on[h] = product;
      } else {
        by_query[h] = fmaf(product, entry.weight, by_query[h]);
      }
    });
    store_scores();
    share_by_warp<C>(by_key, as_key);
    // Lanes 0 and 1 of a quad get the rows' sums, and lanes 2 and 3 their diagonals.
    float four[] = {by_query[0], by_query[1], on[0], on[1]};
    sum_and_deal<4, 1, 2>(four);
    const int own = 16 * warp() + 8 * (lane() % 2) + lane_row();
    (lane() & 2 ? diagonal : as_query)[own % C::T].x[own / C::T] = four[0];
  }

  MAMBA3_DEVICE void store(const TokenSums& sums, int64_t first, const Weights<C>& weights, int tokens) const {
    constexpr int kShare = C::T / kWarps;
    const int t = kShare * warp() + lane() % kShare;
    const bool own = lane() < kShare && t < tokens;
    const float carried = read[t].sum() * weights.in[t], inside = as_query[t].sum(), dself = diagonal[t].sum();
    const float dlater = fmaf(written[t].sum(), weights.decay_after(t), as_key[t].sum());
    if constexpr (C::kMamba2) {
      const float across = through[0].sum() + (C::kPanels > 1 ? through[C::kPanels - 1].sum() : 0);
      const float write = t == tokens - 1 ? across * weights.decay() : fmaf(weights.later[t], dlater, -inside);
      store_if(own, sums.mamba2.read + first + t, carried);
      store_if(own, sums.mamba2.write + first + t, write);
      store_if(own, sums.mamba2.dt + first + t, dlater + dself);
    } else {
      store_if(own, sums.level + first + t, carried + inside);
      store_if(own, sums.later + first + t, dlater);
      store_if(own, sums.self + first + t, dself);
    }
  }
};

}  // namespace mamba3::sm90
