// The two sweeps of the backward pass, which mirror each other. A chunk's tokens read the carried state with keys Kr
// and values Vr, and write it with Kw and Vw:
//
//              S    Kr  Vr   Kw  Vw   O    dKr   reading  writing
//   forward    S    Q   dY   K   X    Y    dQ    in       out
//   reverse    dS   K   X    Q   dY   dX   dK    out      in
//
//   A     = mask(Kr Kw^T) + D          dA = mask(Vr Vw^T)
//   O^T   = (S Kr^T) reading + Vw^T A^T
//   dKr^T = S^T (Vr reading)^T + Kw^T dA^T
//   S     = decay S + (Vw writing)^T Kw
//
// A matrix's name gives its place: sKr is in shared memory, and rO in registers.
#pragma once

#include "scan/slices.cuh"
#include "scan/sweeps/decay_sums.cuh"
#include "scan/sweeps/key_gradients.cuh"
#include "scan/sweeps/turns.cuh"
#include "scan/sweeps/value_gradients.cuh"

namespace mamba3 {

constexpr int kReader = 0, kWriter = 1;

struct GradientDescriptor : ChunkDescriptor {
  char* dvalue;
  uint2* dkeys[kWarps];
  float* dtheta;            // of the first panel
  int64_t token;            // in the other token sums
  const uint4* checkpoint;  // null if it has none
};

template <class C>
struct GradientShared {
  Keys<C> keys[2];
  typename C::Tile S[C::kPanels];
  typename C::Tile values[C::kWide ? 2 : 4];
  Phases<C> phases;
  Weights<C> weights[2];
  Bias<C> bias[2];
  Mimo<C> mimo;
  DescriptorRing<GradientDescriptor> descriptors;
  uint64_t arrivals;
  Turns turns;
  std::conditional_t<C::kMamba2, DecayShares<C>, TokenShares<C>> shares;

  // (rank, token) x column; then dA. In 16 bits each warp stores that over the rows that only it has read.
  MAMBA3_DEVICE auto& Vr() { return values[0]; }
  MAMBA3_DEVICE auto& Vw() { return values[1]; }
  // float32 has room for neither of these. It does without the first, and keeps A where S was.
  MAMBA3_DEVICE auto& Vr_reading() { return values[2]; }
  MAMBA3_DEVICE auto& A() {
    if constexpr (C::kWide) {
      return S[0];
    } else {
      return values[3];
    }
  }
};

// One unit's sweep over one segment. Without `Out` it leaves out O = Y, which Mamba-2 needs only for the gate's
// gradient.
template <class C, bool Reverse, bool Out>
struct GradientSweeper {
  const Problem& p;
  const GradientSweep& sweep;
  GradientShared<C>& shared;
  const Unit unit;
  const int segment, slice;
  const bool adds;  // an earlier unit starts the slice's sum

  KeyFetcher<C, 2> fetcher{shared.arrivals};
  Carried<C> rS{};
  BiasSum<C> dbias;
  ValueGradients<C> dvalues;

  static constexpr Key kReads = Reverse ? kK : kQ, kWrites = Reverse ? kQ : kK;
  // Mamba-2's dadt needs the very state whose product with dS the reverse sweep takes at each checkpoint.
  static constexpr bool kRestarts = C::kMamba2 && !Reverse;
  // At R = 1, v or in the forward sweep z takes 16 registers that the products need. It waits in A's tile, each warp's
  // in its own rows.
  static constexpr bool kParks = Out && C::R == 1 && !C::kWide;
  // In float32 they take twice as many, and are fetched a second time.
  static constexpr bool kRefetches = C::R == 1 && C::kWide;
  // Mamba-2's sums need the state without its rounding, unless that is as small as float32's.
  static constexpr bool kReadsWhole = C::kMamba2 && !C::kWide;
  using Fragment = typename C::Fragment;
  using Share = typename SliceSum<C>::Share;
  const Forms<C> forms{p};
  const ValuePrefetch<C> prefetch{&p.in.v, &sweep.upstream.dy, sweep.upstream.by_rank ? nullptr : &p.in.z};
  ValueFragment<C> v;
  UpstreamFragments<C> up;

  // A segment in the padded tail has no chunk. Its shares of the parameters' gradients are zeros.
  MAMBA3_DEVICE void run(Span span) {
    shared.mimo.fill(p, unit);
    if constexpr (C::kMamba2) shared.shares.clear_remainder();
    if (span.begin < span.end) sweep_span(span);
    __syncthreads();  // publishes mimo, also where there was no chunk, and follows the last chunk's additions
    shared.turns.pass(span.end - span.begin);
    if constexpr (!C::kMamba2) dbias.store(p, sweep.bias + (unit.part(p, segment) * p.H + unit.head) * p.R * p.N);
    dvalues.template store<Reverse>(p, sweep, segment, unit, shared.mimo);
  }

 private:
  MAMBA3_DEVICE void sweep_span(Span span) {
    auto chunks = iterate_chunks<Reverse>(p, shared.descriptors, span,
                                          [&](GradientDescriptor& descriptor, int index) { fill(descriptor, index); });
    shared.bias[kReader].fill(p, kReads, unit.head);
    shared.bias[kWriter].fill(p, kWrites, unit.head);
    __syncthreads();  // publishes the descriptors, the parameters, the turns and the fetcher's barrier
    const Source first(chunks.here());
    fetcher.refill(p, first, unit.group, kReads, shared.keys, shared.phases, [&] { shared.weights[0].fetch(first); });
    fetch_values(chunks.here(), count(first.chunk));
    if (!kRestarts && !enters_sequence<Reverse>(first.chunk)) resume(chunks.here());
    await_copies();
    __syncthreads();  // publishes the first weights

    constexpr int kEvents = Reverse ? Chunk::kOpensSequence | Chunk::kOpensInterval : Chunk::kClosesSequence;
    do {
      const Chunk entered = chunks.here().chunk;
      if (enters_sequence<Reverse>(entered)) rS.template enter<Reverse>(p, sweep.upstream.dssm, entered, unit);
      if (kRestarts && has_checkpoint(entered)) resume(chunks.here());
      for (int bits = entered.bits;; ++chunks.step) {
        const int events = bits & kEvents;
        bits = sweep_chunk(chunks.here(), chunks.next(), chunks.step, bits & Chunk::kCount);
        if (MAMBA3_SELDOM(!chunks.quiet(events | (kRestarts ? bits & Chunk::kOpensInterval : 0)))) break;
      }
      const Chunk left = chunks.here().chunk;
      if (Reverse && has_checkpoint(left)) {
        const int64_t slot = int64_t{interval_of(p, left)} * p.units + opaque(unit.index);
        store_boundary_products(p, unit, rS, chunks.here().checkpoint, sweep.sums.boundaries[slot * kWarps + warp()]);
      }
      if (sweep.ssm && leaves_sequence<Reverse>(left)) rS.store(p, sweep.ssm, leaving_row<Reverse>(p, left), unit);
    } while (chunks.advance());
    fetcher.await();
  }

  // Returns the next chunk's bits.
  MAMBA3_DEVICE int sweep_chunk(const GradientDescriptor& here, const GradientDescriptor& next, int step, int tokens) {
    const int parity = step & 1;
    const Weights<C>& weights = shared.weights[parity];

    // The work on the values hides the wait for the keys.
    float decay;
    Fragment rVw_writing =
        up.with_gradient(p, sweep.upstream, here, next, unit, shared.mimo, [&](const Accumulator& dY) {
          v.transpose();
          if constexpr (kParks) (Reverse ? v : up.z).park(shared.A());
          decay = weights.decay();
          return stage_values(spread(v.numbers(), shared.mimo.v), dY, weights);
        });
    stage_state_and_keys(here, next, parity, tokens, decay);
    publish_tiles();  // publishes the values, the state and the keys

    Accumulator rA, rdA, rO, rdKr[C::kPanels];
    update_state_and_score(rA, rdA, rVw_writing, decay, [&] { shared.turns.pass(step); });
    if constexpr (C::kWide) {
      read_state_twice_and_mask(rO, rdKr[0], rA, rdA, weights);
    } else {
      read_state_and_mask(rO, rA, rdA, weights);
    }
    uint2* const plane = here.dkeys[warp()];
    float* const dtheta = here.dtheta;
    publish_tiles();  // publishes A, dA, the tokens' shares and the next weights

    // Loads from global memory take long here, so each is issued as early as the registers allow.
    const PerToken<C> of_queries =
        Reverse && !C::kMamba2 ? AngleSum<C>::load(dtheta, is_rotated<C>(p, 0) ? tokens : 0) : PerToken<C>{};
    if constexpr (kRefetches && Out) refetch_values(here, tokens);
    finish_values(rO, here, tokens, [&] { start_key_gradient(rdKr[0], 0); });
    const Source source(next);
    Share own[C::kPanels];
    if constexpr (C::R > 1) fetch_values(next, count(source.chunk));
    finish_keys(own, rdKr, dtheta, of_queries, tokens, [&] {
      if constexpr (C::R == 1) fetch_values(next, count(source.chunk));
      shared.shares.template store<Reverse>(sweep.sums, here.token, weights, tokens);
      shared.turns.await(step + 1);
    });
    // The refill's barrier frees every tile and the tokens' shares, and tells all warps that it is their turn.
    fetcher.refill(p, source, unit.group, kReads, shared.keys, shared.phases, [] {});
    add_to_slice(own, plane, tokens);
    return source.chunk.bits;
  }

  // Leaves S, Kr and Kw in shared memory. The state is decayed here, or else in read_whole_and_decay.
  MAMBA3_DEVICE void stage_state_and_keys(const GradientDescriptor& here, const GradientDescriptor& next, int parity,
                                          int tokens, float decay) {
    if constexpr (C::kMamba2) {
      store_state(kReadsWhole ? 1 : decay);
      fetcher.await();
      look_ahead(here, next, parity, tokens);
      zero_padding(shared.keys, tokens);
    } else {
      fetcher.await();
      forms.with(tokens, [&](auto form) {
        const RawKeys<C, 2, decltype(form)::value> raw(p, shared.keys, shared.phases, tokens);
        store_state(decay);
        __syncthreads();  // every warp holds its raw keys, so the prepared ones may overwrite them
        look_ahead(here, next, parity, tokens);
        raw.prepare(p, shared.bias, shared.phases, shared.keys);
      });
    }
  }

  // S += (Vw writing)^T Kw, A = Kr Kw^T and dA = Vr Vw^T. `meanwhile` runs beside them.
  template <class Meanwhile>
  MAMBA3_DEVICE void update_state_and_score(Accumulator& rA, Accumulator& rdA, Fragment& rVw_writing, float decay,
                                            Meanwhile meanwhile) {
    const Keys<C>&sKr = shared.keys[kReader], &sKw = shared.keys[kWriter];
    const auto multiply_values = [&] { multiply<kSet, kPlain, kPlain>(rdA, shared.Vr(), shared.Vw()); };
    constexpr bool kEarly = kReadsWhole && (Reverse || !Out);  // only then are there registers for it
    float whole;
    if constexpr (kReadsWhole) {
      if (Reverse && MAMBA3_SELDOM(sweep.upstream.dssm != nullptr)) read_remainder();
      whole = read_whole_and_decay(decay, [&] {
        if constexpr (kEarly) multiply_values();
      });
    }
    rS.begin_products(rVw_writing);
    rS.absorb(rVw_writing, sKw);
    if constexpr (Out) multiply_panels(rA, sKr.panel, sKw);
    if constexpr (!kEarly) multiply_values();
    end_products();
    if constexpr (kReadsWhole) shared.shares.add_whole(whole);
    meanwhile();
    if constexpr (Out) {
      rS.await_products(rVw_writing, rA, rdA);
    } else {
      rA = {};
      rS.await_products(rVw_writing, rdA);
    }
  }

  // O^T = (S Kr^T) reading, the carried state's share. Meanwhile A and dA are masked and left in shared memory.
  MAMBA3_DEVICE void read_state_and_mask(Accumulator& rO, Accumulator& rA, Accumulator& rdA,
                                         const Weights<C>& weights) {
    begin_products();
    multiply_panels(rO, shared.S, shared.keys[kReader]);
    end_products();
    shared.shares.template mask_and_add<Reverse>(rA, rdA, weights, shared.mimo.D);
    store<kPlain>(shared.Vr(), pack(rdA));
    if constexpr (kParks) (Reverse ? v : up.z) = ValueFragment<C>::unpark(shared.A());
    if constexpr (Out) store<kPlain>(shared.A(), pack(rA));
    await_products<0>(rO);
    await_copies();
    if constexpr (Reverse) {
      share_carried<C>(gather<C>(rO, shared.mimo.v), v.numbers(), shared.shares.carried);
    } else {
      share_carried<C>(rO, unpack(load<kPlain>(shared.Vr_reading())), shared.shares.carried);
    }
    if constexpr (Out) rO = scaled<C>(rO, weights.template reading<Reverse>());
    if constexpr (Out && C::kMamba2) shared.mimo.add_skip(rO, unpack(load<kPlain>(shared.Vw())));
  }

  // float32's form of that. It also takes the state's share of dKr, which frees the tiles of S and Vr for A and dA.
  MAMBA3_DEVICE void read_state_twice_and_mask(Accumulator& rO, Accumulator& rdKr, Accumulator& rA, Accumulator& rdA,
                                               const Weights<C>& weights) {
    begin_products();
    multiply<kSet, kTransposed, kTransposed>(rdKr, shared.S[0], shared.Vr());
    if constexpr (Out) multiply_panels(rO, shared.S, shared.keys[kReader]);
    end_products();
    shared.shares.template mask_and_add<Reverse>(rA, rdA, weights, shared.mimo.D);
    if constexpr (Out) {
      await_products<0>(rdKr, rO);
    } else {
      await_products<0>(rdKr);
    }
    await_copies();
    __syncthreads();  // every warp's products have read S and Vr
    store<kPlain>(shared.Vr(), C::round(rdA));
    if constexpr (Out) store<kPlain>(shared.A(), C::round(rA));

    const Accumulator keys = numbers(load<kTransposed>(shared.keys[kReader].panel[0]));
    if constexpr (Reverse) share_carried<C>(rdKr, keys, shared.shares.carried);
    rdKr = scaled<C>(rdKr, weights.template reading<Reverse>());
    if constexpr (!Reverse) share_carried<C>(rdKr, keys, shared.shares.carried);
    if constexpr (C::kMamba2) shared.shares.add_whole(inner_product(rdKr, keys));
    if constexpr (Out) rO = scaled<C>(rO, weights.template reading<Reverse>());
    if constexpr (Out && C::kMamba2) shared.mimo.add_skip(rO, numbers(load<kPlain>(shared.Vw())));
  }

  // O^T += Vw^T A^T, the chunk's own share, and from O the gradients on the values' side. `meanwhile` starts one group
  // of products.
  template <class Meanwhile>
  MAMBA3_DEVICE void finish_values(Accumulator& rO, const GradientDescriptor& here, int tokens, Meanwhile meanwhile) {
    if constexpr (Out) {
      begin_products(rO);
      multiply<kAdd, kPlain, kTransposed>(rO, shared.Vw(), shared.A());
      end_products();
    }
    meanwhile();
    if constexpr (Out) {
      await_products<1>(rO);
      value_gradients(rO, here, tokens);
    }
  }

  // This unit's dq or dk, from dKr, whose first panel has been started. `meanwhile` hides the last panel's products.
  template <class Meanwhile>
  MAMBA3_DEVICE void finish_keys(Share (&own)[C::kPanels], Accumulator (&rdKr)[C::kPanels], float* dtheta,
                                 const PerToken<C>& of_queries, int tokens, Meanwhile meanwhile) {
    constexpr int kLast = C::kPanels - 1;
    await_products<0>(rdKr[0]);
    own[0] = SliceSum<C>::round(through_rotation(rdKr[0], 0, dtheta, of_queries, tokens, [&] {
      if constexpr (kLast > 0) start_key_gradient(rdKr[kLast], kLast);
    }));
    meanwhile();
    if constexpr (kLast > 0) {
      await_products<0>(rdKr[kLast]);
      if (MAMBA3_SELDOM(!C::kMamba2 && is_rotated<C>(p, kLast))) {
        float* const sums = dtheta + int64_t{opaque(p.tokens)} * kPanelPairs;
        const PerToken<C> more = Reverse ? AngleSum<C>::load(sums, tokens) : PerToken<C>{};
        rdKr[kLast] = through_rotation(rdKr[kLast], kLast, sums, more, tokens, [] {});
      }
      own[kLast] = SliceSum<C>::round(rdKr[kLast]);
    }
  }

  // Adds this unit's dq or dk to the bias's gradient, and to the sum of the slice's earlier units.
  MAMBA3_DEVICE void add_to_slice(const Share (&own)[C::kPanels], uint2* plane, int tokens) {
#pragma unroll
    for (int m = 0; m < C::kPanels; ++m) {
      if constexpr (!C::kMamba2) dbias.add(own[m], m);
      SliceSum<C>(plane, m).put(tokens, adds, own[m]);
    }
  }

  // dv from dX, or dz from Y, and the shares of the parameters beside them.
  MAMBA3_DEVICE void value_gradients(const Accumulator& rO, const GradientDescriptor& descriptor, int tokens) {
    if constexpr (Reverse) {
      put_values(sweep.dvalue, descriptor.dvalue, tokens & unit.moves, continues(p),
                 dvalues.add_spread(rO, v.numbers(), shared.mimo));
    } else if (p.in.z.data && !sweep.upstream.by_rank) {
      const PerValue<C> dz = dvalues.add_gated(rO, up.dy.numbers(), up.z.numbers(), shared.mimo);
      put_values(sweep.dvalue, descriptor.dvalue, tokens & unit.moves, continues(p), dz);
    } else if (!sweep.upstream.by_rank) {
      dvalues.add_ungated(rO, up.dy.numbers());
    }
  }

  // What the keys read from the part of dS that its rounding dropped. A loss on the final state reaches only a few
  // tokens of a head that forgets fast, too few for that rounding to average out.
  MAMBA3_DEVICE void read_remainder() {
    Fragment remainder[C::kPanels];
    rS.each([&](int m, const Accumulator& dS) { remainder[m] = pack_remainder(dS); });
    Accumulator read;
    begin_products(remainder[0], remainder[C::kPanels - 1]);
    multiply_panels(read, remainder, shared.keys[kReader]);
    end_products();
    await_products<0>(read, remainder[0], remainder[C::kPanels - 1]);
    share_carried<C>(gather<C>(read, shared.mimo.v), ValueFragment<C>::unpark(shared.A()).numbers(),
                     shared.shares.remainder);
  }

  // This thread's share of what the whole chunk reads from the state, which is then decayed: <S, (Vr reading)^T Kr>.
  // `meanwhile` issues a product.
  template <class Meanwhile>
  MAMBA3_DEVICE float read_whole_and_decay(float decay, Meanwhile meanwhile) {
    Accumulator readers[C::kPanels];
    begin_products();
#pragma unroll
    for (int m = 0; m < C::kPanels; ++m) {
      multiply<kSet, kPlain, kPlain>(readers[m], shared.Vr_reading(), shared.keys[kReader].panel[m]);
    }
    end_products();
    meanwhile();
    end_products();
    await_products<1>(readers[0], readers[C::kPanels - 1]);
    float sum = 0;
    rS.each([&](int m, const Accumulator& S) { sum += inner_product(S, readers[m]); });
    rS.scale(decay);
    return sum;
  }

  // Leaves the state for the products, and decays it for the next chunk.
  MAMBA3_DEVICE void store_state(float decay) {
    rS.each([&](int m, Accumulator& sums) {
      store<kPlain>(shared.S[m], C::round(sums));
      scale(sums, decay);
    });
  }

  MAMBA3_DEVICE void fetch_values(const ChunkDescriptor& descriptor, int tokens) {
    v = ValueFragment<C>::fetch(p.in.v, descriptor.v(), tokens & unit.moves);
    up = UpstreamFragments<C>::fetch(p, sweep.upstream, descriptor, tokens & unit.moves);
  }

  // Those that value_gradients reads.
  MAMBA3_DEVICE void refetch_values(const ChunkDescriptor& descriptor, int tokens) {
    if constexpr (!Reverse) {
      up = UpstreamFragments<C>::fetch(p, sweep.upstream, descriptor, tokens & unit.moves);
    } else if constexpr (!C::kMamba2) {
      v = ValueFragment<C>::fetch(p.in.v, descriptor.v(), sweep.mimo ? tokens & unit.moves : 0);
    }
  }

  MAMBA3_DEVICE void fill(GradientDescriptor& descriptor, int index) const {
    const Unit own = unit.afresh();
    descriptor.fill(p, index, own, sweep.upstream.dy);
    const int token = first_token(p, descriptor.chunk);
    descriptor.dvalue = descriptor.locate(sweep.dvalue, own);
#pragma unroll
    for (int w = 0; w < kWarps; ++w)
      descriptor.dkeys[w] = slice_plane(p, sweep.dkeys, sweep.slicing, opaque(slice), w, descriptor.chunk);
    descriptor.dtheta = sweep.sums.dtheta + pairs_offset(p, own.index, 0, token);
    descriptor.token = int64_t{own.index} * p.tokens + token;
    descriptor.checkpoint =
        has_checkpoint(descriptor.chunk) ? sweep.checkpoints + checkpoint_offset<C>(p, descriptor.chunk, own) : nullptr;
  }

  // Takes up a sequence in its middle.
  MAMBA3_DEVICE void resume(const GradientDescriptor& descriptor) {
    if constexpr (Reverse) {
      rS.load(p, sweep.carry, entering_part<true>(sweep.carry, segment), unit);
    } else {
      rS.each([&](int m, Accumulator& sums) { sums = Checkpoint<C>(descriptor.checkpoint, m, unit).state(); });
    }
  }

  // Fetches the next weights, and brings to L2 what is loaded straight into registers or just before its use.
  MAMBA3_DEVICE void look_ahead(const GradientDescriptor& descriptor, const GradientDescriptor& next, int parity,
                                int tokens) const {
    const Source source(next);
    const int t = threadIdx.x;
    shared.weights[parity ^ 1].fetch(source);
    prefetch.start(prefetch.first(next), count(source.chunk));
    if constexpr (Reverse)
      prefetch_to_l2_if(descriptor.checkpoint && t < 64 * C::kTiles, descriptor.checkpoint + 8 * t);
    if constexpr (kRestarts) prefetch_to_l2_if(next.checkpoint && t < 64 * C::kTiles, next.checkpoint + 8 * t);
    if (C::kMamba2 || !is_rotated<C>(p, 0)) return;
    if constexpr (Reverse) prefetch_to_l2_if(t < tokens, descriptor.dtheta + t * kPanelPairs);
    prefetch_to_l2_if(warp() == 0 ? lane() == 0 : warp() == 1 && 2 * lane() < count(source.chunk),
                      static_cast<const char*>(source.table) + 128 * lane());
  }

  // Leaves Vr, Vr reading and Vw in shared memory, and returns Vw writing.
  MAMBA3_DEVICE Fragment stage_values(const Accumulator& X, const Accumulator& dY, const Weights<C>& weights) {
    if constexpr (Reverse) dvalues.add_skip(X, dY);
    const Accumulator &reader = Reverse ? X : dY, &writer = Reverse ? dY : X;
    store<kTransposed>(shared.Vr(), C::round(reader));
    if constexpr (!C::kWide)
      store<kPlain>(shared.Vr_reading(), pack(scaled<C>(reader, weights.template reading<Reverse>())));
    store<kPlain>(shared.Vw(), C::round(writer));
    return C::round(scaled<C>(writer, weights.template writing<Reverse>()));
  }

  // dKr^T = S^T (Vr reading)^T + Kw^T dA^T
  MAMBA3_DEVICE void start_key_gradient(Accumulator& rdKr, int panel) const {
    if constexpr (C::kWide) {
      begin_products(rdKr);  // which has the first term
    } else {
      begin_products();
      multiply<kSet, kTransposed, kPlain>(rdKr, shared.S[panel], shared.Vr_reading());
    }
    multiply<kAdd, kTransposed, kTransposed>(rdKr, shared.keys[kWriter].panel[panel], shared.Vr());
    end_products();
  }

  // The gradient of the keys before their rotation. The reverse sweep adds the angle's gradient to the forward one's.
  // `meanwhile` may start a product, once this has what it needs from shared memory.
  template <class Meanwhile>
  MAMBA3_DEVICE Accumulator through_rotation(Accumulator rdKr, int panel, float* sums, const PerToken<C>& of_queries,
                                             int tokens, Meanwhile meanwhile) const {
    if (C::kMamba2 || !is_rotated<C>(p, 0)) return meanwhile(), rdKr;
    const Rotations<C> rotations(shared.phases, panel);
    const Fragment keys = load<kTransposed>(shared.keys[kReader].panel[panel]);
    meanwhile();
    PerToken<C> angle{};
    rotate_back(rdKr, keys, rotations, angle);
    if constexpr (Reverse) {
#pragma unroll
      for (int i = 0; i < 2 * C::kTokenGroups; ++i) angle.x[i / 2][i % 2] += of_queries.x[i / 2][i % 2];
    }
    AngleSum<C>::store(sums, tokens, angle);
    return rdKr;
  }
};

template <class C, bool Reverse, bool Out = true>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ GradientSweep sweep) {
  auto& shared = shared_memory<GradientShared<C>>();
  const int ticket = shared.turns.draw_ticket(sweep.turns), segment = ticket / p.units;
  const Unit unit(p, ticket % p.units, C::kWide);
  const SlicePlace place(p, sweep.slicing, unit);
  shared.turns.join(sweep.turns, place.turn == 0, place.last);
  GradientSweeper<C, Reverse, Out> sweeper{p, sweep, shared, unit, segment, place.slice, place.turn > 0};
  sweeper.run(segment_span(p, sweep.carry.cut, segment));
}

}  // namespace mamba3
