// One warp's work on one chunk of one head: each token's weights and phases, and the chunk's own angle.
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
struct TokenWeights {
  float dt, step, self, later;

  MAMBA3_DEVICE TokenWeights(const Problem& p, const Chunk& chunk, int head, int t) {
    const int at = chunk.start + t;
    self = later = dt = read(p.in.dt, chunk.batch, head, at);
    step = kLog2e * read(p.in.adt, chunk.batch, head, at);
    step = step < kLowestStep ? kLowestStep : step;  // not fmaxf, which would drop a NaN
    if (p.mamba2) return;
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

// kTokenBatch tokens of one angle. Past the chunk's end, or past Na, a value that exists is repeated.
template <Dtype D>
struct AngleBatch {
  Element<D> raw[kTokenBatch] = {};

  MAMBA3_DEVICE AngleBatch(const Problem& p, const Chunk& chunk, int head, int panel, int base) {
    if (p.Na == 0) return;
    const Values& angles = p.in.angles;
    const int pair = min(kPanelPairs * panel + lane(), p.Na - 1);
    load_tokens(
        raw, static_cast<const Element<D>*>(angles.data) + offset(angles, chunk.batch, chunk.start + base, head, pair),
        angles.stride[1], count(chunk) - base);
  }
};

// 2^level. A state that decays slowly meets this factor in many chunks, so float32 needs it rounded well.
template <bool Wide>
MAMBA3_DEVICE float decay_of(float level) {
  return Wide && level > -1 ? 1 + expm1f(level / kLog2e) : fast_exp2(level);
}

template <Dtype D, bool Wide>
MAMBA3_DEVICE void write_tables(const Problem& p, const Chunk& chunk, int index, int head) {
  const int last = count(chunk) - 1;
  AngleBatch<D> angles(p, chunk, head, 0, 0);

  // Lane l takes tokens l and l + 32.
  float dt[2] = {}, level[2] = {}, self[2] = {}, later[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = lane() + 32 * i;
    if (t > last) continue;
    const TokenWeights token(p, chunk, head, t);
    dt[i] = token.dt, level[i] = token.step, self[i] = token.self, later[i] = token.later;
  }

  float poison = 0;  // NaN once an angle is not finite, which an integer phase cannot express
  for (int panel = 0; panel < p.rotated_panels; ++panel) {
    const int pair = kPanelPairs * panel + lane();
    const float half = pair < p.Na ? 0.5f : 0.0f;
    const int row = enters_sequence<false>(chunk) ? entering_row<false>(p, chunk) : kNoRow;
    if (pair < p.Na && row != kNoRow) poison += 0 * read_or(0, p.in.initial.angle, row, head, pair);
    constexpr uint32_t kStart = Wide ? 0 : kHalfStep;
    uint32_t phase = kStart;
    for (int base = 0; base <= last; base += kTokenBatch) {
      if (panel > 0 || base > 0) angles = AngleBatch<D>(p, chunk, head, panel, base);
      uint16_t* target = token_phases(p, head, panel, first_token(p, chunk) + base) + lane();
      const float own_dt = base < 32 ? dt[0] : dt[1];
#pragma unroll
      for (int i = 0; i < kTokenBatch; ++i) {
        const float raw = angles.raw[i].get();
        const float step = (Wide ? tanhf(raw) : precise_tanh(raw)) * half * __shfl_sync(kAllLanes, own_dt, base + i);
        poison += 0 * step;
        phase += to_phase(step);
        if (i <= last - base) target[i * kPanelPairs] = static_cast<uint16_t>(phase >> 16);
        if (Wide && i <= last - base) target[(int64_t{p.tokens} + i) * kPanelPairs] = static_cast<uint16_t>(phase);
      }
    }
    chunk_bases(p, head, index)[pair] = phase - kStart;
  }
  poison = sum_lanes(poison);

  // The sums through each token, and through the last.
  const auto add_up = [&](float (&x)[2]) {
    x[0] = scan_lanes(x[0], Plus{});
    if (last >= 32) x[1] = scan_lanes(x[1], Plus{}) + __shfl_sync(kAllLanes, x[0], 31);
    return __shfl_sync(kAllLanes, last < 32 ? x[0] : x[1], last);
  };
  float fine[2] = {};
#pragma unroll
  for (int i = 0; i < 2 && Wide; ++i) {
    const float coarse = rintf(level[i] * 0x1p10f) * 0x1p-10f;  // 64 steps down to kLowestStep then fit in 24 bits
    fine[i] = level[i] - coarse, level[i] = coarse;
  }
  const float last_level = add_up(level), last_fine = Wide ? add_up(fine) : 0;
  Weight* weights = p.weights + int64_t{head} * p.tokens + first_token(p, chunk);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = lane() + 32 * i;
    if (t > last) continue;
    const float weight = later[i] + poison, to_end = fast_exp2((last_level - level[i]) + (last_fine - fine[i]));
    weights[t] = {level[i], weight, self[i] + poison, decay_of<Wide>(level[i] + fine[i]), weight * to_end, fine[i]};
  }
}

}  // namespace mamba3
