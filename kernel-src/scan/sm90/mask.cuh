// The causal mask, by blocks of 16 tokens. Rows are queries, and a warp's rows are one block. So the blocks before its
// own need no comparison, and those after it no arithmetic.
#pragma once

#include "scan/sm90/keys.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3::sm90 {

// A thread's two keys among the eight tokens from `first` on.
template <class C>
struct MaskColumns {
  float level[2], later[2];

  MaskColumns() = default;

  MAMBA3_DEVICE MaskColumns(const Weights<C>& weights, int first) {
    const float2 levels = *reinterpret_cast<const float2*>(weights.level + first + 2 * lane_column());
    const float2 laters = *reinterpret_cast<const float2*>(weights.later + first + 2 * lane_column());
    level[0] = levels.x, level[1] = levels.y, later[0] = laters.x, later[1] = laters.y;
  }

  // For a later query.
  MAMBA3_DEVICE MaskEntry entry(float query_level, int e) const {
    const float decay = fast_exp2(query_level - level[e]);
    return {false, decay, decay * later[e]};
  }

  // For any query, that many tokens after the first key.
  MAMBA3_DEVICE MaskEntry entry(float query_level, float self, int ahead, int e) const {
    const float decay = fast_exp2(ahead > e ? query_level - level[e] : -INFINITY);
    return {ahead == e, decay, ahead == e ? self : decay * later[e]};
  }
};

// `Scores` holds that many row blocks of columns, from `first_row_block` on.
template <class C, class Scores = Accumulator>
class CausalMask {
 public:
  static constexpr int kRowBlocks = sizeof(Scores) / 32;
  static constexpr int kGroups =
      2 * (kRowBlocks < kBlocks<C> ? kRowBlocks : kBlocks<C>);  // of 8 tokens, among those columns

  // Finds the entries of the warp's own block, for which a sweep has time while the scores are multiplied.
  MAMBA3_DEVICE CausalMask(const Weights<C>& weights, float D, int uniform_warp, int first_row_block = 0)
      : weights_(weights), warp_(uniform_warp), first_row_block_(first_row_block) {
    const int first = 16 * own_block(), ahead = lane_row() - 2 * lane_column();
#pragma unroll
    for (int h = 0; h < 2; ++h) level_[h] = weights.level[first + 8 * h + lane_row()];
#pragma unroll
    for (int h = 0; h < 2; ++h) self_[h] = weights.self[first + 8 * h + lane_row()];
    if constexpr (kByBlocks) {
      const Columns columns[] = {{weights, first}, {weights, first + 8}};
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        below_[e] = columns[0].entry(level_[1], e);
#pragma unroll
        for (int k = 0; k < 2; ++k) triangle_[k][e] = columns[k].entry(level_[k], self_[k], ahead, e);
      }
    } else {
#pragma unroll
      for (int k = 0; k < kGroups; ++k) columns_[k] = {weights, 16 * first_block() + 8 * k};
    }
    D_[0] = ahead == 0 ? D : 0, D_[1] = ahead == 1 ? D : 0;
  }

  // A = mask(A) + D. Mamba-2's D, one for each column, is not added here.
  MAMBA3_DEVICE void apply(Scores& rA) const {
    each([&](int j, int h, int e, const MaskEntry& entry, float skip) { mask(rA.at(j, h, e), entry, skip); },
         [&](int j, int h, int e) { rA.at(j, h, e) = 0; }, [](int, int, int, const MaskEntry&) {});
  }

  // The same and dA = mask(dA). First it calls sum(k, h, e, entry, the sum of A * dA over the columns' ranks).
  template <class Sum>
  MAMBA3_DEVICE void apply(Scores& rA, Scores& rdA, Sum sum) const {
    each(
        [&](int j, int h, int e, const MaskEntry& entry, float skip) {
          mask(rA.at(j, h, e), entry, skip);
          rdA.at(j, h, e) *= entry.weight;
        },
        [&](int j, int h, int e) { rA.at(j, h, e) = rdA.at(j, h, e) = 0; },
        [&](int k, int h, int e, const MaskEntry& entry) {
          float product = rA.at(k, h, e) * rdA.at(k, h, e);
#pragma unroll
          for (int j = k + kGroups; j < 2 * kRowBlocks; j += kGroups)
            product = fmaf(rA.at(j, h, e), rdA.at(j, h, e), product);
          sum(k, h, e, entry, product);
        });
  }

 private:
  using Columns = MaskColumns<C>;

  // Branches would have half of the scores copied, since other products are under way beside them.
  static constexpr bool kByBlocks = kRowBlocks == 4 || kBlocks<C> == 1;

  MAMBA3_DEVICE int own_block() const { return warp_ % unsigned{kBlocks<C>}; }

  MAMBA3_DEVICE int first_block() const { return kRowBlocks < kBlocks<C> ? first_row_block_ : 0; }

  static MAMBA3_DEVICE void mask(float& score, const MaskEntry& entry, float skip) {
    score = fmaf(score, entry.weight, skip);
  }

  // Calls pair(k, h, e, entry) for each pair of tokens that may meet, and then element(j, h, e, entry, skip) for each
  // of its ranks. All other elements get clear(j, h, e).
  template <class Element, class Clear, class Pair>
  MAMBA3_DEVICE void each(Element element, Clear clear, Pair pair) const {
    const auto meet = [&](int k, int h, int e, const MaskEntry& entry, bool on_diagonal) {
      pair(k, h, e, entry);
#pragma unroll
      for (int j = k; j < 2 * kRowBlocks; j += kGroups)
        element(j, h, e, entry, on_diagonal && !C::kMamba2 && j / 2 == warp_ - first_row_block_ ? D_[e] : -0.0f);
    };
    const auto miss = [&](int k, int h, int e) {
#pragma unroll
      for (int j = k; j < 2 * kRowBlocks; j += kGroups) clear(j, h, e);
    };
    const int ahead = 16 * (own_block() - first_block()) + lane_row() - 2 * lane_column();
#pragma unroll
    for (int i = 0; i < 4 * kGroups && !kByBlocks; ++i) {
      const int k = i / 4, h = i / 2 % 2, e = i % 2;
      meet(k, h, e, columns_[k].entry(level_[h], self_[h], ahead + 8 * (h - k), e), k % 2 == h);
    }
#pragma unroll
    for (int k = 0; k < kGroups && kByBlocks; k += 2) {
      const int block = k / 2;
      if (block == own_block()) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          meet(k, 0, e, triangle_[0][e], true), meet(k, 1, e, below_[e], false);
          miss(k + 1, 0, e), meet(k + 1, 1, e, triangle_[1][e], true);
        }
      } else if (k / 2 + 1 < kBlocks<C> && block < own_block()) {
#pragma unroll
        for (int own = k; own < k + 2; ++own) {
          const Columns columns(weights_, 8 * own);
#pragma unroll
          for (int i = 0; i < 4; ++i) meet(own, i / 2, i % 2, columns.entry(level_[i / 2], i % 2), false);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) miss(k + i / 4, i / 2 % 2, i % 2);
      }
    }
  }

  const Weights<C>& weights_;
  const int warp_, first_row_block_;
  float level_[2], self_[2], D_[2];
  Columns columns_[kGroups];
  MaskEntry triangle_[2][2], below_[2];
};

}  // namespace mamba3::sm90
