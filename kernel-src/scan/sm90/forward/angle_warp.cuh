// The warp that adds up one unit's angles, a pair to each lane. The first unit's also fetches q and k.
#pragma once

#include "scan/sm90/forward/runs.cuh"
#include "scan/sm90/landing.cuh"
#include "scan/tables.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct AngleWarp : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared, Block::span;

  const int nth;
  const Unit unit = Block::unit(nth);
  Landing<C> landing{shared.keys_landed};
  int step = 0;
  uint32_t phase = kHalfStep;
  float poison = 0;

  MAMBA3_DEVICE void run() {
    if (C::kMamba2 && nth > 0) return;
    if (!C::kMamba2 && narrow()) clear_phases();
    while (step < this->steps()) {
      const Run<C> run(p, span.begin + step, span);
      if constexpr (C::kMamba2) {
        fetch_only(run);
      } else {
        open(run.first);
        if (narrow()) {
          sweep.angles.wide ? add_angles<true, kNarrowParts>(run) : add_angles<false, kNarrowParts>(run);
        } else {
          sweep.angles.wide ? add_angles<true, 1>(run) : add_angles<false, 1>(run);
        }
        close(chunk_at(p, span.begin + step - 1));
      }
    }
  }

 private:
  static constexpr int kBatch = 8;  // a lane's tokens
  static constexpr int kAhead = 6;  // batches, to L2
  // Batches under way. A trip to L2 takes as long as the work on two. Four ranks' outputs leave time for it.
  static constexpr int kInFlight = Outputs && C::R == 4 ? 1 : 2;

  // With few angles the warp splits into parts, which take a batch each.
  static constexpr int kNarrowParts = C::R == 1 ? 4 : 1;

  MAMBA3_DEVICE bool narrow() const { return kNarrowParts > 1 && p.Na <= kPanelPairs / kNarrowParts; }

  // For the pairs that no part takes.
  MAMBA3_DEVICE void clear_phases() const {
    for (ForwardPhases<C>& phases : shared.units[nth].phases) {
      for (int k = 0; k < C::kTokenGroups; ++k) phases.tokens[k][lane()] = {};
    }
  }

  MAMBA3_DEVICE void fetch_only(const Run<C>& run) {
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      shared.keys_used.await_earlier(step);
      start_fetch(run.first.batch, start, run.end - start);
      finish_fetch(run.end - start);
    }
  }

  template <bool Wide, int Parts>
  MAMBA3_DEVICE void add_angles(const Run<C>& run) {
    constexpr int kPairs = kPanelPairs / Parts, kSpan = kBatch * Parts;
    const int batch = run.first.batch, end = run.end, pair = lane() % kPairs, part = lane() / kPairs;
    if constexpr (Parts > 1) phase = __shfl_sync(kAllLanes, phase, pair);
    const TrackRow angles(sweep.angles, batch, unit.head, min(pair, p.Na - 1)), dt(sweep.dt, batch, unit.head);
    uint32_t next_angles[kInFlight][kBatch], next_dt[kPasses<C>];
    const auto load_dt = [&](int start) {
#pragma unroll
      for (int i = 0; i < kPasses<C>; ++i) next_dt[i] = dt.load(min(start + 32 * i + lane(), end - 1));
    };
    auto& own = shared.units[nth];
    load_dt(run.first.start);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      load_batch<Wide, Parts>(next_angles[j], angles, run.first.start + kSpan * j, end);
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      // Half of dt, in 2^-32 turns. Past the sequence's end it is zero.
#pragma unroll
      for (int i = 0; i < kPasses<C>; ++i)
        own.dt[32 * i + lane()] = start + 32 * i + lane() < end ? dt.number(next_dt[i]) * 0x1p31f : 0;
      load_dt(start + C::T);
      __syncwarp();  // publishes dt

      shared.keys_read.await_earlier(step);
      if (nth == 0) start_fetch(batch, start, end - start);
      ForwardPhases<C>& phases = own.phases[step % unsigned{Block::Shared::kFetchStages}];
#pragma unroll 1
      for (int k = 0; k < C::kTokenGroups; k += kInFlight * Parts) {
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          float exponents[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            exponents[i] = 2 * kLog2e * __uint_as_float(next_angles[j][i] << (Wide ? 0 : 16));
          load_batch<Wide, Parts>(next_angles[j], angles, start + kBatch * k + kSpan * (j + kInFlight), end);
          const int group = k + Parts * j + part;
          phases.tokens[group][pair] = add_batch<Parts>(exponents, own.dt + kBatch * group);
        }
      }
#pragma unroll
      for (int apart = kPairs; apart < 32; apart *= 2) poison += __shfl_xor_sync(kAllLanes, poison, apart);
      phases.poison[lane()] = part == 0 ? poison : 0;
      shared.keys_fetched.arrive(step);
      if (nth == 0) finish_fetch(end - start);
    }
    if (part > 0) phase = kHalfStep;
  }

  // Past the sequence's end the last angle repeats. Each lane also asks L2 for one sector of a later batch.
  template <bool Wide, int Parts>
  MAMBA3_DEVICE void load_batch(uint32_t (&bits)[kBatch], const TrackRow& angles, int start, int end) const {
    constexpr int kSpan = kBatch * Parts;
    prefetch_to_l2_if(true, angles.address(min(start + kAhead * kSpan + lane() % kSpan, end - 1)));
    const int own = start + lane() / (kPanelPairs / Parts) * kBatch;
    // A branch for the last batch would have the warp wait for the loads that are under way.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bits[i] = warpgroups::load_bits(angles.address(min(own + i, end - 1)), Wide);
  }

  // The steps have the bits of the tables': precise_tanh from its exponent on, and then to_phase, since a conversion to
  // 64 bits drops whole turns from its lower half.
  template <int Parts>
  MAMBA3_DEVICE uint4 add_batch(const float (&exponents)[kBatch], const float* steps) {
    const float4 low = *reinterpret_cast<const float4*>(steps), high = *reinterpret_cast<const float4*>(steps + 4);
    const float dt[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w},
                live = lane() % (kPanelPairs / Parts) < p.Na ? 1 : 0;
    uint32_t through[kBatch], total = Parts > 1 ? 0 : phase;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float turns = fmaf(-2 * live, fast_reciprocal(1 + fast_exp2(exponents[i])), live) * dt[i];
      poison = fmaf(0, turns, poison);
      through[i] = total += static_cast<uint32_t>(__float2ll_rn(turns));
    }
    if constexpr (Parts > 1) {
      uint32_t before = phase;
#pragma unroll
      for (int apart = kPanelPairs / Parts; apart < 32; apart *= 2) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, total, apart);
        before += lane() & apart ? other : 0, total += other;
      }
#pragma unroll
      for (uint32_t& sum : through) sum += before;
      total += phase;
    }
    phase = total;
    const auto two = [&](int i) { return __byte_perm(through[i], through[i + 1], 0x7632); };
    return {two(0), two(2), two(4), two(6)};
  }

  MAMBA3_DEVICE void open(const Chunk& chunk) {
    phase = kHalfStep, poison = 0;
    if (enters_sequence<false>(chunk)) {
      const int row = entering_row<false>(p, chunk);
      phase += initial_phase(p, row, unit.head, lane());
      if (lane() < p.Na && row != kNoRow) poison = 0 * read_or(0, p.in.initial.angle, row, unit.head, lane());
    } else if (Outputs) {
      phase += sweep.carry.phases[(this->slot(unit) - p.units) * kPanelPairs + lane()];
    }
  }

  MAMBA3_DEVICE void close(const Chunk& chunk) const {
    if constexpr (Outputs) {
      const int row = leaves_sequence<false>(chunk) ? leaving_row<false>(p, chunk) : kNoRow;
      if (sweep.angle.data && row != kNoRow && lane() < p.Na)
        write(to_radians(phase - kHalfStep), sweep.angle, row, unit.head, lane());
    } else {
      sweep.carry.phases[this->slot(unit) * kPanelPairs + lane()] = phase - kHalfStep;
    }
  }

  MAMBA3_DEVICE void start_fetch(int batch, int start, int tokens) const {
    if (!bulk::elect()) return;
    auto& raw = shared.raw(step);
    const uint32_t barrier = landing.barrier(tokens, shared.keys_fetched.at(step));
    bulk::expect(barrier, sizeof raw);
    if constexpr (Outputs) fetch_keys(p.key_maps[kQ], {batch, start}, unit.group, raw[0], barrier);
    fetch_keys(p.key_maps[kK], {batch, start}, unit.group, raw[Outputs], barrier);
  }

  MAMBA3_DEVICE void finish_fetch(int tokens) {
    landing.finish(tokens, shared.keys_fetched.at(step), [&] { landing.clear_rows(shared.raw(step), tokens); });
  }
};

}  // namespace mamba3::sm90
