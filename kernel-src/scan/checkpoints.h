// The layout of the checkpoints that the forward pass leaves for the backward pass: (key blocks, intervals, units,
// panels * 64 * 64), in bfloat16. Those of float32 inputs are float32, each state in the order of the registers that
// hold it.
#pragma once

#include "scan/problem.h"

namespace mamba3 {

// log2 of an interval's tokens. The gradients of angles and adt gather rounding with each chunk of an interval, and
// shorter intervals need more checkpoints.
constexpr int interval_shift(int R) { return R == 1 ? 8 : 7; }

// The 16-byte pieces of one unit's checkpoint.
constexpr int checkpoint_pieces(int tiles) { return tiles * 2 * kPanelPairs * kUnitWidth * sizeof(uint16_t) / 16; }

// In bfloat16, the piece that has columns 32 half + 8j + 2c + e of one row of a panel, for j < 4 and e < 2. One thread
// holds those, whichever way a sweep deals out the rows.
constexpr int checkpoint_piece(int panel, int half, int row, int c) {
  return ((2 * panel + half) * kUnitWidth + row) * 4 + c;
}

// The pieces of all of one key block's checkpoints.
constexpr int64_t block_checkpoint_pieces(const Problem& p) {
  return int64_t{p.intervals} * p.units * checkpoint_pieces(p.tiles);
}

}  // namespace mamba3
