// The device and the stream of a call.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>

#include "boxed_call.h"

namespace mamba3 {

// Makes a tensor's device the current one while it lives.
class OnDevice {
 public:
  explicit OnDevice(const Tensor& t) : index(t.get_device_index()), guard_{index} {}

  cudaStream_t stream() const {
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
    return static_cast<cudaStream_t>(stream);
  }

  const int index;

 private:
  const torch::stable::accelerator::DeviceGuard guard_;
};

inline void check_launch(cudaError_t error) {
  STD_TORCH_CHECK(error == cudaSuccess, "mamba3: CUDA error: ", cudaGetErrorString(error));
}

inline int processors_beside(const Tensor& t) {
  int processors;
  check_launch(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, t.get_device_index()));
  return processors;
}

// Calls queue(arguments..., stream) on the device of `beside`, unless the workspace falls short.
template <class Queue, class... Arguments>
void launch_beside(const BoxedCall& call, const Tensor& beside, Queue queue, const Arguments&... arguments) {
  if (!call.workspace.suffices()) return;
  const OnDevice device(beside);
  check_launch(queue(arguments..., device.stream()));
}

}  // namespace mamba3
