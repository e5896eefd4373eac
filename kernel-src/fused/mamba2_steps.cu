// A thread block takes 32 tokens of 32 heads. The raw steps lie token by token and the scan's head by head, so they
// pass through shared memory.
#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kSide = 32, kStepWarps = 8, kEach = kSide / kStepWarps;

using Square = float[kSide][kSide + 1];  // (token, head), padded against conflicts

constexpr int squares(int size) { return (size + kSide - 1) / kSide; }

struct Block {
  const Mamba2Steps& a;
  const int part = blockIdx.x / squares(a.H), first_head = blockIdx.x % squares(a.H) * kSide;
  const int batch = part / squares(a.S), first_token = part % squares(a.S) * kSide;

  // Calls body(t, h, token, head) for this thread's elements that exist. Its warp's lanes run along the heads, or not.
  template <bool AlongHeads, class Body>
  MAMBA3_DEVICE void each(Body body) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int across = kEach * warp() + i, t = AlongHeads ? across : lane(), h = AlongHeads ? lane() : across;
      if (first_token + t < a.S && first_head + h < a.H) body(t, h, first_token + t, first_head + h);
    }
  }

  struct Step {
    float dt, slope;
  };

  // A NaN passes the clamp.
  MAMBA3_DEVICE Step step(int token, int head) const {
    const float biased = read(a.raw, batch, token, head) + read_or(0, a.bias, head);
    const Step free = a.softplus ? Step{softplus(biased), sigmoid(biased)} : Step{biased, 1};
    return free.dt < a.lowest ? Step{a.lowest, 0} : free.dt > a.highest ? Step{a.highest, 0} : free;
  }
};

__global__ void __launch_bounds__(32 * kStepWarps) mamba2_steps_kernel(const __grid_constant__ Mamba2Steps a) {
  __shared__ Square dt;
  const Block block{a};
  block.each<true>([&](int t, int h, int token, int head) { dt[t][h] = block.step(token, head).dt; });
  __syncthreads();  // publishes dt
  block.each<false>([&](int t, int h, int token, int head) {
    write(dt[t][h], a.dt, block.batch, head, token), write(dt[t][h] * read(a.A, head), a.adt, block.batch, head, token);
  });
}

__global__ void __launch_bounds__(32 * kStepWarps)
    mamba2_steps_backward_kernel(const __grid_constant__ Mamba2Steps a, const __grid_constant__ Mamba2StepGradients g) {
  __shared__ Square ddt, dadt;
  __shared__ float shares[2][kStepWarps][kSide];
  const Block block{a};
  block.each<false>([&](int t, int h, int token, int head) {
    ddt[t][h] = read(a.dt, block.batch, head, token), dadt[t][h] = read(a.adt, block.batch, head, token);
  });
  __syncthreads();  // publishes the gradients
  float dA = 0, dbias = 0;
  block.each<true>([&](int t, int h, int token, int head) {
    const Block::Step step = block.step(token, head);
    const float draw = step.slope == 0 ? 0 : fmaf(dadt[t][h], read(a.A, head), ddt[t][h]) * step.slope;
    write(draw, g.raw, block.batch, token, head);
    dA = fmaf(dadt[t][h], step.dt, dA), dbias += draw;
  });
  shares[0][warp()][lane()] = dA, shares[1][warp()][lane()] = dbias;
  __syncthreads();  // publishes the warps' shares
  const int head = block.first_head + lane();
  float* const partials = warp() == 0 ? g.A.data : warp() == 1 ? g.bias.data : nullptr;
  if (!partials || head >= a.H) return;
  float sum = 0;
  for (int w = 0; w < kStepWarps; ++w) sum += shares[warp()][w][lane()];
  partials[int64_t{block.part} * a.H + head] = sum;
}

}  // namespace

int64_t mamba2_steps_parts(const Mamba2Steps& a) { return int64_t{a.B} * squares(a.S); }

cudaError_t mamba2_steps(const Mamba2Steps& a, cudaStream_t stream) {
  return launch(mamba2_steps_kernel, mamba2_steps_parts(a) * squares(a.H), 32 * kStepWarps, 0, stream, a);
}

cudaError_t mamba2_steps_backward(const Mamba2Steps& a, const Mamba2StepGradients& g, cudaStream_t stream) {
  const int64_t blocks = mamba2_steps_parts(a) * squares(a.H);
  const cudaError_t error = launch(mamba2_steps_backward_kernel, blocks, 32 * kStepWarps, 0, stream, a, g);
  return error == cudaSuccess ? sum_parameters({{g.A, g.bias}}, stream) : error;
}

}  // namespace mamba3
