// The forward sweep. For each chunk, with S the carried state:
//   A   = mask(Q K^T) + D
//   Y^T = (S Q^T) in + X^T A^T
//   S   = decay S + (X out)^T K
// A matrix's name gives its place: sQ is in shared memory, and rY in registers.
#pragma once

#include "scan/sweeps/ranges.cuh"

namespace mamba3 {

template <class C>
struct OutputShared {
  Keys<C> keys[2][2];  // as fetched, and prepared. Mamba-2 fetches into each in turn
  typename C::Tile A;
  Phases<C> phases;
  Weights<C> weights[2];
  Bias<C> bias[2];
  Mimo<C> mimo;
  DescriptorRing<ChunkDescriptor> descriptors;
  uint64_t arrivals;
  ScoreScales scales;
};

// One unit's sweep over one segment.
template <class C>
struct OutputSweeper {
  const Problem& p;
  const OutputSweep& sweep;
  OutputShared<C>& shared;
  const Unit unit;

  KeyFetcher<C, 2> fetcher{shared.arrivals};
  const bool gated = p.in.z.data && !sweep.by_rank;
  const Forms<C> forms{p};
  const ValuePrefetch<C> prefetch{&p.in.v, nullptr, gated ? &p.in.z : nullptr};
  Carried<C> rS{};
  Ranges<C> ranges;
  ValueFragment<C> v;  // fetched a chunk ahead

  MAMBA3_DEVICE void run(int segment, Span span) {
    auto chunks = iterate_chunks<false>(p, shared.descriptors, span, [&](ChunkDescriptor& descriptor, int index) {
      descriptor.fill(p, index, unit.afresh(), sweep.y);
    });
    shared.bias[kQ].fill(p, kQ, unit.head);
    shared.bias[kK].fill(p, kK, unit.head);
    shared.mimo.fill(p, unit);
    __syncthreads();  // publishes the descriptors, the parameters and the fetcher's barrier

    fetch_keys(Source(chunks.here()), 0, [] {});
    fetch_v(chunks.here());
    if (!enters_sequence<false>(chunks.here().chunk))
      rS.load(p, sweep.carry, entering_part<false>(sweep.carry, segment), unit);

    const int events = Chunk::kOpensSequence | (sweep.checkpoints ? Chunk::kOpensInterval : 0);
    do {
      enter(Chunk{chunks.here().chunk});
      for (int bits = chunks.here().chunk.bits;; ++chunks.step) {
        bits = sweep_chunk(chunks.here(), chunks.next(), chunks.parity(), bits & Chunk::kCount);
        if (MAMBA3_SELDOM(!chunks.quiet(bits & events))) break;
      }
      ranges.settle(rS);
      const Chunk chunk = chunks.here().chunk;
      if (sweep.ssm && leaves_sequence<false>(chunk)) rS.store(p, sweep.ssm, leaving_row<false>(p, chunk), unit);
    } while (chunks.advance());
    fetcher.await();  // no copy may outlive the block
    await_copies();
  }

 private:
  // Each product is followed by work that does not need it. Returns the next chunk's bits.
  MAMBA3_DEVICE int sweep_chunk(const ChunkDescriptor& here, const ChunkDescriptor& next, int parity, int tokens) {
    const Weights<C>& weights = shared.weights[parity];
    Keys<C>(&keys)[2] = shared.keys[C::kMamba2 ? parity : 1];
    const Keys<C>&sQ = keys[kQ], &sK = keys[kK];

    typename C::Fragment rS_rounded[C::kPanels];
    prepare_keys(keys, tokens, [&] { ranges.round_state(rS, rS_rounded); });
    const Source source(next);
    const char* const ahead = prefetch.first(next);
    PerRank<C::R> mimo_v = shared.mimo.v.get();
    char* const z_first = here.z();
    v.transpose();
    await_copies();

    // A = Q K^T. The refill's barrier publishes sQ, sK and the weights, and frees the tiles as fetched.
    PerToken<C> out;
    float decay;
    Accumulator rA;
    fetch_keys(source, parity ^ 1, [&] {
      out = own_tokens<C>(weights.out), decay = weights.decay();
      begin_products();
      multiply_panels(rA, sQ.panel, sK);
      end_products();
    });
    prefetch.start(ahead, count(source.chunk));
    ranges.fit_values(v.numbers(), mimo_v, out, decay);
    const Accumulator values = spread<C>(v.numbers(), mimo_v);
    typename C::Fragment rX = C::round(values), rX_out = C::round(scaled(values, out));
    await_products<0>(rA, rX, rX_out);

    // Y^T = S Q^T: the carried state's share of the output
    Accumulator rY;
    rS.scale(decay);
    begin_products(rS_rounded[0], rS_rounded[C::kPanels - 1]);
    multiply_panels(rY, rS_rounded, sQ);
    end_products();
    mask_scores(rA, weights);
    ValueFragment<C> z;
    const auto fetch_z = [&] { z = ValueFragment<C>::fetch(p.in.z, z_first, gated ? tokens & unit.moves : 0); };
    if constexpr (!C::kWide) fetch_z();  // which in float32 would take too many registers this early
    await_products<0>(rY, rS_rounded[0], rS_rounded[C::kPanels - 1]);

    // S += (X out)^T K
    rS.begin_products(rX_out);
    rS.absorb(rX_out, sK);
    end_products();
    ranges.fit_scores(rA, shared.scales);
    store<kPlain>(shared.A, C::round(rA));
    if constexpr (C::kWide) fetch_z();
    PerToken<C> in = own_tokens<C>(weights.in);
    ranges.fit_reading(in);
    rY = scaled(rY, in);
    if constexpr (C::kMamba2) shared.mimo.add_skip(rY, numbers(rX));
    rS.await_products(rX_out);
    publish_tiles();  // publishes sA, and frees sQ and sK for the next chunk

    // Y^T += X^T A^T: the chunk's own share
    ranges.match_scores(rY, shared.scales);
    begin_products(rY, rX);
    multiply<kAdd, kTransposed>(rY, rX, shared.A);
    end_products();
    store_outputs(rY, z, here.y(), tokens & unit.moves, next,
                  [&] { await_products<0>(rY, rX), ranges.restore(rY, shared.scales); });
    return source.chunk.bits;
  }

  // What happens only where a sequence or an interval starts.
  MAMBA3_DEVICE void enter(const Chunk& chunk) {
    if (enters_sequence<false>(chunk)) rS.open(p, chunk, unit);
    // Also at a sequence's start, where none is needed, so that every byte of the checkpoints is defined.
    if (!sweep.checkpoints || !(chunk.bits & Chunk::kOpensInterval)) return;
    rS.each([&](int m, const Accumulator& panel) {
      Checkpoint<C>::store(sweep.checkpoints + checkpoint_offset<C>(p, chunk, unit), m, unit, panel);
    });
  }

  // From q and k as fetched to Q and K. `meanwhile` fills the wait for shared memory.
  template <class Meanwhile>
  MAMBA3_DEVICE void prepare_keys(Keys<C> (&keys)[2], int tokens, Meanwhile meanwhile) {
    fetcher.await();
    if constexpr (C::kMamba2) {
      zero_padding(keys, tokens);
      meanwhile();
    } else {
      forms.with(tokens, [&](auto form) {
        const RawKeys<C, 2, decltype(form)::value> raw(p, shared.keys[0], shared.phases, tokens);
        meanwhile();
        raw.prepare(p, shared.bias, shared.phases, keys);
      });
    }
  }

  // A = mask(A) + D
  MAMBA3_DEVICE void mask_scores(Accumulator& rA, const Weights<C>& weights) const {
    const Skip<C> skip(C::kKeyScale * C::kKeyScale * shared.mimo.D);
    for_mask<C, false>(weights, [&](int k, int h, int e, const MaskEntry& entry) {
#pragma unroll
      for (int j = k; j < 8; j += C::kTokenGroups) skip.mask(rA, j, h, e, entry.weight);
    });
  }

  // y = the sum over ranks of mimo_o gate(z) Y, or each rank's Y. rY is complete only after `await_Y`.
  template <class Await>
  MAMBA3_DEVICE void store_outputs(Accumulator& rY, ValueFragment<C>& z, char* y, int tokens,
                                   const ChunkDescriptor& next, Await await_Y) {
    if (gated) {
      z.transpose();
      fetch_v(next);
      const Accumulator gates = gate(z.numbers(), shared.mimo);
      await_Y();
      multiply_elements(rY, gates);
      put_values(sweep.y, y, tokens, sweep.adds, gather<C>(rY, shared.mimo.o));
    } else {
      fetch_v(next);
      await_Y();
      if (sweep.by_rank) {
        store_ranks(rY, y, tokens);
      } else {
        put_values(sweep.y, y, tokens, sweep.adds, gather<C>(rY, shared.mimo.o));
      }
    }
  }

  MAMBA3_DEVICE void store_ranks(const Accumulator& rY, char* first, int tokens) const {
    PerValue<C> ranks[C::R];
    for_elements<C>(rY, [&](int r, int k, int h, int e, float x) { ranks[r].x[k][h][e] = x; });
    const auto each_rank = [&](auto store) {
#pragma unroll
      for (int r = 0; r < C::R; ++r) store(first + r * sweep.y.rank, r < p.R ? tokens : 0, ranks[r]);
    };
    if constexpr (!C::kMamba2 && !C::kWide) {
      if (sweep.block_floats)
        return each_rank([&](auto... arguments) { store_block_floats<C>(sweep.y, arguments...); });
    }
    each_rank([&](char* rank, int count, const PerValue<C>& Y) { put_values(sweep.y, rank, count, sweep.adds, Y); });
  }

  template <class Meanwhile>
  MAMBA3_DEVICE void fetch_keys(const Source& source, int parity, Meanwhile meanwhile) {
    fetcher.refill(p, source, unit.group, kQ, shared.keys[C::kMamba2 ? parity : 0], shared.phases, [&] {
      meanwhile();
      shared.weights[parity].fetch(source);
    });
  }

  MAMBA3_DEVICE void fetch_v(const ChunkDescriptor& descriptor) {
    v = ValueFragment<C>::fetch(p.in.v, descriptor.v(), unit.tokens(descriptor.chunk));
  }
};

template <class C>
__global__ void __launch_bounds__(kThreads, kSweepsPerSm)
    outputs_kernel(const __grid_constant__ Problem p, const __grid_constant__ OutputSweep sweep) {
  auto& shared = shared_memory<OutputShared<C>>();
  const Unit unit(p, blockIdx.x % p.units, C::kWide);
  const int segment = blockIdx.x / p.units;
  const Span span = segment_span(p, sweep.carry.cut, segment);
  if (span.begin < span.end) OutputSweeper<C>{p, sweep, shared, unit}.run(segment, span);
}

}  // namespace mamba3
