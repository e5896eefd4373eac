// The stages of the scan, in the order that a forward and a backward pass run them. Each queues its kernels.
// The three sweeps have only their records here: dispatch.h picks their kernels.
#pragma once

#include "parameters.h"
#include "scan/problem.h"

namespace mamba3 {

// ---- Both directions

// The results that get zeros past the last offset of cu_seqlens. Any may be absent.
struct Tail {
  Rows y;
  uint4* checkpoints;
  Operands grad;  // those that have an axis of tokens
};

// Fills the tables of chunks from cu_seqlens or seq_idx, and clears the tail. A dense batch gets its tables from
// build_tables.
cudaError_t plan_packed(const Problem& p, const Tail& tail, cudaStream_t stream);

// Fills `keys`, for float32.
cudaError_t split_keys(const Problem& p, cudaStream_t stream);

// Fills weights, phases and bases, and writes what the sweep does not of a final state, if that is present.
cudaError_t build_tables(const Problem& p, const State& final, cudaStream_t stream);

// After a sweep that needs no tables and has written `ssm` and `angle`: the rest of the final state.
cudaError_t finish_states(const Problem& p, const State& final, cudaStream_t stream);

// The gradient of the sweep's result: y's, or with `by_rank` that of each rank's Y, in bfloat16 or float32.
struct Upstream {
  Rows dy;
  bool by_rank;
  const float* dssm;  // of the final state; may be null
};

// Finds what each part's own tokens add to the state (in reverse, its gradient) that it hands on.
struct CarrySweep {
  Carry carry;
  Upstream upstream;  // in reverse only
  bool as_gradients;  // as in OutputSweep
};

// Adds what reaches it from all earlier parts to the state of each segment's last part.
cudaError_t join_carry(const Problem& p, const Carry& carry, bool reverse, cudaStream_t stream);

// After a carry that ran to the ends of the rows: what it left there, as (B, H, P, N).
cudaError_t export_carry(const Problem& p, const Carry& carry, bool reverse, float* ssm, cudaStream_t stream);

// ---- Forward

struct OutputSweep {
  Carry carry;
  Rows y;
  bool by_rank;        // write each rank's Y, before norm, gate and sum
  float* ssm;          // the final one; may be null
  uint4* checkpoints;  // see checkpoints.h; may be null
  bool block_floats;   // with by_rank: in place of 16-bit floats, the format of block_floats.cuh
  bool as_gradients;   // round the operands as the gradient sweeps do, which float16 otherwise does not
  bool adds;           // to what y holds
  Values angle;        // the final one, for a sweep that needs no tables; may be absent
  bool spread;         // the card has a multiprocessor for each unit of each segment
};

// y from each rank's Y, with the output norm. Y is in block floats for float16. In 16 bits each key block has a Y of
// its own, and they follow each other in memory.
cudaError_t normalize(const Problem& p, const Rows& Y, const Rows& y, int parts, cudaStream_t stream);

// ---- Backward

struct NormGradients {
  Rows Y;  // in block floats or float32; replaced by its gradient, in bfloat16 or float32
  Rows dy, dz;
  int parts;
  float *mimo_o, *mimo_z;  // (parts, H, R, P)
  float* norm_weight;      // (parts, H, P)
};

cudaError_t normalize_backward(const Problem& p, const NormGradients& g, cudaStream_t stream);

// The units of one slice add their dq or dk into one buffer.
struct Slicing {
  int length;     // units a slice
  int per_group;  // slices
  int planes;     // of a slice: one for each warp that writes any
};

// The 8-byte elements that one warp's share of a slice's sum takes.
constexpr int64_t plane_size(const Problem& p) {
  return (int64_t{p.tokens} + p.max_sequences) / 2 * p.tiles * 8 * p.ranks;
}

// Products of the state and its gradient where an interval begins: one warp's share.
struct BoundaryProducts {
  float dtheta[kMaxPairs];  // <dS, J S>
  float level[2];           // <dS, S>, in two parts
};

// Mamba-2's sums for each unit and token, all (units, tokens). A chunk's first `read` and last `write` would enter no
// gradient. They hold instead what the whole chunk reads from the carried state and writes to it, to float32 accuracy.
// A FusedSweep leaves the first as it is, and puts the pairs on either side of the chunk in the last.
struct DecaySums {
  float* read;   // the pairs of this query with the keys before its chunk
  float* write;  // the pairs of this key with all later queries, less those of this query with its chunk's earlier keys
  float* dt;     // the gradient of dt as a weight
};

// What the sweeps leave for each unit and token.
struct TokenSums {
  float* level;  // (units, tokens): the gradient of the token's level as a query
  float* later;  // (units, tokens): the gradients of its two weights
  float* self;
  float* dtheta;                 // (units, rotated_panels, tokens, 32): the gradient of its angle; undefined past Na
  DecaySums mamba2;              // in place of the above
  BoundaryProducts* boundaries;  // (intervals, units, 4 warps)
};

// One record serves both sweeps: the forward one finds dq and dz, the reverse one dk and dv.
struct GradientSweep {
  Carry carry;  // its states serve the reverse sweep; the forward one starts from the checkpoints
  Slicing slicing;
  int* turns;  // (1 + segments * units), zeros: see turns.cuh
  Upstream upstream;
  const uint4* checkpoints;
  TokenSums sums;
  Rows dvalue;   // dz or dv
  uint2* dkeys;  // (slices, planes, plane_size): see slices.cuh
  float* ssm;    // where a sweep leaves a sequence: the final state, or the initial one's gradient; may be null
  float* bias;   // (segments * head_units, H, R, N)
  float* mimo;   // (segments, H, R, P): mimo_o's or mimo_v's; may be null, as may the next two
  float* mimo_z;
  float* D;  // (segments * head_units * 4 warps, H), or for Mamba-2 (segments, H, P)
};

// Both of those as one sweep in reverse. Each of its thread blocks finds the states of one interval at a time again,
// and keeps them in a slot that it holds while it runs.
struct FusedSweep {
  GradientSweep queries, keys;  // they share the turns of the first
  int slots;
  int* taken;     // (slots), zeros
  uint4* states;  // (slots, replayed_states, checkpoint_pieces)
};

// How far each block of a fused sweep has come, for the stages that follow it: see follower.cuh.
struct SweepProgress {
  // A chunk's sums are all written once this many further chunks have been counted, or once the count is kFinished.
  static constexpr int kLag = 4, kFinished = INT32_MAX;
  const int* chunks;  // (segments, units), counted from the segment's end. Null to wait for the kernel before instead
  Cut cut;
  int wave_segments;  // that run at once
};

// The most chunks that one sequence has in one interval.
constexpr int replayed_states(const Problem& p) { return (1 << p.interval_shift) / p.chunk_tokens + 1; }

// dq or dk from the slices' sums, or both.
struct SliceSums {
  Slicing slicing;
  int count;
  struct {
    uint2* dkeys;
    Rows result;
  } each[2];
};

cudaError_t sum_slices(const Problem& p, const SliceSums& sums, const SweepProgress& progress, cudaStream_t stream);

// What a sequence's two states add to the gradients of one head's tokens.
struct Ends {
  float dtheta_at_end[kMaxPairs];  // <dK, J K> + d angle of the final state
  float dtheta_inside[kMaxPairs];  // that, plus <dS, J S> of the final state
  float level_at_end;              // <dS, S> of the final state
  float level_at_start;            // and of the one that enters the first token
  float later;                     // the gradient of the weight of the initial state's key
};

struct StateGradients {
  State dfinal, dinitial;
  const float* final_ssm;  // Mamba-3 needs it with dfinal.ssm
  Rows dk, dv;
  Ends* ends;     // (sequences, H)
  float* k_bias;  // (sequences, H, R, N); needed with dfinal.k
  float* mimo_v;  // (sequences, H, R, P); may be null
};

cudaError_t state_gradients(const Problem& p, const StateGradients& g, cudaStream_t stream);

struct TokenGradients {
  TokenSums sums;
  const Ends* ends;              // may be null
  Values angles, adt, dt, trap;  // where the heads of `angles` are one place in memory, it gets their sum
  bool fused;                    // the sums are a FusedSweep's
};

cudaError_t token_gradients(const Problem& p, const TokenGradients& g, const SweepProgress& progress,
                            cudaStream_t stream);

// Mamba-2's form of that.
cudaError_t decay_gradients(const Problem& p, const TokenGradients& g, const SweepProgress& progress,
                            cudaStream_t stream);

}  // namespace mamba3
