// One token of the Mamba-3 recurrence, in place on a pool of states.
#pragma once

#include "pools.h"

namespace mamba3 {

// The tensors are those of the scan without their S axis, and `y` is (B, H, P). Those whose last axis is P or N can be
// moved in couples (device/couples.cuh), and an axis R spans under 2^31 elements.
struct Step {
  int B, H, G, P, N, R, Na;  // P and N multiples of 16, up to 512; R up to 4
  bool interleaved;
  float norm_eps;
  Values q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight;
  StateValues pool;  // ssm is float32 or bfloat16, and its rows are 16-byte aligned
  Slots slots;
  Values y;
  // (slots, H, 4 + R N + P), or null. With it a head writes a float32 ssm at every other token only, and makes the
  // update that it left out again at the next. No bit of y changes, provided that pool.v has v's dtype.
  float* backlog;
};

cudaError_t step(const Step& s, int device, cudaStream_t stream);

}  // namespace mamba3
