// The forward sweep. For each chunk, with S the carried state:
//   A   = mask(Q K^T) + D
//   Y^T = (S Q^T) in + X^T A^T
//   S   = decay S + (X out)^T K
#pragma once

#include "scan/sweeps/stage.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3 {

template <class C>
struct OutputShared {
  Stage<C, 2> stages[2];  // Q, then K
  Tile scores;
  Bias<C> bias[2];
  Mimo<C> mimo;
};

template <class C>
MAMBA3_DEVICE void store_ranks(const Problem& p, const Rows& target, const Chunk& chunk, const Unit& unit,
                               const Sums& Y) {
  PerValue<C> ranks[C::R];
  for_elements<C>(Y, [&](int r, int k, int h, int e, float x) { ranks[r].x[k][h][e] = x; });
#pragma unroll
  for (int r = 0; r < C::R; ++r) store_values<C, Bf16>(p, target, chunk, unit, ranks[r], r);
}

template <class C>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    outputs_kernel(const __grid_constant__ Problem p, const __grid_constant__ OutputSweep sweep) {
  auto& shared = shared_memory<OutputShared<C>>();
  const Unit unit(p, blockIdx.x % p.units);
  const int segment = blockIdx.x / p.units;
  const Span span = segment_span(p, sweep.carry.cut, segment);
  if (span.begin == span.end) return;

  Walk<false> walk(p, span);
  shared.stages[0].fetch(p, walk.chunk, walk.index, unit, p.in.q, p.in.k);
  Slab<C> v = Slab<C>::fetch(p, p.in.v, walk.chunk, unit);
  shared.bias[0].fill(p, p.in.q_bias, unit.head);
  shared.bias[1].fill(p, p.in.k_bias, unit.head);
  shared.mimo.fill(p, unit);
  const float D = read_or(0, p.in.D, unit.head);
  const bool gated = p.in.z.data && !sweep.by_rank;
  Carried<C> state{};
  if (!enters_sequence<false>(walk.chunk)) state.load(p, sweep.carry, segment - 1, unit);

  int parity = 0;
  do {
    const Chunk& chunk = walk.chunk;
    Stage<C, 2>& stage = shared.stages[parity];
    const Keys<C>&Q = stage.keys[0], &K = stage.keys[1];
    parity ^= 1;
    if (enters_sequence<false>(chunk)) state.open(p, chunk, unit);
    await_copies();
    __syncthreads();
    if (walk.has_next()) {
      shared.stages[parity].fetch(p, walk.next, walk.next_index(), unit, p.in.q, p.in.k);
      prefetch_values(p.in.v, walk.next, unit);
    }
    if (gated) prefetch_values(p.in.z, chunk, unit);
    prepare_keys(p, stage.keys, shared.bias, stage.phases);

    Packed entering[C::kBlocks];
    state.each([&](int m, Sums& sums) { entering[m] = pack(sums); });
    if (sweep.checkpoints && has_checkpoint(chunk)) {
      state.each([&](int m, Sums&) {
        store_checkpoint(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit, m), entering[m]);
      });
    }
    publish_tiles();

    Sums scores, Y;
    begin_products(entering[0], entering[C::kBlocks - 1]);
    multiply<kSet, kPlain, kTransposed>(scores, Q.block[0], K.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, Q.block[1], K.block[1]);
    multiply<kSet, kTransposed>(Y, entering[0], Q.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kTransposed>(Y, entering[1], Q.block[1]);
    end_products();

    const float decay = stage.weights.decay();
    state.each([&](int, Sums& sums) { scale(sums, decay); });
    v.transpose();
    const Sums values = spread(v.numbers(), shared.mimo.v);
    Packed X = pack(values), written = pack(scaled<C>(values, stage.weights.out));
    await_products<0>(scores, Y, entering[0], entering[C::kBlocks - 1]);

    state.begin_products(written);
    state.absorb(written, K);
    end_products();
    Slab<C> z;
    if (gated) z = Slab<C>::fetch(p, p.in.z, chunk, unit);
    for_mask<C, false>(stage.weights, [&](int k, int h, int e, const MaskEntry& entry) {
#pragma unroll
      for (int j = k; j < 8; j += C::K) scores.at(j, h, e) = masked(scores.at(j, h, e), entry.weight, D, j, h, e);
    });
    store<kPlain>(shared.scores, pack(scores));
    Y = scaled<C>(Y, stage.weights.in);
    publish_tiles();

    begin_products(Y, X);
    multiply<kAdd, kTransposed>(Y, X, shared.scores);
    end_products();
    v = Slab<C>::fetch(p, p.in.v, walk.next, unit);
    state.template await_products<0>(Y, X, written);

    if (sweep.by_rank) {
      store_ranks<C>(p, sweep.y, chunk, unit, Y);
    } else {
      if (gated) {
        z.transpose();
        apply_gate(Y, z.numbers(), shared.mimo);
      }
      store_values(p, sweep.y, chunk, unit, gather<C>(Y, shared.mimo.o));
    }
    if (sweep.ssm && leaves_sequence<false>(chunk)) state.store(p, sweep.ssm, chunk.sequence, unit);
  } while (walk.advance());
}

}  // namespace mamba3
