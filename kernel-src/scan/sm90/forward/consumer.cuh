// The warpgroup that carries one unit's state S through its chunks:
//   A   = mask(Q K^T) + D
//   Y^T = (S Q^T) in + X^T A^T
//   S   = S + (X out)^T K
// The decay is in the scale of S, which `in` and `out` include. A matrix's name gives its place: sQ is in shared
// memory, and rY in registers.
#pragma once

#include "device/sm90/warpgroups.cuh"
#include "scan/sm90/forward/shared.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct Consumer : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared;
  using Step = ForwardStep<C>;

  const int nth;
  typename Block::Shared::OfUnit& own = shared.units[nth];
  Carried<C> rS{};

  MAMBA3_DEVICE void run() {
    own.mimo.fill(p, unit());
    warpgroups::sync(1 + nth, 1);  // publishes the parameters
    if (Outputs && !enters_sequence<false>(chunk_at(p, this->span.begin)))
      rS.load(p, sweep.carry, this->segment - 1, unit());

    const int events = Chunk::kOpensSequence | (sweep.checkpoints ? Chunk::kOpensInterval : 0);
    for (int step = 0; step < this->steps(); ++step) {
      own.v_fetched.await(step);
      const Step& here = step_at(step);
      const int bits = here.chunk.bits;
      if (MAMBA3_SELDOM(bits & events)) enter(here);
      if constexpr (Outputs) {
        sweep_chunk(here, step, bits);
        if (MAMBA3_SELDOM(bits & Chunk::kClosesSequence) && sweep.ssm) {
          rS.scale(here.leaving);
          rS.store(p, sweep.ssm, leaving_row<false>(p, Chunk{here.chunk}), unit());
        }
        own.y_staged.release(step);
      } else {
        carry_chunk(here, step, bits);
      }
    }
    if constexpr (!Outputs) {
      rS.scale(step_at(this->steps() - 1).leaving);
      rS.store(p, sweep.carry, this->segment, unit());
    }
  }

 private:
  // Only work that is seldom done needs it.
  MAMBA3_DEVICE Unit unit() const { return Block::unit(opaque(nth)); }
  MAMBA3_DEVICE const Step& step_at(int step) const { return own.steps[step % unsigned{Block::Shared::kSteps}]; }

  MAMBA3_DEVICE void enter(const Step& here) {
    const Chunk chunk = here.chunk;
    if (enters_sequence<false>(chunk)) rS.open(p, chunk, unit());
    // Also at a sequence's start, where none is needed, so that every byte of the checkpoints is defined.
    if (!Outputs || !sweep.checkpoints || !(chunk.bits & Chunk::kOpensInterval)) return;
    const Unit own = unit();
    rS.each([&](int m, Accumulator panel) {
      scale(panel, here.entering);
      Checkpoint<C>::store(sweep.checkpoints + checkpoint_offset<C>(p, chunk, own), m, own, panel);
    });
  }

  MAMBA3_DEVICE Fragment weigh_values(const ValueFragment<C>& v, const Step& here) const {
    return pack(spread(scaled(v.numbers(), own_tokens<C>(here.weights.out)), own.mimo.v));
  }

  MAMBA3_DEVICE void carry_chunk(const Step& here, int step, int bits) {
    const auto v = shared.v[nth][step % unsigned{Block::Shared::kValueStages}].load(bits & Chunk::kCount);
    Fragment rX_out = weigh_values(v, here);
    if (bits & Step::kRescales) rS.scale(here.rescale);
    own.v_read.release(step);
    shared.keys_prepared.await(step);
    rS.begin_products(rX_out);
    rS.absorb(rX_out, shared.prepared(step, nth)[0]);
    end_products();
    rS.await_products(rX_out);
    shared.keys_used.arrive(step);
  }

  // Each product is followed by work that does not need it.
  MAMBA3_DEVICE void sweep_chunk(const Step& here, int step, int bits) {
    const Keys<C>&sQ = shared.prepared(step, nth)[kQ], &sK = shared.prepared(step, nth)[kK];
    Tile& sA = shared.A[nth];
    const ValueFragment<C> v = shared.v[nth][0].load(bits & Chunk::kCount);

    // A = mask(Q K^T) + D
    Accumulator rA;
    shared.keys_prepared.await(step);
    begin_products();
    multiply_panels(rA, sQ.panel, sK);
    end_products();
    const CausalMask<C> mask(here.weights, own.mimo.D);
    Fragment rX_out = weigh_values(v, here);
    own.y_staged.await_earlier(step);  // every warp's product has read the last A
    await_products<0>(rA, rX_out);
    mask.apply(rA);
    store<kPlain>(sA, pack(rA));

    // Y^T = S Q^T, the carried state's share of the output, and S += (X out)^T K
    Fragment rS_rounded[C::kPanels];
    rS.each([&](int m, const Accumulator& panel) { rS_rounded[m] = pack(panel), pin(rS_rounded[m]); });
    if (bits & Step::kRescales) rS.scale(here.rescale);
    fence_tiles();
    Accumulator rY;
    rS.begin_products(rS_rounded[0], rS_rounded[C::kPanels - 1], rX_out);
    multiply_panels(rY, rS_rounded, sQ);
    end_products();
    rS.absorb(rX_out, sK);
    end_products();
    warpgroups::sync(1 + nth, 1);  // publishes sA, and frees v
    own.v_read.arrive_for_all(step);
    await_products<1>(rY, rS_rounded[0], rS_rounded[C::kPanels - 1]);
    Fragment rX = spread_values(v, own.mimo);
    rY = scaled<C>(rY, here.weights.in);
    if constexpr (C::kMamba2) own.mimo.add_skip(rY, unpack(rX));

    // Y^T += X^T A^T: the chunk's own share
    begin_products(rY, rX);
    multiply<kAdd, kTransposed>(rY, rX, sA);
    end_products();
    own.z_fetched.await(step);
    await_products<1>(rS.panel[0], rS.panel[C::kPanels - 1], rX_out);
    shared.keys_used.arrive(step);
    stage_outputs(rY, [&] { await_products<0>(rY, rX); });
  }

  // y = the sum over ranks of mimo_o gate(z) Y. rY is complete only after `await_Y`.
  template <class Await>
  MAMBA3_DEVICE void stage_outputs(Accumulator& rY, Await await_Y) const {
    ValueTile<C>& tile = shared.z[nth];
    if (!p.in.z.data) {
      await_Y();
      return tile.store(gather<C>(rY, own.mimo.o));
    }
    // With half = z mimo_z / 2, the gate is half (1 + tanh(half)).
    const PerValue<C> z = tile.load(C::T).numbers();
    const PerRank<C::R> half_z = own.mimo.half_z.get(), o = own.mimo.o.get();
    Accumulator tanh = spread(z, half_z);
#pragma unroll
    for (float& x : tanh.x) x = fast_tanh(x);
    pin(tanh);
    await_Y();
    PerValue<C> y;
    for_elements<C>(rY, [&](int r, int k, int h, int e, float x) {
      const float opened = fmaf(x, tanh.at(r * C::kTokenGroups + k, h, e), x), factor = o.x[h][r] * half_z.x[h][r];
      float& sum = y.x[k][h][e];
      sum = r == 0 ? opened * factor : fmaf(opened, factor, sum);
      if (r + 1 == C::R) sum *= z.x[k][h][e];
    });
    tile.store(y);
  }
};

}  // namespace mamba3::sm90
