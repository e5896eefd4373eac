// The warpgroup that turns q and k into both units' Q and K. It loads them once for the two.
#pragma once

#include "scan/sm90/forward/shared.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct Producer : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::shared;
  static constexpr int kKeys = Block::Shared::kKeys;

  // The units that are rotated at once. With the outputs, two would overflow the instruction cache.
  static constexpr int kUnrolled = Outputs ? 1 : kForwardUnits;

  const PanelLoader<C> loader{p};

  MAMBA3_DEVICE void run() const {
#pragma unroll
    for (int i = 0; i < kForwardUnits * kKeys; ++i)
      shared.units[i / kKeys].bias[i % kKeys].fill(p, i % kKeys + 1 < kKeys ? kQ : kK, this->unit(i / kKeys).head);
    __syncwarp();  // a warp reads only the biases that it wrote

#pragma unroll 1
    for (int step = 0; step < this->steps(); ++step) {
      // Everything is loaded at once, so that the next chunk's angles and copies start early.
      shared.keys_fetched.await(step);
      const PairPhases<C> phases[] = {load_phases(step, 0), load_phases(step, 1)};
      Fragment raw[C::kPanels][kKeys];
#pragma unroll
      for (int i = 0; i < C::kPanels * kKeys; ++i)
        raw[i / kKeys][i % kKeys] = loader.load(shared.raw(step)[i % kKeys], i / kKeys);
      shared.keys_read.release(step);
      shared.keys_used.await_earlier(step);
      if constexpr (C::kPanels > 1) prepare_plain(step, raw[1]);
      prepare_rotated(step, raw[0], phases[0], phases[1]);
      shared.keys_prepared.release(step);
    }
  }

 private:
  MAMBA3_DEVICE void prepare_plain(int step, const Fragment (&raw)[kKeys]) const {
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const PerRank<C::R> bias[] = {shared.units[0].bias[n].panel[1].get(), shared.units[1].bias[n].panel[1].get()};
#pragma unroll
      for (int u = 0; u < kForwardUnits; ++u)
        store<kTransposed>(shared.prepared(step, u)[n].panel[1], unrotated<C>(raw[n], bias[u]));
    }
  }

  MAMBA3_DEVICE PairPhases<C> load_phases(int step, int unit) const {
    const auto& phases = shared.units[unit].phases[step % unsigned{Block::Shared::kFetchStages}];
    PairPhases<C> own;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k)
      own.two[k] = reinterpret_cast<const uint32_t*>(phases.tokens[k])[threadIdx.x];
    own.poison = phases.poison[threadIdx.x / 4];
    return own;
  }

  MAMBA3_DEVICE void prepare_rotated(int step, const Fragment (&raw)[kKeys], PairPhases<C> phases,
                                     const PairPhases<C>& second) const {
#pragma unroll kUnrolled
    for (int u = 0; u < kForwardUnits; ++u, phases = second) {
      PerRank<C::R> bias[kKeys];
#pragma unroll
      for (int n = 0; n < kKeys; ++n) bias[n] = shared.units[u].bias[n].panel[0].get();
#pragma unroll
      for (int block = 0; block < kBlocks<C>; ++block) {
        const BlockRotations rotations = phases.of(block);
#pragma unroll
        for (int i = 0; i < kKeys * C::R; ++i) {
          const int n = i / C::R, r = i % C::R, row_block = row_block_of<C>(r, block);
          uint32_t keys[4];
          rotations.prepare(keys, raw[n].x + 4 * row_block, bias[n].x[0][r], bias[n].x[1][r]);
          store_matrices<true>(piece_address<kTransposed>(shared.prepared(step, u)[n].panel[0], warp(), row_block),
                               keys);
        }
      }
    }
  }
};

}  // namespace mamba3::sm90
