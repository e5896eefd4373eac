// Zeros for the tokens past the last offset of cu_seqlens. They are padding, and belong to no chunk.
#pragma once

#include "device/values.cuh"
#include "scan/checkpoints.h"
#include "scan/stages.h"

namespace mamba3 {

// The work of one of `threads` threads on the tokens from `first` on.
struct TailWriter {
  const Problem& p;
  const int first, thread, threads;

  MAMBA3_DEVICE void clear(const Tail& tail) const {
    clear(tail.y, p.H, p.by_rank ? p.R : 1, p.P);
    clear(tail.grad.q, p.G, p.R, p.N), clear(tail.grad.k, p.G, p.R, p.N);
    clear(tail.grad.v, p.H, 1, p.P), clear(tail.grad.z, p.H, 1, p.P);
    if (tail.grad.angles.data) {
      each(p.H * p.Na, [&](int token, int i) { write(0, tail.grad.angles, 0, token, i / p.Na, i % p.Na); });
    }
    clear(tail.grad.adt), clear(tail.grad.dt), clear(tail.grad.trap);

    // Nothing reads these checkpoints, but the operator returns them.
    const int64_t each_block = block_checkpoint_pieces(p), used = each_block / p.intervals * intervals_before(p, first);
    for (int block = 0; tail.checkpoints && block < p.key_blocks; ++block) {
      for (int64_t i = used + thread; i < each_block; i += threads) tail.checkpoints[block * each_block + i] = {};
    }
  }

 private:
  // Calls body(token, i) for i < width.
  template <class Body>
  MAMBA3_DEVICE void each(int width, Body body) const {
    for (int token = first + thread / 32; token < p.S; token += threads / 32) {
      for (int i = thread % 32; i < width; i += 32) body(token, i);
    }
  }

  MAMBA3_DEVICE void clear(const Rows& t, int heads, int ranks, int columns) const {
    const int vectors = columns / (p.wide ? 2 : 4);
    if (!t.data) return;
    each(heads * ranks * vectors, [&](int token, int i) {
      reinterpret_cast<uint2*>(row(t, 0, token, i / vectors % heads, i / vectors / heads))[i % vectors] = {};
    });
  }

  // (B, H, S)
  MAMBA3_DEVICE void clear(const Values& t) const {
    if (t.data) each(p.H, [&](int token, int head) { write(0, t, 0, head, token); });
  }
};

}  // namespace mamba3
