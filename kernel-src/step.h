// One token of the Mamba-3 recurrence, in place on a pool of states.
#pragma once

#include "pools.h"

namespace mamba3 {

// The tensors are those of the scan without their S axis, and `y` is (B, H, P). Those whose last axis is P or N can be
// moved as vectors of two (device/vec2.cuh), and an axis R spans under 2^31 elements.
struct Step {
  int B, H, G, P, N, R, Na;  // P and N multiples of 16, up to 512; R up to 4, or up to 8 with P and N up to 256
  bool interleaved;
  float norm_eps;
  Values q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight;
  StateValues pool;  // ssm is float32 or bfloat16, and its rows are 16-byte aligned
  Slots slots;
  Values y;
};

cudaError_t step(const Step& s, int device, cudaStream_t stream);

// One token of Mamba-2, or of any recurrence with a decay for each element.
struct StateUpdate {
  int B, H, G, P, N;     // N a multiple of 4
  Values state;          // (slots, H, P, N); its rows are contiguous and aligned to 4 elements
  Values x, dt;          // (B, H, P)
  Values A;              // (H, P, N)
  Values keys, queries;  // (B, G, N)
  Values D, z, dt_bias;  // (H, P), (B, H, P) and (H, P); each may be absent
  Slots slots;
  bool dt_softplus;
  Values y;
};

cudaError_t update_state(const StateUpdate& u, cudaStream_t stream);

}  // namespace mamba3
