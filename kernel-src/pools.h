// Moves between a pool of states and a batch.
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

// Each sequence's slot. Without indices it is the sequence's own row. One outside [0, count) is padding,
// and so is `null`.
struct Slots {
  Integers indices;
  int64_t count, null = -1;
};

struct StateValues {
  Values angle, ssm, k, v;  // (n, H, Na), (n, H, P, N), (n, R, H, N) and (n, H, P)
};

struct StateMove {
  int sequences, H, P, N, R, Na;
  StateValues from, to;
  Slots slots;
  bool into_pool;  // padding is skipped on the way in, and reads as zeros on the way out
};

cudaError_t move_states(const StateMove& move, cudaStream_t stream);

struct Padding {
  int sequences, S;
  uint16_t* y;  // (B, S, width), contiguous; a wider dtype counts as two
  int64_t width;
  Slots slots;
  Integers cu_seqlens;  // may be absent
};

// Writes zeros to the y of each sequence that is padding.
cudaError_t clear_padding(const Padding& padding, cudaStream_t stream);

}  // namespace mamba3
