// The state that a part of a segment hands on, from its own tokens alone: sum of X^T K, or in reverse of dY^T Q.
// Only the sequence that crosses the segment's end counts.
#pragma once

#include "scan/sweeps/ranges.cuh"

namespace mamba3 {

template <class C>
struct CarryShared {
  Keys<C> keys[2][1];  // as fetched, and prepared. Mamba-2 fetches into each in turn
  Phases<C> phases[2];
  Weights<C> weights[2];
  Bias<C> bias[1];
  Mimo<C> mimo;
  DescriptorRing<ChunkDescriptor> descriptors;
  uint64_t arrivals;
};

// As handed_span, for a carry that runs to the ends of the rows. A row has at least as many chunks as segments.
template <bool Reverse>
MAMBA3_DEVICE Span span_in_row(const Problem& p, const Cut& cut, int segment) {
  const Span row = row_span(p, segment / cut.length);
  const int nth = segment % cut.length, each = (row.end - row.begin) / cut.length,
            more = (row.end - row.begin) % cut.length;
  const Span whole{row.begin + nth * each + min(nth, more), row.begin + (nth + 1) * each + min(nth + 1, more)};
  if (whole.begin == whole.end) return {};
  const Chunk edge = p.chunks[Reverse ? whole.begin : whole.end - 1];
  if (leaves_sequence<Reverse>(edge) && leaving_row<Reverse>(p, edge) == kNoRow) return {};
  const Span sequence = sequence_span(p, edge.sequence);
  return {max(whole.begin, sequence.begin), min(whole.end, sequence.end)};
}

MAMBA3_DEVICE float span_decay(const Problem& p, Span span, int head) {
  float level = 0;
  for (int index = span.begin + lane(); index < span.end; index += 32) {
    const Chunk chunk = p.chunks[index];
    const Weight& last = p.weights[int64_t{head} * p.tokens + first_token(p, chunk) + count(chunk) - 1];
    level += last.level + last.fine_level;
  }
  return fast_exp2(sum_lanes(level));
}

template <class C, bool Reverse>
__global__ void __launch_bounds__(kThreads, C::kWide&& C::R == 1 ? kSweepsPerSm : kCarryBlocksPerSm)
    carry_kernel(const __grid_constant__ Problem p, const __grid_constant__ CarrySweep sweep) {
  constexpr Key kKey = Reverse ? kQ : kK;
  auto& shared = shared_memory<CarryShared<C>>();
  const Unit unit(p, blockIdx.x % p.units, C::kWide);
  const Cut& cut = sweep.carry.cut;
  const bool to_ends = cut.by == Cut::kInRows;
  const int part = blockIdx.x / p.units + (Reverse && !to_ends ? sweep.carry.parts : 0);
  Link& link = sweep.carry.links[int64_t{part} * p.units + unit.index];

  const Span span = to_ends ? span_in_row<Reverse>(p, cut, part) : handed_span<Reverse>(p, sweep.carry, part);
  if (span.begin == span.end) {
    if (threadIdx.x == 0) link = {Link::kNothing, 0};
    return;
  }
  // The sweep starts at the edge, so that the decay falls on each chunk's values and not on the larger state.
  auto chunks = iterate_chunks<!Reverse>(p, shared.descriptors, span, [&](ChunkDescriptor& descriptor, int index) {
    descriptor.fill(p, index, unit.afresh(), sweep.upstream.dy);
  });
  KeyFetcher<C, 1> fetcher(shared.arrivals);
  shared.bias[0].fill(p, kKey, unit.head);
  shared.mimo.fill(p, unit);
  const Chunk far = p.chunks[Reverse ? span.end - 1 : span.begin];
  const bool fresh = enters_sequence<Reverse>(far);
  __syncthreads();  // publishes the descriptors, the parameters and the fetcher's barrier

  const auto fetch_keys = [&](const Source& source, int parity) {
    fetcher.refill(p, source, unit.group, kKey, shared.keys[C::kMamba2 ? parity : 0], shared.phases[parity],
                   [&] { shared.weights[parity].fetch(source); });
  };
  const auto fetch_values = [&](const ChunkDescriptor& descriptor) {
    if constexpr (Reverse) {
      return UpstreamFragments<C>::fetch(p, sweep.upstream, descriptor, unit.tokens(descriptor.chunk));
    } else {
      return ValueFragment<C>::fetch(p.in.v, descriptor.v(), unit.tokens(descriptor.chunk));
    }
  };
  fetch_keys(Source(chunks.here()), 0);
  auto fragments = fetch_values(chunks.here());
  Carried<C> rS{};
  Ranges<C> ranges;
  if (fresh && (Reverse ? sweep.upstream.dssm : p.in.initial.ssm)) {
    rS.template enter<Reverse>(p, sweep.upstream.dssm, far, unit);
    rS.scale(span_decay(p, span, unit.head));
  }

  const Forms<C> forms(p);
  const Rows* const z = Reverse && !sweep.upstream.by_rank ? &p.in.z : nullptr;
  const ValuePrefetch<C> prefetch(Reverse ? nullptr : &p.in.v, Reverse ? &sweep.upstream.dy : nullptr, z);
  float decay = 1;  // between the chunk and the edge
  int tokens = count(chunks.here().chunk);
  do {
    const Weights<C>& weights = shared.weights[chunks.parity()];
    const Phases<C>& phases = shared.phases[chunks.parity()];

    // From the keys as fetched to K, or in reverse Q. The refill's barrier frees the tiles as fetched, and the last
    // chunk's keys.
    fetcher.await();
    Keys<C>(&keys)[1] = shared.keys[C::kMamba2 ? chunks.parity() : 1];
    const auto fetch_next = [&](const Source& next, const char* ahead) {
      await_copies();
      fetch_keys(next, chunks.parity() ^ 1);
      tokens = count(next.chunk);
      prefetch.start(ahead, tokens);
    };
    if constexpr (C::kMamba2) {
      zero_padding(keys, tokens);
      fetch_next(Source(chunks.next()), prefetch.first(chunks.next()));
    } else {
      forms.with(tokens, [&](auto form) {
        const Source next(chunks.next());
        const char* const ahead = prefetch.first(chunks.next());
        const RawKeys<C, 1, decltype(form)::value> raw(p, shared.keys[0], phases, tokens);
        fetch_next(next, ahead);
        raw.prepare(p, shared.bias, phases, keys);
      });
    }

    // X out, or in reverse dY in, decayed to the edge
    PerToken<C> factor = own_tokens<C>(weights.template writing<Reverse>());
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) factor.x[i / 2][i % 2] *= decay;
    decay *= weights.decay();
    typename C::Fragment rV;
    if constexpr (Reverse) {
      rV = fragments.with_gradient(p, sweep.upstream, chunks.here(), chunks.next(), unit, shared.mimo,
                                   [&](const Accumulator& dY) { return C::round(scaled(dY, factor)); });
    } else {
      fragments.transpose();
      PerRank<C::R> mimo_v = shared.mimo.v.get();
      float rescale = 1;
      ranges.fit_values(fragments.numbers(), mimo_v, factor, rescale);
      if constexpr (C::kHalf) rS.scale(rescale);
      rV = C::round(spread(scaled(fragments.numbers(), factor), mimo_v));
    }
    publish_tiles();  // publishes the keys

    // S += (X out)^T K, or dS += (dY in)^T Q
    fragments = fetch_values(chunks.next());
    rS.begin_products(rV);
    rS.absorb(rV, keys[0]);
    end_products();
    rS.await_products(rV);
  } while (chunks.advance());
  fetcher.await();  // no copy may outlive the block
  await_copies();

  ranges.settle(rS);
  rS.store(p, sweep.carry, part, unit);
  if (threadIdx.x == 0) link = {fresh ? Link::kFresh : Link::kContinued, decay};
}

}  // namespace mamba3
