// Stands in for torch's header: CPU tensors have no device to select and no stream.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace torch::stable::accelerator {

using DeviceIndex = int32_t;

struct DeviceGuard {
  DeviceIndex index;
};

}  // namespace torch::stable::accelerator

inline AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = nullptr;
  return AOTI_TORCH_SUCCESS;
}
