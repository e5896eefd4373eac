// Functions of a few numbers that the scan, the step and the fused kernels share.
#pragma once

#include <cmath>

#include "device/ptx.cuh"

namespace mamba3 {

constexpr float kPi = 3.14159265358979f;
constexpr float kLog2e = 1.44269504088896f;

MAMBA3_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2e * x)); }
MAMBA3_DEVICE float silu(float x) { return x * sigmoid(x); }
MAMBA3_DEVICE float silu_slope(float x, float sigmoid_x) { return fmaf(x * sigmoid_x, 1 - sigmoid_x, sigmoid_x); }

// Linear from where torch's is.
MAMBA3_DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

struct Rotation {
  float cos, sin;

  MAMBA3_DEVICE float2 apply(float a, float b) const { return {a * cos - b * sin, a * sin + b * cos}; }
  MAMBA3_DEVICE float2 undo(float a, float b) const { return {a * cos + b * sin, b * cos - a * sin}; }
};

}  // namespace mamba3
