// What Hopper's bulk copy engine needs to know about a tensor.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Describes `rows` by its sizes along (column, token, rank, head, batch). One copy moves `box` of them into the
// 128-byte swizzle, with zeros for what lies outside.
cudaError_t encode_tensor_map(TensorMap& map, const Rows& rows, const int (&sizes)[5], const int (&box)[5]);

}  // namespace mamba3
