// The operators that work on a pool of states.
#pragma once

#include "device.h"
#include "operands.h"
#include "step.h"

namespace mamba3 {

inline StateValues state_values(BoxedCall& call, const StateTensors& t) {
  return {call.values(t.angle), call.values(t.ssm), call.values(t.k), call.values(t.v)};
}

constexpr char kStep[] = MAMBA3_SCHEMA(
    "step",
    MAMBA3_TOKENS("Tensor", "") MAMBA3_STATE(
        "Tensor!", "state_") ", Tensor? state_indices, int null_index, bool interleaved, float norm_eps, Tensor! y");

inline void run_step(BoxedCall& call) {
  const OperandTensors in{call};
  Step s{};
  s.slots = {call.integers(call.maybe_tensor()), in.state.ssm->size(0), call.scalar<int64_t>()};
  s.interleaved = call.scalar<bool>(), s.norm_eps = static_cast<float>(call.scalar<double>());
  s.y = call.values(call.tensor());

  const auto q = in.q->sizes(), v = in.v->sizes();
  s.B = narrow(q[0]), s.R = narrow(q[1]), s.G = narrow(q[2]), s.N = narrow(q[3]);
  s.H = narrow(v[1]), s.P = narrow(v[2]), s.Na = narrow(in.angles->size(2));
  const int32_t dtype = code_of(*in.v);
  s.q = call.vec2s(in.q, dtype), s.k = call.vec2s(in.k, dtype), s.z = call.vec2s(in.z, dtype);
  s.v = call.vec2s(in.v), s.q_bias = call.vec2s(in.q_bias), s.k_bias = call.vec2s(in.k_bias);
  s.mimo_v = call.vec2s(in.mimo_v), s.mimo_o = call.vec2s(in.mimo_o), s.mimo_z = call.vec2s(in.mimo_z);
  s.norm_weight = call.vec2s(in.norm_weight), s.D = call.values(in.D), s.angles = call.values(in.angles);
  s.adt = call.values(in.adt), s.dt = call.values(in.dt), s.trap = call.values(in.trap);
  s.pool = state_values(call, in.state);
  launch_beside(call, *in.v, step, s, in.v->get_device_index());
}

constexpr char kUpdateState[] =
    MAMBA3_SCHEMA("update_state",
                  "Tensor! state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
                  "Tensor? dt_bias, Tensor? indices, int null_index, bool dt_softplus, Tensor! y");

inline void run_update_state(BoxedCall& call) {
  const Tensor *state = call.tensor(), *x = call.tensor();
  StateUpdate u{};
  u.state = call.values(state), u.x = call.values(x);
  u.dt = call.values(call.tensor()), u.A = call.values(call.tensor());
  const Tensor* keys = call.tensor();
  u.keys = call.values(keys), u.queries = call.values(call.tensor());
  u.D = call.values(call.maybe_tensor()), u.z = call.values(call.maybe_tensor());
  u.dt_bias = call.values(call.maybe_tensor());
  u.slots = {call.integers(call.maybe_tensor()), state->size(0), call.scalar<int64_t>()};
  u.dt_softplus = call.scalar<bool>(), u.y = call.values(call.tensor());
  u.B = narrow(x->size(0)), u.H = narrow(x->size(1)), u.P = narrow(x->size(2));
  u.G = narrow(keys->size(1)), u.N = narrow(keys->size(2));
  launch_beside(call, *state, update_state, u);
}

constexpr char kMoveStates[] = MAMBA3_SCHEMA(
    "move_states",
    MAMBA3_STATE("Tensor", "from_") ", " MAMBA3_STATE("Tensor!", "to_") ", Tensor? indices, int slots, bool into_pool");

inline void run_move_states(BoxedCall& call) {
  const StateTensors from(call), to(call);
  const Slots slots{call.integers(call.maybe_tensor()), call.scalar<int64_t>()};
  const bool into_pool = call.scalar<bool>();
  const auto ssm = (into_pool ? from : to).ssm->sizes();
  if (ssm[0] == 0) return;
  const StateMove move{narrow(ssm[0]),
                       narrow(ssm[1]),
                       narrow(ssm[2]),
                       narrow(ssm[3]),
                       narrow(to.k->size(1)),
                       narrow(to.angle->size(2)),
                       state_values(call, from),
                       state_values(call, to),
                       slots,
                       into_pool};
  launch_beside(call, *to.ssm, move_states, move);
}

constexpr char kClearPadding[] =
    MAMBA3_SCHEMA("clear_padding", "Tensor! y, Tensor indices, int slots, Tensor? cu_seqlens");

inline void run_clear_padding(BoxedCall& call) {
  const Tensor *y = call.tensor(), *indices = call.tensor();
  const Slots slots{call.integers(indices), call.scalar<int64_t>()};
  const Integers cu_seqlens = call.integers(call.maybe_tensor());
  const int64_t width = y->size(2) * y->size(3) * (code_of(*y) == kFloat32 ? 2 : 1);
  const Padding padding{
      narrow(indices->size(0)), narrow(y->size(1)), static_cast<uint16_t*>(y->data_ptr()), width, slots, cu_seqlens};
  launch_beside(call, *y, clear_padding, padding);
}

}  // namespace mamba3
