// A thread block takes 32 tokens of 32 heads. The raw steps lie token by token and the scan's head by head, so they
// pass through shared memory.
#include "device/dependent_launch.cuh"
#include "device/functions.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kSide = 32, kStepWarps = 8, kEach = kSide / kStepWarps;

using Square = float[kSide][kSide + 1];  // (token, head), padded against conflicts

constexpr int squares(int size) { return (size + kSide - 1) / kSide; }

// A thread's i-th element, in the block's square and in the tensors.
struct Place {
  int i, t, h, token, head;
  bool exists;
};

struct Block {
  const Mamba2Steps& a;
  const int part = blockIdx.x / squares(a.H), first_head = blockIdx.x % squares(a.H) * kSide;
  const int batch = part / squares(a.S), first_token = part % squares(a.S) * kSide;

  // Calls body(Place) for this thread's elements. Its warp's lanes run along the heads, or not.
  // Past the ends the last token and head repeat, so that no branch lies between the loads.
  template <bool AlongHeads, class Body>
  MAMBA3_DEVICE void each(Body body) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int across = kEach * warp() + i, t = AlongHeads ? across : lane(), h = AlongHeads ? lane() : across;
      const int token = first_token + t, head = first_head + h;
      body(Place{i, t, h, min(token, a.S - 1), min(head, a.H - 1), token < a.S && head < a.H});
    }
  }

  MAMBA3_DEVICE void load_biased(float (&biased)[kEach]) const {
    each<true>([&](const Place& at) { biased[at.i] = read(a.raw, batch, at.token, at.head); });
    const float bias = read_or(0, a.bias, min(first_head + lane(), a.H - 1));
#pragma unroll
    for (float& x : biased) x += bias;
  }

  struct Step {
    float dt, slope;
  };

  // A NaN passes the clamp.
  MAMBA3_DEVICE Step step(float biased) const {
    const Step free = a.softplus ? Step{softplus(biased), sigmoid(biased)} : Step{biased, 1};
    return free.dt < a.lowest ? Step{a.lowest, 0} : free.dt > a.highest ? Step{a.highest, 0} : free;
  }
};

__global__ void __launch_bounds__(32 * kStepWarps) mamba2_steps_kernel(const __grid_constant__ Mamba2Steps a) {
  await_primary();
  __shared__ Square dt;
  const Block block{a};
  float biased[kEach], A[kEach];
  block.each<false>([&](const Place& at) { A[at.i] = read(a.A, at.head); });
  block.load_biased(biased);
  block.each<true>([&](const Place& at) { dt[at.t][at.h] = block.step(biased[at.i]).dt; });
  __syncthreads();  // publishes dt
  block.each<false>([&](const Place& at) {
    if (!at.exists) return;
    write(dt[at.t][at.h], a.dt, block.batch, at.head, at.token);
    write(dt[at.t][at.h] * A[at.i], a.adt, block.batch, at.head, at.token);
  });
}

__global__ void __launch_bounds__(32 * kStepWarps)
    mamba2_steps_backward_kernel(const __grid_constant__ Mamba2Steps a, const __grid_constant__ Mamba2StepGradients g) {
  await_primary();
  __shared__ Square ddt, dadt;
  __shared__ float shares[2][kStepWarps][kSide];
  const Block block{a};
  const int head = block.first_head + lane();
  const float A = read(a.A, min(head, a.H - 1));
  float2 loaded[kEach];
  block.each<false>([&](const Place& at) {
    loaded[at.i] = {read(a.dt, block.batch, at.head, at.token), read(a.adt, block.batch, at.head, at.token)};
  });
  float biased[kEach];
  block.load_biased(biased);
  block.each<false>([&](const Place& at) { ddt[at.t][at.h] = loaded[at.i].x, dadt[at.t][at.h] = loaded[at.i].y; });
  __syncthreads();  // publishes the gradients
  float dA = 0, dbias = 0;
  block.each<true>([&](const Place& at) {
    if (!at.exists) return;
    const Block::Step step = block.step(biased[at.i]);
    const float draw = step.slope == 0 ? 0 : fmaf(dadt[at.t][at.h], A, ddt[at.t][at.h]) * step.slope;
    write(draw, g.raw, block.batch, at.token, at.head);
    dA = fmaf(dadt[at.t][at.h], step.dt, dA), dbias += draw;
  });
  shares[0][warp()][lane()] = dA, shares[1][warp()][lane()] = dbias;
  __syncthreads();  // publishes the warps' shares
  float* const partials = warp() == 0 ? g.A.data : warp() == 1 ? g.bias.data : nullptr;
  if (!partials || head >= a.H) return;
  float sum = 0;
  for (int w = 0; w < kStepWarps; ++w) sum += shares[warp()][w][lane()];
  partials[int64_t{block.part} * a.H + head] = sum;
}

}  // namespace

int64_t mamba2_steps_parts(const Mamba2Steps& a) { return int64_t{a.B} * squares(a.S); }

cudaError_t mamba2_steps(const Mamba2Steps& a, cudaStream_t stream) {
  return launch_dependent<mamba2_steps_kernel>(mamba2_steps_parts(a) * squares(a.H), 32 * kStepWarps, 0, stream, a);
}

cudaError_t mamba2_steps_backward(const Mamba2Steps& a, const Mamba2StepGradients& g, cudaStream_t stream) {
  const int64_t blocks = mamba2_steps_parts(a) * squares(a.H);
  const cudaError_t error = launch_dependent<mamba2_steps_backward_kernel>(blocks, 32 * kStepWarps, 0, stream, a, g);
  return error == cudaSuccess ? sum_parameters({{g.A, g.bias}}, stream) : error;
}

}  // namespace mamba3
