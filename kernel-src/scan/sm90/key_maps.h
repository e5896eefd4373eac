// The tensor maps through which Hopper's sweeps fetch a chunk of q and k.
#pragma once

#include "scan/problem.h"

namespace mamba3::sm90 {

// The driver wants a current context for this, which warpgroups::compiled_for has seen to.
inline cudaError_t encode_key_maps(Problem& p) {
  const int sizes[] = {p.key_width, p.S, p.R, p.G, p.B}, box[] = {2 * kPanelPairs, p.chunk_tokens, p.ranks, 1, 1};
  const cudaError_t error = encode_tensor_map(p.key_maps[0], p.keys[0], sizes, box);
  return error != cudaSuccess ? error : encode_tensor_map(p.key_maps[1], p.keys[1], sizes, box);
}

}  // namespace mamba3::sm90
