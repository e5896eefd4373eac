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
  using Phases = StepPhases<C>;
  using Mask = typename FusedShares<C>::Mask;

  const int key;  // kQ or kK; also its half of the scores
  // With one panel, K's warpgroup multiplies a state of zeros that it never stores.
  const int panel = C::kPanels > 1 ? key : 0;
  const bool has_panel = C::kPanels > 1 || key == kQ;

  const PanelLoader<C> loader{p};
  KeyOutputs<C> outputs{*this, key};
  Progress at;
  Accumulator rdS{};

  MAMBA3_DEVICE void run() {
    Chunk& first = shared.first_chunks[key][this->own_warp];
    for (;;) {
      // The checkpoint is asked for first, so that it loads while `leave` ends the subinterval before.
      const bool more = at.chunks < this->span.end - this->span.begin;
      const Subinterval subinterval = more ? this->await_subinterval(at.step) : Subinterval{};
      Fragment checkpoint{};
      if (has_panel && has_checkpoint(subinterval.first))
        checkpoint =
            own_panel().request(sweep.keys.checkpoints + checkpoint_offset<C>(p, subinterval.first, this->unit()));
      if (has_panel && at.chunks > 0) leave(Chunk{first});
      if (!more) break;
      __syncwarp();  // frees `first`
      if (lane() == 0) first = subinterval.first;
      replay(subinterval, checkpoint);
      const Chunk last = this->await_step(at.step).chunk;
      if (has_panel) enter(last);
#pragma unroll 1
      for (int left = subinterval.chunks; left > 0; --left, ++at.step, ++at.chunks) reverse_step();
    }
    shared.finished.arrive(0);
    if constexpr (!C::kMamba2) outputs.store_bias(*this);
  }

 private:
  MAMBA3_DEVICE TransposedPanel<C> own_panel() const { return {p, this->unit(), panel}; }

  MAMBA3_DEVICE void replay(const Subinterval& subinterval, const Fragment& checkpoint) {
    Accumulator rS = TransposedPanel<C>::receive(checkpoint);
    if (has_panel && MAMBA3_SELDOM(!has_checkpoint(subinterval.first))) rS = own_panel().open(subinterval.first);
    shared.multiplied.await_earlier(at.chunks);  // frees the tiles
    const PerRank<C::R> bias = shared.bias[kK].panel[panel].get();
#pragma unroll 1
    for (int nth = 0; nth < subinterval.replays; ++nth, ++at.step) {
      if (has_panel) store<kTransposed>(entering_state(subinterval.chunks - 1 - nth), pack(rS));
      replay_step(rS, bias);
    }
    if (has_panel && MAMBA3_SELDOM(subinterval.replays == subinterval.chunks)) {
      own_panel().store(sweep.queries.ssm, leaving_row<false>(p, Chunk{this->await_step(at.step).chunk}), rS);
    } else if (has_panel) {
      store<kTransposed>(entering_state(0), pack(rS));
    }
    Block::await_replay();
  }

  // S^T = decay S^T + K^T (X out). Mamba-3's panel of K never leaves the registers.
  MAMBA3_DEVICE void replay_step(Accumulator& rS, const PerRank<C::R>& bias) const {
    const Step& here = this->await_step(at.step);
    const Keys<C>& sk = this->fetched(kK, at);
    const Tile& sX_out = shared.dA[at.step & 1];
    const float decay = here.weights.decay();
    if constexpr (C::kMamba2) {
      scale(rS, decay);
      Block::publish_operands();  // also frees the other turn's X out
      begin_products(rS);
      multiply<kAdd, kTransposed, kPlain>(rS, sk.panel[panel], sX_out);
      end_products();
      await_products<0>(rS);
      shared.step_done.arrive(at.step);
    } else {
      const Phases phases(here);
      const Fragment raw = loader.load(sk, panel);
      scale(rS, decay);
      Fragment rK{};
      if (key == kQ && this->has_pairs()) rK = phases.own.prepare(raw, bias);
      if (key == kK && C::kPanels > 1) rK = unrotated<C>(raw, bias);
      Block::publish_operands();  // also frees k, and the other turn's X out
      begin_products(rS, rK);
      multiply<kAdd, kPlain>(rS, rK, sX_out);
      end_products();
      shared.step_done.arrive(at.step);
      await_products<0>(rS, rK);
    }
  }

  MAMBA3_DEVICE Tile& entering_state(int chunks_behind) const {
    return Block::entering_state(chunks_behind).panel[panel];
  }

  // At a subinterval's last chunk.
  MAMBA3_DEVICE void enter(const Chunk& chunk) {
    if (enters_sequence<true>(chunk)) {
      rdS = own_panel().load(sweep.keys.upstream.dssm, entering_row<true>(p, chunk));
    } else if (at.chunks == 0) {
      rdS = own_panel().load(sweep.keys.carry, entering_part<true>(sweep.keys.carry, this->segment));
    }
  }

  // A load from shared memory waits behind the products that are under way, so each comes before them.
  MAMBA3_DEVICE void reverse_step() {
    constexpr int kLast = C::kPanels - 1;
    Step& here = this->await_step(at.step);
    const Phases phases(here);
    stage_operands(here, phases);
    const Mask mask(here.weights, shared.factors.D, this->own_warp, 2 * key);
    outputs.locate(p, Chunk{here.chunk});
    Block::publish_operands();  // also frees Mamba-3's q and k

    // The scores; the chunk's share of dS; and the carried state's share of the last panel
    const Keys<C>&sQ = this->keys(kQ, at), &sK = this->keys(kK, at);
    HalfAccumulator rA, rdA;
    Accumulator rdKr[C::kPanels];
    if constexpr (!C::kMamba2) shared.state_fetched.await(at.chunks);
    begin_products(rdS);
    multiply_half<kSet>(rA, sQ.panel[0], sK.panel[0], key);
    if constexpr (C::kPanels > 1) multiply_half<kAdd>(rA, sQ.panel[1], sK.panel[1], key);
    multiply_half<kSet>(rdA, this->template staged<kDY>(at), this->template staged<kX>(at), key);
    end_products();
    if constexpr (C::kMamba2) add_through(here), begin_products(rdS);
    multiply<kAdd, kTransposed, kPlain>(rdS, sQ.panel[panel], shared.staged[kDYIn]);
    multiply_carried(rdKr[kLast], kLast);
    end_products();
    await_products<1>(rA, rdA);
    Fragment dkeys[C::kPanels];
    PairPhases<C> own_phases;
    here.shares.mask_and_add(rA, rdA, key, mask, [&] {
      store_scores(rA, rdA);
      if constexpr (!C::kMamba2) {
        dkeys[0] = load<kTransposed>(this->keys(key, at).panel[0]), own_phases = phases.again(here);
        outputs.clear_angles();
      }
      shared.scored.release(at.chunks);
    });
    if constexpr (!C::kMamba2) shared.step_done.arrive(at.step);
    shared.scored.await(at.chunks);  // which also orders those zeros before the additions

    // The chunk's own share. The plain panel comes first, so that its additions leave while products run.
    const Keys<C>& sKw = this->keys(kK - key, at);
    begin_products();
    multiply<kAdd, kTransposed, kPlain>(rdKr[kLast], sKw.panel[kLast], shared.dA[key]);
    end_products();
    if constexpr (kLast > 0) {
      multiply_carried(rdKr[0], 0);
      multiply<kAdd, kTransposed, kPlain>(rdKr[0], sKw.panel[0], shared.dA[key]);
      end_products();
    }
    shared.turn.await(at.chunks);
    if constexpr (kLast > 0) {
      await_products<1>(rdKr[kLast], rdS);
      outputs.add_to_slice(dkeys[kLast] = pack(rdKr[kLast]), kLast);
    }
    await_products<0>(rdKr[0], rdS);
    shared.multiplied.arrive(at.chunks);
    if constexpr (C::kMamba2) shared.step_done.arrive(at.step);
    if (this->has_pairs()) {
      if constexpr (C::kMamba2) {
        dkeys[0] = pack(rdKr[0]);
      } else {
        rotate_back(dkeys[0], rdKr[0], own_phases);
        outputs.add_to_bias(dkeys);
      }
      outputs.add_to_slice(dkeys[0], 0);
    }
    shared.added.arrive(at.chunks);
  }

  // This panel's share of <decay dS, S>, while the scores are multiplied.
  MAMBA3_DEVICE void add_through(Step& here) const {
    shared.state_fetched.await(at.chunks);
    const float through = sum_lanes(inner_product(rdS, unpack(load<kTransposed>(entering_state(0)))));
    if (lane() == 0) here.shares.through[key].x[warp()] = has_panel ? through : 0;
  }

  MAMBA3_DEVICE void multiply_carried(Accumulator& rdKr, int m) const {
    multiply<kSet, kTransposed, kTransposed>(rdKr, shared.states[key].panel[m],
                                             shared.staged[key == kQ ? kDYIn : kXOut]);
  }

  // Leaves this warpgroup's keys and its panel of dS in shared memory, and decays dS.
  MAMBA3_DEVICE void stage_operands(const Step& here, const Phases& phases) {
    shared.multiplied.await_earlier(at.chunks);  // frees the tiles
    const float decay = here.weights.decay();
    const auto stage_state = [&] {
      if (has_panel) store<kTransposed>(shared.states[kK].panel[panel], pack(rdS));
    };
    if constexpr (C::kMamba2) {
      stage_state();
      if (has_panel && MAMBA3_SELDOM(sweep.keys.upstream.dssm))
        store<kTransposed>(shared.prepared[0].panel[panel], pack_remainder(rdS));
    } else {
      if constexpr (C::kPanels == 1) stage_state();
      if (this->has_pairs())
        stage_keys(phases, [&] {
          if constexpr (C::kPanels > 1) stage_state();
        });
    }
    scale(rdS, decay);
  }

  // `meanwhile` is called while the loads are under way.
  template <class Meanwhile>
  MAMBA3_DEVICE void stage_keys(const Phases& phases, Meanwhile meanwhile) const {
    Fragment raw[C::kPanels];
    PerRank<C::R> bias[C::kPanels];
#pragma unroll
    for (int m = 0; m < C::kPanels; ++m)
      raw[m] = loader.load(this->fetched(key, at), m), bias[m] = shared.bias[key].panel[m].get();
    meanwhile();
    Keys<C>& sKr = this->keys(key, at);
    if constexpr (C::kPanels > 1) store<kTransposed>(sKr.panel[1], unrotated<C>(raw[1], bias[1]));
    store<kTransposed>(sKr.panel[0], phases.own.prepare(raw[0], bias[0]));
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
        const int row_block = row_block_of<C>(r, block);
        rotations.undo(keys.x + 4 * row_block, rdKr.x + 8 * row_block, keys.x + 4 * row_block, angle);
      }
      outputs.add_angles(block, angle);
    }
  }

  // At a subinterval's first chunk.
  MAMBA3_DEVICE void leave(const Chunk& chunk) {
    if (sweep.keys.ssm && leaves_sequence<true>(chunk))
      own_panel().store(sweep.keys.ssm, leaving_row<true>(p, chunk), rdS);
    if (C::kMamba2 || !has_checkpoint(chunk)) return;

    // <dS, S> and <dS, J S>: what all tokens from the checkpoint on add to the sums of those before it
    const Accumulator rS = unpack(load<kTransposed>(entering_state(0)));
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
