// The short scan over the states that the carry's parts hand on.
#include "device/dependent_launch.cuh"
#include "device/ptx.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kJoinThreads = 256;  // the vectors that hold both sides of 8 pairs
constexpr int kBatch = 8;          // parts whose states are in flight at once

// One side of two pairs in two rows, rotated by the pairs' phases. `other` is their other side.
MAMBA3_DEVICE float4 rotate_side(float4 own, float4 other, int side, uint2 phases) {
  const Rotation first = rotation_by(to_radians(phases.x)), second = rotation_by(to_radians(phases.y));
  const float sign = side ? 1 : -1;
  return {own.x * first.cos + sign * other.x * first.sin, own.y * second.cos + sign * other.y * second.sin,
          own.z * first.cos + sign * other.z * first.sin, own.w * second.cos + sign * other.w * second.sin};
}

__global__ void __launch_bounds__(kJoinThreads)
    join_kernel(const __grid_constant__ Carry carry, int units, int vectors, bool reverse) {
  await_primary();
  const int64_t own = int64_t{blockIdx.x} * kJoinThreads + threadIdx.x, stride = int64_t{units} * vectors;
  const int unit = static_cast<int>(own / vectors), last = carry.cut.segments * carry.parts - 1;
  const int handing = handing_parts(carry);
  float4* states = reinterpret_cast<float4*>(carry.states) + own;
  const int eighth = static_cast<int>(own % vectors) / kJoinThreads, side = threadIdx.x / (kJoinThreads / 2);
  const bool rotates = carry.phases && 8 * eighth < kPanelPairs;
  uint2* phases = reinterpret_cast<uint2*>(carry.phases) + (unit * kPanelPairs / 2 + 4 * eighth + threadIdx.x % 4);
  const int64_t phase_stride = int64_t{units} * kPanelPairs / 2;
  float4 before{};
  uint2 phase{};
  int to_go = carry.parts;  // in this segment
  for (int base = 0; base < handing; base += kBatch) {
    Link links[kBatch] = {};
    float4 handed[kBatch], other[kBatch];
    uint2 turned[kBatch];
    const auto part = [&](int i) -> int64_t { return reverse ? last - base - i : base + i; };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (base + i < handing) links[i] = carry.links[part(i) * units + unit];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool hands = links[i].kind != Link::kNothing;
      handed[i] = hands ? states[part(i) * stride] : float4{};
      other[i] = hands && rotates ? states[part(i) * stride + (side ? -1 : 1) * kJoinThreads / 2] : float4{};
      turned[i] = hands && rotates ? phases[part(i) * phase_stride] : uint2{};
    }
    if (rotates) __syncthreads();  // the other side and the phases may be overwritten
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool wanted = --to_go == 0;
      if (wanted) to_go = carry.parts;
      float4 state = handed[i];
      if (links[i].kind == Link::kContinued) {
        if (rotates) {
          state = rotate_side(state, other[i], side, phase);
          turned[i] = {turned[i].x + phase.x, turned[i].y + phase.y};
          if (wanted && threadIdx.x < 4) phases[part(i) * phase_stride] = turned[i];
        }
        const float decay = links[i].decay;
        state = {state.x + decay * before.x, state.y + decay * before.y, state.z + decay * before.z,
                 state.w + decay * before.w};
        if (wanted) states[part(i) * stride] = state;
      }
      // The state passes a part without chunks. After a segment that hands nothing on comes a fresh part.
      if (links[i].kind != Link::kNothing) before = state, phase = turned[i];
    }
  }
}

}  // namespace

cudaError_t join_carry(const Problem& p, const Carry& carry, bool reverse, cudaStream_t stream) {
  const int vectors = static_cast<int>(unit_state_size(p) / 4);
  return launch_dependent<join_kernel>(int64_t{p.units} * vectors / kJoinThreads, kJoinThreads, 0, stream, carry,
                                       p.units, vectors, reverse);
}

}  // namespace mamba3
