// A few rows times a weight matrix, as in decoding at a small batch, with what surrounds that product in a block.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

// y = x weight^T. All tensors are matrices with contiguous rows, which but for y's start at multiples of 16 bytes.
struct Matvec {
  static constexpr int kMostRows = 16, kMostNormedRows = 8;
  int rows, width, outputs;  // width is a multiple of 8
  Values x;                  // (rows, width), bfloat16 or float16
  Values weight, y;          // (outputs, width) and (rows, outputs), in x's dtype

  // With a norm_weight, total = x + residual, and the RMS norm of that takes x's place. x must be bfloat16.
  Values norm_weight;      // (1, width), in x's dtype
  Values residual, total;  // (rows, width), float32; the first may be absent
  float eps;

  bool gated;  // weight has twice the rows, and y is the product's first half times silu of its second
  // A dependent launch, which reads the weight while earlier kernels run. None of those may write it.
  bool overlaps;
};

cudaError_t matvec(const Matvec& m, int processors, cudaStream_t stream);

}  // namespace mamba3
