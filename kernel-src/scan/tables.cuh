// One warp's work on one chunk of one head: each token's weights and phases, and the chunk's own angle.
#pragma once

#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/angle_quads.cuh"
#include "scan/chunks.cuh"
#include "scan/rotary.cuh"

namespace mamba3 {

constexpr uint32_t kHalfStep = 0x8000;  // rounds a phase to 16 bits

// A step of this level decays to exactly zero. Limiting steps to it keeps differences of levels accurate.
constexpr float kLowestStep = -128;

// What token t of a chunk has of its own. `step` is that of the level.
struct TokenWeights {
  float dt, step, self, later;

  // No branch lies between the reads: Mamba-2 reads dt in place of trap.
  MAMBA3_DEVICE TokenWeights(const Problem& p, const Chunk& chunk, int head, int t) {
    const bool followed = t + 1 < count(chunk) || !leaves_sequence<false>(chunk);
    const auto at = [&](const Values& tensor, int ahead) { return read(tensor, chunk.batch, head, chunk.start + t + ahead); };
    const Values& trap = p.mamba2 ? p.in.dt : p.in.trap;
    dt = at(p.in.dt, 0), step = kLog2e * at(p.in.adt, 0);
    const float now = sigmoid(at(trap, 0)), owed = sigmoid(-at(trap, followed)) * at(p.in.dt, followed);
    step = step < kLowestStep ? kLowestStep : step;  // not fmaxf, which would drop a NaN
    self = p.mamba2 ? dt : now * dt;
    later = self + (followed && !p.mamba2 ? owed : 0);
  }
};

MAMBA3_DEVICE uint32_t initial_phase(const Problem& p, int row, int head, int pair) {
  if (pair >= p.Na || !p.in.initial.angle.data || row == kNoRow) return 0;
  const double turns = read(p.in.initial.angle, row, head, pair) * 0.15915494309189535;
  return to_phase(static_cast<float>(turns - rint(turns)));
}

// One chunk's phases and its own angle.
template <Dtype D, bool Wide>
class ChunkPhases {
 public:
  // Starts to load the first batch of angles.
  MAMBA3_DEVICE ChunkPhases(const Problem& p, const Chunk& chunk, int head) : p_(p), chunk_(chunk), head_(head), place_(p.Na) {
    if (p.Na > 0) load(0);
  }

  // Lane l has dt of tokens l and l + 32. Returns NaN in some lane if an angle is not finite, which an integer phase
  // cannot express, and else 0.
  MAMBA3_DEVICE float write(int index, const float (&dt)[2]) {
    uint32_t* const bases = chunk_bases(p_, head_, index);
    if (p_.rotated_panels > 0 && 4 * place_.width < kPanelPairs) clear(bases);
    if (p_.Na == 0) return 0;

    constexpr uint32_t kStart = Wide ? 0 : kHalfStep;
    Quad<uint32_t> phase{{kStart, kStart, kStart, kStart}};
    float poison = 0;
    for (int base = 0; base < count(chunk_); base += place_.batch) {
      Quad<uint32_t> steps[kLaneTokens];
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        const int t = base + place_.token + i;
        const float early = __shfl_sync(kAllLanes, dt[0], t % 32), late = __shfl_sync(kAllLanes, dt[1], t % 32);
        const float half = t < 32 ? 0.5f * early : t < 64 ? 0.5f * late : 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float raw = raw_[i].x[j].get(), turns = (Wide ? tanhf(raw) : precise_tanh(raw)) * (place_.pair + j < p_.Na ? half : 0);
          poison += 0 * turns;
          steps[i].x[j] = to_phase(turns);
        }
      }
      place_.accumulate<false>(steps, phase);
      store(steps, base + place_.token);
      if (base + place_.batch < count(chunk_)) load(base + place_.batch);
    }
    phase.add({{-kStart, -kStart, -kStart, -kStart}});
    if (place_.token == 0) *reinterpret_cast<Quad<uint32_t>*>(bases + place_.pair) = phase;

    const int row = enters_sequence<false>(chunk_) ? entering_row<false>(p_, chunk_) : kNoRow;
    for (int pair = lane(); pair < p_.Na && row != kNoRow; pair += 32) poison += 0 * read_or(0, p_.in.initial.angle, row, head_, pair);
    return poison;
  }

 private:
  // Past the chunk's end the last token repeats.
  MAMBA3_DEVICE void load(int base) {
    const Values& angles = p_.in.angles;
    const int pair = opaque(place_.read_pair(p_.Na));
    const auto* const first = static_cast<const Element<D>*>(angles.data) + offset(angles, chunk_.batch, chunk_.start, head_, pair);
    const auto token = [&](int i) { return min(base + place_.token + i, count(chunk_) - 1); };
    if (moves_by_quads(angles, p_.Na)) {
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i)
        raw_[i] = *reinterpret_cast<const Quad<Element<D>>*>(first + static_cast<int>(angles.stride[1]) * int64_t{token(i)});
    } else {
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) raw_[i] = gather_quad(first + angles.stride[1] * token(i), angles.stride[3], p_.Na - pair);
    }
  }

  // For the pairs that no lane takes.
  MAMBA3_DEVICE void clear(uint32_t* bases) const {
    for (int plane = 0; plane < p_.phase_planes; ++plane) {
      uint4* const rows = reinterpret_cast<uint4*>(token_phases(p_, head_, plane, first_token(p_, chunk_)));
      for (int i = lane(); i < count(chunk_) * kPanelPairs / 8; i += 32) rows[i] = {};
    }
    bases[lane()] = 0;
    __syncwarp();  // orders the zeros before the phases
  }

  // float32 has one panel, and a second plane for the lower halves.
  MAMBA3_DEVICE void store(const Quad<uint32_t> (&phases)[kLaneTokens], int first) const {
    uint16_t* const target = token_phases(p_, head_, place_.pair / kPanelPairs, first_token(p_, chunk_) + first) + place_.pair % kPanelPairs;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const auto put = [&](int64_t row, uint32_t halves) {
        const uint32_t* const x = phases[i].x;
        store_if(first + i < count(chunk_), reinterpret_cast<uint2*>(target + row * kPanelPairs), {__byte_perm(x[0], x[1], halves), __byte_perm(x[2], x[3], halves)});
      };
      put(i, 0x7632);
      if constexpr (Wide) put(int64_t{p_.tokens} + i, 0x5410);
    }
  }

  const Problem& p_;
  const Chunk& chunk_;
  const int head_;
  const QuadPlace place_;
  Quad<Element<D>> raw_[kLaneTokens] = {};
};

// 2^level. A state that decays slowly meets this factor in many chunks, so float32 needs it rounded well.
template <bool Wide>
MAMBA3_DEVICE float decay_of(float level) {
  return Wide && level > -1 ? 1 + expm1f(level / kLog2e) : fast_exp2(level);
}

template <Dtype D, bool Wide>
MAMBA3_DEVICE void write_tables(const Problem& p, const Chunk& chunk, int index, int head) {
  const int last = count(chunk) - 1;
  ChunkPhases<D, Wide> phases(p, chunk, head);

  // Lane l takes tokens l and l + 32.
  float dt[2] = {}, level[2] = {}, self[2] = {}, later[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = lane() + 32 * i;
    if (t > last) continue;
    const TokenWeights token(p, chunk, head, t);
    dt[i] = token.dt, level[i] = token.step, self[i] = token.self, later[i] = token.later;
  }

  const float poison = sum_lanes(phases.write(index, dt));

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
