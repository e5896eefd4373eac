// The operators of Mamba-2's convolution.
#pragma once

#include "conv.h"
#include "device.h"
#include "partials.h"

namespace mamba3 {

// An axis of one element may have any stride, which must not count against the tensor's alignment.
inline Values lines(BoxedCall& call, const Tensor* t) {
  if (!t || t->numel() == 0) return {};
  Values result = call.values(t);
  for (int axis = 0; axis < t->dim(); ++axis) result.stride[axis] *= t->size(axis) > 1;
  return result;
}

#define MAMBA3_FILTER "Tensor weight, Tensor? bias, bool silu, "

inline Filter take_filter(BoxedCall& call) {
  const Tensor* weight = call.tensor();
  return {call.values(weight), call.values(call.maybe_tensor()), narrow(weight->size(1)), call.scalar<bool>()};
}

#define MAMBA3_CONV "Tensor x, " MAMBA3_FILTER "Tensor? initial, Tensor? seq_idx, bool channel_last, "

// Takes the arguments after x, and queues the kernel that reads seq_idx.
inline Conv take_conv(BoxedCall& call, const Tensor* x) {
  Conv c{x->size(0), narrow(x->size(1)), narrow(x->size(2)), lines(call, x)};
  c.filter = take_filter(call), c.initial = lines(call, call.maybe_tensor());
  const Tensor* seq_idx = call.maybe_tensor();
  c.channel_last = call.scalar<bool>();
  if (seq_idx) {
    c.flags = call.workspace.take<TokenFlags>(c.B * flag_words(c.S));
    launch_beside(call, *x, flag_tokens, c, call.integers(seq_idx));
  }
  return c;
}

constexpr char kConvForward[] = MAMBA3_SCHEMA("conv_forward", MAMBA3_CONV "Tensor! out");

inline void run_conv_forward(BoxedCall& call) {
  const Tensor* x = call.tensor();
  const Conv c = take_conv(call, x);
  launch_beside(call, *x, conv_forward, c, lines(call, call.tensor()));
}

constexpr char kConvBackward[] = MAMBA3_SCHEMA(
    "conv_backward", MAMBA3_CONV "Tensor dout, Tensor! dx, Tensor! dweight, Tensor!? dbias, Tensor!? dinitial");

inline void run_conv_backward(BoxedCall& call) {
  const Tensor* x = call.tensor();
  const Conv c = take_conv(call, x);
  ConvGradients d{lines(call, call.tensor()), lines(call, call.tensor())};
  d.weight = partials_of(call, call.tensor(), conv_parts(c));
  d.bias = partials_of(call, call.maybe_tensor(), conv_parts(c));
  d.initial = lines(call, call.maybe_tensor());
  launch_beside(call, *x, conv_backward, c, d);
}

#define MAMBA3_CONV_UPDATE \
  "Tensor x, Tensor! state, " MAMBA3_FILTER "Tensor? lengths, Tensor? indices, int null_index, Tensor! out"

// Returns the indices.
inline const Tensor* take_update(BoxedCall& call, const Tensor* x, ConvUpdate& u) {
  const Tensor* state = call.tensor();
  u = {x->size(0), state->size(0), narrow(x->size(1)), narrow(x->size(2)), narrow(state->size(2))};
  u.x = lines(call, x), u.state = lines(call, state), u.filter = take_filter(call);
  u.lengths = call.integers(call.maybe_tensor());
  const Tensor* indices = call.maybe_tensor();
  u.indices = call.integers(indices), u.null = call.scalar<int64_t>(), u.out = lines(call, call.tensor());
  return indices;
}

constexpr char kConvUpdate[] = MAMBA3_SCHEMA("conv_update", MAMBA3_CONV_UPDATE);

inline void run_conv_update(BoxedCall& call) {
  const Tensor* x = call.tensor();
  ConvUpdate u;
  take_update(call, x, u);
  launch_beside(call, *x, conv_update, u);
}

constexpr char kConvDraft[] =
    MAMBA3_SCHEMA("conv_draft", MAMBA3_CONV_UPDATE ", Tensor? cu_seqlens, Tensor? num_accepted");

inline void run_conv_draft(BoxedCall& call) {
  const Tensor* x = call.tensor();
  ConvDraft d;
  const Tensor* indices = take_update(call, x, d.update);
  d.sequences = narrow(indices->size(0)), d.J = narrow(indices->size(1));
  d.cu_seqlens = call.integers(call.maybe_tensor()), d.num_accepted = call.integers(call.maybe_tensor());
  launch_beside(call, *x, conv_draft, d);
}

}  // namespace mamba3
