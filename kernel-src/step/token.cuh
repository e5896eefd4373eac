// One head's small vectors: from the token's inputs to what the pass over the state needs, and from its sums to y.
#pragma once

#include <cmath>

#include "device/functions.cuh"
#include "device/vec2.cuh"
#include "device/warp.cuh"
#include "step.h"
#include "step/rotation.cuh"

namespace mamba3 {

// One number for each rank. Ranks past the problem's add nothing.
template <int R>
struct alignas(4 * R) Ranks {
  float x[R];
};

constexpr int token_bytes(int P, int N, int ranks) { return (4 + (3 * N + 4 * P) * ranks) * sizeof(float); }

// Whether the vectors have the dtypes of a bfloat16 layer, for which the kernel is specialised.
inline bool is_usual(const Step& s) {
  const auto all = [](Dtype dtype, auto... t) { return ((t.dtype == dtype) && ...); };
  return all(Dtype::Bfloat16, s.v, s.pool.k, s.pool.v) &&
         all(Dtype::Float32, s.q_bias, s.k_bias, s.mimo_v, s.mimo_o, s.mimo_z);
}

template <int R, bool Usual>
struct Token {
  const Step& s;
  const int batch, head;
  const int64_t slot;

  // Shared memory. S = decay S + X^T K + last_X^T last_K, so X and last_X carry the update's weights.
  // `gates` has all that multiplies Y but the norm's factor.
  MAMBA3_DEVICE float* zeros() const { return reinterpret_cast<float*>(dynamic_shared()); }  // four
  MAMBA3_DEVICE Ranks<R>* Y() const { return reinterpret_cast<Ranks<R>*>(zeros() + 4); }
  MAMBA3_DEVICE Ranks<R>* gates() const { return Y() + s.P; }
  MAMBA3_DEVICE float* Q(int r) const { return reinterpret_cast<float*>(Y() + 4 * s.P) + r * s.N; }
  MAMBA3_DEVICE float* K(int r) const { return Q(R + r); }
  MAMBA3_DEVICE float* last_K(int r) const { return Q(2 * R + r); }
  MAMBA3_DEVICE Ranks<R>* X() const { return Y() + 2 * s.P; }
  MAMBA3_DEVICE Ranks<R>* last_X() const { return Y() + 3 * s.P; }

  // Pairs `pair` and `pair + 1`, whose four columns are two vectors of two. It updates the state's key, for
  // `Count` ranks from `first`, and returns the new angles.
  template <int Count>
  MAMBA3_DEVICE float2 prepare_keys(int pair, int first, float dt) const {
    const int column = s.interleaved ? 2 * pair : pair, apart = s.interleaved ? 2 : s.N / 2, group = head / (s.H / s.G);
    const Vec2View q = narrow(s.q, batch, 0, group), k = narrow(s.k, batch, 0, group);
    const Vec2View q_bias = parameter(s.q_bias), k_bias = parameter(s.k_bias), last_k = narrow(s.pool.k, slot, 0, head);
    const auto each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < 2 * Count; ++i) body(i / 2, i % 2);
    };
    const auto load = [&](uint2(&x)[Count][2], const Vec2View& from, const Values& t) {
      each([&](int r, int c) { x[r][c] = from.load(rank(t, first + r) + column + c * apart); });
    };
    const auto put = [&](float* row, int c, float2 x) { *reinterpret_cast<float2*>(row + column + c * apart) = x; };

    // With unknown dtypes, all the loads at once would not fit in the registers beside the work on the angles.
    uint2 raw_k[Count][2], raw_k_bias[Count][2], raw_last_k[Count][2], raw_q[Count][2], raw_q_bias[Count][2];
    load(raw_k, k, s.k), load(raw_k_bias, k_bias, s.k_bias), load(raw_last_k, last_k, s.pool.k);
    if (Usual) load(raw_q, q, s.q), load(raw_q_bias, q_bias, s.q_bias);
    Rotation rotations[2] = {{1, 0}, {1, 0}};
    const float2 angles = pair < s.Na ? advance_angles(pair, dt, rotations) : float2{};
    each([&](int r, int c) { put(last_K(first + r), c, last_k.numbers(raw_last_k[r][c])); });
    if (!Usual) load(raw_q, q, s.q), load(raw_q_bias, q_bias, s.q_bias);
#pragma unroll
    for (int r = 0; r < Count; ++r) {
      float2 x[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) x[c] = sum(k.numbers(raw_k[r][c]), k_bias.numbers(raw_k_bias[r][c]));
      rotate_quad(x, rotations, s.interleaved);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        put(K(first + r), c, last_k.rounded(x[c]));  // as the next token will see it
        if (exists(first + r)) last_k.store(x[c], rank(s.pool.k, first + r) + column + c * apart);
      }
    }
#pragma unroll
    for (int r = 0; r < Count; ++r) {
      float2 x[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) x[c] = sum(q.numbers(raw_q[r][c]), q_bias.numbers(raw_q_bias[r][c]));
      rotate_quad(x, rotations, s.interleaved);
      put(Q(first + r), 0, x[0]), put(Q(first + r), 1, x[1]);
    }
    return angles;
  }

  MAMBA3_DEVICE void store_angles(int pair, float2 angles) const {
    float* const stored = static_cast<float*>(s.pool.angle.data) + offset(s.pool.angle, slot, head, pair);
    store_if(pair < s.Na, stored, angles.x), store_if(pair + 1 < s.Na, stored + s.pool.angle.stride[2], angles.y);
  }

  // Columns `column` and `column + 1`. It updates the state's value.
  MAMBA3_DEVICE void prepare_values(int column, float adt, float dt, float trap) const {
    const Vec2View v = narrow(s.v, batch, head), last_v = narrow(s.pool.v, slot, head), z = narrow(s.z, batch, head);
    const uint2 loaded_v = v.load(column), loaded_last = last_v.load(column);
    const uint2 loaded_z = s.z.data ? z.load(column) : uint2{};
    const Optional<1> norm_weight(*this, s.norm_weight, {s.norm_weight, offset(s.norm_weight, head)}, column);
    const Optional<R> mimo_v(*this, s.mimo_v, parameter(s.mimo_v), column);
    const Optional<R> mimo_o(*this, s.mimo_o, parameter(s.mimo_o), column);
    const Optional<R> mimo_z(*this, s.mimo_z, parameter(s.mimo_z), column);
    const float skip = read_or(0, s.D, head);
    const float2 now = v.numbers(loaded_v), before = last_v.numbers(loaded_last);
    const float own_weight = dt * sigmoid(trap), last_weight = expf(adt) * dt * sigmoid(-trap);
    last_v.store(now, column);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const auto own = [&](float2 x) { return e ? x.y : x.x; };
      const auto spread = [&](float weight, float2 x) {
        Ranks<R> ranks;
#pragma unroll
        for (int r = 0; r < R; ++r) ranks.x[r] = exists(r) ? weight * own(x) * own(mimo_v[r]) : 0;
        return ranks;
      };
      const int i = column + e;
      Y()[i] = spread(skip, now), X()[i] = spread(own_weight, now), last_X()[i] = spread(last_weight, before);
      Ranks<R> gate;
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const float opened = silu(own(z.numbers(loaded_z)) * own(mimo_z[r]));
        gate.x[r] = (s.z.data ? opened : 1) * own(mimo_o[r]) * own(norm_weight[0]);
      }
      gates()[i] = gate;
    }
  }

  // By one warp: the norm, the gate and the sum over ranks.
  MAMBA3_DEVICE void finish() const {
    Ranks<R> factor;
#pragma unroll
    for (int r = 0; r < R; ++r) factor.x[r] = 1;
    if (s.norm_weight.data) {
      Ranks<R> squares{};
#pragma unroll 1
      for (int i = lane(); i < s.P; i += 32) {
        const Ranks<R> y = Y()[i];
#pragma unroll
        for (int r = 0; r < R; ++r) squares.x[r] += y.x[r] * y.x[r];
      }
#pragma unroll
      for (int r = 0; r < R; ++r) factor.x[r] = fast_rsqrt(sum_lanes(squares.x[r]) * fast_reciprocal(s.P) + s.norm_eps);
    }
    const Vec2View y = narrow(s.y, batch, head);
#pragma unroll 1
    for (int column = 2 * lane(); column < s.P; column += 64) {
      float sums[2] = {};
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const Ranks<R> own = Y()[column + e], gate = gates()[column + e];
#pragma unroll
        for (int r = 0; r < R; ++r) sums[e] += exists(r) ? own.x[r] * factor.x[r] * gate.x[r] : 0;
      }
      y.store({sums[0], sums[1]}, column);
    }
  }

 private:
  // R = 3 runs as 4, and 5 to 7 as 8. The ranks past the problem's read its last.
  MAMBA3_DEVICE bool exists(int r) const { return 2 * r <= R || r < s.R; }
  MAMBA3_DEVICE int given(int r) const { return 2 * r <= R ? r : min(r, s.R - 1); }
  MAMBA3_DEVICE int rank(const Values& t, int r) const { return given(r) * static_cast<int>(t.stride[1]); }

  template <class... Index>
  static MAMBA3_DEVICE Vec2View narrow(const Values& t, Index... index) {
    return {t, offset(t, index...), Usual ? Dtype::Bfloat16 : t.dtype};
  }

  MAMBA3_DEVICE Vec2View parameter(const Values& t) const {
    return {t, offset(t, head), Usual ? Dtype::Float32 : t.dtype};
  }

  // A vector of two for each rank, of a tensor that reads as ones where it is absent.
  template <int Count>
  struct Optional {
    const Vec2View view;  // of an absent tensor: float32
    uint2 loaded[Count];

    MAMBA3_DEVICE Optional(const Token& token, const Values& t, const Vec2View& from, int column) : view(from) {
#pragma unroll
      for (int r = 0; r < Count; ++r) loaded[r] = {__float_as_uint(1), __float_as_uint(1)};
      if (!t.data) return;
#pragma unroll
      for (int r = 0; r < Count; ++r) loaded[r] = view.load(token.rank(t, r) + column);
    }

    MAMBA3_DEVICE float2 operator[](int r) const { return view.numbers(loaded[r]); }
  };

  static MAMBA3_DEVICE float2 sum(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

  MAMBA3_DEVICE float2 advance_angles(int pair, float dt, Rotation (&rotations)[2]) const {
    float angle[2], rate[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int own = min(pair + e, s.Na - 1);
      angle[e] = read(s.pool.angle, slot, head, own), rate[e] = read(s.angles, batch, head, own);
    }
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (pair + e == s.Na) break;
      angle[e] = wrapped_angle(fmaf(kPi * tanhf(rate[e]), dt, angle[e]));
      sincospif(angle[e] * (1 / kPi), &rotations[e].sin, &rotations[e].cos);
    }
    return {angle[0], angle[1]};
  }
};

}  // namespace mamba3
