// The last step of a backward pass: the parameters' gradients from their partial sums.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

// A parameter's gradient, as `parts` arrays of `size` partial sums.
struct Partials {
  float* data;
  int parts, size;
  void* result;
  Dtype dtype;
};

struct ParameterSums {
  static constexpr int kCount = 7;
  Partials each[kCount];
};

cudaError_t sum_parameters(const ParameterSums& sums, cudaStream_t stream);

}  // namespace mamba3
