// How a step turns q and k.
#pragma once

#include "device/functions.cuh"

namespace mamba3 {

// Into [0, 2 pi).
MAMBA3_DEVICE float wrapped_angle(float theta) {
  theta = fmaf(-2 * kPi, floorf(theta * (0.5f / kPi)), theta);
  return theta < 0 || theta >= 2 * kPi ? 0 : theta;  // rounding at the seam
}

// Turns two pairs. A vector of two holds one pair if they are interleaved, and otherwise one side of both.
MAMBA3_DEVICE void rotate_quad(float2 (&x)[2], const Rotation* rotations, bool interleaved) {
  const float2 first = rotations[0].apply(x[0].x, interleaved ? x[0].y : x[1].x);
  const float2 second = rotations[1].apply(interleaved ? x[1].x : x[0].y, x[1].y);
  x[0] = {first.x, interleaved ? first.y : second.x}, x[1] = {interleaved ? second.x : first.y, second.y};
}

}  // namespace mamba3
