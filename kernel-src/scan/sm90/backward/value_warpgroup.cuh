// The warpgroup on the values' side. It stages dY, and finds
//   dX^T = (dS K^T) out + dY^T A
//   Y^T  = (S Q^T) in + X^T A^T
// and from those dv, dz and the gradients of the parameters beside them. In a replay it stages X out.
#pragma once

#include "scan/sm90/backward/shared.cuh"
#include "scan/sweeps/value_gradients.cuh"

namespace mamba3::sm90 {

template <class C>
struct ValueWarpgroup : BackwardBlock<C> {
  using Block = BackwardBlock<C>;
  using Block::p, Block::sweep, Block::shared;
  using Step = BackwardStep<C>;

  Progress at;
  ValueGradients<C> of_Y, of_dX;

  MAMBA3_DEVICE void run() {
    while (at.chunks < this->span.end - this->span.begin) {
      const Stretch& stretch = this->await_step(at.step).stretch;
      const int chunks = stretch.chunks, replays = stretch.replays;
      shared.multiplied.await_earlier(at.chunks);  // frees A and dA
      for (int nth = 0; nth < replays; ++nth, ++at.step, ++at.keys) replay_step(this->await_step(at.step));
      for (int nth = 0; nth < chunks; ++nth, ++at.step, at.keys += 2, ++at.chunks) reverse_step(this->await_step(at.step));
    }
    of_Y.template store<false>(p, sweep.queries, this->segment, this->unit(), shared.mimo);
    of_dX.template store<true>(p, sweep.keys, this->segment, this->unit(), shared.mimo);
  }

 private:
  MAMBA3_DEVICE void replay_step(const Step& here) const {
    const PerValue<C> v = shared.v[Block::stage(at.step)].load(count(here.chunk)).numbers();
    store<kPlain>(shared.scores[at.step % 2u], pack(spread(scaled(v, own_tokens<C>(here.weights.out)), shared.mimo.v)));
    Block::publish_operands();  // also frees the other turn's tile
    shared.step_done.arrive(at.step);
  }

  MAMBA3_DEVICE void reverse_step(const Step& here) {
    const int tokens = count(here.chunk), stage = Block::stage(at.step);
    ValueTile<C>&v = shared.v[stage], &z = shared.z[stage], &dy = shared.dy[stage];
    const Keys<C>&sQ = this->keys(kQ, at), &sK = this->keys(kK, at);

    const Accumulator rdY = upstream(dy, z, tokens);
    of_dX.add_skip(v.load(tokens).numbers(), rdY, shared.mimo);
    shared.multiplied.await_earlier(at.chunks);
    store<kPlain>(shared.dY, pack(rdY));
    store<kPlain>(shared.dY_in, pack(scaled<C>(rdY, here.weights.in)));
    Block::publish_operands();

    // The carried state's shares
    Accumulator rY, rdX;
    begin_products();
    multiply_state<kSet>(rY, shared.S, sQ);
    end_products();
    multiply_state<kSet>(rdX, shared.dS, sK);
    end_products();
    await_products<1>(rY);
    share_carried<C>(rY, rdY, shared.shares.read);
    rY = scaled<C>(rY, here.weights.in);
    const ValueFragment<C> own_v = v.load(tokens);
    if constexpr (C::kMamba2) shared.mimo.add_skip(rY, spread(own_v.numbers(), shared.mimo.v));
    await_products<0>(rdX);
    if constexpr (C::kMamba2) {
      if (MAMBA3_SELDOM(sweep.keys.upstream.dssm)) add_remainder(rdX, sK);
    }
    share_carried<C>(gather<C>(rdX, shared.mimo.v), own_v.numbers(), shared.shares.written);
    rdX = scaled<C>(rdX, here.weights.out);
    if constexpr (C::kMamba2) shared.mimo.add_skip(rdX, spread(load_dY(), shared.mimo.v));
    pin(rY), pin(rdX);
    Block::await_scores();  // also frees S, dS and the keys, and publishes the tokens' shares

    // The chunk's own shares
    begin_products(rY, rdX);
    multiply<kAdd, kPlain, kPlain>(rdX, shared.dY, shared.A());
    end_products();
    multiply<kAdd, kPlain, kTransposed>(rY, shared.X, shared.A());
    end_products();
    await_products<1>(rdX);
    v.store(of_dX.add_spread(rdX, own_v.numbers(), shared.mimo));
    await_products<0>(rY);
    shared.multiplied.arrive(at.chunks);
    if (p.in.z.data) {
      z.store(of_Y.add_gated(rY, dy.load(tokens).numbers(), z.load(tokens).numbers(), shared.mimo));
    } else if constexpr (!C::kMamba2) {
      of_Y.add_ungated(rY, dy.load(tokens).numbers());
    }
    shared.step_done.release(at.step);
  }

  // dY = dy mimo_o gate(z). With half = z mimo_z / 2, the gate is half (1 + tanh(half)).
  MAMBA3_DEVICE Accumulator upstream(const ValueTile<C>& dy_tile, const ValueTile<C>& z_tile, int tokens) const {
    const PerValue<C> dy = dy_tile.load(tokens).numbers();
    if (!p.in.z.data) return spread(dy, shared.mimo.o);
    const PerValue<C> z = z_tile.load(tokens).numbers();
    const PerRank<C::R> half_z = shared.mimo.half_z.get(), o = shared.mimo.o.get();
    Accumulator dY;
    for_elements<C>(dY, [&](int r, int k, int h, int e, float& x) {
      const float open = (dy.x[k][h][e] * z.x[k][h][e]) * (o.x[h][r] * half_z.x[h][r]);
      x = fmaf(open, fast_tanh(z.x[k][h][e] * half_z.x[h][r]), open);
    });
    return dY;
  }

  // Mamba-2's, which has one rank.
  MAMBA3_DEVICE PerValue<C> load_dY() const { return ValueFragment<C>::unpark(shared.dY).numbers(); }

  // result^T = state keys^T, where the tiles hold the state transposed.
  template <Into I>
  static MAMBA3_DEVICE void multiply_state(Accumulator& result, const Tile (&state)[C::kPanels], const Keys<C>& keys) {
    multiply<I, kTransposed, kTransposed>(result, state[0], keys.panel[0]);
    if constexpr (C::kPanels > 1) multiply<kAdd, kTransposed, kTransposed>(result, state[1], keys.panel[1]);
  }

  // What the keys read from the part of dS that its rounding dropped. A loss on the final state reaches only a few
  // tokens of a head that forgets fast, too few for that rounding to average out.
  MAMBA3_DEVICE void add_remainder(Accumulator& rdX, const Keys<C>& sK) const {
    begin_products(rdX);
    multiply_state<kAdd>(rdX, shared.prepared[0].panel, sK);
    end_products();
    await_products<0>(rdX);
  }
};

}  // namespace mamba3::sm90
