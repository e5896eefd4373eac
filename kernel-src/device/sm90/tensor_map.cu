#include <cuda.h>

#include <cstring>

#include "device/sm90/tensor_map.h"

namespace mamba3 {

cudaError_t encode_tensor_map(TensorMap& map, const Rows& rows, const int (&sizes)[5], const int (&box)[5]) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  static const auto encode = [] {  // looked up, so that the library loads where there is no driver
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorSymbolNotFound;

  cuuint64_t wide_sizes[5];
  cuuint32_t box_sizes[5];
  for (int i = 0; i < 5; ++i) wide_sizes[i] = sizes[i], box_sizes[i] = box[i];
  const cuuint64_t strides[] = {rows.token, rows.rank, cuuint64_t(rows.head), cuuint64_t(rows.batch)};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  alignas(128) CUtensorMap encoded;
  const CUresult result = encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, rows.data, wide_sizes, strides, box_sizes,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  memcpy(&map, &encoded, sizeof map);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace mamba3
