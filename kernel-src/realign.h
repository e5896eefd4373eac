// A contiguous copy of 16-bit rows that are not aligned, such as the slices of a projection whose width is odd. torch's
// own copy moves those an element at a time, at half the speed.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

// (B, S, ranks, heads, width), where the width is a multiple of 8.
struct Realign {
  Rows source;
  void* target;  // 16-byte aligned
  int B, S, ranks, heads, width;
};

cudaError_t realign(const Realign& r, cudaStream_t stream);

}  // namespace mamba3
