// The sums of M = A * dA * mask along each token's row and column, which the two tile sweeps take one each.
#pragma once

#include "device/sm90/half_tile.cuh"
#include "scan/sm90/mask.cuh"
#include "scan/sweeps/token_sums.cuh"

namespace mamba3::sm90 {

// One chunk's, in shared memory. A barrier lies between filling them and `store`.
template <class C>
struct FusedShares {
  using Mask = CausalMask<C, HalfAccumulator>;
  static constexpr int kHalves = C::R == 1 ? 1 : 2;  // of the scores, in which a token is a key

  Shares<kWarps> read[C::T], written[C::T];         // <S Q^T, dY> and <dS K^T, X>, by warp
  Shares<kWarps> as_key[kHalves][C::T];             // inside the chunk, without the key's own weight
  Shares<2 * C::R> as_query[C::T], diagonal[C::T];  // inside the chunk, by half and rank
  Shares<kWarps> through[2];                        // Mamba-2's decay <dS, S>, by panel

  // Masks that half of A and dA, and meanwhile takes the sums inside the chunk. `store_scores` is called as soon as it
  // may be.
  template <class StoreScores>
  MAMBA3_DEVICE void mask_and_add(HalfAccumulator& rA, HalfAccumulator& rdA, int half, const Mask& mask,
                                  StoreScores store_scores) {
    float rows[4] = {}, by_key[2 * Mask::kGroups] = {};  // each row's sum, and then its diagonal
    mask.apply(rA, rdA, [&](int k, int h, int e, const MaskEntry& entry, float product) {
      by_key[2 * k + e] = fmaf(product, entry.decay, by_key[2 * k + e]);
      if (entry.diagonal) {
        rows[2 + h] = product;
      } else {
        rows[h] = fmaf(product, entry.weight, rows[h]);
      }
    });
    store_scores();
    sum_and_deal<2 * Mask::kGroups, 4>(by_key);
    sum_and_deal<4, 1, 2>(rows);
    const int dealt = lane_row() * Mask::kGroups / 4, key = dealt / 2 * 8 + 2 * lane_column() + dealt % 2;
    if (lane_row() * Mask::kGroups % 4 == 0) (as_key[0] + 8 * Mask::kGroups * half)[key].x[warp()] = by_key[0];
    const int query = 16 * warp() + 8 * (lane() % 2) + lane_row();
    (lane() & 2 ? diagonal : as_query)[query % C::T].x[half * C::R + query / C::T] = rows[0];
  }

  // Token t's. `first` is the chunk's place in the sums.
  MAMBA3_DEVICE void store(const TokenSums& sums, int64_t first, const Weights<C>& weights, int t, int tokens) const {
    const float carried = read[t].sum() * weights.in[t], inside = as_query[t].sum(), dself = diagonal[t].sum();
    const float keyed = kHalves == 1 ? as_key[0][t].sum() : as_key[0][t].sum() + as_key[kHalves - 1][t].sum();
    const float dlater = fmaf(written[t].sum(), weights.decay_after(t), keyed);
    if constexpr (C::kMamba2) {
      const float across = through[0].sum() + through[1].sum();
      const float write = t == tokens - 1 ? across : fmaf(weights.later[t], dlater, -inside);
      sums.mamba2.read[first + t] = carried;
      sums.mamba2.write[first + t] = write;
      sums.mamba2.dt[first + t] = dlater + dself;
    } else {
      sums.level[first + t] = carried + inside;
      sums.later[first + t] = dlater;
      sums.self[first + t] = dself;
    }
  }
};

}  // namespace mamba3::sm90
