// The four warps that serve the fused sweep's warpgroups.
#pragma once

#include "device/copy_groups.cuh"
#include "scan/sm90/backward/shared.cuh"
#include "scan/sm90/landing.cuh"
#include "scan/sweeps/state.cuh"

namespace mamba3::sm90 {

// One of the three that fetch.
template <class C>
struct Supplier : BackwardBlock<C> {
  using Block = BackwardBlock<C>;
  using Block::p, Block::sweep, Block::shared, Block::span;
  static constexpr int kStages = Block::Shared::kStages;

  const int supply = this->own_warp;
  const int key = supply == kV ? kK : kQ;
  const Unit unit = unit_in_order(p, this->unit_index);
  const bool has_values = !C::kMamba2 || supply != kZ;
  const int64_t first_sum = int64_t{unit.index} * p.tokens, first_weight = int64_t{unit.head} * p.tokens;
  Landing<C> landing{shared.landed[supply]};
  Progress at;
  bool reversed[2] = {};  // whether each of the last two steps was in reverse

  MAMBA3_DEVICE void run() {
    constexpr int kOpens = Chunk::kOpensInterval | Chunk::kOpensSequence;
    if (lane() < kStages) shared.unwritten[supply][lane()] = {};
    for (int end = span.end; end > span.begin;) {
      const int own = max(end - 1 - lane(), span.begin);
      const Chunk behind = p.chunks[own];
      const auto from_lane = [](int x, int lane) { return __shfl_sync(kAllLanes, x, lane); };
      const int first = max_lanes(behind.bits & kOpens ? own : 0), chunks = end - first;
      const int batch = from_lane(behind.batch, 0), sequence = from_lane(behind.sequence, 0);
      const int last_start = from_lane(behind.start, 0), last_bits = from_lane(behind.bits, 0);
      const int replays = chunks - !(sweep.queries.ssm && last_bits & Chunk::kClosesSequence);
      if (supply == kDy)
        describe(
            {{batch, last_start - (chunks - 1) * C::T, sequence, from_lane(behind.bits, chunks - 1)}, chunks, replays});
#pragma unroll 1
      for (int nth = -replays; nth < chunks; ++nth) {
        const int back = nth < 0 ? chunks - 1 - replays - nth : nth;  // from the last chunk
        fetch({batch, last_start - back * C::T, sequence, back ? C::T : last_bits}, end - 1 - back, nth >= 0);
        ++at.step, at.chunks += nth >= 0;
      }
      end = first;
    }
#pragma unroll 1
    for (int i = 0; i < kStages; ++i, ++at.step) free_stage();
    if (supply == kDy) shared.finished.arrive(0);
    await_copies();
  }

 private:
  MAMBA3_DEVICE ValueTile<C>& values() const { return shared.values[Block::stage(at.step)][supply]; }

  MAMBA3_DEVICE void describe(const Subinterval& subinterval) const {
    shared.step_done.await_earlier(at.step);
    if (!bulk::elect()) return;
    shared.steps[Block::stage(at.step)].subinterval = subinterval;
    if (has_checkpoint(subinterval.first))
      prefetch_range_to_l2(sweep.keys.checkpoints + checkpoint_offset<C>(p, subinterval.first, unit),
                           C::kPanels * sizeof(Tile));
  }

  // Waits for the step that last used this one's stage, and writes out its results.
  MAMBA3_DEVICE void free_stage() const {
    __syncwarp();  // publishes the unwritten chunks
    const Chunk chunk = shared.unwritten[supply][Block::stage(at.step)];
    shared.step_done.await_earlier(at.step);
    if (supply == kDy) {
      const BackwardStep<C>& step = shared.steps[Block::stage(at.step)];
#pragma unroll 1
      for (int t = lane(); t < count(chunk); t += 32)
        step.shares.store(sweep.keys.sums, first_sum + first_token(p, chunk), step.weights, t, count(chunk));
    } else if (count(chunk) > 0) {
      values().write(p, sweep.gradient_maps[supply / 2], (supply == kV ? sweep.keys : sweep.queries).dvalue, chunk,
                     unit);
    }
    ValueTile<C>::await_writes();
  }

  // A replay takes only k, v and the tables.
  MAMBA3_DEVICE void fetch(const Chunk& chunk, int index, bool reverses) {
    const bool wanted = reverses || supply == kV, with_keys = wanted && supply != kDy,
               with_values = wanted && has_values;
    const uint32_t fetched = shared.step_fetched.at(at.step), barrier = landing.barrier(count(chunk), fetched);
    Keys<C>& keys = this->fetched(key, at);
    free_stage();
    if constexpr (C::kMamba2) {
      // The four slots hold the keys of three steps only if at most one of them is in reverse.
      if (with_keys && at.step >= 2 && reversed[0] + reversed[1] + reverses > 1) shared.step_done.await(at.step - 2);
      reversed[0] = reversed[1], reversed[1] = reverses;
    } else if (with_keys) {
      shared.keys_read.await_earlier(at.keys() + kK - key);
    }
    const int table_bytes = supply == kDy ? fetch_weights(chunk, fetched) : 0;
    if (bulk::elect()) {
      shared.unwritten[supply][Block::stage(at.step)] = {chunk.batch, chunk.start, 0,
                                                         reverses && has_values ? chunk.bits : 0};
      if (supply == kDy) shared.steps[Block::stage(at.step)].chunk = chunk;
      bulk::expect(barrier, with_keys * sizeof keys + with_values * sizeof(ValueTile<C>) + table_bytes);
      if (with_keys) fetch_keys(p.key_maps[key], chunk, unit.group, keys, barrier);
      if (with_values) values().fetch(sweep.value_maps[supply], chunk, unit, barrier);
      if (!C::kMamba2 && supply == kDy) fetch_phases(chunk, index, barrier);
      // With fewer than four stages a replay would wait for memory, so the previous interval's v is asked for now.
      if (kStages < 4 && reverses && supply == kV && chunk.start >> p.interval_shift)
        bulk::prefetch_box(sweep.value_maps[kV], unit.first_column, chunk.start - (1 << p.interval_shift), unit.head,
                           chunk.batch);
    }
    landing.finish(count(chunk), fetched, [&] {
      if (with_keys) landing.clear_rows(keys, count(chunk));
      if (with_values) landing.clear_rows(values(), count(chunk));
    });
  }

  // Past the chunk's end the last token repeats. Returns the bytes of the phases, which go with these.
  MAMBA3_DEVICE int fetch_weights(const Chunk& chunk, uint32_t fetched) const {
    constexpr int kNumbers = C::T * (sizeof(Weight) / sizeof(float) - 1);
    BackwardStep<C>& step = shared.steps[Block::stage(at.step)];
    const Weight* source = p.weights + first_weight + first_token(p, chunk);
#pragma unroll
    for (int pass = 0; pass < kNumbers; pass += 32) {
      const int t = (pass % C::T + lane()) % C::T, field = pass / C::T + lane() / C::T;
      copy_async_4_if(pass + 32 <= kNumbers || pass + lane() < kNumbers,
                      shared_address(&step.weights) + 4 * (pass + lane()),
                      reinterpret_cast<const float*>(source + min(t, count(chunk) - 1)) + field);
    }
    bulk::arrive_after_copies(fetched);
    return C::kMamba2 ? 0 : count(chunk) * sizeof step.phases[0] + sizeof step.bases;
  }

  // With one rotated panel, a head's rows of both tables are contiguous.
  MAMBA3_DEVICE void fetch_phases(const Chunk& chunk, int index, uint32_t barrier) const {
    BackwardStep<C>& step = shared.steps[Block::stage(at.step)];
    const uint16_t* phases = p.phases + (first_weight + first_token(p, chunk)) * kPanelPairs;
    bulk::copy(shared_address(step.phases), phases, count(chunk) * sizeof step.phases[0], barrier);
    bulk::copy(shared_address(step.bases), p.bases + (int64_t{unit.head} * p.max_chunks + index) * kPanelPairs,
               sizeof step.bases, barrier);
  }
};

// A unit adds a chunk's dq and dk once the one before it has: see turns.cuh. The same counts are the sweep's
// SweepProgress.
template <class C>
MAMBA3_DEVICE void take_turns(const BackwardBlock<C>& block) {
  auto& shared = block.shared;
  int* const own = block.sweep.queries.turns + 1 + shared.ticket;
#pragma unroll 1
  for (int chunks = 0; chunks < block.span.end - block.span.begin; ++chunks) {
    acquire_if(block.turn > 0, own - 1, chunks + 1);
    shared.turn.arrive(chunks);
    shared.added.await(chunks);
    release_if(lane() == 0, own, chunks + 1);
  }
  release_if(lane() == 0, block.sweep.taken + block.slot, 0);  // the last addition follows the last use of the slot
  shared.finished.await(0);
  release_if(lane() == 0, own, SweepProgress::kFinished);
}

}  // namespace mamba3::sm90
