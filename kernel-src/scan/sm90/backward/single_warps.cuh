// The four warps that serve the fused sweep's warpgroups.
#pragma once

#include "scan/slices.cuh"
#include "scan/sm90/backward/shared.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3::sm90 {

template <class C>
struct SingleWarps : BackwardBlock<C> {
  using Block = BackwardBlock<C>;
  using Block::p, Block::sweep, Block::shared, Block::span;

  const Unit unit = Block::unit();

  MAMBA3_DEVICE void fetch_all_keys() const {
    int fetched = 0;
    const auto fetch = [&](Key key, const Chunk& chunk, uint32_t barrier) {
      shared.keys_read.await_earlier(fetched);
      if (bulk::elect()) fetch_keys(p, key, chunk, unit.group, this->fetched(fetched), barrier);
      ++fetched;
    };
    for_steps([&](const Place& at, const Chunk& chunk) {
      const uint32_t barrier = shared.step_fetched.at(at.step);
      shared.step_done.await_earlier(at.step);
      if (bulk::elect()) bulk::expect(barrier, (1 + at.reverses) * sizeof(Keys<C>));
      fetch(kK, chunk, barrier);
      if (at.reverses) fetch(kQ, chunk, barrier);
    });
  }

  MAMBA3_DEVICE void move_values() const {
    const int steps = for_steps([&](const Place& at, const Chunk& chunk) {
      const int stage = Block::stage(at.step);
      write_gradients(at.step);
      if (bulk::elect()) {
        const uint32_t barrier = shared.step_fetched.at(at.step);
        shared.unwritten[stage] = {chunk.batch, chunk.start, 0, at.reverses ? chunk.bits : 0};
        bulk::expect(barrier, (!at.reverses ? 1 : p.in.z.data ? 3 : 2) * sizeof(ValueTile<C>));
        shared.v[stage].fetch(sweep.v_map, chunk, unit, barrier);
        if (at.reverses) shared.dy[stage].fetch(sweep.dy_map, chunk, unit, barrier);
        if (at.reverses && p.in.z.data) shared.z[stage].fetch(sweep.z_map, chunk, unit, barrier);
        if (Block::Shared::kStages < 4 && at.reverses && chunk.start >= interval_tokens())
          bulk::prefetch_box(sweep.v_map, unit.first_column, chunk.start - interval_tokens(), unit.head, chunk.batch);
      }
      __syncwarp();  // publishes the unwritten chunk
    });
    for (int step = steps; step < steps + Block::Shared::kStages; ++step) write_gradients(step);
  }

  MAMBA3_DEVICE void fetch_tables() const {
    const int64_t plane = (int64_t{this->slice} * kWarps + lane() % kWarps) * plane_size(p);
    for_steps([&](const Place& at, const Chunk& chunk) {
      BackwardStep<C>& step = shared.steps[Block::stage(at.step)];
      const uint32_t barrier = shared.step_fetched.at(at.step);
      const int token = first_token(p, chunk);
      shared.step_done.await_earlier(at.step);
      fetch_weights(step.weights, p.weights + int64_t{unit.head} * p.tokens + token, count(chunk));
      bulk::arrive_after_copies(barrier);
      if (at.opens) describe_stretch(step.stretch, at);
      if (lane() < kWarps) step.planes[lane()] = plane + slice_slot(p, chunk);
      __syncwarp();  // the elected lane hands over what all lanes wrote
      if (!bulk::elect()) return;
      step.chunk = chunk, step.token = int64_t{unit.index} * p.tokens + token;
      const int bytes = count(chunk) * sizeof step.phases[0];
      bulk::expect(barrier, C::kMamba2 ? 0 : bytes + sizeof step.bases);
      if constexpr (C::kMamba2) return;
      bulk::copy(shared_address(step.phases), token_phases(p, unit.head, 0, token), bytes, barrier);
      bulk::copy(shared_address(step.bases), chunk_bases(p, unit.head, at.index), sizeof step.bases, barrier);
      if (Block::Shared::kStages < 4 && at.reverses && token >= interval_tokens())
        bulk::prefetch(token_phases(p, unit.head, 0, token - interval_tokens()), bytes);
    });
    await_copies();
  }

  // A unit adds a chunk's dq and dk once the one before it has: see turns.cuh.
  MAMBA3_DEVICE void take_turns(bool last) const {
    int* const own = sweep.queries.turns + 1 + shared.ticket;
    for (int chunks = 0; chunks < span.end - span.begin; ++chunks) {
      acquire_if(this->turn > 0, own - 1, chunks + 1);
      shared.turn.arrive(chunks);
      shared.added.await(chunks);
      release_if(lane() == 0 && !last, own, chunks + 1);
    }
    release_if(lane() == 0, sweep.taken + shared.slot, 0);  // the last addition follows the last use of the slot
  }

 private:
  struct Place {
    int step, index;
    bool opens, reverses;
    int first, chunks, replays;  // of the stretch
  };

  MAMBA3_DEVICE int interval_tokens() const { return 1 << p.interval_shift; }

  // Calls body(place, chunk) for each step, and returns their number.
  template <class Body>
  MAMBA3_DEVICE int for_steps(Body body) const {
    constexpr int kOpens = Chunk::kOpensInterval | Chunk::kOpensSequence;
    int step = 0;
    for (int end = span.end; end > span.begin;) {
      const int own = max(end - 1 - lane(), span.begin), bits = p.chunks[own].bits;
      const int first = max_lanes(bits & kOpens ? own : 0), chunks = end - first;
      const bool to_end = sweep.queries.ssm && __shfl_sync(kAllLanes, bits, 0) & Chunk::kClosesSequence;
      const int replays = chunks - !to_end;
#pragma unroll 1
      for (int nth = 0; nth < replays + chunks; ++nth, ++step) {
        const int index = nth < replays ? first + nth : end - 1 - (nth - replays);
        body(Place{step, index, nth == 0, nth >= replays, first, chunks, replays}, Chunk{p.chunks[index]});
      }
      end = first;
    }
    return step;
  }

  // Waits for the step that last used this one's stage, and writes out its dv and dz.
  MAMBA3_DEVICE void write_gradients(int step) const {
    const int stage = Block::stage(step);
    shared.step_done.await_earlier(step);
    if (step < Block::Shared::kStages) return;
    const Chunk chunk = shared.unwritten[stage];
    if (count(chunk) > 0) {
      shared.v[stage].write(p, sweep.dv_map, sweep.keys.dvalue, chunk, unit);
      if (p.in.z.data) shared.z[stage].write(p, sweep.dz_map, sweep.queries.dvalue, chunk, unit);
    }
    ValueTile<C>::await_writes();
  }

  // Past the chunk's end the last token repeats.
  static MAMBA3_DEVICE void fetch_weights(Weights<C>& weights, const Weight* source, int tokens) {
    constexpr int kNumbers = C::T * (sizeof(Weight) / sizeof(float) - 1);
#pragma unroll
    for (int pass = 0; pass < kNumbers; pass += 32) {
      const int t = (pass % C::T + lane()) % C::T, field = pass / C::T + lane() / C::T;
      copy_async_4_if(pass + 32 <= kNumbers || pass + lane() < kNumbers, shared_address(&weights) + 4 * (pass + lane()),
                      reinterpret_cast<const float*>(source + min(t, tokens - 1)) + field);
    }
  }

  MAMBA3_DEVICE void describe_stretch(Stretch& stretch, const Place& at) const {
    const Chunk first = p.chunks[at.first];
    if (!bulk::elect()) return;
    stretch = {first, at.chunks, at.replays};
    if (has_checkpoint(first))
      bulk::prefetch(sweep.keys.checkpoints + checkpoint_offset<C>(p, first, unit), C::kPanels * sizeof(Tile));
  }
};

}  // namespace mamba3::sm90
