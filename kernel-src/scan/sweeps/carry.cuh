// The state that a segment hands on, from its own tokens alone: sum of X^T K, or in reverse of dY^T Q.
// Only the sequence that crosses the segment's end counts.
#pragma once

#include "scan/sweeps/state.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

template <class C>
struct CarryShared {
  Keys<C> fetched[1], keys[1];
  Phases<C> phases[2];
  Weights<C> weights[2];
  Bias<C> bias[1];
  Mimo<C> mimo;
  Stops<Stop> stops;
  KeyFetcher<C, 1> fetcher;
};

constexpr int kCarryBlocksPerSm = 3;  // limited by registers

template <class C, bool Reverse>
__global__ void __launch_bounds__(kThreads, kCarryBlocksPerSm)
    carry_kernel(const __grid_constant__ Problem p, const __grid_constant__ CarrySweep sweep) {
  constexpr Key kKey = Reverse ? kQ : kK;
  auto& shared = shared_memory<CarryShared<C>>();
  const Unit unit(p, blockIdx.x % p.units);
  const int segment = blockIdx.x / p.units + Reverse;  // the segment at the sweep's far end hands nothing on
  Link& link = sweep.carry.links[int64_t{segment} * p.units + unit.index];

  const Span whole = segment_span(p, sweep.carry.cut, segment);
  const Chunk edge = p.chunks[Reverse ? whole.begin : whole.end - 1];  // of an empty segment: the last of all
  if (leaves_sequence<Reverse>(edge)) {
    if (threadIdx.x == 0) link = {Link::kNothing, 0};
    return;
  }
  const Span sequence = sequence_span(p, edge.sequence);
  auto walk = start_walk<Reverse>(shared.stops, {max(whole.begin, sequence.begin), min(whole.end, sequence.end)},
                                  [&](Stop& stop, int index) { stop.fill(p, index, unit.afresh(), sweep.upstream.dy); });
  shared.fetcher.init();
  __syncthreads();

  const auto fetch_keys = [&](const Stop& stop, int parity) {
    shared.weights[parity].fetch(stop);
    shared.fetcher.start(p, stop, unit.group, kKey, shared.fetched, shared.phases[parity]);
  };
  const auto fetch_values = [&](const Stop& stop) {
    if constexpr (Reverse) {
      return UpstreamSlabs<C>::fetch(p, sweep.upstream, stop, unit);
    } else {
      return Slab<C>::fetch(p.in.v, stop.v, unit.tokens(stop.chunk));
    }
  };
  fetch_keys(walk.here(), 0);
  auto slabs = fetch_values(walk.here());
  shared.bias[0].fill(p, kKey, unit.head);
  shared.mimo.fill(p, unit);
  const bool fresh = enters_sequence<Reverse>(walk.here().chunk);
  Carried<C> state{};
  if (fresh) state.template enter<Reverse>(p, sweep.upstream.dssm, walk.here().chunk, unit);

  float level = 0;
  do {
    const Weights<C>& weights = shared.weights[walk.parity()];
    shared.fetcher.await(walk.step);
    const RawKeys<C, 1> raw(p, shared.fetched, count(walk.here().chunk));
    await_copies();
    __syncthreads();
    if (walk.has_next()) fetch_keys(walk.next(), walk.parity() ^ 1);
    if (Reverse && p.in.z.data) prefetch_values<C>(1, p.in.z, walk.next().z, walk.next().chunk);
    prefetch_values<C>(2, Reverse ? sweep.upstream.dy : p.in.v, Reverse ? walk.next().y : walk.next().v, walk.next().chunk);
    raw.prepare(p, shared.bias, shared.phases[walk.parity()], shared.keys);

    Sums values;
    if constexpr (Reverse) {
      values = slabs.gradient(p, sweep.upstream, shared.mimo);
    } else {
      slabs.transpose();
      values = spread(slabs.numbers(), shared.mimo.v);
    }
    Packed written = pack(scaled<C>(values, weights.template writing<Reverse>()));
    const float decay = weights.decay();
    level += weights.level[C::T - 1];
    state.each([&](int, Sums& sums) { scale(sums, decay); });
    publish_tiles();

    state.begin_products(written);
    state.absorb(written, shared.keys[0]);
    end_products();
    slabs = fetch_values(walk.next());
    state.template await_products<0>(written);
  } while (walk.advance());

  state.store(p, sweep.carry, segment, unit);
  if (threadIdx.x == 0) link = {fresh ? Link::kFresh : Link::kContinued, fast_exp2(level)};
}

}  // namespace mamba3
