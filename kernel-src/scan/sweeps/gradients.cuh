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

#include "scan/slices.cuh"
#include "scan/sweeps/key_gradients.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3 {

constexpr int kReader = 0, kWriter = 1;

struct GradientStop : Stop {
  char* dvalue;
  uint2* dkeys[kWarps];
  float* turn;    // of the first block
  int64_t token;  // in the other token sums
};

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
  Stops<GradientStop> stops;
  KeyFetcher<C, 2> fetcher;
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

  // `fetched` counts the chunks that this thread block has swept before.
  MAMBA3_DEVICE void run(Span span, int fetched) {
    constexpr Key kReads = Reverse ? kK : kQ, kWrites = Reverse ? kQ : kK;
    const Keys<C>&readers = shared.keys[kReader], &writers = shared.keys[kWriter];
    auto walk = start_walk<Reverse>(shared.stops, span, [&](GradientStop& stop, int index) { fill(stop, index); });
    shared.bias[kReader].fill(p, kReads, unit.head);
    shared.bias[kWriter].fill(p, kWrites, unit.head);
    shared.mimo.fill(p, unit);
    __syncthreads();
    shared.weights[0].fetch(walk.here().weights, count(walk.here().chunk));
    shared.fetcher.start(p, walk.here(), unit.group, kReads, shared.keys, shared.phases);
    Slab<C> v = Slab<C>::fetch(p.in.v, walk.here().v, unit.tokens(walk.here().chunk));
    UpstreamSlabs<C> up = UpstreamSlabs<C>::fetch(p, sweep.upstream, walk.here(), unit);
    if (!enters_sequence<Reverse>(walk.here().chunk)) resume(walk.here().chunk);
    await_copies();
    __syncthreads();

    do {
      const GradientStop& stop = walk.here();
      const Weights<C>& weights = shared.weights[walk.parity()];
      const Chunk flags{0, 0, 0, stop.chunk.bits};
      const int tokens = count(flags);
      if (MAMBA3_SELDOM(enters_sequence<Reverse>(flags))) {
        state.template enter<Reverse>(p, sweep.upstream.dssm, Chunk{stop.chunk}, unit);
      }

      // The work on the values hides the wait for the keys.
      v.transpose();
      Packed written = up.with_gradient(p, sweep.upstream, shared.mimo, [&](const Sums& dY) {
        return stage_values(spread(v.numbers(), shared.mimo.v), dY, weights);
      });
      const float decay = stop.decay;
      shared.fetcher.await(fetched + walk.step);
      with_form<C>(p, tokens, [&](auto form) {
        const RawKeys<C, 2, decltype(form)::value> raw(p, shared.keys, shared.phases, tokens);
        state.each([&](int m, Sums& sums) {
          store<kPlain>(shared.state[m], pack(sums));
          scale(sums, decay);
        });
        __syncthreads();
        raw.prepare(p, shared.bias, shared.phases, shared.keys);
      });
      const Ahead ahead = look_ahead(stop, walk.next());
      publish_tiles();

      Sums scores, dscores, out;
      state.begin_products(written);
      state.absorb(written, writers);
      multiply<kSet, kPlain, kTransposed>(scores, readers.block[0], writers.block[0]);
      if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, readers.block[1], writers.block[1]);
      multiply<kSet, kPlain, kPlain>(dscores, shared.reader_values, shared.writer_values);
      end_products();
      shared.weights[walk.parity() ^ 1].fetch(ahead.weights, ahead.tokens);
      prefetch(ahead, tokens);
      state.template await_products<0>(written, scores, dscores);

      begin_products();
      multiply<kSet, kPlain, kTransposed>(out, shared.state[0], readers.block[0]);
      if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(out, shared.state[1], readers.block[1]);
      end_products();
      mask(scores, dscores, weights);
      await_products<0>(out);
      sum_carried(out, v);
      out = scaled<C>(out, weights.template reading<Reverse>());
      uint2* const plane = stop.dkeys[warp()];
      publish_tiles();

      Sums dkeys[C::kBlocks];
      begin_products(out);
      multiply<kAdd, kPlain, kTransposed>(out, shared.writer_values, shared.scores);
      end_products();
      Packed earlier = SliceSum<C>(plane, 0).load(adds ? tokens : 0);
      store_token_sums(stop, weights, tokens);
      start_key_gradient(dkeys[0], 0);
      await_products<1>(out);
      if constexpr (Reverse) {
        finish_dv(out, v, stop);
      } else if (!sweep.upstream.by_rank) {
        finish_gate(out, up, stop);
      }

      await_products<0>(dkeys[0]);
      Sums last = through_turn(dkeys[0], 0, stop, tokens);
      if constexpr (C::kBlocks > 1) {
        start_key_gradient(dkeys[1], 1);
        const Packed second = SliceSum<C>(plane, 1).load(adds ? tokens : 0);
        add_to_slice(last, 0, earlier, plane, tokens);
        earlier = second;
        await_products<0>(dkeys[1]);
        last = MAMBA3_SELDOM(is_turned(p, 1)) ? through_turn(dkeys[1], 1, stop, tokens) : dkeys[1];
      }
      const Source next = walk.next();
      v = Slab<C>::fetch(p.in.v, walk.next().v, unit.tokens(next.chunk));
      up = UpstreamSlabs<C>::fetch(p, sweep.upstream, walk.next(), unit);
      await_copies();
      __syncthreads();
      if (walk.has_next()) shared.fetcher.start(p, next, unit.group, kReads, shared.keys, shared.phases);
      add_to_slice(last, C::kBlocks - 1, earlier, plane, tokens);

      if (MAMBA3_SELDOM(Reverse && has_checkpoint(flags))) store_crossing(stop.chunk);
      if (MAMBA3_SELDOM(sweep.ssm && leaves_sequence<Reverse>(flags))) {
        state.store(p, sweep.ssm, stop.chunk.sequence, unit);
      }
    } while (walk.advance());
    store_parameters();
  }

 private:
  MAMBA3_DEVICE void fill(GradientStop& stop, int index) const {
    const Unit own = unit.afresh();
    stop.fill(p, index, own, sweep.upstream.dy);
    const int token = first_token(p, stop.chunk);
    stop.dvalue = stop.locate(sweep.dvalue, own);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) stop.dkeys[w] = slice_plane(p, sweep.dkeys, opaque(slice), w, stop.chunk);
    stop.turn = sweep.sums.turn + pairs_offset(p, own.index, 0, token);
    stop.token = int64_t{own.index} * p.tokens + token;
  }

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

  // What the prefetches need from shared memory, which is slow to answer during a product.
  struct Ahead {
    ValuePrefetch<C> values;
    const Weight* weights;
    const uint16_t* phases;
    int tokens;
    const uint2* plane;  // of this chunk, as is `turn`
    const float* turn;
  };

  MAMBA3_DEVICE Ahead look_ahead(const GradientStop& stop, const Stop& next) const {
    return {{p, &sweep.upstream.dy, next, true, p.in.z.data && !sweep.upstream.by_rank},
            next.weights, next.phases, count(next.chunk), stop.dkeys[warp()], stop.turn};
  }

  // Brings to L2 what is loaded straight into registers, or just before its use.
  MAMBA3_DEVICE void prefetch(const Ahead& ahead, int tokens) const {
    const int t = threadIdx.x;
    ahead.values.start();
    SliceSum<C>::prefetch(ahead.plane, adds ? tokens : 0);
    if (Reverse && t < tokens) prefetch_to_l2(ahead.turn + t * kBlockPairs);
    if (2 * t < ahead.tokens) prefetch_to_l2(ahead.phases + 2 * t * kBlockPairs);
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
  MAMBA3_DEVICE void mask(Sums& scores, Sums& dscores, const Weights<C>& weights) {
    const Skip skip(shared.mimo.D);
    float earlier[2] = {}, diagonal[2] = {};
    for_mask<C, Reverse>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
      float product = scores.at(k, h, e) * dscores.at(k, h, e);
#pragma unroll
      for (int j = k; j < 8; j += C::K) {
        if (j > k) product = fmaf(scores.at(j, h, e), dscores.at(j, h, e), product);
        skip.mask(scores, j, h, e, entry.weight);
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

  MAMBA3_DEVICE void store_token_sums(const GradientStop& stop, const Weights<C>& weights, int tokens) const {
    const int t = kThreads - 1 - threadIdx.x;  // the first warp fetches the weights
    if (t >= tokens) return;
    float carried = 0, earlier = 0, diagonal = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) carried += shared.carried[w][t];
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
      earlier += shared.earlier[r * C::T + t];
      if constexpr (Reverse) diagonal += shared.diagonal[r * C::T + t];
    }
    const int64_t at = stop.token + t;
    if constexpr (Reverse) {
      sweep.sums.later[at] = fmaf(carried, fast_exp2(weights.level[C::T - 1] - weights.level[t]), earlier);
      sweep.sums.self[at] = diagonal;
    } else {
      sweep.sums.level[at] = carried + earlier;
    }
  }

  MAMBA3_DEVICE void finish_dv(const Sums& dX, const Slab<C>& v, const GradientStop& stop) {
    const PerValue<C> values = v.numbers();
    for_elements<C>(dX, [&](int r, int k, int h, int e, float x) { dmimo.x[h][r] += x * values.x[k][h][e]; });
    store_values(sweep.dvalue, stop.dvalue, unit.tokens(stop.chunk), gather<C>(dX, shared.mimo.v));
  }

  // dz and the sums for mimo_o and mimo_z; the latter still lacks its factor mimo_o / 2.
  MAMBA3_DEVICE void finish_gate(const Sums& Y, const UpstreamSlabs<C>& up, const GradientStop& stop) {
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
    store_values(sweep.dvalue, stop.dvalue, unit.tokens(stop.chunk), dz);
  }

  MAMBA3_DEVICE void start_key_gradient(Sums& dkeys, int block) const {
    begin_products();
    multiply<kSet, kTransposed, kPlain>(dkeys, shared.state[block], shared.reader_scaled);
    multiply<kAdd, kTransposed, kTransposed>(dkeys, shared.keys[kWriter].block[block], shared.reader_values);
    end_products();
  }

  // The gradient of the keys before their turn. The reverse sweep adds the angle's gradient to the forward one's.
  MAMBA3_DEVICE Sums through_turn(Sums dkeys, int block, const GradientStop& stop, int tokens) const {
    float* sums = stop.turn + int64_t{block} * p.tokens * kBlockPairs;
    const PerToken<C> of_queries = Reverse ? AngleSum<C>::load(sums, tokens) : PerToken<C>{};
    PerToken<C> angle{};
    turn_back(dkeys, load<kTransposed>(shared.keys[kReader].block[block]), Turns<C>(shared.phases, block), angle);
    if constexpr (Reverse) {
#pragma unroll
      for (int i = 0; i < 2 * C::K; ++i) angle.x[i / 2][i % 2] += of_queries.x[i / 2][i % 2];
    }
    AngleSum<C>::store(sums, tokens, angle);
    return dkeys;
  }

  MAMBA3_DEVICE void add_to_slice(const Sums& dkeys, int block, const Packed& earlier, uint2* plane, int tokens) {
    for_elements<C>(dkeys, [&](int r, int, int h, int, float x) { dbias[block].x[h][r] += x; });
    Packed sum = pack(dkeys);
#pragma unroll
    for (int i = 0; i < 16; ++i) sum.x[i] = Bf16::add(sum.x[i], earlier.x[i]);
    SliceSum<C>(plane, block).store(tokens, sum);
  }

  // With the state's gradient now at the start of the chunk: what all later tokens add to the sums before it.
  MAMBA3_DEVICE void store_crossing(const Chunk& chunk) {
    Crossing& crossing = sweep.sums.crossings[(int64_t{stretch_of(p, chunk)} * p.units + opaque(unit.index)) * kWarps + warp()];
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
  const Span span = segment_span(p, sweep.carry.cut, segment);
  auto& shared = shared_memory<GradientShared<C>>();
  shared.fetcher.init();
  for (int unit = first; unit < end; ++unit) {
    GradientSweeper<C, Reverse> sweeper{p, sweep, shared, Unit(p, unit), segment, slice, unit > first};
    sweeper.run(span, (unit - first) * (span.end - span.begin));
    __syncthreads();
  }
}

}  // namespace mamba3
