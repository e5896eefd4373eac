// The host's side of starting a kernel.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

namespace mamba3 {

// Past 48 KB a kernel must ask for its shared memory. Asking costs the host a microsecond, so it is done once a device.
// scripts/check_binary.py reads each kernel's Bytes from the symbol of `allowed`.
template <auto Kernel, int Bytes>
cudaError_t allow_shared() {
  static std::atomic<uint64_t> allowed;  // a bit a device; any past the 64th asks every time
  int device;
  cudaError_t error = cudaGetDevice(&device);
  if (error != cudaSuccess) return error;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (allowed & bit) return cudaSuccess;
  error = cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Bytes);
  if (error == cudaSuccess) allowed |= bit;
  return error;
}

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes, cudaStream_t stream,
                   const Parameters&... parameters) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* pointers[] = {const_cast<Parameters*>(&parameters)...};
  return cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), pointers, shared_bytes, stream);
}

}  // namespace mamba3
