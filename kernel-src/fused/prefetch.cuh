// For a kernel that is waiting for its primary: in decoding, its parameters would otherwise come from memory after it.
#pragma once

#include "device/values.cuh"

namespace mamba3 {

// The block asks L2 for a matrix of one row, a sector of 32 bytes at a time.
MAMBA3_DEVICE void prefetch_row(const Values& t, int width) {
  const int bytes = t.dtype == Dtype::Float32 ? 4 : 2;
#pragma unroll 1
  for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x)
    prefetch_to_l2_if(true, static_cast<const char*>(t.data) + offset(t, 0, column) * bytes);
}

}  // namespace mamba3
