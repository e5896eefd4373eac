// The warpgroup that turns q and k into both units' Q and K. It loads and unpacks them once for the two.
#pragma once

#include "scan/sm90/forward/shared.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct Producer : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::shared;
  static constexpr int kKeys = Block::Shared::kKeys;

  MAMBA3_DEVICE void run() const {
#pragma unroll
    for (int i = 0; i < kForwardUnits * kKeys; ++i)
      shared.units[i / kKeys].bias[i % kKeys].fill(p, i % kKeys + 1 < kKeys ? kQ : kK, this->unit(i / kKeys).head);
    __syncwarp();  // a warp reads only the biases that it wrote

    const PanelLoader<C> first(p, 0), second(p, 1);
    for (int step = 0; step < this->steps(); ++step) {
      shared.keys_fetched.await(step);
      const int tokens = shared.tokens[step % unsigned{Block::Shared::kFetchStages}];
      if constexpr (C::kMamba2) {
        zero_padding(shared.raw(step), tokens);
      } else {
        shared.keys_used.await_earlier(step);
        if constexpr (C::kPanels > 1) prepare_plain(second, step, tokens);
        prepare_rotated(first, step, tokens);
      }
      shared.keys_prepared.release(step);
    }
  }

 private:
  MAMBA3_DEVICE void load(Fragment (&raw)[kKeys], const PanelLoader<C>& loader, int step, int tokens) const {
    const Keys<C>* fetched[kKeys];
#pragma unroll
    for (int n = 0; n < kKeys; ++n) fetched[n] = &shared.raw(step)[n];
    loader.load(raw, fetched, tokens);
  }

  MAMBA3_DEVICE void prepare_plain(const PanelLoader<C>& loader, int step, int tokens) const {
    Fragment raw[kKeys];
    load(raw, loader, step, tokens);
    PerRank<C::R> bias[kForwardUnits * kKeys];
#pragma unroll
    for (int i = 0; i < kForwardUnits * kKeys; ++i) bias[i] = shared.units[i / kKeys].bias[i % kKeys].panel[1].get();
#pragma unroll
    for (int i = 0; i < kForwardUnits * kKeys; ++i)
      store<kTransposed>(shared.prepared(step, i / kKeys)[i % kKeys].panel[1], unrotated<C>(raw[i % kKeys], bias[i]));
  }

  MAMBA3_DEVICE void prepare_rotated(const PanelLoader<C>& loader, int step, int tokens) const {
    Fragment raw[kKeys];
    load(raw, loader, step, tokens);
    uint32_t two[kForwardUnits][C::kTokenGroups];
    float poison[kForwardUnits];
#pragma unroll
    for (int u = 0; u < kForwardUnits; ++u) {
      const auto& phases = shared.units[u].phases[step % unsigned{Block::Shared::kFetchStages}];
#pragma unroll
      for (int k = 0; k < C::kTokenGroups; ++k) two[u][k] = reinterpret_cast<const uint32_t*>(phases.tokens[k])[threadIdx.x];
      poison[u] = phases.poison[threadIdx.x / 4];
    }
    shared.keys_read.release(step);

    PerRank<C::R> bias[kKeys][kForwardUnits];
    const auto load_bias = [&](int n) {
#pragma unroll
      for (int u = 0; u < kForwardUnits; ++u) bias[n][u] = shared.units[u].bias[n].panel[0].get();
    };
#pragma unroll
    for (int block = 0; block < kBlocks<C>; ++block) {
      BlockRotations rotations[kForwardUnits];
#pragma unroll
      for (int u = 0; u < kForwardUnits; ++u) rotations[u] = {two[u][2 * block], two[u][2 * block + 1], poison[u]};
#pragma unroll
      for (int n = 0; n < kKeys; ++n) {
        if (block == 0) load_bias(n);
#pragma unroll
        for (int i = 0; i < C::R * kForwardUnits; ++i) {
          const int r = i / kForwardUnits, u = i % kForwardUnits, slab = slab_of<C>(r, block);
          uint32_t keys[4];
          rotations[u].prepare(keys, raw[n].x + 4 * slab, bias[n][u].x[0][r], bias[n][u].x[1][r]);
          store_matrices<true>(piece_address<kTransposed>(shared.prepared(step, u)[n].panel[0], warp(), slab), keys);
        }
      }
    }
  }
};

}  // namespace mamba3::sm90
