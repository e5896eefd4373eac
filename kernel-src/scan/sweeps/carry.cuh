// The state that a segment hands on, from its own tokens alone: sum of X^T K, or in reverse of dY^T Q.
// Only the sequence that crosses the segment's end counts.
#pragma once

#include "scan/sweeps/stage.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3 {

template <class C>
struct CarryShared {
  Stage<C, 1> stages[2];
  Bias<C> bias[1];
  Mimo<C> mimo;
};

constexpr int kCarryBlocksPerSm = 3;  // limited by registers

template <class C, bool Reverse>
__global__ void __launch_bounds__(kThreads, kCarryBlocksPerSm)
    carry_kernel(const __grid_constant__ Problem p, const __grid_constant__ CarrySweep sweep) {
  auto& shared = shared_memory<CarryShared<C>>();
  const Unit unit(p, blockIdx.x % p.units);
  const int segment = blockIdx.x / p.units + Reverse;  // the segment at the sweep's far end hands nothing on
  Link& link = sweep.carry.links[int64_t{segment} * p.units + unit.index];

  Span span = segment_span(p, sweep.carry.cut, segment);
  const Chunk edge = p.chunks[Reverse ? span.begin : span.end - 1];  // of an empty segment: the last of all
  if (leaves_sequence<Reverse>(edge)) {
    if (threadIdx.x == 0) link = {Link::kNothing, 0};
    return;
  }
  const Span sequence = sequence_span(p, edge.sequence);
  span = {max(span.begin, sequence.begin), min(span.end, sequence.end)};

  const Rows& keys = Reverse ? p.in.q : p.in.k;
  const auto fetch_values = [&](const Chunk& chunk) {
    if constexpr (Reverse) {
      return UpstreamSlabs<C>::fetch(p, sweep.upstream, chunk, unit);
    } else {
      return Slab<C>::fetch(p, p.in.v, chunk, unit);
    }
  };
  Walk<Reverse> walk(p, span);
  shared.stages[0].fetch(p, walk.chunk, walk.index, unit, keys);
  shared.bias[0].fill(p, Reverse ? p.in.q_bias : p.in.k_bias, unit.head);
  shared.mimo.fill(p, unit);
  const bool fresh = enters_sequence<Reverse>(walk.chunk);
  Carried<C> state{};
  if (fresh) state.template enter<Reverse>(p, sweep.upstream.dssm, walk.chunk, unit);
  auto slabs = fetch_values(walk.chunk);

  float level = 0;
  int parity = 0;
  do {
    Stage<C, 1>& stage = shared.stages[parity];
    parity ^= 1;
    await_copies();
    __syncthreads();
    if (walk.has_next()) shared.stages[parity].fetch(p, walk.next, walk.next_index(), unit, keys);

    Sums values;
    if constexpr (Reverse) {
      values = slabs.gradient(p, sweep.upstream, shared.mimo);
    } else {
      slabs.transpose();
      values = spread(slabs.numbers(), shared.mimo.v);
    }
    Packed written = pack(scaled<C>(values, stage.weights.template writing<Reverse>()));
    slabs = fetch_values(walk.next);
    prepare_keys(p, stage.keys, shared.bias, stage.phases);
    const float decay = stage.weights.decay();
    level += stage.weights.level[C::T - 1];
    state.each([&](int, Sums& sums) { scale(sums, decay); });
    publish_tiles();

    state.begin_products(written);
    state.absorb(written, stage.keys[0]);
    end_products();
    state.template await_products<0>(written);
  } while (walk.advance());

  state.store(p, sweep.carry, segment, unit);
  if (threadIdx.x == 0) link = {fresh ? Link::kFresh : Link::kContinued, fast_exp2(level)};
}

}  // namespace mamba3
