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
#include "scan/sweeps/decay_sums.cuh"
#include "scan/sweeps/key_gradients.cuh"
#include "scan/sweeps/value_gradients.cuh"

namespace mamba3 {

constexpr int kReader = 0, kWriter = 1;

struct GradientStop : Stop {
  char* dvalue;
  uint2* dkeys[kWarps];
  float* turn;              // of the first block
  int64_t token;            // in the other token sums
  const uint4* checkpoint;  // null if it has none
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
  uint64_t arrivals;
  std::conditional_t<C::kMamba2, DecayShares<C>, TokenShares<C>> shares;
};

// One unit's sweep over one segment. Without `Out` it leaves out Y, which Mamba-2 needs only for the gate's gradient.
template <class C, bool Reverse, bool Out>
struct GradientSweeper {
  const Problem& p;
  const GradientSweep& sweep;
  GradientShared<C>& shared;
  KeyFetcher<C, 2>& fetcher;
  const Unit unit;
  const int segment, slice;
  const bool adds;  // an earlier unit has started the slice's sum

  Carried<C> state{};
  BiasSum<C> dbias;
  ValueGradients<C> dvalues;

  static constexpr Key kReads = Reverse ? kK : kQ, kWrites = Reverse ? kQ : kK;
  static constexpr bool kSums = C::R > 1 || C::kMamba2;  // else plan_backward gives a slice one unit
  // Mamba-2's dadt needs the very state whose product with dS the reverse sweep takes at each checkpoint.
  static constexpr bool kRestarts = C::kMamba2 && !Reverse;
  const Forms<C> forms{p};
  const ValuePrefetch<C> prefetch{&p.in.v, &sweep.upstream.dy, sweep.upstream.by_rank ? nullptr : &p.in.z};
  Slab<C> v;
  UpstreamSlabs<C> up;

  // A segment in the padded tail has no chunk. Its shares of the parameters' gradients are zeros.
  MAMBA3_DEVICE void run(Span span) {
    shared.mimo.fill(p, unit);
    if constexpr (C::kMamba2) shared.shares.clear_remainder();
    if (span.begin < span.end) sweep_span(span);
    __syncthreads();
    if constexpr (!C::kMamba2) dbias.store(p, sweep.bias + (unit.part(p, segment) * p.H + unit.head) * p.R * p.N);
    dvalues.template store<Reverse>(p, sweep, segment, unit, shared.mimo);
  }

 private:
  MAMBA3_DEVICE void sweep_span(Span span) {
    auto walk = start_walk<Reverse>(p, shared.stops, span, [&](GradientStop& stop, int index) { fill(stop, index); });
    shared.bias[kReader].fill(p, kReads, unit.head);
    shared.bias[kWriter].fill(p, kWrites, unit.head);
    __syncthreads();
    const Source first(walk.here());
    fetcher.refill(p, first, unit.group, kReads, shared.keys, shared.phases, [&] { shared.weights[0].fetch(first); });
    fetch_values(walk.here(), count(first.chunk));
    if (!kRestarts && !enters_sequence<Reverse>(first.chunk)) resume(walk.here());
    await_copies();
    __syncthreads();

    constexpr int kEvents = Reverse ? Chunk::kOpensSequence | Chunk::kOpensStretch : Chunk::kClosesSequence;
    do {
      const Chunk entered = walk.here().chunk;
      if (enters_sequence<Reverse>(entered)) state.template enter<Reverse>(p, sweep.upstream.dssm, entered, unit);
      if (kRestarts && has_checkpoint(entered)) resume(walk.here());
      for (int bits = entered.bits;; ++walk.step) {
        const int events = bits & kEvents;
        bits = sweep_chunk(walk.here(), walk.next(), walk.parity(), bits & Chunk::kCount);
        if (MAMBA3_SELDOM(!walk.quiet(events | (kRestarts ? bits & Chunk::kOpensStretch : 0)))) break;
      }
      const Chunk left = walk.here().chunk;
      if (Reverse && has_checkpoint(left)) {
        const int64_t slot = int64_t{stretch_of(p, left)} * p.units + opaque(unit.index);
        store_crossing(p, state, walk.here().checkpoint, sweep.sums.crossings[slot * kWarps + warp()]);
      }
      if (sweep.ssm && leaves_sequence<Reverse>(left)) state.store(p, sweep.ssm, leaving_row<Reverse>(p, left), unit);
    } while (walk.advance());
    fetcher.await();
  }

  // Returns the next chunk's bits.
  MAMBA3_DEVICE int sweep_chunk(const GradientStop& stop, const GradientStop& next, int parity, int tokens) {
    const Keys<C>&readers = shared.keys[kReader], &writers = shared.keys[kWriter];
    const Weights<C>& weights = shared.weights[parity];

    // The work on the values hides the wait for the keys.
    float decay;
    Packed written = up.with_gradient(p, sweep.upstream, stop, next, unit, shared.mimo, [&](const Sums& dY) {
      v.transpose();
      decay = weights.decay();
      return stage_values(spread(v.numbers(), shared.mimo.v), dY, weights);
    });
    if constexpr (C::kMamba2) {
      store_state(1);
      fetcher.await();
      look_ahead(stop, next, parity, tokens);
      settle(shared.keys, tokens);
    } else {
      fetcher.await();
      forms.with(tokens, [&](auto form) {
        const RawKeys<C, 2, decltype(form)::value> raw(p, shared.keys, shared.phases, tokens);
        store_state(decay);
        __syncthreads();
        look_ahead(stop, next, parity, tokens);
        raw.prepare(p, shared.bias, shared.phases, shared.keys);
      });
    }
    publish_tiles();

    Sums scores, dscores, out;
    const auto multiply_values = [&] {
      multiply<kSet, kPlain, kPlain>(dscores, shared.reader_values, shared.writer_values);
    };
    if constexpr (C::kMamba2) {
      if (Reverse && MAMBA3_SELDOM(sweep.upstream.dssm != nullptr)) read_remainder();
      read_whole_and_decay(decay, [&] {
        if constexpr (!Out) multiply_values();  // only then are there registers for it
      });
    }
    state.begin_products(written);
    state.absorb(written, writers);
    if constexpr (Out) {
      multiply<kSet, kPlain, kTransposed>(scores, readers.block[0], writers.block[0]);
      if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(scores, readers.block[1], writers.block[1]);
    } else {
      scores = {};
    }
    if constexpr (Out) multiply_values();
    end_products();
    if constexpr (Out) {
      state.template await_products<0>(written, scores, dscores);
    } else {
      state.template await_products<0>(written, dscores);
    }

    begin_products();
    multiply<kSet, kPlain, kTransposed>(out, shared.state[0], readers.block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kPlain, kTransposed>(out, shared.state[1], readers.block[1]);
    end_products();
    shared.shares.template mask_and_add<Reverse>(scores, dscores, weights, shared.mimo.D);
    if constexpr (Out) store<kPlain>(shared.scores, pack(scores));
    store<kPlain>(shared.reader_values, pack(dscores));
    await_products<0>(out);
    await_copies();
    if constexpr (Reverse) {
      share_carried<C>(gather<C>(out, shared.mimo.v), v.numbers(), shared.shares.carried);
    } else {
      share_carried<C>(out, unpack(load<kPlain>(shared.reader_scaled)), shared.shares.carried);
    }
    if constexpr (Out) out = scaled<C>(out, weights.template reading<Reverse>());
    if constexpr (Out && C::kMamba2) shared.mimo.add_skip(out, load<kPlain>(shared.writer_values));
    uint2* const plane = stop.dkeys[warp()];
    float* const turn = stop.turn;
    publish_tiles();

    // Loads from global memory take long here, so each is issued as early as the registers allow.
    constexpr int kLast = C::kBlocks - 1;
    const PerToken<C> of_queries = Reverse && !C::kMamba2 ? AngleSum<C>::load(turn, tokens) : PerToken<C>{};
    Sums dkeys[C::kBlocks];
    if constexpr (Out) {
      begin_products(out);
      multiply<kAdd, kPlain, kTransposed>(out, shared.writer_values, shared.scores);
      end_products();
    }
    start_key_gradient(dkeys[0], 0);
    if constexpr (Out) {
      await_products<1>(out);
      value_gradients(out, stop, tokens);
    }
    const Source source(next);
    Packed earlier[C::kBlocks] = {};
#pragma unroll
    for (int m = 0; m < C::kBlocks && kSums; ++m) earlier[m] = SliceSum<C>(plane, m).load(adds ? tokens : 0);
    if constexpr (C::R > 1) fetch_values(next, count(source.chunk));
    await_products<0>(dkeys[0]);

    Packed own[C::kBlocks];
    own[0] = pack(through_turn(dkeys[0], 0, turn, of_queries, tokens, [&] {
      if constexpr (kLast > 0) start_key_gradient(dkeys[kLast], kLast);
    }));
    if constexpr (C::R == 1) fetch_values(next, count(source.chunk));
    shared.shares.template store<Reverse>(sweep.sums, stop.token, weights, tokens);
    if constexpr (kLast > 0) {
      await_products<0>(dkeys[kLast]);
      if (MAMBA3_SELDOM(!C::kMamba2 && is_turned(p, kLast))) {
        float* const sums = turn + int64_t{opaque(p.tokens)} * kBlockPairs;
        const PerToken<C> more = Reverse ? AngleSum<C>::load(sums, tokens) : PerToken<C>{};
        dkeys[kLast] = through_turn(dkeys[kLast], kLast, sums, more, tokens, [] {});
      }
      own[kLast] = pack(dkeys[kLast]);
    }
    fetcher.refill(p, source, unit.group, kReads, shared.keys, shared.phases, [] {});
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      if constexpr (!C::kMamba2) dbias.add(own[m], m);
#pragma unroll
      for (int i = 0; i < 16 && kSums; ++i) own[m].x[i] = Bf16::add(own[m].x[i], earlier[m].x[i]);
      SliceSum<C>(plane, m).store(tokens, own[m]);
    }
    return source.chunk.bits;
  }

  // dv from dX, or dz from Y, and the shares of the parameters beside them.
  MAMBA3_DEVICE void value_gradients(const Sums& out, const GradientStop& stop, int tokens) {
    if constexpr (Reverse) {
      store_values(sweep.dvalue, stop.dvalue, tokens & unit.moves, dvalues.add_spread(out, v.numbers(), shared.mimo));
    } else if (p.in.z.data && !sweep.upstream.by_rank) {
      const PerValue<C> dz = dvalues.add_gated(out, up.dy.numbers(), up.z.numbers(), shared.mimo);
      store_values(sweep.dvalue, stop.dvalue, tokens & unit.moves, dz);
    } else if (!sweep.upstream.by_rank) {
      dvalues.add_ungated(out, up.dy.numbers());
    }
  }

  // What the keys read from the part of dS that its rounding dropped. A loss on the final state reaches only a few
  // tokens of a head that forgets fast, too few for that rounding to average out.
  MAMBA3_DEVICE void read_remainder() {
    Packed remainder[C::kBlocks];
    state.each([&](int m, const Sums& dS) { remainder[m] = pack_remainder(dS); });
    Sums read;
    begin_products(remainder[0], remainder[C::kBlocks - 1]);
    multiply<kSet, kTransposed>(read, remainder[0], shared.keys[kReader].block[0]);
    if constexpr (C::kBlocks > 1) multiply<kAdd, kTransposed>(read, remainder[1], shared.keys[kReader].block[1]);
    end_products();
    await_products<0>(read, remainder[0], remainder[C::kBlocks - 1]);
    share_carried<C>(gather<C>(read, shared.mimo.v), v.numbers(), shared.shares.remainder);
  }

  // What the whole chunk reads from the state, which is then decayed. `meanwhile` issues a product.
  template <class Meanwhile>
  MAMBA3_DEVICE void read_whole_and_decay(float decay, Meanwhile meanwhile) {
    Sums readers[C::kBlocks];  // (reader values reading)^T reader keys
    begin_products();
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      multiply<kSet, kPlain, kPlain>(readers[m], shared.reader_scaled, shared.keys[kReader].block[m]);
    }
    end_products();
    meanwhile();
    end_products();
    await_products<1>(readers[0], readers[C::kBlocks - 1]);
    shared.shares.add_whole(state, readers);
    state.each([&](int, Sums& sums) { scale(sums, decay); });
  }

  // Leaves the state for the products, and decays it for the next chunk.
  MAMBA3_DEVICE void store_state(float decay) {
    state.each([&](int m, Sums& sums) {
      store<kPlain>(shared.state[m], pack(sums));
      scale(sums, decay);
    });
  }

  MAMBA3_DEVICE void fetch_values(const Stop& stop, int tokens) {
    v = Slab<C>::fetch(p.in.v, stop.v(), tokens & unit.moves);
    up = UpstreamSlabs<C>::fetch(p, sweep.upstream, stop, tokens & unit.moves);
  }

  MAMBA3_DEVICE void fill(GradientStop& stop, int index) const {
    const Unit own = unit.afresh();
    stop.fill(p, index, own, sweep.upstream.dy);
    const int token = first_token(p, stop.chunk);
    stop.dvalue = stop.locate(sweep.dvalue, own);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) stop.dkeys[w] = slice_plane(p, sweep.dkeys, opaque(slice), w, stop.chunk);
    stop.turn = sweep.sums.turn + pairs_offset(p, own.index, 0, token);
    stop.token = int64_t{own.index} * p.tokens + token;
    stop.checkpoint =
        has_checkpoint(stop.chunk) ? sweep.checkpoints + checkpoint_offset<C>(p, stop.chunk, own) : nullptr;
  }

  // Takes up a sequence in its middle.
  MAMBA3_DEVICE void resume(const GradientStop& stop) {
    if constexpr (Reverse) {
      state.load(p, sweep.carry, segment + 1, unit);
    } else {
      state.each([&](int m, Sums& sums) { sums = unpack(load_checkpoint(stop.checkpoint, m)); });
    }
  }

  // Fetches the next weights, and brings to L2 what is loaded straight into registers or just before its use.
  MAMBA3_DEVICE void look_ahead(const GradientStop& stop, const GradientStop& next, int parity, int tokens) const {
    const Source source(next);
    const int t = threadIdx.x;
    shared.weights[parity ^ 1].fetch(source);
    prefetch.start(prefetch.first(next), count(source.chunk));
    if constexpr (kSums) SliceSum<C>::prefetch(stop.dkeys[warp()], adds ? tokens : 0);
    if constexpr (Reverse) prefetch_to_l2_if(stop.checkpoint && t < 64 * C::kBlocks, stop.checkpoint + 8 * t);
    if constexpr (kRestarts) prefetch_to_l2_if(next.checkpoint && t < 64 * C::kBlocks, next.checkpoint + 8 * t);
    if constexpr (C::kMamba2) return;
    if constexpr (Reverse) prefetch_to_l2_if(t < tokens, stop.turn + t * kBlockPairs);
    prefetch_to_l2_if(warp() == 0 ? lane() == 0 : warp() == 1 && 2 * lane() < count(source.chunk),
                      static_cast<const char*>(source.table) + 128 * lane());
  }

  // Stores both values for the products, and returns what the writers add to the state.
  MAMBA3_DEVICE Packed stage_values(const Sums& X, const Sums& dY, const Weights<C>& weights) {
    if constexpr (Reverse) dvalues.add_skip(X, dY);
    const Sums &reader = Reverse ? X : dY, &writer = Reverse ? dY : X;
    store<kTransposed>(shared.reader_values, pack(reader));
    store<kPlain>(shared.reader_scaled, pack(scaled<C>(reader, weights.template reading<Reverse>())));
    store<kPlain>(shared.writer_values, pack(writer));
    return pack(scaled<C>(writer, weights.template writing<Reverse>()));
  }

  MAMBA3_DEVICE void start_key_gradient(Sums& dkeys, int block) const {
    begin_products();
    multiply<kSet, kTransposed, kPlain>(dkeys, shared.state[block], shared.reader_scaled);
    multiply<kAdd, kTransposed, kTransposed>(dkeys, shared.keys[kWriter].block[block], shared.reader_values);
    end_products();
  }

  // The gradient of the keys before their turn. The reverse sweep adds the angle's gradient to the forward one's.
  // `meanwhile` may start a product, once this has what it needs from shared memory.
  template <class Meanwhile>
  MAMBA3_DEVICE Sums through_turn(Sums dkeys, int block, float* sums, const PerToken<C>& of_queries, int tokens,
                                  Meanwhile meanwhile) const {
    if constexpr (C::kMamba2) return meanwhile(), dkeys;
    const Turns<C> turns(shared.phases, block);
    const Packed keys = load<kTransposed>(shared.keys[kReader].block[block]);
    meanwhile();
    PerToken<C> angle{};
    turn_back(dkeys, keys, turns, angle);
    if constexpr (Reverse) {
#pragma unroll
      for (int i = 0; i < 2 * C::K; ++i) angle.x[i / 2][i % 2] += of_queries.x[i / 2][i % 2];
    }
    AngleSum<C>::store(sums, tokens, angle);
    return dkeys;
  }
};

template <class C, bool Reverse, bool Out = true>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ GradientSweep sweep) {
  const int slices = p.G * sweep.slicing.per_group, group_units = p.units / p.G;
  const int segment = blockIdx.x / slices, slice = blockIdx.x % slices;
  const int group = slice / sweep.slicing.per_group;
  const int first = group * group_units + slice % sweep.slicing.per_group * sweep.slicing.length;
  const int end = min(first + sweep.slicing.length, (group + 1) * group_units);
  const Span span = segment_span(p, sweep.carry.cut, segment);
  auto& shared = shared_memory<GradientShared<C>>();
  KeyFetcher<C, 2> fetcher(shared.arrivals);
  for (int unit = first; unit < end; ++unit) {
    GradientSweeper<C, Reverse, Out> sweeper{p, sweep, shared, fetcher, Unit(p, unit), segment, slice, unit > first};
    sweeper.run(span);
    __syncthreads();
  }
}

}  // namespace mamba3
