// Block floating point for the Y that the norm's gradient reads. Four adjacent columns of a token share one exponent,
// which gives 32 times bfloat16's precision in the same bytes. Each column's 16 bits hold a signed mantissa of 14, and
// below it two bits of the exponent.
#pragma once

#include "device/warp.cuh"

namespace mamba3 {

// A thread's two columns of a block, which are `parity` and 2 + `parity`. The lane `partner` away has the other two.
// The result's low halves hold them.
MAMBA3_DEVICE uint2 encode_block(float first, float second, int parity, int partner) {
  constexpr uint32_t kMagnitude = 0x7fffffff, kRoundingRoom = 0x800, kLeastExponent = 16, kNotFinite = 255;
  constexpr float kToInteger = 0x1.8p23f;  // a sum with it has the nearest integer in its low bits
  const uint32_t own = max(__float_as_uint(first) & kMagnitude, __float_as_uint(second) & kMagnitude);
  const uint32_t largest = max(own, __shfl_xor_sync(kAllLanes, own, partner));
  const uint32_t exponent = min(max((largest + kRoundingRoom) >> 23, kLeastExponent), kNotFinite);
  const float scale = __uint_as_float((266 - exponent) << 23);  // takes the largest to between 2^12 and 2^13
  const uint32_t pieces = exponent >> 2 * parity;
  return {__float_as_uint(fmaf(first, scale, kToInteger)) << 2 | (pieces & 3),
          __float_as_uint(fmaf(second, scale, kToInteger)) << 2 | (pieces >> 4 & 3)};
}

// If one column was not finite, none is.
MAMBA3_DEVICE void decode_block(uint2 bits, float (&columns)[4]) {
  const uint32_t pieces = (bits.x & 0x30003) | (bits.y & 0x30003) << 4;
  const float scale = __uint_as_float(((pieces | pieces >> 14) & 0xff) << 23) * 0x1p-14f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    columns[i] = scale * static_cast<int16_t>((i < 2 ? bits.x : bits.y) >> 16 * (i % 2) & 0xfffc);
  }
}

}  // namespace mamba3
