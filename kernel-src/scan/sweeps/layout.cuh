// How a sweep lays a chunk out. A chunk's 64 rows are (rank, token), rank first, and in registers they run along
// the columns: a thread holds every rank of its tokens, so sums over ranks stay inside the thread.
//
//   values   (column of the unit) x (rank, token)    X, Y and their gradients
//   keys     (pair, side) x (rank, token)            Q, K and their gradients; h is the side of pair 8w + g
//   state    (column of the unit) x (pair, side)     8 first sides, then their 8 second sides, and so on
#pragma once

#include "device/tile.cuh"
#include "device/values.cuh"
#include "scan/chunks.cuh"
#include "scan/config.cuh"

namespace mamba3 {

static_assert(kChunkRows == kTile && kUnitWidth == kTile && kSweepWarps == kWarps);

MAMBA3_DEVICE int lane_row() { return lane() / 4; }     // g
MAMBA3_DEVICE int lane_column() { return lane() % 4; }  // c

struct Unit {
  int index, head, group;
  int first_column;
  int moves;  // all bits set if the columns of the values that this lane moves exist
  bool wide;  // they are float32; a constant of the kernel
  // They pass through shared memory, so that a warp's rows are its columns in order. Also a constant of the kernel.
  bool in_order = false;

  MAMBA3_DEVICE Unit(const Problem& p, int index, bool wide)
      : index(index),
        head(index / p.head_units),
        group(head / (p.H / p.G)),
        first_column((index - head * p.head_units) * kUnitWidth),
        moves(first_column + 16 * warp() + (wide ? 2 * lane_row() : 4 * lane_column()) < p.P ? -1 : 0),
        wide(wide) {}

  // For work that is seldom done: nothing derived from the copy is kept in registers in between.
  MAMBA3_DEVICE Unit afresh() const {
    Unit copy = *this;
    copy.index = opaque(index), copy.head = opaque(head), copy.first_column = opaque(first_column);
    return copy;
  }

  // Where a segment's partial sum goes, of a gradient to which all of a head's units add.
  MAMBA3_DEVICE int64_t part(const Problem& p, int segment) const {
    return int64_t{segment} * p.head_units + first_column / kUnitWidth;
  }

  // The tokens whose values this lane moves.
  MAMBA3_DEVICE int tokens(const Chunk& chunk) const { return count(chunk) & moves; }

  // The column of the values in row g + 8h of a warp. In this order a lane's load of 8 bytes fills both rows.
  MAMBA3_DEVICE int column(int h, int thread = threadIdx.x) const {
    const int g = thread % 32 / 4;
    return first_column + thread / 32 * 16 + (in_order ? 8 * h + g : wide ? 2 * g + h : g / 2 * 4 + 2 * h + g % 2);
  }
};

// A number for each of a thread's two rows and each rank.
template <int R>
struct alignas(4 * R) PerRank {
  float x[2][R];
};

// The same for a whole block, in shared memory.
template <int R>
struct RankTable {
  struct alignas(4 * R) Entry {
    float x[R];
  };
  Entry entries[2][kThreads / 4];

  // Fills the table with value(h, r), which the four threads that share a row have in common.
  template <class Value>
  MAMBA3_DEVICE void fill(Value value) {
#pragma unroll
    for (int i = 0; i < (R + 1) / 2; ++i) {
      const int slot = lane_column() + 4 * i;
      if (slot < 2 * R) entries[slot / R][threadIdx.x / 4].x[slot % R] = value(slot / R, slot % R);
    }
  }

  MAMBA3_DEVICE PerRank<R> get() const {
    PerRank<R> result;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Entry entry = entries[h][threadIdx.x / 4];
#pragma unroll
      for (int r = 0; r < R; ++r) result.x[h][r] = entry.x[r];
    }
    return result;
  }
};

// Sums a thread's share of a parameter's gradient over its row, and calls put(h, r, sum) in one of the four threads.
template <int R, class Put>
MAMBA3_DEVICE void finish_rows(const PerRank<R>& sums, Put put) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const float sum = sum_lanes(sums.x[h][r], 4);
      if (lane_column() == 0) put(h, r, sum);
    }
  }
}

// Calls body(r, k, h, e, element) for each of a thread's elements of a matrix whose columns are (rank, token).
template <class C, class Matrix, class Body>
MAMBA3_DEVICE void for_elements(Matrix& matrix, Body body) {
#pragma unroll
  for (int k = 0; k < C::kTokenGroups; ++k) {
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(r, k, i / 2, i % 2, matrix.at(r * C::kTokenGroups + k, i / 2, i % 2));
    }
  }
}

}  // namespace mamba3
