// The order of the convolution's kernels, and the two small ones that serve both layouts.
#include "conv/layouts.h"
#include "conv/taps.cuh"
#include "device/launch.cuh"

namespace mamba3 {
namespace {

constexpr int kThreads = 256;

// A warp writes one word.
__global__ void __launch_bounds__(kThreads)
    flags_kernel(const __grid_constant__ Conv c, const __grid_constant__ Integers seq_idx) {
  const int64_t word = int64_t{blockIdx.x} * (kThreads / 32) + warp(), batch = word / flag_words(c.S);
  if (batch >= c.B) return;
  const int t = 32 * static_cast<int>(word - batch * flag_words(c.S) - 1) + lane();
  // The tokens of the initial state, t < 0, have the first token's number.
  const int64_t own = read(seq_idx, batch, min(max(t, 0), c.S - 1));
  const int64_t before = read(seq_idx, batch, min(max(t - 1, 0), c.S - 1));
  const uint32_t bit = t < c.S ? 1u << lane() : 0;
  TokenFlags flags{own < 0 || own != before ? bit : 0, own < 0 ? bit : 0};
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    flags.opens |= __shfl_xor_sync(kAllLanes, flags.opens, step);
    flags.padding |= __shfl_xor_sync(kAllLanes, flags.padding, step);
  }
  if (lane() == 0) c.flags[word] = flags;
}

// A thread takes one channel of one row, and repeats the work of its first tokens.
__global__ void __launch_bounds__(kThreads)
    initial_gradient_kernel(const __grid_constant__ Conv c, const __grid_constant__ ConvGradients d) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x, batch = row / c.C;
  if (batch >= c.B) return;
  const int channel = row - batch * c.C, W = c.filter.W;
  const Taps taps = read_taps(c.filter, channel);
  const Links links(c, batch, 0);
  Taps unused{};
  float x[2 * kReach], dx[2 * kReach] = {};
#pragma unroll
  for (int k = 1; k <= kReach; ++k) x[kReach - k] = read_initial(c, batch, channel, k);
#pragma unroll
  for (int t = 0; t < kReach; ++t) {
    x[kReach + t] = read(c.x, batch, channel, min(t, c.S - 1));
    const float dout = read(d.out, batch, channel, min(t, c.S - 1));
    differentiate(c.filter, taps, x + kReach + t, links, t, dout, dx + kReach + t, false, unused);
  }
#pragma unroll
  for (int k = 1; k <= kReach; ++k) {
    if (k < W) write(dx[kReach - k], d.initial, batch, channel, W - 1 - k);
  }
}

}  // namespace

cudaError_t flag_tokens(const Conv& c, const Integers& seq_idx, cudaStream_t stream) {
  return launch(flags_kernel, pieces(c.B * flag_words(c.S), kThreads / 32), kThreads, 0, stream, c, seq_idx);
}

cudaError_t conv_forward(const Conv& c, const Values& out, cudaStream_t stream) {
  return (c.channel_last ? channel_last::forward : channel_first::forward)(c, out, stream);
}

int64_t conv_parts(const Conv& c) { return c.channel_last ? channel_last::parts(c) : channel_first::parts(c); }

cudaError_t conv_backward(const Conv& c, const ConvGradients& d, cudaStream_t stream) {
  cudaError_t error = (c.channel_last ? channel_last::backward : channel_first::backward)(c, d, stream);
  if (error == cudaSuccess && d.initial.data) {
    error = launch(initial_gradient_kernel, pieces(c.B * c.C, kThreads), kThreads, 0, stream, c, d);
  }
  return error == cudaSuccess ? sum_parameters({{d.weight, d.bias}}, stream) : error;
}

}  // namespace mamba3
