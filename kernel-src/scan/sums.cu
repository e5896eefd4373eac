// The last additions of the backward pass, each in a fixed order.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/rotary.cuh"
#include "scan/slices.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kBatch = 8;  // loads that a thread has in flight

// A warp takes 8 pairs of the tokens that make up 32 elements; a block takes all pairs, and so writes whole rows.
template <class Io>
__global__ void __launch_bounds__(256) slices_kernel(const __grid_constant__ Problem p, const uint2* dkeys, int per_group,
                                                     const __grid_constant__ Rows result) {
  const int group = blockIdx.x % p.G, c = lane() % 4, r = lane() / 4 % p.ranks, pair = 8 * warp() + 2 * c;
  const int token = blockIdx.x / p.G * (8 / p.ranks) + lane() / 4 / p.ranks;
  if (token >= p.tokens || r >= p.R || 2 * pair >= p.N) return;
  const uint2* source = dkeys + slice_offset(p, group * per_group, warp() % 4, token, warp() / 4, r, c);
  const int64_t stride = slice_offset(p, 1, 0, 0);
  float2 a{}, b{};
#pragma unroll kBatch
  for (int slice = 0; slice < per_group; ++slice) {
    const uint2 bits = source[slice * stride];
    const float2 first = Bf16::unpack(bits.x), second = Bf16::unpack(bits.y);
    a = {a.x + first.x, a.y + first.y}, b = {b.x + second.x, b.y + second.y};
  }
  uint32_t* target = reinterpret_cast<uint32_t*>(row(result, token / p.S, token % p.S, group, r));
  if (p.interleaved) {
    *reinterpret_cast<uint2*>(target + pair) = {Io::pack(a.x, b.x), Io::pack(a.y, b.y)};
  } else {
    target[pair / 2] = Io::pack(a.x, a.y);
    target[pair / 2 + p.N / 4] = Io::pack(b.x, b.y);
  }
}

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
  if (element < partials.size) {
#pragma unroll kBatch
    for (int64_t part = warp(); part < partials.parts; part += kParameterWarps) {
      sum += partials.data[part * partials.size + element];
    }
  }
  shares[warp()][lane()] = sum;
  __syncthreads();
  if (warp() > 0 || element >= partials.size) return;
  for (int w = 1; w < kParameterWarps; ++w) sum += shares[w][lane()];
  write_at(partials.result, partials.dtype, element, sum);
}

}  // namespace

cudaError_t sum_slices(const Problem& p, const uint2* dkeys, const Slicing& slicing, const Rows& result,
                       cudaStream_t stream) {
  const int tokens = 8 / p.ranks;
  return launch(p.dtype == Dtype::Bfloat16 ? slices_kernel<Bf16> : slices_kernel<F16>,
                int64_t{p.G} * ((p.tokens + tokens - 1) / tokens), 128 * p.blocks, 0, stream, p, dkeys, slicing.per_group,
                result);
}

cudaError_t sum_parameters(const ParameterSums& sums, cudaStream_t stream) {
  int64_t blocks = 0;
  for (const Partials& partials : sums.each) blocks += parameter_blocks(partials);
  return launch(parameters_kernel, blocks, 32 * kParameterWarps, 0, stream, sums);
}

}  // namespace mamba3
