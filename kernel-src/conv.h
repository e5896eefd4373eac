// The depthwise causal convolution: out[t] = act(bias + sum over k of weight[W - 1 - k] x[t - k]), in float32.
#pragma once

#include <cuda_runtime_api.h>

#include "parameters.h"
#include "tensors.h"

namespace mamba3 {

struct Filter {
  static constexpr int kTaps = 4;  // the largest W
  Values weight, bias;             // (C, W) and (C), contiguous; the bias may be absent
  int W;
  bool silu;
};

// What seq_idx says of 32 tokens, a bit for each.
struct alignas(8) TokenFlags {
  uint32_t opens;    // the token sees none before it: it opens a sequence other than the first, or is padding
  uint32_t padding;  // its number is negative, so its output and its gradients are zero
};

struct Conv {
  int64_t B;
  int C, S;
  Values x;        // (B, C, S), in any strides
  Values initial;  // (B, C, W - 1): the tokens before the first, or absent for zeros
  Filter filter;
  bool channel_last;  // which axis of the results is contiguous: C, or else S
  TokenFlags* flags;  // (B, flag_words(S)), or null. Bit t + 32 of a row belongs to token t
};

constexpr int flag_words(int S) { return S / 32 + 3; }

// Fills c.flags from (B, S) numbers that change where a sequence starts.
cudaError_t flag_tokens(const Conv& c, const Integers& seq_idx, cudaStream_t stream);

// `out` has x's shape and dtype.
cudaError_t conv_forward(const Conv& c, const Values& out, cudaStream_t stream);

struct ConvGradients {
  Values out, x;          // in x's shape and dtype
  Values initial;         // absent if the states are
  Partials weight, bias;  // conv_parts() each; the bias's may be absent
};

int64_t conv_parts(const Conv& c);
cudaError_t conv_backward(const Conv& c, const ConvGradients& d, cudaStream_t stream);

struct ConvUpdate {
  int64_t B, slots;
  int C, S, L;
  Values x, out;     // (B, C, S), of one dtype
  Values state;      // (slots, C, L): the last L >= W - 1 tokens
  Integers indices;  // (B), or absent. A row whose slot is outside the pool changes nothing and gives zeros
  Integers lengths;  // (B), or absent. With it the state is a ring, and x[0] goes to column lengths mod L
  int64_t null;      // a slot that is padding too
  Filter filter;
};

cudaError_t conv_update(const ConvUpdate& u, cudaStream_t stream);

// `indices` is (n, J), L is at most kTaps, and there is no ring. A sequence of up to J tokens starts from its slot
// num_accepted - 1, and the state after its token j goes to its slot j.
struct ConvDraft {
  ConvUpdate update;
  int sequences, J;
  Integers cu_seqlens, num_accepted;  // each may be absent
};

cudaError_t conv_draft(const ConvDraft& d, cudaStream_t stream);

}  // namespace mamba3
