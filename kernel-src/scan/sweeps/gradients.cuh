// The two sweeps of the backward pass, which mirror each other. A chunk's tokens read the carried state and write it:
//
//              carries   readers (keys, values)   writers   `out` is   `dkeys` is
//   forward    S         Q, dY                    K, X      Y          dQ
//   reverse    dS        K, X                     Q, dY     dX         dK
//
//   A       = mask(reader keys * writer keys^T) + D       dA      = mask(reader values * writer values^T)
//   out^T   = (state * reader keys^T) reading + writer values^T A^T
//   dkeys^T = state^T (reader values reading)^T + writer keys^T dA^T
//   state   = decay state + (writer values writing)^T writer keys
#pragma once

#include "scan/sweeps/key_gradients.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3 {

constexpr int kReader = 0, kWriter = 1;

template <class C>
struct GradientShared {
  Keys<C> keys[2];
  Tile state[C::kBlocks];
  Tile reader_values;  // (rank, token) x column; then dA, which each warp stores over the rows that only it has read
  Tile reader_scaled, writer_values, scores;
  Phases<C> phases;
  Weights<C> weights[2];
  Bias<C> bias[2];
  Mimo<C> mimo;
  // Shares of each token's sums: through the carried state by warp, and inside the chunk by rank.
  float carried[kWarps][C::T], earlier[kTile], diagonal[kTile];
};

// One unit's sweep over one segment.
template <class C, bool Reverse>
struct GradientSweeper {
  const Problem& p;
  const GradientSweep& sweep;
  GradientShared<C>& shared;
  const Unit unit;
  const int segment, slice;
  const bool adds;  // an earlier unit has started the slice's sum

  Carried<C> state{};
  PerRank<C::R> dbias[C::kBlocks] = {}, dmimo = {}, dmimo_z = {};
  float dD = 0;

  MAMBA3_DEVICE void run(Span span) {
    Walk<Reverse> walk(p, span);
    shared.weights[0].fetch(p, walk.chunk, unit.head);
    shared.bias[kReader].fill(p, Reverse ? p.in.k_bias : p.in.q_bias, unit.head);
    shared.bias[kWriter].fill(p, Reverse ? p.in.q_bias : p.in.k_bias, unit.head);
    shared.mimo.fill(p, unit);
    const float D = read_or(0, p.in.D, unit.head);
    Slab<C> v = Slab<C>::fetch(p, p.in.v, walk.chunk, unit);
    UpstreamSlabs<C> up = UpstreamSlabs<C>::fetch(p, sweep.upstream, walk.chunk, unit);
    if (!enters_sequence<Reverse>(walk.chunk)) resume(walk.chunk);
    await_copies();
    __syncthreads();

    int parity = 0;
    do {
      const Chunk& chunk = walk.chunk;
      const Weights<C>& weights = shared.weights[parity];
      const Keys<C>&readers = shared.keys[kReader], &writers = shared.keys[kWriter];
      parity ^= 1;
      fetch_keys(chunk, walk.index);
      if (enters_sequence<Reverse>(chunk)) state.template enter<Reverse>(p, sweep.upstream.dssm, chunk, unit);

      // The work on the values hides the wait for the keys.
      v.transpose();
      Packed written = stage_values(spread(v.numbers(), shared.mimo.v), up.gradient(p, sweep.upstream, shared.mimo), weights);
      const float decay = weights.decay();
      state.each([&](int m, Sums& sums) {
        store<kPlain>(shared.state[m], pack(sums));
        scale(sums, decay);
      });
      await_copies();
      __syncthreads();
      shared.weights[parity].fetch(p, walk.next, unit.head);
      prefetch(chunk, walk.next);
      prepare_keys(p, shared.keys, shared.bias, shared.phases);
      publish_tiles();

      Sums scores, dscores, out;
      state.begin_products(written);
      state.absorb(written, writers);
      multiply<kSet, kPlain, kTransposed>(scores, readers.block[0], writers.block[0]);
      if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, readers.block[1], writers.block[1]);
      multiply<kSet, kPlain, kPlain>(dscores, shared.reader_values, shared.writer_values);
      end_products();
      state.template await_products<0>(written, scores, dscores);

      begin_products();
      multiply<kSet, kPlain, kTransposed>(out, shared.state[0], readers.block[0]);
      if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(out, shared.state[1], readers.block[1]);
      end_products();
      mask(scores, dscores, weights, D);
      await_products<0>(out);
      sum_carried(out, v);
      out = scaled<C>(out, weights.template reading<Reverse>());
      publish_tiles();

      Sums dkeys[C::kBlocks];
      begin_products(out);
      multiply<kAdd, kPlain, kTransposed>(out, shared.writer_values, shared.scores);
      end_products();
      start_key_gradient(dkeys[0], 0);
      store_token_sums(chunk, weights);
      await_products<1>(out);
      if constexpr (Reverse) {
        finish_dv(out, v, chunk);
      } else if (!sweep.upstream.by_rank) {
        finish_gate(out, up, chunk);
      }

      await_products<0>(dkeys[0]);
      if constexpr (C::kBlocks > 1) start_key_gradient(dkeys[1], 1);
      finish_key_gradient(dkeys[0], 0, chunk);
      v = Slab<C>::fetch(p, p.in.v, walk.next, unit);
      up = UpstreamSlabs<C>::fetch(p, sweep.upstream, walk.next, unit);
      if constexpr (C::kBlocks > 1) {
        await_products<0>(dkeys[1]);
        finish_key_gradient(dkeys[1], 1, chunk);
      }

      if (Reverse && has_checkpoint(chunk)) store_crossing(chunk);
      if (sweep.ssm && leaves_sequence<Reverse>(chunk)) state.store(p, sweep.ssm, chunk.sequence, unit);
      await_copies();
      __syncthreads();
    } while (walk.advance());
    store_parameters();
  }

 private:
  // Takes up a sequence in its middle.
  MAMBA3_DEVICE void resume(const Chunk& chunk) {
    if constexpr (Reverse) {
      state.load(p, sweep.carry, segment + 1, unit);
    } else {
      state.each([&](int m, Sums& sums) { sums = checkpoint(chunk, m); });
    }
  }

  MAMBA3_DEVICE Sums checkpoint(const Chunk& chunk, int block) const {
    return load_checkpoint(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit, block));
  }

  MAMBA3_DEVICE void fetch_keys(const Chunk& chunk, int index) {
    shared.phases.fetch(p, chunk, index, unit.head);
    shared.keys[kReader].fetch(p, Reverse ? p.in.k : p.in.q, chunk, unit.group);
    shared.keys[kWriter].fetch(p, Reverse ? p.in.q : p.in.k, chunk, unit.group);
  }

  // Brings to L2 what is loaded straight into registers, or just before its use.
  MAMBA3_DEVICE void prefetch(const Chunk& chunk, const Chunk& next) const {
    const int t = threadIdx.x;
    if (adds) prefetch_slice_sum<C>(p, sweep.dkeys, slice, chunk);
    if (Reverse && t < count(chunk)) {
      prefetch_to_l2(sweep.sums.turn + (int64_t{unit.index} * p.tokens + first_token(p, chunk) + t) * turned_pairs(p));
    }
    if (t < count(next)) prefetch_to_l2(token_phases(p, unit.head, first_token(p, next) + t));
    prefetch_values(p.in.v, next, unit);
    prefetch_values(sweep.upstream.dy, next, unit);
    if (p.in.z.data) prefetch_values(p.in.z, next, unit);
  }

  // Stores both values for the products, and returns what the writers add to the state.
  MAMBA3_DEVICE Packed stage_values(const Sums& X, const Sums& dY, const Weights<C>& weights) {
    if constexpr (Reverse) {
#pragma unroll
      for (int i = 0; i < 32; ++i) dD = fmaf(X.x[i], dY.x[i], dD);
    }
    const Sums &reader = Reverse ? X : dY, &writer = Reverse ? dY : X;
    store<kTransposed>(shared.reader_values, pack(reader));
    store<kPlain>(shared.reader_scaled, pack(scaled<C>(reader, weights.template reading<Reverse>())));
    store<kPlain>(shared.writer_values, pack(writer));
    return pack(scaled<C>(writer, weights.template writing<Reverse>()));
  }

  // Stores A and dA, and each row's sum of scores * dscores under the mask: without the key's weight in reverse,
  // where that weight's gradient is wanted and may not be found by dividing by it.
  MAMBA3_DEVICE void mask(Sums& scores, Sums& dscores, const Weights<C>& weights, float D) {
    float earlier[2] = {}, diagonal[2] = {};
    for_mask<C, Reverse>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
      float product = scores.at(k, h, e) * dscores.at(k, h, e);
#pragma unroll
      for (int j = k; j < 8; j += C::K) {
        if (j > k) product = fmaf(scores.at(j, h, e), dscores.at(j, h, e), product);
        scores.at(j, h, e) = masked(scores.at(j, h, e), entry.weight, D, j, h, e);
        dscores.at(j, h, e) *= entry.weight;
      }
      if constexpr (Reverse) {
        earlier[h] = fmaf(product, entry.decay, earlier[h]);
        if (entry.diagonal) diagonal[h] = product;
      } else if (!entry.diagonal) {
        earlier[h] = fmaf(product, entry.weight, earlier[h]);
      }
    });
    store<kPlain>(shared.scores, pack(scores));
    store<kPlain>(shared.reader_values, pack(dscores));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = 16 * warp() + 8 * h + lane_row();
      earlier[h] = sum_lanes(earlier[h], 4);
      if constexpr (Reverse) diagonal[h] = sum_lanes(diagonal[h], 4);
      if (lane_column() != 0) continue;
      shared.earlier[own] = earlier[h];
      if constexpr (Reverse) shared.diagonal[own] = diagonal[h];
    }
  }

  // The same sum for the pairs that meet through the carried state: <state * reader keys, reader values>.
  MAMBA3_DEVICE void sum_carried(const Sums& read, const Slab<C>& v) {
    float sums[2 * C::K] = {};
    if constexpr (Reverse) {
      const PerValue<C> gathered = gather<C>(read, shared.mimo.v), values = v.numbers();
#pragma unroll
      for (int i = 0; i < 4 * C::K; ++i) {
        const int k = i / 4, h = i / 2 % 2, e = i % 2;
        sums[2 * k + e] = fmaf(gathered.x[k][h][e], values.x[k][h][e], sums[2 * k + e]);
      }
    } else {
      const Sums values = unpack(load<kPlain>(shared.reader_scaled));
      for_elements<C>(read, [&](int r, int k, int h, int e, float x) {
        sums[2 * k + e] = fmaf(x, values.at(r * C::K + k, h, e), sums[2 * k + e]);
      });
    }
    sum_and_deal<2 * C::K, 4>(sums);
    if (C::K < 4 && lane_row() % 2) return;
#pragma unroll
    for (int i = 0; i < (C::K + 3) / 4; ++i) {
      const int dealt = lane_row() * C::K / 4 + i;
      shared.carried[warp()][dealt / 2 * 8 + 2 * lane_column() + dealt % 2] = sums[i];
    }
  }

  MAMBA3_DEVICE void store_token_sums(const Chunk& chunk, const Weights<C>& weights) const {
    const int t = kThreads - 1 - threadIdx.x;  // the first warp fetches the weights
    if (t >= count(chunk)) return;
    float carried = 0, earlier = 0, diagonal = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) carried += shared.carried[w][t];
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
      earlier += shared.earlier[r * C::T + t];
      if constexpr (Reverse) diagonal += shared.diagonal[r * C::T + t];
    }
    const int64_t at = int64_t{unit.index} * p.tokens + first_token(p, chunk) + t;
    if constexpr (Reverse) {
      sweep.sums.later[at] = fmaf(carried, fast_exp2(weights.level[C::T - 1] - weights.level[t]), earlier);
      sweep.sums.self[at] = diagonal;
    } else {
      sweep.sums.level[at] = carried + earlier;
    }
  }

  MAMBA3_DEVICE void finish_dv(const Sums& dX, const Slab<C>& v, const Chunk& chunk) {
    const PerValue<C> values = v.numbers();
    for_elements<C>(dX, [&](int r, int k, int h, int e, float x) { dmimo.x[h][r] += x * values.x[k][h][e]; });
    store_values(p, sweep.dvalue, chunk, unit, gather<C>(dX, shared.mimo.v));
  }

  // dz and the sums for mimo_o and mimo_z; the latter still lacks its factor mimo_o / 2.
  MAMBA3_DEVICE void finish_gate(const Sums& Y, const UpstreamSlabs<C>& up, const Chunk& chunk) {
    const PerValue<C> dy = up.dy[0].numbers();
    if (!p.in.z.data) {
      for_elements<C>(Y, [&](int r, int k, int h, int e, float x) { dmimo.x[h][r] += x * dy.x[k][h][e]; });
      return;
    }
    const PerValue<C> z = up.z.numbers();
    const PerRank<C::R> o = shared.mimo.o.get(), half_z = shared.mimo.half_z.get();
    PerValue<C> dz{};
    for_elements<C>(Y, [&](int r, int k, int h, int e, float x) {
      // The gate is half (1 + tanh), and its slope in `half` is (1 + tanh) (1 + half (1 - tanh)).
      const float half = z.x[k][h][e] * half_z.x[h][r], tanh = fast_tanh(half);
      const float product = x * dy.x[k][h][e], opened = fmaf(product, tanh, product);
      const float dhalf = fmaf(opened, fmaf(-half, tanh, half), opened);
      dmimo.x[h][r] += opened * half;
      dmimo_z.x[h][r] += dhalf * z.x[k][h][e];
      dz.x[k][h][e] += dhalf * (o.x[h][r] * half_z.x[h][r]);
    });
    store_values(p, sweep.dvalue, chunk, unit, dz);
  }

  MAMBA3_DEVICE void start_key_gradient(Sums& dkeys, int block) const {
    begin_products();
    multiply<kSet, kTransposed, kPlain>(dkeys, shared.state[block], shared.reader_scaled);
    multiply<kAdd, kTransposed, kTransposed>(dkeys, shared.keys[kWriter].block[block], shared.reader_values);
    end_products();
  }

  MAMBA3_DEVICE void finish_key_gradient(Sums dkeys, int block, const Chunk& chunk) {
    const SliceSum<C> slice_sum(p, sweep.dkeys, slice, block, chunk);
    const Packed before = slice_sum.load(adds);
    if (block == 0 || block < p.turned_blocks) {
      const AngleSum<C> angle_sum(p, sweep.sums.turn, unit, block, chunk);
      const PerToken<C> from_queries = Reverse ? angle_sum.load() : PerToken<C>{};
      PerToken<C> angle{};
      turn_back(dkeys, shared.keys[kReader].block[block], shared.phases.turns(block), angle);
      if constexpr (Reverse) {
#pragma unroll
        for (int i = 0; i < 2 * C::K; ++i) angle.x[i / 2][i % 2] += from_queries.x[i / 2][i % 2];
      }
      angle_sum.store(angle);
    }
    for_elements<C>(dkeys, [&](int r, int, int h, int, float x) { dbias[block].x[h][r] += x; });
    slice_sum.store(before, dkeys);
  }

  // With the state's gradient now at the start of the chunk: what all later tokens add to the sums before it.
  MAMBA3_DEVICE void store_crossing(const Chunk& chunk) {
    Crossing& crossing = sweep.sums.crossings[(int64_t{stretch_of(p, chunk)} * p.units + unit.index) * kWarps + warp()];
    float level = 0;
    state.each([&](int m, const Sums& dS) {
      const Sums S = checkpoint(chunk, m);
#pragma unroll
      for (int i = 0; i < 32; ++i) level = fmaf(dS.x[i], S.x[i], level);
      if (m > 0 && m >= p.turned_blocks) return;
      float turn[8] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int a = i / 4 * 2, h = i / 2 % 2, e = i % 2;
        turn[a + e] += torque(dS.at(a, h, e), dS.at(a + 1, h, e), S.at(a, h, e), S.at(a + 1, h, e));
      }
      sum_and_deal<8, 4>(turn);
      crossing.turn[kBlockPairs * m + lane_row() / 2 * 8 + 2 * lane_column() + lane_row() % 2] = turn[0];
    });
    level = sum_lanes(level);
    if (lane() == 0) crossing.level = level;
  }

  MAMBA3_DEVICE void store_parameters() {
    const int64_t part = int64_t{segment} * p.head_units + unit.first_column / kUnitWidth;
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      const int pair = kBlockPairs * m + threadIdx.x / 4;
      finish_rows(dbias[m], [&](int side, int r, float sum) {
        if (2 * pair >= p.N || r >= p.R) return;
        sweep.bias[((part * p.H + unit.head) * p.R + r) * p.N + pair_column(p, pair, side)] = sum;
      });
    }
    const auto put = [&](float* target, int h, int r, float sum) {
      if (!target || unit.column(h) >= p.P || r >= p.R) return;
      target[((int64_t{segment} * p.H + unit.head) * p.R + r) * p.P + unit.column(h)] = sum;
    };
    finish_rows(dmimo, [&](int h, int r, float sum) { put(sweep.mimo, h, r, sum); });
    if constexpr (Reverse) {
      dD = sum_lanes(dD);
      if (sweep.D && lane() == 0) sweep.D[(part * kWarps + warp()) * p.H + unit.head] = dD;
    } else {
      const PerRank<C::R> o = shared.mimo.o.get();
      finish_rows(dmimo_z, [&](int h, int r, float sum) { put(sweep.mimo_z, h, r, 0.5f * o.x[h][r] * sum); });
    }
  }
};

template <class C, bool Reverse>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ GradientSweep sweep) {
  const int slices = p.G * sweep.slicing.per_group, group_units = p.units / p.G;
  const int segment = blockIdx.x / slices, slice = blockIdx.x % slices;
  const int group = slice / sweep.slicing.per_group;
  const int first = group * group_units + slice % sweep.slicing.per_group * sweep.slicing.length;
  const int end = min(first + sweep.slicing.length, (group + 1) * group_units);
  for (int unit = first; unit < end; ++unit) {
    GradientSweeper<C, Reverse>{p, sweep, shared_memory<GradientShared<C>>(), Unit(p, unit), segment, slice, unit > first}
        .run(segment_span(p, sweep.carry.cut, segment));
    __syncthreads();
  }
}

}  // namespace mamba3
