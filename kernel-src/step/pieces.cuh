// How a warp moves a state: a few rows at a time, and adjacent columns in each lane.
#pragma once

#include "device/values.cuh"

namespace mamba3 {

constexpr int kRows = 8;    // of the state, that a warp has in flight
constexpr int kWidth = 4;   // columns a lane
constexpr int kLine = 128;  // bytes

// kWidth adjacent numbers of the state.
template <Dtype D>
struct Piece {
  using Bits = uint2;
  using Type = std::conditional_t<D == Dtype::Bfloat16, Bf16, F16>;
  static MAMBA3_DEVICE void get(Bits bits, float (&x)[kWidth]) {
    const float2 low = Type::unpack(bits.x), high = Type::unpack(bits.y);
    x[0] = low.x, x[1] = low.y, x[2] = high.x, x[3] = high.y;
  }
  static MAMBA3_DEVICE Bits of(const float (&x)[kWidth]) { return {Type::pack(x[0], x[1]), Type::pack(x[2], x[3])}; }
};

template <>
struct Piece<Dtype::Float32> {
  using Bits = uint4;
  static MAMBA3_DEVICE void get(Bits bits, float (&x)[kWidth]) { from_bits(bits, x); }
  static MAMBA3_DEVICE Bits of(const float (&x)[kWidth]) { return to_bits(x); }
};

// kWidth numbers from shared memory.
MAMBA3_DEVICE void load_piece(float (&x)[kWidth], const float* shared) {
  Piece<Dtype::Float32>::get(*reinterpret_cast<const uint4*>(shared), x);
}

}  // namespace mamba3
