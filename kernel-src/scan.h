// The Mamba-3 scan on the GPU. docs/internals/algorithm.md derives it, in the names used here.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "tensors.h"

namespace mamba3 {

struct Shape {
  int B, S, H, G, P, N, R, Na;  // B * S < 2^29, H < 2^15; P a multiple of 4 and N of 16, both up to 256; R up to 8
  int sequences;                // rows of a state: B, or as many as cu_seqlens packs
  Dtype dtype;                  // of every Rows
  // R = 1 with lambda = 1, and no biases, angles, mimo or norm. A state is its ssm alone, and D is (H, P).
  bool mamba2;
  bool interleaved;
  float norm_eps;
  bool by_rank;          // y and dy are each rank's Y; a 16-bit dy is bfloat16. Not with z, mimo_o or norm_weight
  bool batch_invariant;  // the forward pass cuts no sequence
  // At most one of these. The tokens past the last offset are padding, and get zeros in every result. With seq_idx a
  // row's first sequence takes the row's state, and its last one gives it.
  Integers cu_seqlens, seq_idx;
};

struct State {
  Values angle;  // (n, H, Na)
  float* ssm;    // (n, H, P, N), contiguous, 8-byte aligned
  Values k, v;   // (n, R, H, N) and (n, H, P)
};

// The inputs, or their gradients. The rows of q and k are 16-byte aligned, and all other rows to 4 elements.
// The gradients of the parameters (q_bias to norm_weight) are contiguous.
struct Operands {
  Rows q, k, v, z;
  Values angles, adt, dt, trap;
  Values q_bias, k_bias, mimo_v, mimo_o, mimo_z, D, norm_weight;
  State initial;
};

// Where a call runs and where it gets its workspace: `allocate(context, bytes)` is called once, and its memory,
// aligned to 256 bytes, must stay valid for the work queued on the stream. If it returns null, nothing is queued.
struct Queue {
  int device;
  cudaStream_t stream;
  void* (*allocate)(void* context, size_t bytes);
  void* context;
};

// scan_forward leaves scan_backward a checkpoint of each head for each started interval of the B * S tokens.
struct CheckpointLayout {
  int interval;  // tokens
  int bytes;     // of one checkpoint
};

// `wide` is whether the dtype is float32.
CheckpointLayout checkpoint_layout(bool wide, int R, int P, int N);

// Whether scan_forward would take these v and z however their rows are aligned.
bool reads_unaligned_values(const Shape& shape, const Operands& in, const Rows& y, int device);

// `final` and `checkpoints` may be absent. These functions throw std::runtime_error if a launch fails.
void scan_forward(const Shape& shape, const Operands& in, const Rows& y, const State& final, void* checkpoints,
                  const Queue& queue);

// A third of a pass, for Mamba-3 without cu_seqlens. Without dy, `result` gets the final state. With it, `result.ssm`
// gets the gradient of the initial ssm through y.
void scan_summary(const Shape& shape, const Operands& in, const Rows& dy, const State& result, const Queue& queue);

// Each field of `dfinal` may be absent. `grad` has a tensor wherever `in` has one. If `grad.angles` has a stride of 0
// over the heads, it gets the sum over them.
void scan_backward(const Shape& shape, const Operands& in, const void* checkpoints, const Rows& dy, const State& dfinal,
                   const Operands& grad, const Queue& queue);

}  // namespace mamba3
