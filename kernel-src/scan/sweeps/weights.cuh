// A chunk's weights in shared memory, and the causal mask that they make.
#pragma once

#include "scan/sweeps/fetch.cuh"
#include "scan/sweeps/values.cuh"

namespace mamba3 {

// A number for each of a thread's tokens.
template <class C>
struct PerToken {
  float x[C::kTokenGroups][2];
};

template <class C>
MAMBA3_DEVICE PerToken<C> own_tokens(const float* tokens) {
  PerToken<C> result;
#pragma unroll
  for (int k = 0; k < C::kTokenGroups; ++k) {
    const float2 two = *reinterpret_cast<const float2*>(tokens + 8 * k + 2 * lane_column());
    result.x[k][0] = two.x, result.x[k][1] = two.y;
  }
  return result;
}

template <class C>
MAMBA3_DEVICE Accumulator scaled(Accumulator matrix, const PerToken<C>& factor) {
  for_elements<C>(matrix, [&](int, int k, int, int e, float& x) { x *= factor.x[k][e]; });
  return matrix;
}

template <class C>
MAMBA3_DEVICE Accumulator scaled(const Accumulator& matrix, const float* tokens) {
  return scaled(matrix, own_tokens<C>(tokens));
}

template <class C>
MAMBA3_DEVICE PerValue<C> scaled(PerValue<C> values, const PerToken<C>& factor) {
#pragma unroll
  for (int i = 0; i < 4 * C::kTokenGroups; ++i) values.x[i / 4][i / 2 % 2][i % 2] *= factor.x[i / 4][i % 2];
  return values;
}

// The fields of Weight, in its order. Past a chunk's end the last token repeats; its values are zero there, so it adds
// nothing.
template <class C>
struct alignas(16) Weights {
  float level[C::T], later[C::T], self[C::T], in[C::T], out[C::T], fine_level[C::kWide ? C::T : 4];

  MAMBA3_DEVICE void fetch(const Source& source) {
    constexpr int kFields = sizeof(Weight) / sizeof(float) - !C::kWide;
    const Weight* own = source.weights + min(static_cast<int>(threadIdx.x % C::T), count(source.chunk) - 1);
#pragma unroll
    for (int pass = 0; pass < kFields; pass += kThreads / C::T) {
      const int field = pass + threadIdx.x / C::T;
      copy_async_4_if(field < kFields, shared_address(this) + 4 * (pass * C::T + threadIdx.x),
                      reinterpret_cast<const float*>(own) + field);
    }
  }

  MAMBA3_DEVICE float decay() const { return in[C::T - 1]; }

  // From token t to the chunk's end.
  MAMBA3_DEVICE float decay_after(int t) const {
    const float span = level[C::T - 1] - level[t];
    return fast_exp2(C::kWide ? span + (fine_level[C::T - 1] - fine_level[t]) : span);
  }

  // What a token takes from the carried state, and what it adds to it, are scaled by these.
  template <bool Reverse>
  MAMBA3_DEVICE const float* reading() const {
    return Reverse ? out : in;
  }
  template <bool Reverse>
  MAMBA3_DEVICE const float* writing() const {
    return Reverse ? in : out;
  }
};

// One entry of the mask, which all ranks of two tokens share.
struct MaskEntry {
  bool diagonal;
  float decay;   // from the key to the query if the key is strictly earlier, else 0
  float weight;  // the whole factor
};

// Calls body(k, h, e, entry) for this thread's pairs of tokens. Rows are queries, or in reverse keys.
template <class C, bool Reverse, class Body>
MAMBA3_DEVICE void for_mask(const Weights<C>& weights, Body body) {
  const PerToken<C> level = own_tokens<C>(weights.level), later = own_tokens<C>(weights.later);
  const PerToken<C> fine = C::kWide ? own_tokens<C>(weights.fine_level) : PerToken<C>{};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int t = (16 * warp() + 8 * h + lane_row()) % C::T, ahead = t - 2 * lane_column();
    const float own_level = weights.level[t], own_later = weights.later[t], self = weights.self[t];
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const bool diagonal = ahead == 8 * k + e, earlier = Reverse ? ahead < 8 * k + e : ahead > 8 * k + e;
        float span = own_level - level.x[k][e];
        if constexpr (C::kWide) span += weights.fine_level[t] - fine.x[k][e];
        const float fallen = fast_exp2(Reverse ? -span : span), decay = earlier ? fallen : 0;
        body(k, h, e, MaskEntry{diagonal, decay, diagonal ? self : decay * (Reverse ? own_later : later.x[k][e])});
      }
    }
  }
}

// Masks A. D joins the diagonal, where the product with the values turns it into D X. Mamba-2's D, one
// for each column, cannot.
template <class C>
class Skip {
 public:
  MAMBA3_DEVICE explicit Skip(float D)
      : warp_(opaque(warp())),
        D_{lane_row() == 2 * lane_column() ? D : 0, lane_row() == 2 * lane_column() + 1 ? D : 0} {}

  MAMBA3_DEVICE void mask(Accumulator& rA, int j, int h, int e, float weight) const {
    float& score = rA.at(j, h, e);
    score = C::kMamba2 || j % 2 != h ? score * weight : fmaf(score, weight, j / 2 == warp_ ? D_[e] : 0);
  }

 private:
  int warp_;
  float D_[2];
};

}  // namespace mamba3
