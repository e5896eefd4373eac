// kernel-src/device/sm90/tensor_map.h for the emulator.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

struct TensorMap {
  Rows rows;
  int sizes[5], box[5];
};

inline cudaError_t encode_tensor_map(TensorMap& map, const Rows& rows, const int (&sizes)[5], const int (&box)[5]) {
  emulator::require((reinterpret_cast<intptr_t>(rows.data) | rows.batch | rows.head | rows.token | rows.rank) % 16 == 0,
                    "misaligned tensor map");
  map.rows = rows, std::copy_n(sizes, 5, map.sizes), std::copy_n(box, 5, map.box);
  return cudaSuccess;
}

}  // namespace mamba3
