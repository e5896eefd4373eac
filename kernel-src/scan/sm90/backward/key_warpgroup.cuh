// The two warpgroups on the keys' side, which mirror each other as the tile sweeps do. One prepares Q and finds its
// gradient, and the other K:
//   dQ^T = S^T (dY in)^T + K^T dA^T
//   dK^T = dS^T (X out)^T + Q^T dA
// Each also finds half of A = mask(Q K^T) + D and of dA = mask(dY X^T), and carries one panel of the state:
//   dS^T = decay dS^T + Q^T (dY in)        in a replay, S^T = decay S^T + K^T (X out)
#pragma once

#include "scan/sm90/backward/key_outputs.cuh"
#include "scan/sm90/backward/state.cuh"

namespace mamba3::sm90 {

template <class C>
struct KeyWarpgroup : BackwardBlock<C> {
  using Block = BackwardBlock<C>;
  using Block::p, Block::sweep, Block::shared;
  using Step = BackwardStep<C>;

  const int key;  // kQ or kK; also its half of the scores
  // With one panel, K's warpgroup multiplies a state of zeros that it never stores.
  const int panel = C::kPanels > 1 ? key : 0;
  const bool has_panel = key < C::kPanels;

  const PanelLoader<C> loader{p};
  const ReplayedStates<C> replayed{p, sweep, shared.slot, panel};
  KeyOutputs<C> outputs{*this, key};
  Progress at;
  Accumulator rdS{};

  MAMBA3_DEVICE void run() {
    while (at.chunks < this->span.end - this->span.begin) {
      const Stretch stretch = this->await_stretch(at.step);
      replay(stretch);
      const Chunk last = this->await_step(at.step).chunk;
      if (has_panel) enter(last);
#pragma unroll 1
      for (int nth = stretch.chunks - 1; nth >= 0; --nth, ++at.step, ++at.chunks) reverse_step(nth);
      if (has_panel) leave(stretch.first);
    }
    if constexpr (!C::kMamba2) outputs.store_bias(*this, key);
  }

 private:
  MAMBA3_DEVICE TransposedPanel<C> own_panel() const { return {p, this->unit(), panel}; }

  // The value warpgroup rotates K. Of these two, one weighs X and the other adds K's bias where it is not rotated.
  MAMBA3_DEVICE void replay(const Stretch& stretch) {
    Accumulator rS{};
    if (has_panel && has_checkpoint(stretch.first)) {
      rS = own_panel().load(sweep.keys.checkpoints + checkpoint_offset<C>(p, stretch.first, this->unit()));
    } else if (has_panel) {
      rS = own_panel().open(stretch.first);
    }
    shared.multiplied.await_earlier(at.chunks);  // frees the tiles
#pragma unroll 1
    for (int nth = 0; nth < stretch.replays; ++nth, ++at.step) {
      const Step& here = this->await_step(at.step);
      Keys<C>& sK = this->replayed_keys(at);
      Tile& sX_out = shared.dA[at.step & 1];
      const float decay = here.weights.decay();
      if (key == kQ) {
        store<kTransposed>(sX_out, weigh_values(shared.values[Block::stage(at.step)][kV].load(), shared.factors, here.weights.out));
      } else if constexpr (C::kPanels > 1 && !C::kMamba2) {
        store<kTransposed>(sK.panel[1], unrotated<C>(loader.load(this->fetched(kK, at), 1), shared.bias[kK].panel[1].get()));
      }
      const Fragment rS_rounded = pack(rS);
      scale(rS, decay);
      Block::publish_operands();  // also frees the other turn's tiles, and Mamba-3's k
      begin_products(rS);
      multiply<kAdd, kTransposed, kPlain>(rS, sK.panel[panel], sX_out);
      end_products();
      if (has_panel) replayed.store(nth, rS_rounded);
      await_products<0>(rS);
      shared.step_done.arrive(at.step);
    }
    warpgroups::sync(3, 2);  // frees the tiles of K
    if (!has_panel) return;
    if (MAMBA3_SELDOM(stretch.replays == stretch.chunks)) {
      own_panel().store(sweep.queries.ssm, leaving_row<false>(p, Chunk{this->await_step(at.step).chunk}), rS);
    } else {
      replayed.store(stretch.replays, pack(rS));
    }
  }

  // At a stretch's last chunk.
  MAMBA3_DEVICE void enter(const Chunk& chunk) {
    if (enters_sequence<true>(chunk)) {
      rdS = own_panel().load(sweep.keys.upstream.dssm, entering_row<true>(p, chunk));
    } else if (at.chunks == 0) {
      rdS = own_panel().load(sweep.keys.carry, (this->segment + 1) * sweep.keys.carry.cut.parts);
    }
  }

  MAMBA3_DEVICE void reverse_step(int nth) {
    const Fragment rS = has_panel ? replayed.load(nth) : Fragment{};
    Step& here = this->await_step(at.step);
    PairPhases<C> phases = Block::load_phases(here);
    stage_operands(here, phases, rS);
    Block::publish_operands();  // also frees Mamba-3's q and k

    // The scores; the chunk's share of dS; and the carried state's share of the first panel
    const Keys<C>&sQ = this->keys(kQ, at), &sK = this->keys(kK, at);
    HalfAccumulator rA, rdA;
    Accumulator rdKr[C::kPanels];
    begin_products(rdS);
    multiply_half<kSet>(rA, sQ.panel[0], sK.panel[0], key);
    if constexpr (C::kPanels > 1) multiply_half<kAdd>(rA, sQ.panel[1], sK.panel[1], key);
    multiply_half<kSet>(rdA, shared.dY, shared.X, key);
    end_products();
    multiply<kAdd, kTransposed, kPlain>(rdS, sQ.panel[panel], shared.dY_in);
    multiply_carried(rdKr[0], 0);
    end_products();
    const typename FusedShares<C>::Mask mask(here.weights, shared.factors.D, this->own_warp, 2 * key);
    await_products<1>(rA, rdA);
    here.shares.mask_and_add(rA, rdA, key, mask, [&] { store_scores(rA, rdA); });
    const Chunk chunk = here.chunk;
    // With fewer ranks there are more rotations than registers to keep them in. After a second load they are found again.
    if constexpr (C::R < 4) phases = Block::load_phases(here);
    fence_tiles();
    if constexpr (!C::kMamba2) shared.step_done.arrive(at.step);
    outputs.locate(p, chunk);
    if constexpr (!C::kMamba2) outputs.clear_angles();
    Block::await_scores();  // also publishes those zeros

    // The chunk's own share, and the second panel
    const Keys<C>& sKw = this->keys(kK - key, at);
    Fragment dkeys[C::kPanels];
    if constexpr (!C::kMamba2) dkeys[0] = load<kTransposed>(this->keys(key, at).panel[0]);
    begin_products();
    multiply<kAdd, kTransposed, kPlain>(rdKr[0], sKw.panel[0], shared.dA[key]);
    end_products();
    if constexpr (C::kPanels > 1) {
      multiply_carried(rdKr[1], 1);
      multiply<kAdd, kTransposed, kPlain>(rdKr[1], sKw.panel[1], shared.dA[key]);
    }
    end_products();
    await_products<1>(rdKr[0], rdS);
    if constexpr (C::kMamba2) {
      dkeys[0] = pack(rdKr[0]);
    } else {
      rotate_back(dkeys[0], rdKr[0], phases);
    }
    shared.turn.await(at.chunks);
    await_products<0>(rdKr[C::kPanels - 1]);
    shared.multiplied.arrive(at.chunks);
    if constexpr (C::kMamba2) shared.step_done.arrive(at.step);
    if constexpr (C::kPanels > 1) dkeys[1] = pack(rdKr[1]);
    outputs.add_to_slice(dkeys, this->turn > 0);
    shared.added.arrive(at.chunks);
    if constexpr (!C::kMamba2) outputs.add_to_bias(dkeys);
  }

  MAMBA3_DEVICE void multiply_carried(Accumulator& rdKr, int m) const {
    multiply<kSet, kTransposed, kTransposed>(rdKr, shared.states[key].panel[m], key == kQ ? shared.dY_in : shared.X_out);
  }

  // Leaves this warpgroup's keys, its panel of both states, and X or X out in shared memory, and decays dS.
  MAMBA3_DEVICE void stage_operands(Step& here, const PairPhases<C>& phases, const Fragment& rS) {
    const ValueFragment<C> v = shared.values[Block::stage(at.step)][kV].load();
    PerToken<C> out = own_tokens<C>(here.weights.out);
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) out.x[i / 2][i % 2] = key == kQ ? 1 : out.x[i / 2][i % 2];
    shared.multiplied.await_earlier(at.chunks);  // frees the tiles
    store<kTransposed>(key == kQ ? shared.X : shared.X_out, pack(spread(scaled(v.numbers(), out), shared.factors.v)));
    if constexpr (!C::kMamba2) {
      const Keys<C>& raw = this->fetched(key, at);
      const Bias<C>& bias = shared.bias[key];
      Keys<C>& sKr = this->keys(key, at);
      if constexpr (C::kPanels > 1) store<kTransposed>(sKr.panel[1], unrotated<C>(loader.load(raw, 1), bias.panel[1].get()));
      store<kTransposed>(sKr.panel[0], phases.prepare(loader.load(raw, 0), bias.panel[0].get()));
    }
    if constexpr (C::kMamba2) {
      const float through = sum_lanes(inner_product(rdS, unpack(rS)));
      if (lane() == 0) here.shares.through[key].x[warp()] = has_panel ? through : 0;
    }
    if (!has_panel) return;
    store<kTransposed>(shared.states[kK].panel[panel], pack(rdS));
    if (C::kMamba2 && MAMBA3_SELDOM(sweep.keys.upstream.dssm))
      store<kTransposed>(shared.prepared[0].panel[panel], pack_remainder(rdS));
    store<kTransposed>(shared.states[kQ].panel[panel], rS);
    scale(rdS, here.weights.decay());
  }

  MAMBA3_DEVICE void store_scores(const HalfAccumulator& rA, const HalfAccumulator& rdA) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t A[4], dA[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int first = 8 * i + 2 * n;
        A[n] = Bf16::pack(rA.x[first], rA.x[first + 1]), dA[n] = Bf16::pack(rdA.x[first], rdA.x[first + 1]);
      }
      store_matrices<true>(piece_address<kTransposed>(shared.A, warp(), 2 * key + i), A);
      store_matrices<true>(piece_address<kTransposed>(shared.dA[kQ], warp(), 2 * key + i), dA);
      store_matrices<false>(piece_address<kPlain>(shared.dA[kK], warp(), 2 * key + i), dA);
    }
  }

  // Replaces Q or K by dq or dk, and adds to the angles' gradient.
  MAMBA3_DEVICE void rotate_back(Fragment& keys, const Accumulator& rdKr, const PairPhases<C>& phases) const {
#pragma unroll
    for (int block = 0; block < kBlocks<C>; ++block) {
      const BlockRotations rotations = phases.of(block);
      float angle[2][2] = {};
#pragma unroll
      for (int r = 0; r < C::R; ++r) {
        const int slab = slab_of<C>(r, block);
        rotations.undo(keys.x + 4 * slab, rdKr.x + 8 * slab, keys.x + 4 * slab, angle);
      }
      outputs.add_angles(block, angle);
    }
  }

  // At a stretch's first chunk.
  MAMBA3_DEVICE void leave(const Chunk& chunk) {
    if (sweep.keys.ssm && leaves_sequence<true>(chunk)) own_panel().store(sweep.keys.ssm, leaving_row<true>(p, chunk), rdS);
    if (C::kMamba2 || !has_checkpoint(chunk)) return;

    // <dS, S> and <dS, J S>: what all tokens from the checkpoint on add to the sums of those before it
    const Accumulator rS = unpack(load<kTransposed>(shared.states[kQ].panel[panel]));
    const int64_t slot = int64_t{interval_of(p, chunk)} * p.units + opaque(this->unit_index);
    BoundaryProducts* const shares = sweep.keys.sums.boundaries + slot * kWarps;
    const int thread = opaque(threadIdx.x);
    const float level = sum_lanes(inner_product(rdS, rS));
    if (lane() == 0) shares[thread / 32].level[panel] = level;
    if (lane() == 0 && C::kPanels == 1) shares[thread / 32].level[1] = 0;
    if (panel > 0) return;
    float dtheta = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int j = i / 2, e = i % 2;
      dtheta += angle_gradient(rdS.at(j, 0, e), rdS.at(j, 1, e), rS.at(j, 0, e), rS.at(j, 1, e));
    }
    shares[thread % 4].dtheta[thread / 4] = dtheta;
  }
};

}  // namespace mamba3::sm90
