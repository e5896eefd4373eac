// Where a key warpgroup's results go: dq or dk to its slice's sum and to its bias's gradient, and the angles' gradient
// to the token sums. An addition under a predicate would become a branch, so a partial chunk makes them all too.
#pragma once

#include "scan/slices.cuh"
#include "scan/sm90/backward/shared.cuh"

namespace mamba3::sm90 {

template <class C>
class KeyOutputs {
 public:
  MAMBA3_DEVICE KeyOutputs(const BackwardBlock<C>& block, int key) : key_(key), adds_(block.turn > 0) {
    const Problem& p = block.p;
    const BackwardSweep& sweep = block.sweep;
    const int64_t plane = (int64_t{block.slice} * kWarps + block.own_warp) * plane_size(p);
    plane_ = (key == kQ ? sweep.queries : sweep.keys).dkeys + plane;
    const int64_t last_state = int64_t{block.slot + 1} * replayed_states(p) - 1;
    spare_ = reinterpret_cast<uint2*>(sweep.states + last_state * checkpoint_pieces(C::kPanels)) +
             block.own_warp * kSlot * C::T / 2;
    angles_ = sweep.keys.sums.dtheta + int64_t{block.unit_index} * p.tokens * kPanelPairs;
  }

  MAMBA3_DEVICE void locate(const Problem& p, const Chunk& chunk) {
    token_ = first_token(p, chunk), slot_ = static_cast<unsigned>(token_ + chunk.sequence) / 2, tokens_ = count(chunk);
  }

  // Both warpgroups add to these, after a barrier. Two terms have the same sum in either order.
  MAMBA3_DEVICE void clear_angles() const {
    const int thread = kThreads * key_ + threadIdx.x;
    uint2* const first = reinterpret_cast<uint2*>(angles_ + int64_t{token_} * kPanelPairs) + thread;
#pragma unroll
    for (int block = 0; block < kBlocks<C>; ++block)
      store_if(thread / 16 < tokens_ - 16 * block, first + 2 * kThreads * block, {});
  }

  // Past the chunk's end it adds zeros, for which the sums have a chunk to spare.
  MAMBA3_DEVICE void add_angles(int block, const float (&angle)[2][2]) const {
    float* const first = angles_ + int64_t{token_} * kPanelPairs + (2 * kPanelPairs * lane_column() + threadIdx.x / 4);
    const int remaining = tokens_ - 2 * lane_column();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = 16 * block + i / 2 * 8 + i % 2;
      warpgroups::add_in_l2(first + t * kPanelPairs, t < remaining ? angle[i / 2][i % 2] : 0.0f);
    }
  }

  // In the layout of SliceSum. Past the chunk's end the words go to the last state of the block's slot, which is never
  // replayed.
  MAMBA3_DEVICE void add_to_slice(const Fragment& dkeys, int m) const {
    uint2* slots[C::kTokenGroups];
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k)
      slots[k] = (8 * k < tokens_ - 2 * lane_column() ? plane_ + int64_t{slot_} * kSlot : spare_) +
                 (lane_column() * kSlot + kRanks * lane_row());
    const auto each = [&](auto put) {
#pragma unroll
      for (int i = 0; i < 8 / kRanks; ++i) {
        const int k = i % C::kTokenGroups, r = i / C::kTokenGroups * kRanks;
        uint2* const address = slots[k] + (4 * k * kSlot + 8 * (C::R * m + r));
        const uint4 x = words(dkeys, r * C::kTokenGroups + k);
        if constexpr (kRanks == 1) {
          put(address, uint2{x.x, x.y});
        } else {
          put(reinterpret_cast<uint4*>(address), x);
        }
      }
    };
    if (adds_) {
      each([](auto* address, auto x) { warpgroups::add_in_l2(address, x); });
    } else {
      each([](auto* address, auto x) { store_if(true, address, x); });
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

  // Both sides of two tokens, and then of the same two in the next rank. With one rank, of the next two tokens.
  static MAMBA3_DEVICE uint4 words(const Fragment& x, int j) {
    const int next = (j + (C::R == 1 ? 1 : C::kTokenGroups)) % 8;
    return {x.at(j, 0), x.at(j, 1), x.at(next, 0), x.at(next, 1)};
  }

  const int key_;
  const bool adds_;  // an earlier unit starts the slice's sum
  uint2 *plane_, *spare_;
  float* angles_;
  int token_, slot_, tokens_;
  float dbias_[C::kPanels][4] = {};
};

}  // namespace mamba3::sm90
