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
    while (step < this->steps()) {
      const Run<C> run(p, span.begin + step, span);
      if constexpr (C::kMamba2) {
        fetch_only(run);
      } else {
        open(run.first);
        sweep.angles.wide ? add_angles<true>(run) : add_angles<false>(run);
        close(chunk_at(p, span.begin + step - 1));
      }
    }
  }

 private:
  static constexpr int kBatch = 8, kAhead = 48;  // tokens
  // Batches under way. A trip to L2 takes as long as the work on two. Four ranks' outputs leave time for it.
  static constexpr int kInFlight = Outputs && C::R == 4 ? 1 : 2;

  MAMBA3_DEVICE void fetch_only(const Run<C>& run) {
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      shared.keys_used.await_earlier(step);
      start_fetch(run.first.batch, start, run.end - start);
      finish_fetch(run.end - start);
    }
  }

  template <bool Wide>
  MAMBA3_DEVICE void add_angles(const Run<C>& run) {
    const int batch = run.first.batch, end = run.end;
    const TrackRow angles(sweep.angles, batch, unit.head, min(lane(), p.Na - 1)), dt(sweep.dt, batch, unit.head);
    uint32_t next_angles[kInFlight][kBatch], next_dt[kPasses<C>];
    const auto load_dt = [&](int start) {
#pragma unroll
      for (int i = 0; i < kPasses<C>; ++i) next_dt[i] = dt.load(min(start + 32 * i + lane(), end - 1));
    };
    auto& own = shared.units[nth];
    load_dt(run.first.start);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) load_batch<Wide>(next_angles[j], angles, run.first.start + kBatch * j, end);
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
      for (int k = 0; k < C::kTokenGroups; k += kInFlight) {
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          float exponents[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            exponents[i] = 2 * kLog2e * __uint_as_float(next_angles[j][i] << (Wide ? 0 : 16));
          load_batch<Wide>(next_angles[j], angles, start + kBatch * (k + j + kInFlight), end);
          phases.tokens[k + j][lane()] = add_batch(exponents, own.dt + kBatch * (k + j));
        }
      }
      phases.poison[lane()] = poison;
      shared.keys_fetched.arrive(step);
      if (nth == 0) finish_fetch(end - start);
    }
  }

  // Past the sequence's end the last angle repeats. Each lane also asks L2 for one sector of a later batch.
  template <bool Wide>
  MAMBA3_DEVICE void load_batch(uint32_t (&bits)[kBatch], const TrackRow& angles, int start, int end) const {
    prefetch_to_l2_if(true, angles.address(min(start + kAhead + lane() % kBatch, end - 1)));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bits[i] = warpgroups::load_bits(angles.address(min(start + i, end - 1)), Wide);
  }

  // The steps have the bits of the tables': precise_tanh from its exponent on, and then to_phase, since a conversion to
  // 64 bits drops whole turns from its lower half.
  MAMBA3_DEVICE uint4 add_batch(const float (&exponents)[kBatch], const float* steps) {
    const float4 low = *reinterpret_cast<const float4*>(steps), high = *reinterpret_cast<const float4*>(steps + 4);
    const float dt[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, live = lane() < p.Na ? 1 : 0;
    uint32_t through[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float turns = fmaf(-2 * live, fast_reciprocal(1 + fast_exp2(exponents[i])), live) * dt[i];
      poison = fmaf(0, turns, poison);
      through[i] = phase += static_cast<uint32_t>(__float2ll_rn(turns));
    }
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
