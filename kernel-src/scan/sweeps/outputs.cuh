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
  Keys<C> keys[2][2];  // as fetched, and prepared. Mamba-2 fetches into each in turn
  Tile scores;
  Phases<C> phases;
  Weights<C> weights[2];
  Bias<C> bias[2];
  Mimo<C> mimo;
  Stops<Stop> stops;
  uint64_t arrivals;
};

template <class C>
MAMBA3_DEVICE void store_ranks(const Problem& p, const OutputSweep& sweep, char* first, int tokens, const Sums& Y) {
  PerValue<C> ranks[C::R];
  for_elements<C>(Y, [&](int r, int k, int h, int e, float x) { ranks[r].x[k][h][e] = x; });
  const auto each_rank = [&](auto store) {
#pragma unroll
    for (int r = 0; r < C::R; ++r) store(sweep.y, first + r * sweep.y.rank, r < p.R ? tokens : 0, ranks[r]);
  };
  if (!C::kMamba2 && sweep.block_floats) {
    each_rank([](auto... arguments) { store_block_floats<C>(arguments...); });
  } else {
    each_rank([](auto... arguments) { store_values<C, Bf16>(arguments...); });
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    outputs_kernel(const __grid_constant__ Problem p, const __grid_constant__ OutputSweep sweep) {
  auto& shared = shared_memory<OutputShared<C>>();
  const Unit unit(p, blockIdx.x % p.units);
  const int segment = blockIdx.x / p.units;
  const Span span = segment_span(p, sweep.carry.cut, segment);
  if (span.begin == span.end) return;
  auto walk = start_walk<false>(p, shared.stops, span,
                                [&](Stop& stop, int index) { stop.fill(p, index, unit.afresh(), sweep.y); });
  KeyFetcher<C, 2> fetcher(shared.arrivals);
  shared.bias[kQ].fill(p, kQ, unit.head);
  shared.bias[kK].fill(p, kK, unit.head);
  shared.mimo.fill(p, unit);
  __syncthreads();

  const bool gated = p.in.z.data && !sweep.by_rank;
  const auto fetch_keys = [&](const Source& source, int parity, auto meanwhile) {
    fetcher.refill(p, source, unit.group, kQ, shared.keys[C::kMamba2 ? parity : 0], shared.phases, [&] {
      meanwhile();
      shared.weights[parity].fetch(source);
    });
  };
  const auto fetch_v = [&](const Stop& stop) { return Slab<C>::fetch(p.in.v, stop.v(), unit.tokens(stop.chunk)); };
  fetch_keys(Source(walk.here()), 0, [] {});
  Slab<C> v = fetch_v(walk.here());
  Carried<C> state{};
  const auto enter = [&](const Chunk& chunk) {
    if (enters_sequence<false>(chunk)) state.open(p, chunk, unit);
    // Also at a sequence's start, where none is needed, so that every byte of the checkpoints is defined.
    if (!sweep.checkpoints || !(chunk.bits & Chunk::kOpensStretch)) return;
    state.each([&](int m, const Sums& sums) {
      store_checkpoint(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit), m, pack(sums));
    });
  };
  if (!enters_sequence<false>(walk.here().chunk)) state.load(p, sweep.carry, segment - 1, unit);

  const Forms<C> forms(p);
  const ValuePrefetch<C> prefetch(&p.in.v, nullptr, gated ? &p.in.z : nullptr);
  const int events = Chunk::kOpensSequence | (sweep.checkpoints ? Chunk::kOpensStretch : 0);
  // Sweeps one chunk, and returns the next one's bits.
  const auto sweep_chunk = [&](int tokens) {
    const Weights<C>& weights = shared.weights[walk.parity()];
    fetcher.await();
    Packed entering[C::kBlocks];
    const auto pack_state = [&] { state.each([&](int m, const Sums& sums) { entering[m] = pack(sums); }); };
    Keys<C>(&keys)[2] = shared.keys[C::kMamba2 ? walk.parity() : 1];
    const Keys<C>&Q = keys[kQ], &K = keys[kK];
    if constexpr (C::kMamba2) {
      settle(keys, tokens);
      pack_state();
    } else {
      forms.with(tokens, [&](auto form) {
        const RawKeys<C, 2, decltype(form)::value> raw(p, shared.keys[0], shared.phases, tokens);
        pack_state();
        raw.prepare(p, shared.bias, shared.phases, keys);
      });
    }
    const Source next(walk.next());
    const char* const ahead = prefetch.first(walk.next());
    const PerRank<C::R> mimo_v = shared.mimo.v.get();
    char* const z_first = walk.here().z();
    v.transpose();
    await_copies();

    // Each product is followed by work that does not need it. The refill's barrier also publishes Q, K and the weights.
    PerToken<C> out;
    float decay;
    Sums scores, Y;
    fetch_keys(next, walk.parity() ^ 1, [&] {
      out = own_tokens<C>(weights.out), decay = weights.decay();
      begin_products();
      multiply<kSet, kPlain, kTransposed>(scores, Q.block[0], K.block[0]);
      if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, Q.block[1], K.block[1]);
      end_products();
    });
    prefetch.start(ahead, count(next.chunk));
    const Sums values = spread<C>(v.numbers(), mimo_v);
    Packed X = pack(values), written = pack(scaled(values, out));
    await_products<0>(scores, X, written);

    state.each([&](int, Sums& sums) { scale(sums, decay); });
    begin_products(entering[0], entering[C::kBlocks - 1]);
    multiply<kSet, kTransposed>(Y, entering[0], Q.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kTransposed>(Y, entering[1], Q.block[1]);
    end_products();
    const Skip<C> skip(shared.mimo.D);
    for_mask<C, false>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
#pragma unroll
      for (int j = k; j < 8; j += C::K) skip.mask(scores, j, h, e, entry.weight);
    });
    Slab<C> z = Slab<C>::fetch(p.in.z, z_first, gated ? tokens & unit.moves : 0);
    await_products<0>(Y, entering[0], entering[C::kBlocks - 1]);

    state.begin_products(written);
    state.absorb(written, K);
    end_products();
    store<kPlain>(shared.scores, pack(scores));
    Y = scaled<C>(Y, weights.in);
    if constexpr (C::kMamba2) shared.mimo.add_skip(Y, X);
    state.template await_products<0>(written);
    publish_tiles();

    begin_products(Y, X);
    multiply<kAdd, kTransposed>(Y, X, shared.scores);
    end_products();
    char* const y = walk.here().y();
    if (gated) {
      z.transpose();
      v = fetch_v(walk.next());
      Sums gates = gate(z.numbers(), shared.mimo);
      await_products<0>(Y, X);
      multiply_elements(Y, gates);
      store_values(sweep.y, y, tokens & unit.moves, gather<C>(Y, shared.mimo.o));
    } else {
      v = fetch_v(walk.next());
      await_products<0>(Y, X);
      if (sweep.by_rank) {
        store_ranks<C>(p, sweep, y, tokens & unit.moves, Y);
      } else {
        store_values(sweep.y, y, tokens & unit.moves, gather<C>(Y, shared.mimo.o));
      }
    }
    return next.chunk.bits;
  };

  do {
    enter(Chunk{walk.here().chunk});
    for (int bits = walk.here().chunk.bits;; ++walk.step) {
      bits = sweep_chunk(bits & Chunk::kCount);
      if (MAMBA3_SELDOM(!walk.quiet(bits & events))) break;
    }
    const Chunk chunk = walk.here().chunk;
    if (sweep.ssm && leaves_sequence<false>(chunk)) state.store(p, sweep.ssm, leaving_row<false>(p, chunk), unit);
  } while (walk.advance());
  fetcher.await();
  await_copies();
}

}  // namespace mamba3
