// The warpgroup that carries one unit's state S through its chunks:
//   A   = mask(Q K^T) + D
//   Y^T = (S Q^T) in + X^T A^T
//   S   = decay S + (X out)^T K
// A matrix's name gives its place: sQ is in shared memory, and rY in registers.
#pragma once

#include "device/sm90/warpgroups.cuh"
#include "scan/sm90/forward/shared.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct Consumer : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared, Block::span;

  const int nth, own_warp;
  typename Block::Shared::OfUnit& own = shared.units[nth];
  Carried<C> rS{};

  MAMBA3_DEVICE void run() {
    own.factors.fill(p, unit());
    warpgroups::sync(1 + nth, 1);  // publishes the factors
    if (Outputs && !enters_sequence<false>(chunk_at(p, span.begin)))
      rS.load(p, sweep.carry, entering_part<false>(sweep.carry, this->segment), unit());

    // What seldom happens stays outside the inner loop, and so out of the instruction cache.
    const int events = Chunk::kOpensSequence | (sweep.checkpoints ? Chunk::kOpensInterval : 0);
    int step = 0, bits = await_step(0);
    while (step < this->steps()) {
      if (bits & events) enter(span.begin + step, bits);
      int left;
#pragma unroll 1
      do {
        Outputs ? sweep_chunk(shared.record(step, nth), step) : carry_chunk(shared.record(step, nth), step);
        left = bits;
        bits = ++step < this->steps() ? await_step(step) : events;
      } while (!(bits & events));
      if (Outputs && left & Chunk::kClosesSequence && sweep.ssm)
        rS.store(p, sweep.ssm, leaving_row<false>(p, chunk_at(p, span.begin + step - 1)), unit());
    }
    if constexpr (!Outputs) rS.store(p, sweep.carry, this->segment, unit());
  }

 private:
  // Only work that is seldom done needs it.
  MAMBA3_DEVICE Unit unit() const { return Block::unit(opaque(nth)); }

  // Returns the chunk's bits.
  MAMBA3_DEVICE int await_step(int step) const {
    own.v_fetched.await(step);
    return shared.record(step, nth).bits;
  }

  MAMBA3_DEVICE void enter(int index, int bits) {
    const Chunk chunk = chunk_at(p, index);
    const Unit unit = this->unit();
    if (bits & Chunk::kOpensSequence) rS.open(p, chunk, unit);
    // Also at a sequence's start, where none is needed, so that every byte of the checkpoints is defined.
    if (!Outputs || !sweep.checkpoints || !(bits & Chunk::kOpensInterval)) return;
    rS.each([&](int m, const Accumulator& panel) {
      Checkpoint<C>::store(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit), m, unit, panel);
    });
  }

  static MAMBA3_DEVICE ValueFragment<C> load(const typename Block::Shared::Fetched& tile, const Skipped& skipped) {
    if constexpr (kUnaligned<C>) {
      return tile.load(skipped);
    } else {
      return tile.load();
    }
  }

  MAMBA3_DEVICE void carry_chunk(const ForwardStep<C>& record, int step) {
    const Weights<C>& weights = record.weights;
    const auto v = load(shared.v[nth][step % unsigned{Block::Shared::kValueStages}], record.v_skipped);
    Fragment rX_out = weigh_values(v, own.factors, weights.out);
    rS.scale(weights.decay());
    own.v_read.release(step);
    shared.await_prepared(step);
    rS.begin_products(rX_out);
    rS.absorb(rX_out, shared.prepared(step, nth)[0]);
    end_products();
    rS.await_products(rX_out);
    shared.keys_used.arrive(step);
  }

  // A load from shared memory waits behind the products that are under way, so each comes before them.
  MAMBA3_DEVICE void sweep_chunk(const ForwardStep<C>& record, int step) {
    const Weights<C>& weights = record.weights;
    const Keys<C>&sQ = shared.prepared(step, nth)[kQ], &sK = shared.prepared(step, nth)[Outputs];
    Tile& sA = shared.A[nth];

    // A = mask(Q K^T) + D
    const ValueFragment<C> v = load(shared.v[nth][0], record.v_skipped);
    const CausalMask<C> mask(weights, own.factors.D, own_warp);
    const PerRank<C::R> mimo_v = own.factors.v.get();
    const PerToken<C> out = own_tokens<C>(weights.out);
    const float decay = weights.decay();
    Accumulator rA;
    shared.await_prepared(step);
    begin_products();
    multiply_panels(rA, sQ.panel, sK);
    end_products();
    constexpr bool kWeighsEarly = C::R == 4 || C::kMamba2;  // else there are no registers for it
    Fragment rX_out;
    if constexpr (kWeighsEarly) rX_out = pack(spread(scaled(v.numbers(), out), mimo_v)), pin(rX_out);
    await_products<0>(rA);
    mask.apply(rA);
    const Fragment rA_rounded = pack(rA);
    own.y_staged.await_earlier(step);  // every warp's product has read the last A
    store<kTransposed>(sA, rA_rounded);
    Fragment rS_rounded[C::kPanels];
    rS.each([&](int m, const Accumulator& panel) { rS_rounded[m] = pack(panel); });
    fence_tiles();

    // Y^T = S Q^T: the carried state's share of the output
    Accumulator rY;
    begin_products(rS_rounded[0], rS_rounded[C::kPanels - 1]);
    multiply_panels(rY, rS_rounded, sQ);
    end_products();
    rS.scale(decay);
    warpgroups::sync(1 + nth, 1);  // publishes sA, and frees v
    own.v_read.arrive_for_all(step);
    await_products<0>(rY, rS_rounded[0], rS_rounded[C::kPanels - 1]);

    // S += (X out)^T K
    if constexpr (!kWeighsEarly) rX_out = weigh_values(v, own.factors, weights.out);
    const PerToken<C> in = own_tokens<C>(weights.in);
    Fragment rX = spread_values(v, own.factors);
    rS.begin_products(rX_out);
    rS.absorb(rX_out, sK);
    end_products();
    rY = scaled(rY, in);
    if constexpr (C::kMamba2) own.factors.add_skip(rY, unpack(rX));
    own.z_fetched.await(step);

    stage_outputs(record, rY, [&] {
      // Y^T += X^T A^T: the chunk's own share
      begin_products(rY, rX);
      multiply<kAdd, kPlain>(rY, rX, sA);
      end_products();
      await_products<0>(rY, rX, rS.panel[0], rS.panel[C::kPanels - 1], rX_out);
      shared.keys_used.arrive(step);
    });
    own.y_staged.release(step);
  }

  // y = the sum over ranks of mimo_o gate(z) Y. rY is complete only after `finish_Y`.
  template <class Finish>
  MAMBA3_DEVICE void stage_outputs(const ForwardStep<C>& record, Accumulator& rY, Finish finish_Y) const {
    ValueTile<C>& tile = shared.y(nth);
    if constexpr (C::kMamba2) {
      finish_Y();
      tile.store(sum_ranks<C>(rY, own.factors.v.get()));
    } else {
      const PerValue<C> z = load(shared.z[nth], record.z_skipped).numbers();
      const Accumulator half = spread(z, own.factors.half_z);
      const PerRank<C::R> o = own.factors.o.get();
      finish_Y();
#pragma unroll
      for (int i = 0; i < 32; ++i) rY.x[i] = fmaf(rY.x[i], fast_tanh(half.x[i]), rY.x[i]);
      // One rank's mimo_o is a half.
      PerValue<C> y = sum_ranks<C>(rY, C::R == 1 ? own.factors.v.get() : o);
      for_elements<C>(half, [&](int r, int k, int h, int e, float x) {
        if (r == 0) y.x[k][h][e] *= C::R == 1 ? x : z.x[k][h][e];
      });
      if constexpr (kUnaligned<C>) warpgroups::sync(1 + nth, 1);  // frees z, whose columns lie elsewhere than y's
      tile.store(y);
    }
  }
};

}  // namespace mamba3::sm90
