// The RMS norm of each group of a row, with a gate: norm(x) weight silu(z), or norm(x silu(z)) weight. In float32.
// A group's size is a multiple of 8, and every row is contiguous and 16-byte aligned.
#pragma once

#include <cuda_runtime_api.h>

#include "parameters.h"
#include "tensors.h"

namespace mamba3 {

struct GatedNorm {
  static constexpr int kWidest = 8192;  // group, which a block keeps in registers
  int64_t rows;
  int groups, size;
  Values x, z;    // (rows, groups * size), of one dtype; z may be absent
  Values weight;  // (groups * size)
  float eps;
  bool norm_before_gate;
  Values out;  // like x. Backward writes it too, unless it is absent
};

cudaError_t gated_norm_forward(const GatedNorm& n, cudaStream_t stream);

struct GatedNormGradients {
  Values out, x, z;  // like x; z's is absent if z is
  Partials weight;   // gated_norm_parts() of them
};

// As many as keep every multiprocessor full once.
int gated_norm_parts(const GatedNorm& n, int processors);
cudaError_t gated_norm_backward(const GatedNorm& n, const GatedNormGradients& d, cudaStream_t stream);

}  // namespace mamba3
