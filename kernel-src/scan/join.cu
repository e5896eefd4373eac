// The short scan over the segments' states.
#include "device/launch.cuh"
#include "device/ptx.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kJoinThreads = 256;  // divides the vectors of a unit's state
constexpr int kBatch = 8;          // segments whose states are in flight at once

__global__ void __launch_bounds__(kJoinThreads)
    join_kernel(const __grid_constant__ Carry carry, int units, int vectors, bool reverse) {
  const int64_t own = int64_t{blockIdx.x} * kJoinThreads + threadIdx.x, stride = int64_t{units} * vectors;
  const int unit = static_cast<int>(own / vectors), last = carry.cut.segments - 1;
  const int handing = handing_segments(carry.cut);
  float4* states = reinterpret_cast<float4*>(carry.states) + own;
  float4 before{};
  for (int base = 0; base < handing; base += kBatch) {
    Link links[kBatch] = {};
    float4 handed[kBatch];
    const auto segment = [&](int i) -> int64_t { return reverse ? last - base - i : base + i; };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (base + i < handing) links[i] = carry.links[segment(i) * units + unit];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      handed[i] = links[i].kind == Link::kNothing ? float4{} : states[segment(i) * stride];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float4 state = handed[i];
      if (links[i].kind == Link::kContinued) {
        const float decay = links[i].decay;
        state = {state.x + decay * before.x, state.y + decay * before.y, state.z + decay * before.z,
                 state.w + decay * before.w};
        states[segment(i) * stride] = state;
      }
      before = state;
    }
  }
}

}  // namespace

cudaError_t join_carry(const Problem& p, const Carry& carry, bool reverse, cudaStream_t stream) {
  const int vectors = static_cast<int>(unit_state_size(p) / 4);
  return launch(join_kernel, int64_t{p.units} * vectors / kJoinThreads, kJoinThreads, 0, stream, carry, p.units,
                vectors, reverse);
}

}  // namespace mamba3
