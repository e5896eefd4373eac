// The warpgroup that has one panel of the keys and of the state. Held transposed, Q and K are left operands as they
// leave their rotation, and their gradients meet them again in the same threads:
//   dQ^T = S^T (dY in)^T + K^T dA^T
//   dK^T = dS^T (X out)^T + Q^T dA
//   dS^T = decay dS^T + Q^T (dY in)
// The second warpgroup has no rotation. It stages X instead, and finds A = mask(Q K^T) + D and dA = mask(dY X^T).
#pragma once

#include "scan/slices.cuh"
#include "scan/sm90/backward/shared.cuh"
#include "scan/sm90/backward/state.cuh"
#include "scan/sweeps/key_gradients.cuh"

namespace mamba3::sm90 {

template <class C, int Panel>
struct KeyWarpgroup : BackwardBlock<C> {
  using Block = BackwardBlock<C>;
  using Block::p, Block::sweep, Block::shared;
  using Step = BackwardStep<C>;

  static constexpr bool kHasPanel = Panel < C::kPanels, kRotates = Panel == 0 && !C::kMamba2, kScores = Panel == 1;
  static constexpr int kPanel = kHasPanel ? Panel : 0;

  const PanelLoader<C> loader{p, kPanel};
  const ReplayedStates<C> replayed{p, sweep, shared.slot, kPanel};
  Progress at;
  Accumulator rdS{};
  BiasSum<C> dbias;  // with Q's and K's in place of two panels

  MAMBA3_DEVICE void run() {
    while (at.chunks < this->span.end - this->span.begin) {
      const Stretch& stretch = this->await_step(at.step).stretch;
      const int chunks = stretch.chunks;
      replay(stretch);
      enter(Chunk{this->await_step(at.step).chunk});
      for (int nth = chunks - 1; nth >= 0; --nth) {
        const Step& here = this->await_step(at.step);
        reverse_step(here, nth);
        if (MAMBA3_SELDOM(nth == 0)) leave(Chunk{here.chunk});
        shared.step_done.arrive(at.step);
        ++at.step, at.keys += 2, ++at.chunks;
      }
    }
    if constexpr (kHasPanel && !C::kMamba2) store_bias_gradients();
  }

 private:
  MAMBA3_DEVICE TransposedPanel<C> panel() const { return {p, unit_in_order(p, opaque(this->unit_index)), kPanel}; }

  // ---- The replay: S^T = decay S^T + K^T (X out)

  MAMBA3_DEVICE void replay(const Stretch& stretch) {
    const Chunk first = stretch.first;
    const int replays = stretch.replays;
    const bool to_end = replays == stretch.chunks;
    Accumulator rS;
    if constexpr (kHasPanel) {
      rS = has_checkpoint(first) ? panel().load(sweep.keys.checkpoints + checkpoint_offset<C>(p, first, this->unit()))
                                 : panel().open(first);
    }
    for (int nth = 0; nth < replays; ++nth, ++at.step, ++at.keys) {
      const Step& here = this->await_step(at.step);
      Fragment rK[1], rS_rounded;
      if constexpr (kHasPanel) {
        const float decay = here.weights.decay();
        const Phases phases(here);
        loader.load(rK, {&this->fetched(at.keys)}, count(here.chunk));
        prepare(rK, phases);
        rS_rounded = pack(rS);
        scale(rS, decay);
      }
      Block::publish_operands();  // publishes X out, and frees k
      if constexpr (kHasPanel) {
        begin_products(rS, rK[0], rS_rounded);
        multiply<kAdd, kTransposed>(rS, rK[0], shared.scores[at.step % 2u]);
        end_products();
        replayed.store(nth, rS_rounded);
      }
      if constexpr (Panel == 0) shared.keys_read.arrive_for_all(at.keys);
      shared.step_done.arrive(at.step);
      if constexpr (kHasPanel) await_products<0>(rS, rK[0]);
    }
    if constexpr (kHasPanel) {
      if (MAMBA3_SELDOM(to_end)) {
        panel().store(sweep.queries.ssm, leaving_row<false>(p, Chunk{this->await_step(at.step).chunk}), rS);
      } else {
        replayed.store(replays, pack(rS));
      }
    }
  }

  // ---- From k and q to K and Q

  // This thread's pair's, two tokens a word.
  struct Phases {
    uint32_t two[C::kTokenGroups < 4 ? 4 : C::kTokenGroups];

    MAMBA3_DEVICE explicit Phases(const Step& here) {
      if constexpr (!kRotates) return;
      const uint32_t start = __byte_perm(here.bases[threadIdx.x / 4], 0, 0x3232);
#pragma unroll
      for (int k = 0; k < C::kTokenGroups; k += 4)
        load_matrices<true>(two + k, shared_address(&here.phases[8 * k + lane() % C::T][8 * warp()]));
#pragma unroll
      for (int k = 0; k < C::kTokenGroups; ++k) two[k] += start;
    }

    // Found afresh each time, since there are no registers to keep them in.
    MAMBA3_DEVICE BlockRotations of(int block) const { return {uint32_t(opaque(two[2 * block])), uint32_t(opaque(two[2 * block + 1]))}; }
  };

  // `keys` has k, and then q if there are two.
  template <int Count>
  MAMBA3_DEVICE void prepare(Fragment (&keys)[Count], const Phases& phases) const {
    if constexpr (C::kMamba2) return;
    PerRank<C::R> bias[Count];
#pragma unroll
    for (int n = 0; n < Count; ++n) bias[n] = shared.bias[n == 0 ? kK : kQ].panel[kPanel].get();
    if constexpr (kRotates) {
#pragma unroll
      for (int block = 0; block < kBlocks<C>; ++block) {
        const BlockRotations rotations = phases.of(block);
#pragma unroll
        for (int i = 0; i < Count * C::R; ++i) {
          const int n = i / C::R, r = i % C::R;
          uint32_t* const slab = keys[n].x + 4 * slab_of<C>(r, block);
          rotations.prepare(slab, slab, bias[n].x[0][r], bias[n].x[1][r]);
        }
      }
    } else {
#pragma unroll
      for (int n = 0; n < Count; ++n) keys[n] = unrotated<C>(keys[n], bias[n]);
    }
  }

  // ---- In reverse

  // At a stretch's last chunk.
  MAMBA3_DEVICE void enter(const Chunk& chunk) {
    if constexpr (!kHasPanel) return;
    if (enters_sequence<true>(chunk)) {
      rdS = panel().load(sweep.keys.upstream.dssm, entering_row<true>(p, chunk));
    } else if (at.chunks == 0) {
      rdS = panel().load(sweep.keys.carry, (this->segment + 1) * sweep.keys.carry.cut.parts);
    }
  }

  MAMBA3_DEVICE void reverse_step(const Step& here, int nth) {
    const int tokens = count(here.chunk);
    Fragment keys[2], &rK = keys[0], &rQ = keys[1];
    const Phases phases(here);
    float through = 0;
    if constexpr (kHasPanel) {
      const Fragment rS = replayed.load(nth);
      loader.load(keys, {&this->fetched(at.keys), &this->fetched(at.keys + 1)}, tokens);
      store<kPlain>(shared.dS[kPanel], pack(rdS));
      if (C::kMamba2 && MAMBA3_SELDOM(sweep.keys.upstream.dssm))
        store<kPlain>(shared.prepared[0].panel[kPanel], pack_remainder(rdS));
      prepare(keys, phases);
      if (!C::kMamba2 || MAMBA3_SELDOM(tokens < C::T)) {
        store<kTransposed>(this->keys(kK, at).panel[kPanel], rK);
        store<kTransposed>(this->keys(kQ, at).panel[kPanel], rQ);
      }
      if constexpr (kScores) stage_values(here, tokens);
      store<kPlain>(shared.S[kPanel], rS);
      if constexpr (C::kMamba2) through = sum_lanes(inner_product(rdS, unpack(rS)));
      scale(rdS, here.weights.decay());
    } else {
      stage_values(here, tokens);
    }
    Block::publish_operands();  // also frees the fetched keys of Mamba-3, and the tokens' shares
    if (C::kMamba2 && kHasPanel && lane() == 0) shared.shares.through[kPanel].x[warp()] = through;

    Accumulator rdQ, rdK;
    if constexpr (kScores) {
      find_scores(here, keys);
      Block::await_scores();  // publishes A, dA and the tokens' shares
      if constexpr (kHasPanel) {
        begin_products(rdS, rQ, rK);
        multiply_carried(rdQ, rdK, rQ);
        multiply_inside(rdQ, rdK, rQ, rK);
        end_products();
      }
      if constexpr (C::kMamba2) free_keys();
      shared.shares.store(sweep.keys.sums, here.token, here.weights, tokens);
    } else {
      begin_products(rdS, rQ);
      multiply_carried(rdQ, rdK, rQ);
      end_products();
      if constexpr (!C::kMamba2) free_keys();
      await_products<0>(rdQ, rdK, rdS, rQ);
      Block::await_scores();  // also frees X out, dY in and the prepared keys
      begin_products(rdQ, rdK, rQ, rK);
      multiply_inside(rdQ, rdK, rQ, rK);
      end_products();
    }
    if constexpr (kHasPanel) await_products<0>(rdQ, rdK, rdS, rQ, rK);
    shared.multiplied.arrive(at.chunks);
    if constexpr (kRotates) {
      rotate_back(here, tokens, phases, rdQ, rdK, rQ, rK);
      add_to_slices(here, tokens, rQ, rK);
    } else if constexpr (kHasPanel) {
      add_to_slices(here, tokens, pack(rdQ), pack(rdK));
    }
  }

  MAMBA3_DEVICE void free_keys() const {
    shared.keys_read.arrive_for_all(at.keys), shared.keys_read.arrive_for_all(at.keys + 1);
  }

  MAMBA3_DEVICE void stage_values(const Step& here, int tokens) const {
    const ValueFragment<C> v = shared.v[Block::stage(at.step)].load(tokens);
    const Fragment rX = spread_values(v, shared.mimo);
    const Fragment rX_out = pack(spread(scaled(v.numbers(), own_tokens<C>(here.weights.out)), shared.mimo.v));
    shared.multiplied.await_earlier(at.chunks);
    store<kPlain>(shared.X, rX), store<kPlain>(shared.X_out, rX_out);
  }

  // Q and K leave the registers meanwhile.
  MAMBA3_DEVICE void find_scores(const Step& here, Fragment (&keys)[2]) const {
    const Keys<C>&sQ = this->keys(kQ, at), &sK = this->keys(kK, at);
    Accumulator rA, rdA;
    begin_products();
    multiply_panels(rA, sQ.panel, sK);
    multiply<kSet, kTransposed, kPlain>(rdA, shared.dY, shared.X);
    end_products();
    const CausalMask<C> mask(here.weights, shared.mimo.D);
    await_products<0>(rA, rdA);
    shared.shares.mask_and_add(rA, rdA, mask, [&] {
      store<kPlain>(shared.A(), pack(rA)), store<kPlain>(shared.dA(), pack(rdA));
      if constexpr (kHasPanel) keys[0] = load<kTransposed>(sK.panel[kPanel]), keys[1] = load<kTransposed>(sQ.panel[kPanel]);
    });
    fence_tiles();
  }

  // The carried state's shares of dQ and dK, and the chunk's of dS.
  MAMBA3_DEVICE void multiply_carried(Accumulator& rdQ, Accumulator& rdK, const Fragment& rQ) {
    multiply<kSet, kPlain, kPlain>(rdQ, shared.S[kPanel], shared.dY_in);
    multiply<kSet, kPlain, kPlain>(rdK, shared.dS[kPanel], shared.X_out);
    multiply<kAdd, kTransposed>(rdS, rQ, shared.dY_in);
  }

  MAMBA3_DEVICE void multiply_inside(Accumulator& rdQ, Accumulator& rdK, const Fragment& rQ, const Fragment& rK) const {
    multiply<kAdd, kTransposed>(rdQ, rK, shared.dA());
    multiply<kAdd, kPlain>(rdK, rQ, shared.dA());
  }

  // Replaces Q and K by dq and dk, and stores the angles' gradient.
  MAMBA3_DEVICE void rotate_back(const Step& here, int tokens, const Phases& phases, const Accumulator& rdQ,
                                 const Accumulator& rdK, Fragment& rQ, Fragment& rK) const {
    float* const dtheta = sweep.keys.sums.dtheta + (here.token + 2 * lane_column()) * kPanelPairs + threadIdx.x / 4;
    const int remaining = tokens - 2 * lane_column();
#pragma unroll
    for (int block = 0; block < kBlocks<C>; ++block) {
      const BlockRotations rotations = phases.of(block);
      float angle[2][2] = {};
#pragma unroll
      for (int r = 0; r < C::R; ++r) {
        const int slab = slab_of<C>(r, block);
        rotations.undo(rQ.x + 4 * slab, rdQ.x + 8 * slab, rQ.x + 4 * slab, angle);
        rotations.undo(rK.x + 4 * slab, rdK.x + 8 * slab, rK.x + 4 * slab, angle);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int t = 16 * block + i / 2 * 8 + i % 2;
        store_if(t < remaining, dtheta + t * kPanelPairs, angle[i / 2][i % 2]);
      }
    }
  }

  MAMBA3_DEVICE void add_to_slices(const Step& here, int tokens, const Fragment& dq, const Fragment& dk) {
    const int64_t plane = here.planes[warp()];
    shared.turn.await(at.chunks);
    SliceSum<C>(sweep.queries.dkeys + plane, kPanel).put(tokens, this->turn > 0, dq);
    SliceSum<C>(sweep.keys.dkeys + plane, kPanel).put(tokens, this->turn > 0, dk);
    shared.added.arrive(at.chunks);
    if constexpr (!C::kMamba2) dbias.add(dq, kQ), dbias.add(dk, kK);
  }

  // At a stretch's first chunk.
  MAMBA3_DEVICE void leave(const Chunk& chunk) {
    if constexpr (!kHasPanel) return;
    if (sweep.keys.ssm && leaves_sequence<true>(chunk)) panel().store(sweep.keys.ssm, leaving_row<true>(p, chunk), rdS);
    if (C::kMamba2 || !has_checkpoint(chunk)) return;

    // <dS, S> and <dS, J S>: what all tokens from the checkpoint on add to the sums of those before it
    const Accumulator rS = unpack(load<kPlain>(shared.S[kPanel]));
    const int64_t slot = int64_t{interval_of(p, chunk)} * p.units + opaque(this->unit_index);
    BoundaryProducts* const shares = sweep.keys.sums.boundaries + slot * kWarps;
    const int thread = opaque(threadIdx.x);
    const float level = sum_lanes(inner_product(rdS, rS));
    if (lane() == 0) shares[thread / 32].level[Panel] = level;
    if (lane() == 0 && C::kPanels == 1) shares[thread / 32].level[1] = 0;
    if constexpr (kRotates) {
      float dtheta = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int j = i / 2, e = i % 2;
        dtheta += angle_gradient(rdS.at(j, 0, e), rdS.at(j, 1, e), rS.at(j, 0, e), rS.at(j, 1, e));
      }
      shares[thread % 4].dtheta[thread / 4] = dtheta;
    }
  }

  MAMBA3_DEVICE void store_bias_gradients() const {
    const Unit unit = this->unit();
    const int64_t first = (unit.part(p, this->segment) * p.H + unit.head) * p.R * p.N;
    const int pair = kPanelPairs * kPanel + threadIdx.x / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 2 * lane_column() + i % 2, key = column / C::R, r = column % C::R;
      if (pair >= p.pairs || r >= p.R || key > kK) continue;
      (key == kQ ? sweep.queries : sweep.keys).bias[first + r * p.N + pair_column(p, pair, i / 2)] = dbias.x[0][i];
    }
  }
};

}  // namespace mamba3::sm90
