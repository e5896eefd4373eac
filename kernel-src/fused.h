// The small operations around the scan and the projections, and their gradients. They compute in float32.
// Every tensor is a matrix in any strides. A weight is a matrix of one row.
#pragma once

#include <cuda_runtime_api.h>

#include "parameters.h"
#include "tensors.h"

namespace mamba3 {

// ---- total = x + residual, and its RMS norm or layer norm

struct Norm {
  static constexpr int kWidest = 8192;
  int64_t rows;
  int width;
  Values total, weight;
  float eps;
  bool rms;  // not a layer norm
};

struct AddNorm : Norm {
  Values x, residual, bias;  // the last two may be absent
  Values normed;
};

struct AddNormGradients : Norm {
  Values dnormed, dtotal;   // either may be absent
  Values dx, dresidual;     // the same numbers, each in its dtype; the second may be absent
  int parts;                // from add_norm_parts
  Partials dweight, dbias;  // either may be absent
};

cudaError_t add_norm(const AddNorm& a, cudaStream_t stream);
int add_norm_parts(const Norm& n, int processors);
cudaError_t add_norm_backward(const AddNormGradients& g, cudaStream_t stream);

// ---- The first half of a row times silu of the second. All tensors have one dtype, and contiguous rows

struct Swiglu {
  int64_t rows;
  int width;
  Values x;            // (rows, 2 * width)
  Values result;       // (rows, width); in backward it may be absent, or be dresult itself
  Values dresult, dx;  // in backward only
};

cudaError_t swiglu(const Swiglu& a, cudaStream_t stream);
cudaError_t swiglu_backward(const Swiglu& a, cudaStream_t stream);

// ---- k and q after their RMS norms, dt = softplus(dt + dt_bias), and A dt

struct ScanInputs {
  static constexpr int kWidest = 256;  // N
  int64_t rows;
  int vectors, N, H;  // vectors of k in a row, and as many of q
  Values x;           // (rows, 2 * vectors * N + 2 * H): k, q, dt, a
  Values weights[2];  // of k and of q
  Values dt_bias;
  float eps, A_floor;
  // The results, or in backward their gradients.
  Values keys[2];  // (rows, vectors * N)
  Values dt, adt;  // (rows, H)
};

struct ScanInputGradients {
  Values x;  // the gradients of k and q may be its own columns
  Partials weights[2], dt_bias;
};

cudaError_t scan_inputs(const ScanInputs& a, cudaStream_t stream);
int scan_inputs_parts(const ScanInputs& a, int processors);
cudaError_t scan_inputs_backward(const ScanInputs& a, const ScanInputGradients& g, cudaStream_t stream);

// ---- Mamba-2's dt = clamp(softplus(raw + bias)), and A dt. These are not matrices

struct Mamba2Steps {
  int B, S, H;
  Values raw;      // (B, S, H)
  Values A, bias;  // (H); the second may be absent
  bool softplus;
  float lowest, highest;
  Values dt, adt;  // (B, H, S): the results, or in backward their gradients
};

struct Mamba2StepGradients {
  Values raw;
  Partials A, bias;
};

cudaError_t mamba2_steps(const Mamba2Steps& a, cudaStream_t stream);
int64_t mamba2_steps_parts(const Mamba2Steps& a);
cudaError_t mamba2_steps_backward(const Mamba2Steps& a, const Mamba2StepGradients& g, cudaStream_t stream);

// ---- Each row's cross-entropy

struct CrossEntropy {
  static constexpr int kIgnored = -100;  // a target whose loss and gradient are zero
  int64_t rows;
  int width;
  Values logits;     // contiguous rows that start at multiples of 16 bytes, and may be overwritten up to the next
  Integers targets;  // one outside the row gives a loss of NaN
  float* losses;
  float scale;  // unless it is 0, the logits are replaced by this times the gradient of the loss
};

cudaError_t cross_entropy(const CrossEntropy& a, cudaStream_t stream);

// ---- result = factor x, rounded once

struct Scale {
  int64_t size;
  Values x, result;  // (1, size)
  const float* factor;
};

cudaError_t scale(const Scale& a, cudaStream_t stream);

// ---- table[ids[i]] += rows[order[i]] for every i, rounded once

struct AddRows {
  int64_t tokens;
  int width;
  Values table, rows;          // of one dtype
  const int64_t *ids, *order;  // the ids are sorted
};

cudaError_t add_rows(const AddRows& a, cudaStream_t stream);

// ---- The first column of each row's highest logit

struct Argmax {
  static constexpr int kNone = -1;  // for a row that holds a NaN, or is all -inf
  int64_t rows;
  int width;
  Values logits;  // contiguous rows
  int64_t* columns;
};

cudaError_t argmax(const Argmax& a, cudaStream_t stream);

}  // namespace mamba3
