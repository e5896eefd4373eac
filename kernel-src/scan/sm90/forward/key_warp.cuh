// The warp that serves the producer for one unit: it hands over dt, asks L2 for the angles and, if they are few, adds
// them up. The first unit's also fetches q and k.
#pragma once

#include "scan/sm90/forward/angles.cuh"
#include "scan/sm90/landing.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct KeyWarp : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared, Block::span;

  const int nth;
  const Unit unit = Block::unit(nth);
  Landing<C> landing{shared.keys_landed};
  int step = 0;

  MAMBA3_DEVICE void run() {
    if (C::kMamba2 && nth > 0) return;
    while (step < this->steps()) {
      const Run<C> run(p, span.begin + step, span);
      if constexpr (C::kMamba2) {
        fetch_only(run);
      } else if (WarpPhases<C>::suffice(p)) {
        sweep.angles.wide ? add_angles<true>(run) : add_angles<false>(run);
      } else {
        hand_over_turns(run);
      }
    }
  }

 private:
  static constexpr int kParts = WarpPhases<C>::kParts, kPairs = WarpPhases<C>::kPairs;
  static constexpr int kBatch = 8, kBatches = WarpPhases<C>::kEach / kBatch;  // a lane's tokens, and a chunk's batches
  // Batches whose loads are in flight at once. A trip to L2 takes as long as the work on two. An output sweep has time
  // to wait for each, but is still faster with both where its key warps get more registers: see forward_registers.
  static constexpr int kInFlight = Outputs && (C::R < 4 || kUnaligned<C>) ? 1 : kBatches;
  static constexpr int kAhead = C::T < 48 ? 48 : C::T;  // tokens, to L2

  // A lane's dt of one chunk, as loaded. Past the sequence's end the last one repeats.
  struct Steps {
    uint32_t bits[kPasses<C>];

    MAMBA3_DEVICE Steps(const TrackRow& dt, int start, int end) {
#pragma unroll
      for (int i = 0; i < kPasses<C>; ++i) bits[i] = dt.load(min(start + 32 * i + lane(), end - 1));
    }

    MAMBA3_DEVICE void store_turns(const TrackRow& dt, int tokens, float* turns) const {
#pragma unroll
      for (int i = 0; i < kPasses<C>; ++i)
        turns[32 * i + lane()] = 32 * i + lane() < tokens ? dt.number(bits[i]) * 0x1p31f : 0;
    }
  };

  MAMBA3_DEVICE void fetch_only(const Run<C>& run) {
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      shared.keys_used.await_earlier(step);
      start_fetch(run.first.batch, start, run.end - start);
      finish_fetch(run.end - start);
    }
  }

  // For a producer that adds up the angles itself.
  MAMBA3_DEVICE void hand_over_turns(const Run<C>& run) {
    const int batch = run.first.batch, end = run.end;
    const TrackRow angles(sweep.angles, batch, unit.head, min(lane(), p.Na - 1)), dt(sweep.dt, batch, unit.head);
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      const Steps steps(dt, start, end);
      prefetch_to_l2_if(true, dt.address(min(start + 2 * C::T + 2 * lane(), end - 1)));
#pragma unroll 2
      for (int t = lane() % 8; t < C::T; t += 8)
        prefetch_to_l2_if(true, angles.address(min(start + kAhead + t, end - 1)));
      shared.keys_read.await_earlier(step);
      if (nth == 0) start_fetch(batch, start, end - start);
      steps.store_turns(dt, end - start, shared.turns(step, nth));
      shared.keys_fetched.arrive(step);
      if (nth == 0) finish_fetch(end - start);
    }
  }

  // With few pairs the warp splits into parts, which take a batch each.
  template <bool Wide>
  MAMBA3_DEVICE void add_angles(const Run<C>& run) {
    constexpr int kSpan = kBatch * kParts;
    const int batch = run.first.batch, end = run.end, pair = lane() % kPairs, part = lane() / kPairs;
    const TrackRow angles(sweep.angles, batch, unit.head, min(pair, p.Na - 1)), dt(sweep.dt, batch, unit.head);
    RunningAngle angle(*this, unit, run.first, pair);
    Steps next_steps(dt, run.first.start, end);
    uint32_t next_angles[kInFlight][kBatch];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      load_batch<Wide>(next_angles[j], angles, run.first.start + kSpan * j + kBatch * part, end);
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      float* const turns = shared.turns(step, nth);
      next_steps.store_turns(dt, end - start, turns);
      next_steps = {dt, start + C::T, end};
      __syncwarp();  // publishes the turns, which only this warp reads

      WarpPhases<C>& target = shared.phases(step, nth);
#pragma unroll kInFlight
      for (int j = 0; j < kBatches; ++j) {
        const int group = kParts * j + part;
        uint32_t phases[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) phases[i] = next_angles[j % kInFlight][i] << (Wide ? 0 : 16);
        const float4 low = reinterpret_cast<float4*>(turns)[2 * group],
                     high = reinterpret_cast<float4*>(turns)[2 * group + 1];
        const float own[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        load_batch<Wide>(next_angles[j % kInFlight], angles, start + kBatch * group + kSpan * kInFlight, end);
        angle.advance<kParts, kPairs>(phases, own, pair < p.Na);
        const auto two = [&](int i) { return __byte_perm(phases[i], phases[i + 1], 0x7632); };
        target.tokens[group][pair] = {two(0), two(2), two(4), two(6)};
      }
      target.poison[lane()] = angle.poison<kParts, kPairs>();

      shared.keys_read.await_earlier(step);
      if (nth == 0) start_fetch(batch, start, end - start);
      shared.keys_fetched.arrive(step);
      if (nth == 0) finish_fetch(end - start);
    }
    angle.close(*this, unit, chunk_at(p, span.begin + step - 1), lane());
  }

  // Past the sequence's end the last angle repeats. Each lane also asks L2 for one sector of a later batch.
  template <bool Wide>
  MAMBA3_DEVICE void load_batch(uint32_t (&bits)[kBatch], const TrackRow& angles, int start, int end) const {
    prefetch_to_l2_if(true, angles.address(min(start + kAhead + lane() % kBatch, end - 1)));
    // A branch for the last batch would have the warp wait for the loads that are under way.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bits[i] = warpgroups::load_bits(angles.address(min(start + i, end - 1)), Wide);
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
