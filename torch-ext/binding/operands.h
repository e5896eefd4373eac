// The tensors that the scan's and the step's operators start with.
#pragma once

#include "boxed_call.h"

// The schemas' lists of tensors: `type` is Tensor or Tensor!, and `prefix` starts each name.
#define MAMBA3_STATE(type, prefix) \
  type "? " prefix "angle, " type "? " prefix "ssm, " type "? " prefix "k, " type "? " prefix "v"
#define MAMBA3_TOKENS(type, prefix)                                                                                   \
  type " " prefix "q, " type " " prefix "k, " type " " prefix "v, " type "? " prefix "q_bias, " type "? " prefix      \
       "k_bias, " type "? " prefix "mimo_v, " type "? " prefix "mimo_o, " type "? " prefix "angles, " type " " prefix \
       "adt, " type " " prefix "dt, " type "? " prefix "trap, " type "? " prefix "z, " type "? " prefix               \
       "mimo_z, " type "? " prefix "D, " type "? " prefix "norm_weight, "
#define MAMBA3_OPERANDS(type, prefix) MAMBA3_TOKENS(type, prefix) MAMBA3_STATE(type, prefix "state_")

namespace mamba3 {

struct StateTensors {
  const Tensor *angle, *ssm, *k, *v;

  explicit StateTensors(BoxedCall& call)
      : angle(call.maybe_tensor()), ssm(call.maybe_tensor()), k(call.maybe_tensor()), v(call.maybe_tensor()) {}
};

// The inputs or their gradients, in the order of MAMBA3_OPERANDS.
struct OperandTensors {
  BoxedCall& call;
  const Tensor *q = call.tensor(), *k = call.tensor(), *v = call.tensor();
  const Tensor *q_bias = call.maybe_tensor(), *k_bias = call.maybe_tensor();
  const Tensor *mimo_v = call.maybe_tensor(), *mimo_o = call.maybe_tensor();
  const Tensor *angles = call.maybe_tensor(), *adt = call.tensor(), *dt = call.tensor(), *trap = call.maybe_tensor();
  const Tensor *z = call.maybe_tensor(), *mimo_z = call.maybe_tensor();
  const Tensor *D = call.maybe_tensor(), *norm_weight = call.maybe_tensor();
  const StateTensors state{call};

  bool mamba2() const { return !q_bias; }
};

}  // namespace mamba3
