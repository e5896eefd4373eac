// Angles as integer fractions of a turn, which wrap by themselves and add up the same in any order.
#pragma once

#include "device/functions.cuh"
#include "scan/problem.h"

namespace mamba3 {

// Good to about 1e-7, absolute. fast_tanh would not do: its error adds up along the sequence.
MAMBA3_DEVICE float precise_tanh(float x, float factor = 1) {
  return fmaf(-2 * factor, fast_reciprocal(1 + fast_exp2(2 * kLog2e * x)), factor);
}

// For a gate. The hardware's tanh is good to 2^-11, which float32 would show.
template <bool Wide>
MAMBA3_DEVICE float gate_tanh(float x) {
  return Wide ? precise_tanh(x) : fast_tanh(x);
}

// In 2^-32 turns.
MAMBA3_DEVICE uint32_t to_phase(float turns) {
  return static_cast<uint32_t>(__float2int_rn((turns - rintf(turns)) * 0x1p32f));
}

// The same from 2^-32 turns. A conversion to 64 bits drops the whole turns from its lower half.
MAMBA3_DEVICE uint32_t wrap_phase(float phase) { return static_cast<uint32_t>(__float2ll_rn(phase)); }

// In [0, 2 pi). It rounds to the nearest, since a state's angle may pass through it at every token.
MAMBA3_DEVICE float to_radians(uint32_t phase) {
  return static_cast<float>((phase + 0x100) >> 9) * (2 * kPi * 0x1p-23f);
}

MAMBA3_DEVICE Rotation rotation_by(float radians) { return {__cosf(radians), __sinf(radians)}; }

// <(da, db), J (a, b)> with J the quarter turn: the gradient of the angle that rotated (a, b).
MAMBA3_DEVICE float angle_gradient(float da, float db, float a, float b) { return db * a - da * b; }

// The column of q and k that holds the first (side 0) or the second element of one of the key block's pairs.
MAMBA3_DEVICE int pair_column(const Problem& p, int pair, int side) {
  return p.interleaved ? 2 * (p.first_pair + pair) + side : p.first_pair + pair + side * (p.N / 2);
}

// The key block's i-th column, counted from the left.
MAMBA3_DEVICE int block_column(const Problem& p, int i) {
  if (p.interleaved || p.mamba2) return 2 * p.first_pair + i;
  return p.first_pair + (i < p.pairs ? i : i - p.pairs + p.N / 2);
}

MAMBA3_DEVICE int rotated_pairs(const Problem& p) { return kPanelPairs * p.rotated_panels; }

// Where a token's 32 pairs of one panel start, in a table with a row for each head or unit.
MAMBA3_DEVICE int64_t pairs_offset(const Problem& p, int row, int panel, int token) {
  return ((int64_t{row} * p.rotated_panels + panel) * p.tokens + token) * kPanelPairs;
}

MAMBA3_DEVICE uint16_t* token_phases(const Problem& p, int head, int plane, int token) {
  return p.phases + ((int64_t{head} * p.phase_planes + plane) * p.tokens + token) * kPanelPairs;
}

MAMBA3_DEVICE uint32_t* chunk_bases(const Problem& p, int head, int chunk) {
  return p.bases + (int64_t{head} * p.max_chunks + chunk) * rotated_pairs(p);
}

}  // namespace mamba3
