// Where a key warpgroup's results go: dq or dk to its slice's sum and to its bias's gradient, and the angles' gradient
// to the token sums. An addition under a predicate would become a branch, so a partial chunk makes them all too.
#pragma once

#include "scan/slices.cuh"
#include "scan/sm90/backward/shared.cuh"

namespace mamba3::sm90 {

template <class C>
class KeyOutputs {
 public:
  MAMBA3_DEVICE KeyOutputs(const BackwardBlock<C>& block, int key)
      : key_(key), adds_(block.turn > 0), has_angles_(C::kPanels > 1 || 8 * block.own_warp < block.p.Na) {
    const Problem& p = block.p;
    const BackwardSweep& sweep = block.sweep;
    const int64_t plane = (int64_t{block.slice} * sweep.keys.slicing.planes + block.own_warp) * plane_size(p);
    words_ = (key == kQ ? sweep.queries : sweep.keys).dkeys + plane + own_words();
    const int64_t last_state = int64_t{block.slot + 1} * replayed_states(p) - 1;
    spare_ = reinterpret_cast<uint2*>(sweep.states + last_state * checkpoint_pieces(C::kPanels)) +
             block.own_warp * kSlot * C::T / 2;
    angles_ = sweep.keys.sums.dtheta + int64_t{block.unit_index} * p.tokens * kPanelPairs + own_angle();
  }

  // Each pointer moves on from the last chunk's, which takes fewer instructions than finding it anew.
  MAMBA3_DEVICE void locate(const Problem& p, const Chunk& chunk) {
    const int token = first_token(p, chunk), slot = static_cast<unsigned>(token + chunk.sequence) / 2;
    angles_ += int64_t{token - token_} * kPanelPairs, words_ += int64_t{slot - slot_} * kSlot;
    token_ = token, slot_ = slot, tokens_ = count(chunk);
  }

  // Both warpgroups add to these, after a barrier. Two terms have the same sum in either order.
  MAMBA3_DEVICE void clear_angles() const {
    float* const first = angles_ + 8 * kPanelPairs * key_;
    const int remaining = tokens_ - 2 * lane_column() - 8 * key_;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks<C>; ++i) {
      const int t = i / 2 * 16 + i % 2;
      store_if(has_angles_ && t < remaining, first + t * kPanelPairs, 0.0f);
    }
  }

  // Past the chunk's end it adds zeros, for which the sums have a chunk to spare.
  MAMBA3_DEVICE void add_angles(int block, const float (&angle)[2][2]) const {
    const int remaining = tokens_ - 2 * lane_column();
#pragma unroll
    for (int i = 0; i < 4 && has_angles_; ++i) {
      const int t = 16 * block + i / 2 * 8 + i % 2;
      warpgroups::add_in_l2(angles_ + t * kPanelPairs, t < remaining ? angle[i / 2][i % 2] : 0.0f);
    }
  }

  // In the layout of SliceSum. Past the chunk's end the words go to the last state of the block's slot, which is never
  // replayed.
  MAMBA3_DEVICE void add_to_slice(const Fragment& dkeys, int m) const {
    const auto each = [&](auto first, auto put) {
#pragma unroll
      for (int i = 0; i < 8 / kRanks; ++i) {
        const int k = i % C::kTokenGroups, r = i / C::kTokenGroups * kRanks;
        uint2* const address = first(k) + (4 * k * kSlot + 8 * (C::R * m + r));
        const uint4 x = words(dkeys, r * C::kTokenGroups + k);
        if constexpr (kRanks == 1) {
          put(address, uint2{x.x, x.y});
        } else {
          put(reinterpret_cast<uint4*>(address), x);
        }
      }
    };
    const auto put_all = [&](auto first) {
      if (adds_) {
        each(first, [](auto* address, auto x) { warpgroups::add_in_l2(address, x); });
      } else {
        each(first, [](auto* address, auto x) { store_if(true, address, x); });
      }
    };
    if (MAMBA3_SELDOM(tokens_ < C::T)) {
      put_all([&](int k) { return 8 * k < tokens_ - 2 * lane_column() ? words_ : spare_ + own_words(); });
    } else {
      put_all([&](int) { return words_; });
    }
  }

  // The sum over tokens, as a product with ones and zeros that leaves each rank in a column of its own.
  MAMBA3_DEVICE void add_to_bias(const Fragment (&dkeys)[C::kPanels]) {
    const auto picks = [](int r) { return lane_row() == r % C::R ? 0x3f803f80u : 0; };
#pragma unroll
    for (int i = 0; i < 4 * C::kPanels; ++i) {
      const int m = i % C::kPanels, nth = i / C::kPanels, r = nth / C::kTokenGroups * 2;
      const uint4 x = words(dkeys[m], C::R == 1 ? 2 * nth : r * C::kTokenGroups + nth % C::kTokenGroups);
      const uint32_t left[] = {x.x, x.y, x.z, x.w}, right[] = {picks(r), picks(r + 1)};
      warp_mma(dbias_[m], left, right);
    }
  }

  MAMBA3_DEVICE void store_bias(const BackwardBlock<C>& block) const {
    const Problem& p = block.p;
    const Unit unit = block.unit();
    float* const target = (key_ == kQ ? block.sweep.queries : block.sweep.keys).bias +
                          (unit.part(p, block.segment) * p.H + unit.head) * p.R * p.N;
#pragma unroll
    for (int i = 0; i < 4 * C::kPanels; ++i) {
      const int r = 2 * lane_column() + i % 2, pair = i / 4 * kPanelPairs + threadIdx.x / 4;
      if (pair < p.pairs && r < p.R) target[r * p.N + pair_column(p, pair, i / 2 % 2)] = dbias_[i / 4][i % 4];
    }
  }

 private:
  static constexpr int kRanks = C::R == 1 ? 1 : 2, kSlot = C::kPanels * 8 * C::R;

  static MAMBA3_DEVICE int own_words() { return lane_column() * kSlot + kRanks * lane_row(); }
  static MAMBA3_DEVICE int own_angle() { return 2 * kPanelPairs * lane_column() + threadIdx.x / 4; }

  // Both sides of two tokens, and then of the same two in the next rank. With one rank, of the next two tokens.
  static MAMBA3_DEVICE uint4 words(const Fragment& x, int j) {
    const int next = (j + (C::R == 1 ? 1 : C::kTokenGroups)) % 8;
    return {x.at(j, 0), x.at(j, 1), x.at(next, 0), x.at(next, 1)};
  }

  const int key_;
  const bool adds_;        // an earlier unit starts the slice's sum
  const bool has_angles_;  // at least one of this warp's pairs has an angle
  uint2 *words_, *spare_;
  float* angles_;
  int token_ = 0, slot_ = 0, tokens_;
  float dbias_[C::kPanels][4] = {};
};

}  // namespace mamba3::sm90
