// The operators around the scan and the projections.
#pragma once

#include "device.h"
#include "fused.h"

namespace mamba3 {

constexpr char kAddNorm[] =
    MAMBA3_SCHEMA("add_norm",
                  "Tensor x, Tensor? residual, Tensor weight, Tensor? bias, float eps, bool rms, Tensor! normed, "
                  "Tensor! total");

inline void run_add_norm(BoxedCall& call) {
  const Tensor* x = call.tensor();
  AddNorm a{x->size(0), narrow(x->size(1)), call.vec2s(x), call.vec2s(call.maybe_tensor())};
  a.weight = call.vec2s(call.tensor()), a.bias = call.vec2s(call.maybe_tensor());
  a.eps = static_cast<float>(call.scalar<double>()), a.rms = call.scalar<bool>();
  a.normed = call.values(call.tensor()), a.total = call.values(call.tensor());
  launch_beside(call, *x, add_norm, a);
}

constexpr char kSwiglu[] = MAMBA3_SCHEMA("swiglu", "Tensor x, Tensor! result");

inline void run_swiglu(BoxedCall& call) {
  const Tensor *x = call.tensor(), *result = call.tensor();
  launch_beside(call, *x, swiglu, Swiglu{x->size(0), narrow(result->size(1)), call.vec2s(x), call.values(result)});
}

constexpr char kScanInputs[] =
    MAMBA3_SCHEMA("scan_inputs",
                  "Tensor x, Tensor k_weight, Tensor q_weight, Tensor dt_bias, float eps, float A_floor, "
                  "Tensor! keys, Tensor! steps");

inline void run_scan_inputs(BoxedCall& call) {
  const Tensor* x = call.tensor();
  ScanInputs a{x->size(0)};
  a.x = call.vec2s(x), a.weights[0] = call.vec2s(call.tensor()), a.weights[1] = call.vec2s(call.tensor());
  a.dt_bias = call.values(call.tensor());
  a.eps = static_cast<float>(call.scalar<double>()), a.A_floor = static_cast<float>(call.scalar<double>());
  const Tensor *keys = call.tensor(), *steps = call.tensor();
  a.keys = call.values(keys), a.steps = call.values(steps);
  a.vectors = narrow(keys->size(2)), a.N = narrow(keys->size(3)), a.H = narrow(steps->size(2));
  launch_beside(call, *x, scan_inputs, a);
}

}  // namespace mamba3
