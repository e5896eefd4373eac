// Sums and scans over the lanes of a warp, each in a fixed order.
#pragma once

#include "device/ptx.cuh"

namespace mamba3 {

constexpr unsigned kAllLanes = ~0u;

MAMBA3_DEVICE int lane() { return threadIdx.x % 32; }
MAMBA3_DEVICE int warp() { return threadIdx.x / 32; }

// The sum over each aligned group of `width` lanes, in all of them.
MAMBA3_DEVICE float sum_lanes(float x, int width = 32) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    if (step < width) x += __shfl_xor_sync(kAllLanes, x, step);
  }
  return x;
}

// Sums `Count` values over the lanes that agree below bit `Last`, and deals the sums out among those lanes, which
// takes about one shuffle a value. The lane's share is left at the front of x, and starts at sum lane * Count / 32
// of the lowest lane in its group of `Last`.
template <int Count, int Last, int Step = 16>
MAMBA3_DEVICE void sum_and_deal(float* x) {
  if constexpr (Count == 1) {
    x[0] += __shfl_xor_sync(kAllLanes, x[0], Step);
  } else {
    const bool upper = lane() & Step;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float low = x[i], high = x[i + Count / 2];
      x[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, Step);
    }
  }
  if constexpr (Step > Last) sum_and_deal<(Count + 1) / 2, Last, Step / 2>(x);
}

// Combines each lane's value with those of the lanes below it.
template <class Value, class Combine>
MAMBA3_DEVICE Value scan_lanes(Value x, Combine combine) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Value below = __shfl_up_sync(kAllLanes, x, step);
    if (lane() >= step) x = combine(below, x);
  }
  return x;
}

struct Plus {
  template <class Value>
  MAMBA3_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

}  // namespace mamba3
