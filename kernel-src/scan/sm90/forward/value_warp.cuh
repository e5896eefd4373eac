// The warp that serves one consumer: it finds each chunk's weights, fetches v and z, and writes y.
#pragma once

#include "scan/sm90/forward/runs.cuh"
#include "scan/sm90/landing.cuh"
#include "scan/tables.cuh"

namespace mamba3::sm90 {

template <class C, bool Outputs>
struct ValueWarp : ForwardBlock<C, Outputs> {
  using Block = ForwardBlock<C, Outputs>;
  using Block::p, Block::sweep, Block::shared, Block::span;

  const int nth;
  const Unit unit = Block::unit(nth);
  typename Block::Shared::OfUnit& own = shared.units[nth];
  Landing<C> landing{own.v_landed};
  int step = 0;
  Chunk unwritten;  // the last step's
  float span_decay = 1;

  MAMBA3_DEVICE void run() {
    while (step < this->steps()) serve(Run<C>(p, span.begin + step, span));
    if constexpr (kUnaligned<C>) await_copies();  // no copy may outlive its thread
    if constexpr (Outputs) {
      write_y();
    } else if (lane() == 0) {
      const bool fresh = enters_sequence<false>(chunk_at(p, span.begin));
      sweep.carry.links[this->slot(this->segment, unit)] = {fresh ? Link::kFresh : Link::kContinued, span_decay};
    }
  }

 private:
  struct Scalars {
    TrackRow adt, dt, trap;
  };

  // A lane's tokens of one chunk.
  struct Loaded {
    struct {
      uint32_t adt, dt, trap, next_dt, next_trap;
    } pass[kPasses<C>];
  };

  MAMBA3_DEVICE void serve(const Run<C>& run) {
    const int batch = run.first.batch, head = unit.head, end = run.end;
    const Scalars scalars{{sweep.adt, batch, head}, {sweep.dt, batch, head}, {sweep.trap, batch, head}};
    const int begin = enters_sequence<false>(run.first) ? run.first.start : -1;
    Loaded loaded;  // a carry's steps are too short to wait for these, so it loads them a step ahead
    if constexpr (!Outputs) loaded = load(scalars, run.first.start, end);
#pragma unroll 1
    for (int start = run.first.start, last = step + run.chunks; step < last; ++step, start += C::T) {
      const Chunk chunk = describe_chunk(p, batch, 0, begin, end, start);
      ForwardStep<C>& record = shared.record(step, nth);
      const Loaded here = Outputs ? load(scalars, start, end) : loaded;
      weigh(scalars, here, end - start, record.weights, [&] {
        if constexpr (!Outputs) loaded = load(scalars, start + C::T, end);
      });
      if (lane() == 0) record.bits = chunk.bits;
      __syncwarp();  // the elected lane hands over what all lanes wrote
      own.v_read.await_earlier(step);
      fetch_v(chunk);
      if constexpr (Outputs) {
        if (step > 0) write_y();
        fetch_z(chunk);
        unwritten = chunk;
      }
    }
  }

  MAMBA3_DEVICE void fetch_v(const Chunk& chunk) {
    auto& v = shared.v[nth][step % unsigned{Block::Shared::kValueStages}];
    if constexpr (kUnaligned<C>) {
      v.fetch(p, p.in.v, chunk, unit, shared.record(step, nth).v_skipped, own.v_fetched.at(step));
    } else {
      if (bulk::elect()) {
        const uint32_t barrier = landing.barrier(count(chunk), own.v_fetched.at(step));
        bulk::expect(barrier, sizeof v);
        v.fetch(sweep.v_map, chunk, unit, barrier);
        if (Outputs) prefetch_next(sweep.v_map, chunk);
        if (Outputs && !C::kMamba2) prefetch_next(sweep.z_map, chunk);
      }
      landing.finish(count(chunk), own.v_fetched.at(step), [&] { landing.clear_rows(v, count(chunk)); });
    }
  }

  MAMBA3_DEVICE void prefetch_next(const TensorMap& map, const Chunk& chunk) const {
    bulk::prefetch_box(map, unit.first_column, chunk.start + C::T, unit.head, chunk.batch);
  }

  // For Mamba-2 this only frees the tile for y.
  MAMBA3_DEVICE void fetch_z(const Chunk& chunk) const {
    const uint32_t barrier = own.z_fetched.at(step);
    if constexpr (C::kMamba2) {
      own.z_fetched.arrive(step);
    } else if constexpr (kUnaligned<C>) {
      shared.z[nth].fetch(p, p.in.z, chunk, unit, shared.record(step, nth).z_skipped, barrier);
    } else if (bulk::elect()) {
      bulk::expect(barrier, sizeof shared.z[nth]);
      shared.z[nth].fetch(sweep.z_map, chunk, unit, barrier);
    }
  }

  MAMBA3_DEVICE void write_y() const {
    own.y_staged.await_earlier(step);
    shared.y(nth).write(p, sweep.y_map, sweep.y, unwritten, unit);
    ValueTile<C>::await_writes();
  }

  MAMBA3_DEVICE Loaded load(const Scalars& scalars, int start, int end) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kPasses<C>; ++i) {
      const int position = start + lane() + 32 * i, at = min(position, end - 1), next = min(position + 1, end - 1);
      auto& own = loaded.pass[i];
      own.adt = scalars.adt.load(at), own.dt = scalars.dt.load(at);
      if constexpr (C::kMamba2) continue;
      own.trap = scalars.trap.load(at), own.next_dt = scalars.dt.load(next), own.next_trap = scalars.trap.load(next);
    }
    const int ahead = min(start + 2 * C::T + 2 * lane(), end - 1);
    prefetch_to_l2_if(true, scalars.adt.address(ahead)), prefetch_to_l2_if(true, scalars.dt.address(ahead));
    if constexpr (!C::kMamba2) prefetch_to_l2_if(true, scalars.trap.address(ahead));
    return loaded;
  }

  // As TokenWeights and TableWriter. Past the sequence's end, after `tokens`, a token has no weight and does not
  // decay. `reload` is called once `loaded` has been read.
  template <class Reload>
  MAMBA3_DEVICE void weigh(const Scalars& scalars, const Loaded& loaded, int tokens, Weights<C>& weights,
                           Reload reload) {
    constexpr int kPasses = sm90::kPasses<C>, kLanes = C::T / kPasses;
    float level[kPasses], self[kPasses], later[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const auto& own = loaded.pass[i];
      const int remaining = tokens - (lane() + 32 * i);
      const float fall = kLog2e * scalars.adt.number(remaining > 0 ? own.adt : 0);
      level[i] = fall < kLowestStep ? kLowestStep : fall;  // not fmaxf, which would drop a NaN
      later[i] = self[i] = scalars.dt.number(remaining > 0 ? own.dt : 0);
      if constexpr (C::kMamba2) continue;
      self[i] *= sigmoid(scalars.trap.number(own.trap));
      const float next_dt = scalars.dt.number(remaining > 1 ? own.next_dt : 0);
      later[i] = self[i] + sigmoid(-scalars.trap.number(own.next_trap)) * next_dt;
    }
    reload();

    float total = 0;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
#pragma unroll
      for (int apart = 1; apart < kLanes; apart *= 2) {
        const float below = __shfl_up_sync(kAllLanes, level[i], apart);
        if (lane() >= apart) level[i] += below;
      }
      if (i > 0) level[i] += total;
      total = __shfl_sync(kAllLanes, level[i], kLanes - 1);
    }
    span_decay *= fast_exp2(total);
#pragma unroll
    for (int i = 0; i < kPasses && lane() < kLanes; ++i) {
      const int t = lane() + 32 * i;
      weights.in[t] = fast_exp2(level[i]), weights.out[t] = later[i] * fast_exp2(total - level[i]);
      if constexpr (Outputs) weights.level[t] = level[i], weights.later[t] = later[i], weights.self[t] = self[i];
    }
  }
};

}  // namespace mamba3::sm90
