// The small operations around the scan and the projections, without gradients. They compute in float32.
// Every width is even, and every tensor can be moved as vectors of two (device/vec2.cuh).
#pragma once

#include <cuda_runtime_api.h>

#include "tensors.h"

namespace mamba3 {

struct AddNorm {
  static constexpr int kWidest = 8192;
  int64_t rows;
  int width;
  Values x, residual;   // (rows, width); the residual may be absent
  Values weight, bias;  // (width); the bias may be absent
  float eps;
  bool rms;  // not a layer norm
  Values normed, total;
};

cudaError_t add_norm(const AddNorm& a, cudaStream_t stream);

struct Swiglu {
  int64_t rows;
  int width;
  Values x, result;  // (rows, 2 * width) and (rows, width)
};

cudaError_t swiglu(const Swiglu& a, cudaStream_t stream);

struct ScanInputs {
  int64_t rows;
  int vectors, N, H;  // vectors of k in a row, and as many of q
  Values x;           // (rows, 2 * vectors * N + 2 * H): k, q, dt, a
  Values weights[2];  // (N), of k and of q
  Values dt_bias;     // (H), in any stride
  float eps, A_floor;
  Values keys;   // (2, rows, vectors, N): k and q
  Values steps;  // (2, rows, H): dt and A dt
};

cudaError_t scan_inputs(const ScanInputs& a, cudaStream_t stream);

}  // namespace mamba3
