// The operators of Mamba-2's gated norm.
#pragma once

#include "device.h"
#include "gated_norm.h"
#include "partials.h"

namespace mamba3 {

#define MAMBA3_NORM "Tensor x, Tensor? z, Tensor weight, float eps, int size, bool norm_before_gate, "

inline GatedNorm take_norm(BoxedCall& call, const Tensor* x) {
  GatedNorm n{x->size(0)};
  n.x = call.values(x), n.z = call.values(call.maybe_tensor()), n.weight = call.values(call.tensor());
  n.eps = static_cast<float>(call.scalar<double>());
  n.size = narrow(call.scalar<int64_t>()), n.groups = narrow(x->size(1) / n.size);
  n.norm_before_gate = call.scalar<bool>();
  return n;
}

constexpr char kNormForward[] = MAMBA3_SCHEMA("gated_norm_forward", MAMBA3_NORM "Tensor! out");

inline void run_norm_forward(BoxedCall& call) {
  const Tensor* x = call.tensor();
  GatedNorm n = take_norm(call, x);
  n.out = call.values(call.tensor());
  launch_beside(call, *x, gated_norm_forward, n);
}

constexpr char kNormBackward[] = MAMBA3_SCHEMA(
    "gated_norm_backward", MAMBA3_NORM "Tensor dout, Tensor! dx, Tensor!? dz, Tensor!? out, Tensor! dweight");

inline void run_norm_backward(BoxedCall& call) {
  const Tensor* x = call.tensor();
  GatedNorm n = take_norm(call, x);
  GatedNormGradients d{call.values(call.tensor()), call.values(call.tensor()), call.values(call.maybe_tensor())};
  n.out = call.values(call.maybe_tensor());
  d.weight = partials_of(call, call.tensor(), gated_norm_parts(n, processors_beside(*x)));
  launch_beside(call, *x, gated_norm_backward, n, d);
}

}  // namespace mamba3
