// How a call is divided among thread blocks: short rules over the shape and the number of multiprocessors.
#pragma once

#include <algorithm>

#include "scan/checkpoints.h"
#include "scan/stages.h"

namespace mamba3 {

constexpr int ceil_div(int64_t a, int64_t b) { return static_cast<int>((a + b - 1) / b); }

constexpr int padded_ranks(int R) { return R <= 2 ? R : R <= 4 ? 4 : 8; }

// With the sizes that follow from the shape alone, and no key block yet.
inline Problem size_problem(const Shape& shape, const Operands& in) {
  Problem p{shape, in};
  p.tokens = p.B * p.S;
  p.wide = p.dtype == Dtype::Float32;
  p.ranks = padded_ranks(p.R);
  p.chunk_tokens = kChunkRows / p.ranks;
  p.panels = block_panels(p.wide, p.ranks, p.N), p.tiles = p.panels << p.wide;
  p.key_blocks = ceil_div(p.N, 2 * kPanelPairs * p.panels);
  p.keys[0] = in.q, p.keys[1] = in.k, p.key_width = p.wide ? 4 * kPanelPairs * p.key_blocks : p.N;
  p.head_units = ceil_div(p.P, kUnitWidth);
  p.units = p.H * p.head_units;
  p.interval_shift = interval_shift(p.R);
  p.intervals = intervals_before(p, p.tokens);
  p.packed = p.cu_seqlens.data || p.seq_idx.data;
  const int64_t padded = p.S + int64_t{std::min(p.sequences, p.S)} * (p.chunk_tokens - 1);
  p.likely_chunks = p.cu_seqlens.data ? static_cast<int>(padded / p.chunk_tokens) : p.B * ceil_div(p.S, p.chunk_tokens);
  p.max_sequences = p.seq_idx.data ? p.tokens : p.sequences;
  p.max_chunks = p.seq_idx.data ? p.tokens : p.likely_chunks;
  return p;
}

// The tensor from this pair on, along `axis`.
inline Values from_pair(Values t, int axis, int pair) {
  if (t.data) t.data = static_cast<char*>(t.data) + pair * t.stride[axis] * (t.dtype == Dtype::Float32 ? 4 : 2);
  return t;
}

inline State from_pair(State state, int pair) {
  state.angle = from_pair(state.angle, 2, pair);
  return state;
}

// Makes `p` that key block of the call.
inline void select_block(Problem& p, const Shape& shape, const Operands& in, int block) {
  constexpr int kColumns = 2 * kPanelPairs;  // of a tile
  p.first_pair = block * p.panels * kPanelPairs, p.pairs = std::min(p.N / 2 - p.first_pair, p.panels * kPanelPairs);
  p.Na = std::clamp(shape.Na - p.first_pair, 0, p.pairs);
  p.rotated_panels = p.mamba2 ? 0 : std::max<int>(!p.wide, ceil_div(p.Na, kPanelPairs));
  p.phase_planes = p.rotated_panels << p.wide;
  p.in.angles = from_pair(in.angles, 3, p.first_pair), p.in.initial = from_pair(in.initial, p.first_pair);
  p.in.D = block ? Values{} : in.D;
  // Where a block's two sides lie apart, each fills a tile.
  const bool apart = p.key_blocks > 1 && !p.wide && !p.mamba2 && !p.interleaved;
  p.tile_columns[0] = apart ? p.first_pair : 2 * kColumns * block;
  p.tile_columns[1] = p.tile_columns[0] + (apart ? p.N / 2 : kColumns);
  p.side_pieces = apart ? kColumns / 8 : p.N / 16;
}

// What a set of sweeps makes of a card.
struct Capacity {
  int slots;                             // the thread blocks that run at once
  int width;                             // those of one segment
  double forward_carry, backward_carry;  // a carry's time for a chunk, over that of the pass's sweeps
};

// A division into more pieces must be estimated at under this share of the time, since it takes more workspace.
constexpr double kClearGain = 0.95;

struct Estimate {
  int length;
  double time;  // in items
};

// The segment length that finishes `items` soonest, when each segment takes `width` blocks, the device runs `slots`
// blocks at once, and a block spends `setup` items' time before its first. Lengths are multiples of `grain`.
inline Estimate best_length(int items, int grain, int64_t width, int slots, double setup) {
  constexpr int kMostWaves = 4;  // more gain little, and each segment costs workspace
  Estimate best{};
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t segments = std::max<int64_t>(1, int64_t{waves} * slots / width);
    const int length = grain * ceil_div(ceil_div(items, grain), segments);
    const double time = ceil_div(ceil_div(items, length) * width, slots) * (length + setup);
    if (waves == 1 || time < kClearGain * best.time) best = {length, time};
  }
  return best;
}

// Either whole sequences a segment, or an even cut that pays for the carry.
inline Cut cut_forward(const Problem& p, const Capacity& capacity) {
  constexpr double kSetup = 1.5, kCarryLaunches = 5;  // in chunks of the output sweep
  const int chunks = p.likely_chunks, row = chunks / p.B, slots = capacity.slots;
  const Estimate even = best_length(chunks, 1, capacity.width, slots, kSetup);
  const Estimate whole = best_length(chunks, row, capacity.width, slots, kSetup);
  if (whole.time > even.time * (1 + capacity.forward_carry) + kCarryLaunches && !p.batch_invariant) {
    return {ceil_div(chunks, even.length), p.packed ? 0 : even.length, Cut::kChunks, even.length >= chunks};
  }
  // A packed row's sequences are shared out by count, since their lengths are on the device.
  constexpr int kMostWaves = 16;
  const int rows =
      p.cu_seqlens.data ? ceil_div(int64_t{p.sequences} * capacity.width, kMostWaves * slots) : whole.length / row;
  return {ceil_div(p.sequences, rows), rows, Cut::kRows, true};
}

// For a carry alone. A multiprocessor that holds kSweepsPerSm sweeps holds one more of its blocks.
inline Cut cut_summary(const Problem& p, int slots) {
  constexpr double kSetup = 3;  // in chunks
  const int row = p.likely_chunks / p.B, carry_slots = slots + slots / kSweepsPerSm;
  const int per_row = ceil_div(row, best_length(row, 1, int64_t{p.B} * p.units, carry_slots, kSetup).length);
  return {p.B * per_row, per_row, Cut::kInRows, false};
}

// Either whole rows a segment, or whole intervals, for which the reverse sweep needs a carry.
inline Cut cut_backward(const Problem& p, const Capacity& capacity) {
  constexpr double kSetup = 1.5, kCarryLaunches = 1;  // in chunks of both gradient sweeps
  const int slots = capacity.slots, row = p.likely_chunks / p.B, interval = (1 << p.interval_shift) / p.chunk_tokens;
  const Estimate even = best_length(p.intervals * interval, interval, p.units, slots, kSetup);
  const Estimate whole = best_length(p.likely_chunks, row, p.units, slots, kSetup);
  if (!p.cu_seqlens.data && whole.time <= even.time * (1 + capacity.backward_carry) + kCarryLaunches) {
    return {ceil_div(p.B, whole.length / row), whole.length / row, Cut::kRows, true};
  }
  const int length = even.length / interval;
  return {ceil_div(p.intervals, length), length, Cut::kIntervals, length >= p.intervals};
}

// A fused sweep has too few segments for its carry's small blocks to fill the card.
inline int backward_parts(const Problem& p, const Cut& cut, int processors) {
  if (cut.whole) return 1;
  const int64_t parts = int64_t{kCarryBlocksPerSm} * processors / ((cut.segments - 1) * int64_t{p.units});
  return static_cast<int>(std::clamp<int64_t>(parts, 1, cut.length));
}

// The segments of a fused sweep that run at once.
inline int wave_segments(const Problem& p, const Cut& cut, int processors) {
  return std::clamp(processors / p.units, 1, cut.segments);
}

// Where sequences are shorter than segments, a carry's work differs from one segment to the next. In parts it spreads
// over the card.
inline int forward_parts(const Problem& p, const Cut& cut) {
  constexpr int kParts = 4;
  return p.cu_seqlens.data && !cut.whole && p.sequences >= 2 * cut.segments ? kParts : 1;
}

// Long slices leave less to sum afterwards. But each unit rounds the running sum to bfloat16 once more, and runs about
// half a chunk behind the one before it, which a short segment feels. A fused sweep holds the slices of dq and of dk at
// once, so its slices are twice as long, unless the keys are so narrow that their sum costs little.
inline Slicing slice_units(const Problem& p, const Cut& cut, bool fused) {
  constexpr int kChunksForEach = 4;
  const int group_units = p.units / p.G;
  const int longest = fused ? std::clamp(p.ranks * p.N / 8, 2, 8) : p.wide && p.ranks > 1 ? 8 : 4;
  const int per_group = ceil_div(group_units, std::min(longest, 1 + p.likely_chunks / cut.segments / kChunksForEach));
  return {ceil_div(group_units, per_group), per_group, fused ? std::min(p.pairs / 8, kSweepWarps) : kSweepWarps};
}

// Parts of the tokens for the norm's kernels, whose blocks are small and bound by memory.
inline int norm_parts(const Problem& p, int slots) {
  constexpr int kBlocksPerSlot = 8, kFewestTokens = 32;
  return std::min(ceil_div(kBlocksPerSlot * slots, p.H), ceil_div(p.tokens, kFewestTokens));
}

// With many ranks a thread reads many parameters before its first token, so one wave of longer blocks is faster.
inline int forward_norm_parts(const Problem& p, int slots) {
  return norm_parts(p, p.ranks < 4 ? slots : ceil_div(slots, 4));
}

}  // namespace mamba3
