// The host's side of Hopper's sweeps.
#pragma once

#include "device/launch.cuh"
#include "device/sm90/warpgroups.cuh"
#include "scan/config.cuh"
#include "scan/sm90/sweeps.h"

namespace mamba3::sm90 {

// Returns body(Config).
template <class Body>
cudaError_t with_sizes(const Problem& p, Body body) {
  if (p.mamba2) return with_config<Bf16, 1, true>(p, body);
  if (p.ranks == 1) return with_config<Bf16, 1>(p, body);
  return p.ranks == 2 ? with_config<Bf16, 2>(p, body) : with_config<Bf16, 4>(p, body);
}

struct ValueMap {
  TensorMap& map;
  const Rows& rows;
};

// For boxes of one chunk of one unit. Absent tensors are left out.
inline cudaError_t encode_value_maps(const Problem& p, std::initializer_list<ValueMap> tensors) {
  const int sizes[] = {p.P, p.S, 1, p.H, p.B}, box[] = {kUnitWidth, p.chunk_tokens, 1, 1, 1};
  for (const auto& [map, rows] : tensors) {
    const cudaError_t error = rows.data ? encode_tensor_map(map, rows, sizes, box) : cudaSuccess;
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

template <auto Kernel, class Shared, class Sweep>
cudaError_t launch_sweep(int64_t blocks, const Problem& p, const Sweep& sweep, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  const cudaError_t error = allow_shared<Kernel, sizeof(Shared)>();
  return error != cudaSuccess ? error : warpgroups::launch(Kernel, blocks, sizeof(Shared), stream, p, sweep);
}

}  // namespace mamba3::sm90
