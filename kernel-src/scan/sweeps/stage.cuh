// Everything that one chunk brings into shared memory. Two stages let the next chunk arrive during this one's work.
#pragma once

#include "scan/sweeps/keys.cuh"
#include "scan/sweeps/weights.cuh"

namespace mamba3 {

template <class C, int Count>
struct Stage {
  Keys<C> keys[Count];
  Phases<C> phases;
  Weights<C> weights;

  template <class... Tensors>
  MAMBA3_DEVICE void fetch(const Problem& p, const Chunk& chunk, int index, const Unit& unit,
                           const Tensors&... tensors) {
    weights.fetch(p, chunk, unit.head);
    phases.fetch(p, chunk, index, unit.head);
    int i = 0;
    (keys[i++].fetch(p, tensors, chunk, unit.group), ...);
  }
};

}  // namespace mamba3
