// The parameters' gradients from their partial sums, added in a fixed order.
#include "device/dependent_launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "parameters.h"

namespace mamba3 {
namespace {

constexpr int kBatch = 8;  // loads that a thread has in flight

constexpr int kParameterWarps = 8;

constexpr int parameter_blocks(const Partials& partials) { return partials.data ? (partials.size + 31) / 32 : 0; }

// A block takes 32 elements of one parameter, and each warp a share of the parts.
__global__ void __launch_bounds__(32 * kParameterWarps) parameters_kernel(const __grid_constant__ ParameterSums sums) {
  __shared__ float shares[kParameterWarps][32];
  int which = 0, block = blockIdx.x;
  for (; block >= parameter_blocks(sums.each[which]); ++which) block -= parameter_blocks(sums.each[which]);
  const Partials& partials = sums.each[which];
  const int element = 32 * block + lane();
  float sum = 0;
  await_primary();
  if (element < partials.size) {
#pragma unroll kBatch
    for (int64_t part = warp(); part < partials.parts; part += kParameterWarps) {
      sum += partials.data[part * partials.size + element];
    }
  }
  shares[warp()][lane()] = sum;
  __syncthreads();  // publishes the warps' shares
  if (warp() > 0 || element >= partials.size) return;
  for (int w = 1; w < kParameterWarps; ++w) sum += shares[w][lane()];
  write_at(partials.result, partials.dtype, element, sum);
}

}  // namespace

cudaError_t sum_parameters(const ParameterSums& sums, cudaStream_t stream) {
  int64_t blocks = 0;
  for (const Partials& partials : sums.each) blocks += parameter_blocks(partials);
  if (blocks == 0) return cudaSuccess;
  return launch_dependent<parameters_kernel>(blocks, 32 * kParameterWarps, 0, stream, sums);
}

}  // namespace mamba3
