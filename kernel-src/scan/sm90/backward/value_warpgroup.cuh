// The warpgroup on the values' side. It stages X and dY, and finds
//   dX^T = (dS K^T) out + dY^T A
//   Y^T  = (S Q^T) in + X^T A^T
// and from those dv, dz and the gradients of the parameters beside them. In a replay it stages X out. It also moves
// the replayed states to the block's slot and back.
#pragma once

#include "scan/sm90/backward/shared.cuh"
#include "scan/sm90/backward/state.cuh"

namespace mamba3::sm90 {

template <class C>
struct ValueWarpgroup : BackwardBlock<C> {
  using Block = BackwardBlock<C>;
  using Block::p, Block::sweep, Block::shared;
  using Step = BackwardStep<C>;

  const ReplayedStates<C> replayed{p, sweep, this->slot, this->own_warp == 3};
  Progress at;
  // This thread's shares of the parameters' gradients. Those of mimo_o and mimo_z still lack each other's half.
  PerRank<C::R> dmimo_v = {}, dmimo_o = {}, dmimo_z = {};
  float dD[2] = {};

  MAMBA3_DEVICE void run() {
    while (at.chunks < this->span.end - this->span.begin) {
      const Subinterval subinterval = this->await_subinterval(at.step);
      replay(subinterval);
#pragma unroll 1
      for (int nth = subinterval.chunks - 1; nth >= 0; --nth, ++at.step, ++at.chunks)
        reverse_step(nth, nth + 1 < subinterval.chunks);
    }
    store_parameter_gradients();
  }

 private:
  // What lies between Y and the loss.
  struct Gate {
    ValueFragment<C> dy, z;
    PerRank<C::R> half_z, o;

    template <class Tiles>
    MAMBA3_DEVICE Gate(const Tiles& tiles, const Factors<C>& factors)
        : dy(tiles[kDy].load()), half_z(factors.half_z.get()), o(factors.o.get()) {
      if constexpr (!C::kMamba2) z = tiles[kZ].load();
    }
  };

  MAMBA3_DEVICE void replay(const Subinterval& subinterval) {
    shared.multiplied.await_earlier(at.chunks);  // frees the tiles
#pragma unroll 1
    for (int nth = 0; nth < subinterval.replays; ++nth, ++at.step) {
      const Step& here = this->await_step(at.step);
      const ValueFragment<C> v = shared.values[Block::stage(at.step)][kV].load();
      store<kTransposed>(shared.dA[at.step & 1], weigh_values(v, shared.factors, here.weights.out));
      replayed.await_stores();
      Block::publish_operands();
      if (nth + 1 < subinterval.chunks) replayed.store(nth, this->entering_state(subinterval.chunks - 1 - nth));
      if constexpr (!C::kMamba2) shared.keys_read.arrive_for_all(at.keys());
      shared.step_done.arrive(at.step);
    }
    replayed.await_stores();
    Block::free_replay();
  }

  // A load from shared memory waits behind the products that are under way, so each comes before them.
  MAMBA3_DEVICE void reverse_step(int nth, bool stored) {
    shared.multiplied.await_earlier(at.chunks);  // frees the tiles
    replayed.fetch(nth, stored, this->entering_state(0), shared.state_fetched.at(at.chunks));
    Step& here = this->await_step(at.step);
    auto& tiles = shared.values[Block::stage(at.step)];
    const Keys<C>&sQ = this->keys(kQ, at), &sK = this->keys(kK, at);
    Tile &sX = this->template staged<kX>(at), &sdY = this->template staged<kDY>(at);

    const PerToken<C> in = own_tokens<C>(here.weights.in);
    const PerRank<C::R> mimo_v = shared.factors.v.get();
    ValueFragment<C> v = tiles[kV].load();
    const Gate early_gate(tiles, shared.factors);
    store<kTransposed>(shared.staged[kXOut], weigh_values(v, shared.factors, here.weights.out));
    if constexpr (!C::kMamba2) store<kTransposed>(sX, spread_values(v, shared.factors));
    const Accumulator rdY = upstream(early_gate);
    if constexpr (!C::kMamba2) store<kTransposed>(sdY, pack(rdY));
    store<kTransposed>(shared.staged[kDYIn], pack(scaled(rdY, in)));
    // D's gradient may nearly cancel, so it is taken from values that are not rounded.
    add_to_dD(sum_ranks<C>(rdY, mimo_v), v.numbers());
    Block::publish_operands();
    if constexpr (!C::kMamba2)
      shared.keys_read.arrive_for_all(at.keys()), shared.keys_read.arrive_for_all(at.keys() + 1);

    // The carried states' shares
    Accumulator rY, rdX;
    shared.state_fetched.await(at.chunks);
    begin_products();
    multiply_panels(rY, shared.states[kQ].panel, sQ);
    end_products();
    multiply_panels(rdX, shared.states[kK].panel, sK);
    end_products();
    await_products<1>(rY);
    share_carried<C>(rY, rdY, here.shares.read);
    if constexpr (!C::kMamba2) rY = scaled(rY, C::R == 1 ? own_tokens<C>(here.weights.in) : in);
    await_products<0>(rdX);
    if constexpr (C::kMamba2) {
      if (MAMBA3_SELDOM(sweep.keys.upstream.dssm)) add_remainder(rdX, sK);
    }
    if constexpr (C::R == 1) v = tiles[kV].load();  // in place of 16 registers
    const PerToken<C> out = own_tokens<C>(here.weights.out);
    share_carried<C>(sum_ranks<C>(rdX, mimo_v), v.numbers(), here.shares.written);
    rdX = scaled(rdX, out);
    if constexpr (C::kMamba2) shared.factors.add_skip(rdX, rdY);
    const Gate gate(tiles, shared.factors);
    shared.scored.await(at.chunks);

    // The chunk's own shares. Mamba-2 has no gate, and so no use for Y.
    begin_products(rdX);
    if constexpr (!C::kMamba2) begin_products(rY);
    multiply<kAdd, kTransposed, kTransposed>(rdX, sdY, shared.A);
    end_products();
    if constexpr (!C::kMamba2) multiply<kAdd, kTransposed, kPlain>(rY, sX, shared.A), end_products();
    await_products<!C::kMamba2>(rdX);
    tiles[kV].store(sum_ranks<C>(rdX, mimo_v));
    if constexpr (C::R > 1) {
      const PerValue<C> numbers = v.numbers();
      for_elements<C>(rdX, [&](int r, int k, int h, int e, float x) { dmimo_v.x[h][r] += x * numbers.x[k][h][e]; });
    }
    if constexpr (!C::kMamba2) await_products<0>(rY);
    shared.multiplied.arrive(at.chunks);
    if constexpr (!C::kMamba2) tiles[kZ].store(through_gate(rY, gate));
    shared.step_done.release(at.step);
  }

  // dY = dy mimo_o gate(z)
  MAMBA3_DEVICE Accumulator upstream(const Gate& gate) const {
    const PerValue<C> dy = gate.dy.numbers(), z = gate.z.numbers();
    const PerRank<C::R>&half_z = gate.half_z, &o = gate.o;
    Accumulator dY;
    for_elements<C>(dY, [&](int r, int k, int h, int e, float& x) {
      const float half = z.x[k][h][e] * half_z.x[h][r], own = dy.x[k][h][e];
      const float open = C::R == 1 ? own * half : own * z.x[k][h][e] * o.x[h][r];
      x = C::kMamba2 ? own : fmaf(open, fast_tanh(half), open);
    });
    return dY;
  }

  // Returns dz. The gate is half (1 + tanh), and its slope in `half` is (1 + tanh) (1 + half (1 - tanh)).
  MAMBA3_DEVICE PerValue<C> through_gate(const Accumulator& rY, const Gate& gate) {
    const PerValue<C> dy = gate.dy.numbers(), z = gate.z.numbers();
    const PerRank<C::R>&half_z = gate.half_z, &o = gate.o;
    PerValue<C> dz;
    for_elements<C>(rY, [&](int r, int k, int h, int e, float Y) {
      const float half = z.x[k][h][e] * half_z.x[h][r], tanh = fast_tanh(half), both = dy.x[k][h][e] * z.x[k][h][e];
      const float opened = fmaf(Y, tanh, Y), sloped = fmaf(opened, fmaf(-half, tanh, half), opened);
      if constexpr (C::R > 1) dmimo_o.x[h][r] += opened * both, dmimo_z.x[h][r] += sloped * both;
      float& sum = dz.x[k][h][e];
      sum = r == 0 ? sloped * o.x[h][r] : fmaf(sloped, o.x[h][r], sum);
      if (r + 1 == C::R) sum *= dy.x[k][h][e];
    });
    return dz;
  }

  MAMBA3_DEVICE void add_to_dD(const PerValue<C>& dY, const PerValue<C>& v) {
#pragma unroll
    for (int i = 0; i < 4 * C::kTokenGroups; ++i) {
      const int k = i / 4, h = i / 2 % 2, e = i % 2;
      dD[h] = fmaf(dY.x[k][h][e], v.x[k][h][e], dD[h]);
    }
  }

  // What the keys read from the part of dS that its rounding dropped. A loss on the final state reaches only a few
  // tokens of a head that forgets fast, too few for that rounding to average out.
  MAMBA3_DEVICE void add_remainder(Accumulator& rdX, const Keys<C>& sK) const {
    Accumulator read;
    begin_products();
    multiply_panels(read, shared.prepared[0].panel, sK);
    end_products();
    await_products<0>(read);
    add_elements(rdX, read);
  }

  MAMBA3_DEVICE void store_parameter_gradients() const {
    const Unit unit = this->unit();
    const auto put = [&](float* target, const PerRank<C::R>& shares, const Values* halved) {
      finish_rows(shares, [&](int h, int r, float sum) {
        if (!target || unit.column(h) >= p.P || r >= p.R) return;
        if (halved) sum *= 0.5f * read_or(1, *halved, unit.head, r, unit.column(h));
        target[((int64_t{this->segment} * p.H + unit.head) * p.R + r) * p.P + unit.column(h)] = sum;
      });
    };
    if constexpr (C::R > 1) {
      put(sweep.keys.mimo, dmimo_v, nullptr);
      put(sweep.queries.mimo, dmimo_o, &p.in.mimo_z), put(sweep.queries.mimo_z, dmimo_z, &p.in.mimo_o);
    }
    if constexpr (C::kMamba2) {
      put(sweep.keys.D, {{{dD[0]}, {dD[1]}}}, nullptr);
    } else {
      const float sum = sum_lanes(dD[0] + dD[1]);
      if (sweep.keys.D && lane() == 0)
        sweep.keys.D[(unit.part(p, this->segment) * kWarps + warp()) * p.H + unit.head] = sum;
    }
  }
};

}  // namespace mamba3::sm90
