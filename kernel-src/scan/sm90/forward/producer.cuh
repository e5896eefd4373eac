// The warpgroup that turns q and k into both units' Q and K. It loads them once for the two.
#pragma once

#include "scan/sm90/forward/angles.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct Producer : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared, Block::span;
  static constexpr int kKeys = Block::Shared::kKeys;

  const PanelLoader<C> loader{p};
  int step = 0;

  MAMBA3_DEVICE void run() {
#pragma unroll
    for (int i = 0; i < kForwardUnits * kKeys; ++i)
      shared.units[i / kKeys].bias[i % kKeys].fill(p, i % kKeys + 1 < kKeys ? kQ : kK, this->unit(i / kKeys).head);
    __syncwarp();  // a warp reads only the biases that it wrote

    if (WarpPhases<C>::suffice(p)) return take_phases();
    while (step < this->steps()) {
      const Run<C> run(p, span.begin + step, span);
      sweep.angles.wide ? add_angles<true>(run) : add_angles<false>(run);
    }
  }

 private:
  static MAMBA3_DEVICE int pair() { return threadIdx.x / 4; }

  // The loop for a chunk with so few angles that the key warps add them up.
  MAMBA3_DEVICE void take_phases() {
#pragma unroll 1
    for (; step < this->steps(); ++step) {
      shared.keys_fetched.await(step);
      PairPhases<C> phases = load_phases(0);
      const PairPhases<C> second = load_phases(1);
      produce([&](int u, const auto& raw) { prepare_rotated(u, raw, phases), phases = second; });
    }
  }

  template <bool Wide>
  MAMBA3_DEVICE void add_angles(const Run<C>& run) {
    const auto row_of = [&](int u) {
      return TrackRow(sweep.angles, run.first.batch, this->unit(u).head, min(pair(), p.Na - 1));
    };
    const TrackRow rows[] = {row_of(0), row_of(1)};
    RunningAngle own(*this, this->unit(0), run.first, pair()), other(*this, this->unit(1), run.first, pair());
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      ChunkAngles<C, Wide> angles(rows[0], start, run.end);
      const ChunkAngles<C, Wide> second(rows[1], start, run.end);
      shared.keys_fetched.await(step);
      produce([&](int u, const auto& raw) {
        const ChunkPhases<C> phases = angles.add_to(own, own_tokens<C>(shared.turns(step, u)), pair() < p.Na);
        const RunningAngle done = own;
        own = other, other = done, angles = second;
        prepare_rotated(u, raw, phases);
      });
      if (this->units() == 1) own = other;  // each unit swaps the two, so a lone one must swap back
    }
    if (lane_column() > 0) return;
    const Chunk last = chunk_at(p, span.begin + step - 1);
    own.close(*this, this->unit(0), last, pair()), other.close(*this, this->unit(1), last, pair());
  }

  MAMBA3_DEVICE PairPhases<C> load_phases(int u) const {
    const WarpPhases<C>& source = shared.phases(step, u);
    const bool exists = WarpPhases<C>::kParts == 1 || pair() < WarpPhases<C>::kPairs;
    PairPhases<C> phases;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k)
      phases.two[k] = exists ? reinterpret_cast<const uint32_t*>(source.tokens[k])[threadIdx.x] : 0;
    phases.poison = exists ? source.poison[pair()] : 0;
    return phases;
  }

  // One step, whose keys have been fetched. rotate(u, their first panels) is called for each unit, in a loop,
  // since two copies of its code would overflow the instruction cache.
  template <class Rotate>
  MAMBA3_DEVICE void produce(Rotate rotate) const {
    Fragment raw[C::kPanels][kKeys];
    const auto load_panel = [&](int m) {
#pragma unroll
      for (int n = 0; n < kKeys; ++n) raw[m][n] = loader.load(shared.raw(step)[n], m);
    };
    // Where there are registers for it, everything is loaded at once, so that the next chunk's copies start early.
    constexpr bool kAtOnce = C::R == 4 || C::kPanels == 1 || !Outputs;
    if constexpr (C::kPanels > 1) load_panel(1);
    if constexpr (kAtOnce) load_panel(0), shared.keys_read.release(step);
    shared.keys_used.await_earlier(step);
    if constexpr (C::kPanels > 1) prepare_plain(raw[1]);
    if constexpr (!kAtOnce) load_panel(0), shared.keys_read.release(step);
    // Unpacked ahead of this loop, a word takes two registers. This many stay packed, since there are not enough.
    constexpr int kPacked = Outputs ? 32 / C::R : 0;
#pragma unroll 1
    for (int u = 0; u < this->units(); ++u) {
#pragma unroll
      for (int i = 0; i < kPacked; ++i) raw[0][i / 16].x[15 - i % 16] = opaque(raw[0][i / 16].x[15 - i % 16]);
      rotate(u, raw[0]);
    }
    shared.keys_prepared.release(step);
  }

  MAMBA3_DEVICE void prepare_plain(const Fragment (&raw)[kKeys]) const {
#pragma unroll
    for (int n = 0; n < kKeys; ++n) {
      const PerRank<C::R> bias[] = {shared.units[0].bias[n].panel[1].get(), shared.units[1].bias[n].panel[1].get()};
#pragma unroll
      for (int u = 0; u < kForwardUnits; ++u)
        store<kTransposed>(shared.prepared(step, u)[n].panel[1], unrotated<C>(raw[n], bias[u]));
    }
  }

  template <class Phases>
  MAMBA3_DEVICE void prepare_rotated(int u, const Fragment (&raw)[kKeys], const Phases& phases) const {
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
        store_matrices<true>(piece_address<kTransposed>(shared.prepared(step, u)[n].panel[0], warp(), row_block), keys);
      }
    }
  }
};

}  // namespace mamba3::sm90
