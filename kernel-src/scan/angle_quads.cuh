// How a warp covers the angles of one head for their gradient. A lane takes a quad, four adjacent pairs, of four
// tokens. So fewer angles make a longer batch of tokens.
#pragma once

#include "device/values.cuh"
#include "device/warp.cuh"

namespace mamba3 {

constexpr int kLaneTokens = 4;

template <class Number>
struct alignas(4 * sizeof(Number)) Quad {
  Number x[4];

  MAMBA3_DEVICE void add(const Quad& other) {
#pragma unroll
    for (int j = 0; j < 4; ++j) x[j] += other.x[j];
  }
};

// Whether one load or store moves a quad of (B, S, H, Na), and a token's stride has 32 bits.
inline bool moves_by_quads(const Values& angles, int Na) {
  const int64_t first = reinterpret_cast<intptr_t>(angles.data) >> (angles.dtype == Dtype::Float32 ? 2 : 1);
  const int64_t* const stride = angles.stride;
  return stride[3] == 1 && stride[1] <= INT32_MAX && ((Na | first | stride[0] | stride[1] | stride[2]) & 3) == 0;
}

class QuadPlace {
 public:
  int width = 1;    // the lanes that share their tokens
  int pair, token;  // this lane's first, in a batch
  int batch;        // its tokens

  MAMBA3_DEVICE explicit QuadPlace(int Na) {
    int group = lane();
    for (batch = 32 * kLaneTokens; 4 * width < Na; batch /= 2) width *= 2, group /= 2;
    pair = 4 * (lane() & (width - 1)), token = kLaneTokens * group;
  }

  // A lane that has no angles reads those of the last one that has.
  MAMBA3_DEVICE int read_pair(int Na) const { return min(pair, (Na - 1) & -4); }

  // Replaces each of a lane's terms by the sum from its token on. `carried` is the sum over the later batches.
  MAMBA3_DEVICE void add_later(Quad<float> (&terms)[kLaneTokens], Quad<float>& carried) const {
    Quad<float> total{};  // of an aligned group of lanes, which doubles
#pragma unroll
    for (int i = kLaneTokens - 1; i >= 0; --i) total.add(terms[i]), terms[i] = total;
    Quad<float> others = carried;
#pragma unroll 1
    for (int apart = width; apart < 32; apart *= 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float other = __shfl_xor_sync(kAllLanes, total.x[j], apart);
        if (!(lane() & apart)) others.x[j] += other;
        total.x[j] += other;
      }
    }
    carried.add(total);
#pragma unroll
    for (Quad<float>& term : terms) term.add(others);
  }
};

// One at a time, of which the first `count` exist. The last of those repeats.
template <class Value>
MAMBA3_DEVICE Quad<Value> gather_quad(const Value* first, int64_t stride, int count) {
  Quad<Value> quad;
#pragma unroll
  for (int j = 0; j < 4; ++j) quad.x[j] = first[min(j, count - 1) * stride];
  return quad;
}

}  // namespace mamba3
