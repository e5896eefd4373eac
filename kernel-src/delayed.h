// Pools with delayed writes, for Mamba-3 and Mamba-2. docs/internals/algorithm.md derives the step under "Decoding".
#pragma once

#include "pools.h"

namespace mamba3 {

constexpr int kLongestDraft = 8;

// Where one head's ring stands. Zeros are an empty ring.
struct alignas(16) Mark {
  int start, count;  // the position of the oldest entry, and how many there are
  int drafted;       // how many of them the last call added, and an acceptance may take back
  int writes;        // of the state so far, which seeds its rounding
};

// delayed/page.cuh has the layout of a page.
struct DelayedPool {
  int H, P, N, R, Na;  // P and N multiples of 16, N up to 256, and R up to 8
  int window;          // up to 16; a ring has one entry more
  Dtype dtype;         // of q, k, v and z
  bool lossless;       // the state is float32, and else bfloat16
  uint32_t seed;
  Rows pages, marks;  // (slots, H), as batch and head; 16-byte aligned
};

// A contiguous tensor, 8-byte aligned, which may be absent.
struct Parameter {
  const void* data;
  Dtype dtype;
};

// What a token's second scalar is, from which its A dt follows.
enum class Decay : int { Adt, A, RawRate };

// From 1 to kLongestDraft tokens of each sequence, and no more than the window.
struct DelayedStep {
  // In an array, since each quarter of a warp loads one of them.
  enum Scalar : int { kDt, kDecay, kTrap, kDtBias, kSkip, kScalars };

  DelayedPool pool;
  Slots slots;            // with a second axis, of size J: see `settled`
  Integers cu_seqlens;    // may be absent
  Integers num_accepted;  // of each sequence's last draft; absent means all
  int J;                  // 0 without that axis
  int sequences, S, longest, G;
  Decay decay;
  bool early;  // no kernel that may still run writes the pool, the indices or the parameters
  bool interleaved, dt_softplus;
  float norm_eps, A_floor, dt_lowest, dt_highest;

  Rows q, k, v, z;                   // (B, S, R, G, N) and (B, S, H, P), in the pool's dtype; z may be absent
  Values scalars[kScalars];          // (B, H, S). The last three may be absent
  Values angles;                     // (B, S, H, Na)
  Values D;                          // (H, P), in place of that scalar; or absent
  Parameter biases[2];               // (H, R, N), of q and of k; absent means zeros
  Parameter key_weights[2];          // (N). With them q and k get their RMS norm
  Parameter mimo_v, mimo_o, mimo_z;  // (H, R, P); absent means ones
  Parameter norm_weight;             // (H, P)
  void* y;                           // (B, S, H, P), contiguous
  Dtype y_dtype;                     // bfloat16 in a bfloat16 pool
};

cudaError_t delayed_step(const DelayedStep& s, cudaStream_t stream);

// Between a pool and complete states, one row a sequence.
struct DelayedMove {
  DelayedPool pool;
  Slots slots;
  int sequences;
  float* ssm;          // (n, H, P, N), contiguous
  Values angle, k, v;  // as in StateValues. On the way in, absent means zeros
  bool into_pool;      // padding is skipped on the way in, and reads as zeros on the way out
};

cudaError_t move_delayed(const DelayedMove& move, cudaStream_t stream);

}  // namespace mamba3
