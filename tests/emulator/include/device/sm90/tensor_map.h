// The emulated device is no Hopper, and has no bulk copies.
#pragma once

#include <cuda_runtime_api.h>

namespace mamba3 {

struct TensorMap {};

template <class... Arguments>
cudaError_t encode_tensor_map(Arguments&&...) {
  std::abort();
}

}  // namespace mamba3
