// The forward sweep. For each chunk, with S the carried state:
//   A   = mask(Q K^T) + D
//   Y^T = (S Q^T) in + X^T A^T
//   S   = decay S + (X out)^T K
#pragma once

#include "scan/sweeps/state.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

template <class C>
struct OutputShared {
  Keys<C> fetched[2], keys[2];
  Tile scores;
  Phases<C> phases;
  Weights<C> weights[2];
  Bias<C> bias[2];
  Mimo<C> mimo;
  Stops<Stop> stops;
  KeyFetcher<C, 2> fetcher;
};

template <class C>
MAMBA3_DEVICE void store_ranks(const Problem& p, const Rows& target, char* first, int tokens, const Sums& Y) {
  PerValue<C> ranks[C::R];
  for_elements<C>(Y, [&](int r, int k, int h, int e, float x) { ranks[r].x[k][h][e] = x; });
#pragma unroll
  for (int r = 0; r < C::R; ++r) store_values<C, Bf16>(target, first + r * target.rank, r < p.R ? tokens : 0, ranks[r]);
}

template <class C>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    outputs_kernel(const __grid_constant__ Problem p, const __grid_constant__ OutputSweep sweep) {
  auto& shared = shared_memory<OutputShared<C>>();
  const Keys<C>&Q = shared.keys[kQ], &K = shared.keys[kK];
  const Unit unit(p, blockIdx.x % p.units);
  const int segment = blockIdx.x / p.units;
  const Span span = segment_span(p, sweep.carry.cut, segment);
  if (span.begin == span.end) return;
  auto walk =
      start_walk<false>(shared.stops, span, [&](Stop& stop, int index) { stop.fill(p, index, unit.afresh(), sweep.y); });
  shared.fetcher.init();
  shared.bias[kQ].fill(p, kQ, unit.head);
  shared.bias[kK].fill(p, kK, unit.head);
  shared.mimo.fill(p, unit);
  __syncthreads();

  const bool gated = p.in.z.data && !sweep.by_rank;
  Slab<C> v, next_z;
  const auto fetch_keys = [&](const Source& source, int parity) {
    shared.weights[parity].fetch(source.weights, count(source.chunk));
    shared.fetcher.start(p, source, unit.group, kQ, shared.fetched, shared.phases);
  };
  const auto fetch_values = [&](const Stop& stop) {
    v = Slab<C>::fetch(p.in.v, stop.v, unit.tokens(stop.chunk));
    next_z = Slab<C>::fetch(p.in.z, stop.z, gated ? unit.tokens(stop.chunk) : 0);
  };
  fetch_keys(walk.here(), 0);
  fetch_values(walk.here());
  Carried<C> state{};
  if (!enters_sequence<false>(walk.here().chunk)) state.load(p, sweep.carry, segment - 1, unit);

  do {
    const Stop& stop = walk.here();
    const Chunk chunk = stop.chunk;
    const Weights<C>& weights = shared.weights[walk.parity()];
    const float decay = stop.decay;
    if (MAMBA3_SELDOM(enters_sequence<false>(chunk))) state.open(p, chunk, unit);
    shared.fetcher.await(walk.step);
    Packed entering[C::kBlocks];
    with_form<C>(p, count(chunk), [&](auto form) {
      const RawKeys<C, 2, decltype(form)::value> raw(p, shared.fetched, shared.phases, count(chunk));
      state.each([&](int m, Sums& sums) {
        entering[m] = pack(sums);
        scale(sums, decay);
      });
      raw.prepare(p, shared.bias, shared.phases, shared.keys);
    });
    const Source next = walk.next();
    const ValuePrefetch<C> prefetch(p, nullptr, walk.next(), true, gated);
    Slab<C> z = next_z;
    v.transpose(), z.transpose();
    const Sums values = spread(v.numbers(), shared.mimo.v);
    await_copies();
    publish_tiles();

    // Each product is followed by work that does not need it.
    const PerToken<C> out = own_tokens<C>(weights.out);
    Sums scores, Y;
    begin_products();
    multiply<kSet, kPlain, kTransposed>(scores, Q.block[0], K.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, Q.block[1], K.block[1]);
    end_products();
    if (walk.has_next()) fetch_keys(next, walk.parity() ^ 1);
    prefetch.start();
    Packed X = pack(values), written = pack(scaled(values, out));
    if (MAMBA3_SELDOM(sweep.checkpoints && has_checkpoint(chunk))) {
      state.each([&](int m, Sums&) {
        store_checkpoint(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit, m), entering[m]);
      });
    }
    await_products<0>(scores, X, written);

    begin_products(entering[0], entering[C::kBlocks - 1]);
    multiply<kSet, kTransposed>(Y, entering[0], Q.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kTransposed>(Y, entering[1], Q.block[1]);
    end_products();
    const Skip skip(shared.mimo.D);
    for_mask<C, false>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
#pragma unroll
      for (int j = k; j < 8; j += C::K) skip.mask(scores, j, h, e, entry.weight);
    });
    store<kPlain>(shared.scores, pack(scores));
    const PerToken<C> in = own_tokens<C>(weights.in);
    await_products<0>(Y, entering[0], entering[C::kBlocks - 1]);

    state.begin_products(written);
    state.absorb(written, K);
    end_products();
    Y = scaled(Y, in);
    Sums gates{};
    if (gated) {
      gates = gate(z.numbers(), shared.mimo);
      settle(gates);
    }
    state.template await_products<0>(written);
    publish_tiles();

    fetch_values(walk.next());
    char* const y = stop.y;
    begin_products(Y, X);
    multiply<kAdd, kTransposed>(Y, X, shared.scores);
    end_products();
    await_products<0>(Y, X);
    if (MAMBA3_SELDOM(sweep.by_rank)) {
      store_ranks<C>(p, sweep.y, y, unit.tokens(chunk), Y);
    } else {
      if (gated) multiply_elements(Y, gates);
      store_values(sweep.y, y, unit.tokens(chunk), gather<C>(Y, shared.mimo.o));
    }
    if (MAMBA3_SELDOM(sweep.ssm && leaves_sequence<false>(chunk))) state.store(p, sweep.ssm, chunk.sequence, unit);
  } while (walk.advance());
}

}  // namespace mamba3
