// What keeps the forward pass's operands in float16's range: S, X and A, which any inputs may take far outside it.
//
// Each warp scales its own rows by a power of two, which it finds anew for each chunk. The carried state stays in the
// scale of the last product that added to it, and `settle` brings it back. In bfloat16 nothing needs doing.
#pragma once

#include "scan/sweeps/state.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

struct Scale {
  float up, down;  // a power of two, and its inverse

  // Takes the warp's largest magnitude to just under 2^Top, but treats none as under 2^Least.
  template <int Top, int Least>
  static MAMBA3_DEVICE Scale of(float largest) {
    const int exponent = static_cast<int>(max_lanes(__float_as_uint(largest)) >> 23) - 127;
    const int shift = exponent == -127 ? 0 : Top - 1 - min(max(exponent, Least), 110);
    return {__uint_as_float((127 + shift) << 23), __uint_as_float((127 - shift) << 23)};
  }
};

template <class Numbers>
MAMBA3_DEVICE float largest_of(const Numbers& numbers) {
  const float* const x = reinterpret_cast<const float*>(&numbers);
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof numbers / sizeof *x); ++i)
    largest[i % 2] = fmaxf(largest[i % 2], fabsf(x[i]));
  return fmaxf(largest[0], largest[1]);
}

// The scale of each warp's rows of A, which are columns of Y in all warps. In shared memory.
struct ScoreScales {
  Scale of_warp[kWarps];
};

template <class C, bool = C::kHalf>
struct Ranges {
  MAMBA3_DEVICE void round_state(Carried<C>& rS, typename C::Fragment (&rounded)[C::kPanels]) {
    rS.each([&](int m, const Accumulator& panel) { rounded[m] = C::round(panel); });
  }
  MAMBA3_DEVICE void fit_values(const PerValue<C>&, PerRank<C::R>&, PerToken<C>&, float&) {}
  MAMBA3_DEVICE void fit_reading(PerToken<C>&) const {}
  MAMBA3_DEVICE void fit_scores(Accumulator&, ScoreScales&) const {}
  MAMBA3_DEVICE void match_scores(Accumulator&, const ScoreScales&) const {}
  MAMBA3_DEVICE void restore(Accumulator&, const ScoreScales&) const {}
  MAMBA3_DEVICE void settle(Carried<C>&) {}
};

// A chunk calls these in their order.
template <class C>
class Ranges<C, true> {
 public:
  MAMBA3_DEVICE void round_state(Carried<C>& rS, typename C::Fragment (&rounded)[C::kPanels]) {
    const Scale state = Scale::of<kTop, -100>(largest_of(rS.panel));
    read_unit_ = unit_ * state.down / C::kKeyScale;
    rS.each([&](int m, Accumulator panel) { scale(panel, state.up), rounded[m] = C::round(panel); });
  }

  // Scales the factors of X = v mimo_v and of X out, and the state's decay to match the second.
  MAMBA3_DEVICE void fit_values(const PerValue<C>& v, PerRank<C::R>& mimo_v, PerToken<C>& out, float& decay) {
    values_ = Scale::of<kTop, kLeast>(largest_of(v) * largest_of(mimo_v));
    const Scale weights = Scale::of<0, kLeast>(largest_of(out));
#pragma unroll
    for (int i = 0; i < 2 * C::R; ++i) mimo_v.x[i % 2][i / 2] *= values_.up;
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) out.x[i / 2][i % 2] *= weights.up;
    decay *= unit_ * values_.up * weights.up * C::kKeyScale;
    unit_ = values_.down * weights.down / C::kKeyScale;
  }

  // With these weights, the carried state's share of Y comes in the scale of X.
  MAMBA3_DEVICE void fit_reading(PerToken<C>& in) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) in.x[i / 2][i % 2] *= read_unit_ * values_.up;
  }

  // A barrier follows this.
  MAMBA3_DEVICE void fit_scores(Accumulator& rA, ScoreScales& scales) const {
    constexpr float kOfKeys = C::kKeyScale * C::kKeyScale;
    const Scale scores = Scale::of<kTop, kLeast>(largest_of(rA));
    scale(rA, scores.up);
    if (lane() == 0) scales.of_warp[warp()] = {scores.up * kOfKeys, scores.down / kOfKeys};
  }

  // Into the scale of X^T A^T, and back from it.
  MAMBA3_DEVICE void match_scores(Accumulator& rY, const ScoreScales& scales) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) rY.x[i] *= scales.of_warp[i / 8].up;
  }

  MAMBA3_DEVICE void restore(Accumulator& rY, const ScoreScales& scales) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) rY.x[i] *= scales.of_warp[i / 8].down * values_.down;
  }

  MAMBA3_DEVICE void settle(Carried<C>& rS) { rS.scale(unit_), unit_ = 1; }

 private:
  static constexpr int kTop = 15;
  static constexpr int kLeast = -24;  // so that a state times two scales stays inside float32

  float unit_ = 1;   // the state is this times what the registers hold
  float read_unit_;  // and S Q^T is this times the product
  Scale values_;
};

}  // namespace mamba3
