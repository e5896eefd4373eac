// One token of the Mamba-3 recurrence, in place on a pool of states.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

// The tensors are those of the scan without their S axis, and `y` is (B, H, P).
struct Step {
  int B, H, G, P, N, R, Na;  // P and N multiples of 16, up to 512; R up to 4
  bool interleaved;
  float norm_eps;
  Values q, k, v, q_bias, k_bias, mimo_v, mimo_o, angles, adt, dt, trap, z, mimo_z, D, norm_weight;
  Values angle, ssm, last_k, last_v;  // ssm is float32 or bfloat16; its rows are contiguous and 16-byte aligned
  Values y;
  int64_t slots;
  const void* indices;  // each sequence's slot; null means its own row. One outside the pool is padding
  int64_t indices_stride;
  bool indices_wide;  // int64, not int32
};

cudaError_t step(const Step& s, cudaStream_t stream);

}  // namespace mamba3
