// kernel-src/device/sm90/half_tile.cuh for the emulator.
#pragma once

#include "device/tile.cuh"

namespace mamba3 {

struct HalfAccumulator {
  float x[16];
  float& at(int j, int h, int e) { return x[4 * j + 2 * h + e]; }
};

template <Into I>
void multiply_half(HalfAccumulator& d, const Tile& a, const Tile& b, int half) {
  Accumulator whole;
  multiply<kSet, kPlain, kTransposed>(whole, a, b);
  for (int i = 0; i < 16; ++i) d.x[i] = (I == kAdd ? d.x[i] : 0) + whole.x[16 * half + i];
}

}  // namespace mamba3
