// One warp's work on a few chunks of one head: each token's weights and phases, and each chunk's own angle.
#pragma once

#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/rotary.cuh"

namespace mamba3 {

constexpr uint32_t kHalfStep = 0x8000;  // rounds a phase to 16 bits
constexpr int kTokenBatch = 16;         // tokens whose angles are in flight at once

// A step of this level decays to exactly zero. Limiting steps to it keeps differences of levels accurate.
constexpr float kLowestStep = -128;

// What token t of a chunk has of its own. `step` is that of the level.
template <bool Mamba2>
struct TokenWeights {
  float dt, step, self, later;

  MAMBA3_DEVICE TokenWeights(const Problem& p, const Chunk& chunk, int head, int t) {
    const int at = chunk.start + t;
    self = later = dt = read(p.in.dt, chunk.batch, head, at);
    step = kLog2e * read(p.in.adt, chunk.batch, head, at);
    step = step < kLowestStep ? kLowestStep : step;  // not fmaxf, which would drop a NaN
    if constexpr (Mamba2) return;
    const bool followed = t + 1 < count(chunk) || !leaves_sequence<false>(chunk);
    const float owed =
        sigmoid(-read(p.in.trap, chunk.batch, head, at + followed)) * read(p.in.dt, chunk.batch, head, at + followed);
    self = sigmoid(read(p.in.trap, chunk.batch, head, at)) * dt;
    later = self + (followed ? owed : 0);
  }
};

MAMBA3_DEVICE uint32_t initial_phase(const Problem& p, int row, int head, int pair) {
  if (pair >= p.Na || !p.in.initial.angle.data || row == kNoRow) return 0;
  const double turns = read(p.in.initial.angle, row, head, pair) * 0.15915494309189535;
  return to_phase(static_cast<float>(turns - rint(turns)));
}

// 2^level. A state that decays slowly meets this factor in many chunks, so float32 needs it rounded well.
template <bool Wide>
MAMBA3_DEVICE float decay_of(float level) {
  return Wide && level > -1 ? 1 + expm1f(level / kLog2e) : fast_exp2(level);
}

// A warp has kChunkRows places for tokens, and so for up to `ranks` chunks. Lane l takes places l and l + 32.
template <Dtype D, bool Wide>
class TableWriter {
 public:
  // `find(index, once)` returns a chunk; `once` is true in one lane for each. `turns` is the warp's own, in shared
  // memory.
  template <class Find>
  MAMBA3_DEVICE TableWriter(const Problem& p, int head, Span span, float* turns, Find find)
      : p_(p), head_(head), span_(span), turns_(turns) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = span.begin + (lane() + 32 * i) * p.ranks / kChunkRows;
      places_[i].chunk = find(min(index, span.end - 1), index < span.end && token(i) == 0);
      places_[i].exists = index < span.end && token(i) < count(places_[i].chunk);
    }
    p.mamba2 ? load_weights<true>(turns) : load_weights<false>(turns);
    __syncwarp();  // publishes the turns
  }

  MAMBA3_DEVICE void write() {
    for (int index = span_.begin; index < span_.end && p_.rotated_panels > 0; ++index) write_phases(index);
    write_weights();
    __syncwarp();  // frees the turns
  }

 private:
  struct Place {
    Chunk chunk;
    bool exists;
    float level, self, later;
  };

  MAMBA3_DEVICE int token(int i) const { return (lane() + 32 * i) & (p_.chunk_tokens - 1); }

  // A place without a token repeats one, so that no branch lies between the loads.
  template <bool Mamba2>
  MAMBA3_DEVICE void load_weights(float* turns) {
    const auto load = [&](int i) {
      const Chunk& chunk = places_[i].chunk;
      return TokenWeights<Mamba2>(p_, chunk, head_, min(token(i), count(chunk) - 1));
    };
    const TokenWeights<Mamba2> loaded[] = {load(0), load(1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Place& own = places_[i];
      own.level = own.exists ? loaded[i].step : 0, own.self = loaded[i].self, own.later = loaded[i].later;
      turns[lane() + 32 * i] = own.exists ? loaded[i].dt * 0x1p31f : 0;
    }
  }

  MAMBA3_DEVICE const Element<D>* angles(const Chunk& chunk, int t, int pair) const {
    return static_cast<const Element<D>*>(p_.in.angles.data) +
           offset(p_.in.angles, chunk.batch, chunk.start + t, head_, pair);
  }

  // A lane takes a pair.
  MAMBA3_DEVICE void write_phases(int index) {
    const int place = (index - span_.begin) * p_.chunk_tokens;
    const Chunk held = place < 32 ? places_[0].chunk : places_[1].chunk;
    const auto shared = [&](int x) { return __shfl_sync(kAllLanes, x, place % 32); };
    const Chunk chunk{shared(held.batch), shared(held.start), shared(held.sequence), shared(held.bits)};
    const int row = enters_sequence<false>(chunk) ? entering_row<false>(p_, chunk) : kNoRow;

    float poison = 0;  // NaN once an angle is not finite, which an integer phase cannot express
    for (int panel = 0; panel < p_.rotated_panels; ++panel) {
      const int pair = kPanelPairs * panel + lane();
      if (pair < p_.Na && row != kNoRow) poison += 0 * read_or(0, p_.in.initial.angle, row, head_, pair);
      constexpr uint32_t kStart = Wide ? 0 : kHalfStep;
      uint32_t phase = kStart;
      for (int base = 0; base < count(chunk); base += kTokenBatch) {
        // Past the chunk's end, or past Na, an angle that exists is repeated.
        const int remaining = count(chunk) - base;
        Element<D> raw[kTokenBatch] = {};
        if (p_.Na > 0) load_tokens(raw, angles(chunk, base, min(pair, p_.Na - 1)), p_.in.angles.stride[1], remaining);
        uint16_t* const target = token_phases(p_, head_, panel, first_token(p_, chunk) + base) + lane();
        add_batch(raw, pair < p_.Na ? 1 : 0, turns_ + place + base, remaining, target, phase, poison);
      }
      chunk_bases(p_, head_, index)[pair] = phase - kStart;
    }
    if (!MAMBA3_SELDOM(max_lanes(poison != 0))) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (lane() + 32 * i - token(i) == place) places_[i].self = places_[i].later = NAN;
    }
  }

  MAMBA3_DEVICE void add_batch(const Element<D> (&raw)[kTokenBatch], float live, const float* turns, int remaining,
                               uint16_t* target, uint32_t& phase, float& poison) const {
    const auto add = [&](int i) {
      const float step = (Wide ? live * tanhf(raw[i].get()) : precise_tanh(raw[i].get(), live)) * turns[i];
      poison = fmaf(0, step, poison);
      phase += wrap_phase(step);
      target[i * kPanelPairs] = static_cast<uint16_t>(phase >> 16);
      if (Wide) target[(int64_t{p_.tokens} + i) * kPanelPairs] = static_cast<uint16_t>(phase);
    };
    turns = static_cast<const float*>(__builtin_assume_aligned(turns, 16));
    if (remaining >= kTokenBatch) {
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i) add(i);
    } else {
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i) {
        if (i < remaining) add(i);
      }
    }
  }

  // Replaces each term by its chunk's sum through it, and returns the sums through the chunks' last tokens.
  MAMBA3_DEVICE float2 add_up(float (&x)[2]) const {
#pragma unroll
    for (int i = 0; i < 10; ++i) {
      const int apart = 1 << i / 2;
      const float below = __shfl_up_sync(kAllLanes, x[i % 2], apart);
      if (token(0) >= apart) x[i % 2] += below;
    }
    const auto at_last = [&](float sums, int i) {
      return __shfl_sync(kAllLanes, sums, (lane() - token(0) + count(places_[i].chunk) - 1) & 31);
    };
    if (p_.ranks > 1) return {at_last(x[0], 0), at_last(x[1], 1)};
    x[1] += __shfl_sync(kAllLanes, x[0], 31);
    const float last = at_last(count(places_[0].chunk) <= 32 ? x[0] : x[1], 0);
    return {last, last};
  }

  MAMBA3_DEVICE void write_weights() const {
    float level[] = {places_[0].level, places_[1].level}, fine[2] = {};
#pragma unroll
    for (int i = 0; i < 2 && Wide; ++i) {
      const float coarse = rintf(level[i] * 0x1p10f) * 0x1p-10f;  // 64 steps down to kLowestStep then fit in 24 bits
      fine[i] = level[i] - coarse, level[i] = coarse;
    }
    const float2 last_level = add_up(level), last_fine = Wide ? add_up(fine) : float2{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Place& own = places_[i];
      if (!own.exists) continue;
      const float to_end =
          fast_exp2(((i ? last_level.y : last_level.x) - level[i]) + ((i ? last_fine.y : last_fine.x) - fine[i]));
      p_.weights[int64_t{head_} * p_.tokens + first_token(p_, own.chunk) + token(i)] = {
          level[i], own.later, own.self, decay_of<Wide>(level[i] + fine[i]), own.later * to_end, fine[i]};
    }
  }

  const Problem& p_;
  const int head_;
  const Span span_;
  const float* const turns_;  // each place's step of an angle whose tanh is 1: half of dt, in 2^-32 turns
  Place places_[2];
};

}  // namespace mamba3
