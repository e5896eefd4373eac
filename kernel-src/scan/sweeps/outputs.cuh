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
  const float D = read_or(0, p.in.D, unit.head);
  __syncthreads();

  const bool gated = p.in.z.data && !sweep.by_rank;
  Slab<C> v, next_z;
  const auto fetch_keys = [&](const Stop& stop, int parity) {
    shared.weights[parity].fetch(stop);
    shared.fetcher.start(p, stop, unit.group, kQ, shared.fetched, shared.phases);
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
    if (enters_sequence<false>(chunk)) state.open(p, chunk, unit);
    shared.fetcher.await(walk.step);
    RawKeys<C, 2>(p, shared.fetched, count(chunk)).prepare(p, shared.bias, shared.phases, shared.keys);
    Packed entering[C::kBlocks];
    state.each([&](int m, Sums& sums) { entering[m] = pack(sums); });
    Slab<C> z = next_z;
    v.transpose(), z.transpose();
    await_copies();
    publish_tiles();

    Sums scores, Y;
    state.begin_products(entering[0], entering[C::kBlocks - 1]);
    multiply<kSet, kPlain, kTransposed>(scores, Q.block[0], K.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, Q.block[1], K.block[1]);
    multiply<kSet, kTransposed>(Y, entering[0], Q.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kTransposed>(Y, entering[1], Q.block[1]);
    end_products();
    if (walk.has_next()) fetch_keys(walk.next(), walk.parity() ^ 1);
    const Sums values = spread(v.numbers(), shared.mimo.v);
    Packed X = pack(values), written = pack(scaled<C>(values, weights.out));
    await_products<0>(scores, Y, entering[0], entering[C::kBlocks - 1]);

    if (sweep.checkpoints && has_checkpoint(chunk)) {
      state.each([&](int m, Sums&) {
        store_checkpoint(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit, m), entering[m]);
      });
    }
    const float decay = weights.decay();
    state.each([&](int, Sums& sums) { scale(sums, decay); });
    state.begin_products(written);
    state.absorb(written, K);
    end_products();
    for_mask<C, false>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
#pragma unroll
      for (int j = k; j < 8; j += C::K) scores.at(j, h, e) = masked(scores.at(j, h, e), entry.weight, D, j, h, e);
    });
    store<kPlain>(shared.scores, pack(scores));
    Y = scaled<C>(Y, weights.in);
    state.template await_products<0>(written);
    publish_tiles();

    begin_products(Y, X);
    multiply<kAdd, kTransposed>(Y, X, shared.scores);
    end_products();
    fetch_values(walk.next());
    if (gated) {
      const Sums gates = gate(z.numbers(), shared.mimo);
      await_products<0>(Y, X);
      multiply_elements(Y, gates);
    } else {
      await_products<0>(Y, X);
    }
    if (sweep.by_rank) {
      store_ranks<C>(p, sweep.y, stop.y, unit.tokens(chunk), Y);
    } else {
      store_values(sweep.y, stop.y, unit.tokens(chunk), gather<C>(Y, shared.mimo.o));
    }
    if (sweep.ssm && leaves_sequence<false>(chunk)) state.store(p, sweep.ssm, chunk.sequence, unit);
  } while (walk.advance());
}

}  // namespace mamba3
