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
inline Conv take_conv(BoxedCall& call, const Tensor* x, cudaStream_t stream) {
  Conv c{x->size(0), narrow(x->size(1)), narrow(x->size(2)), lines(call, x)};
  c.filter = take_filter(call), c.initial = lines(call, call.maybe_tensor());
  const Tensor* seq_idx = call.maybe_tensor();
  c.channel_last = call.scalar<bool>();
  if (seq_idx) {
    c.flags = static_cast<TokenFlags*>(call.hold(empty({c.B, flag_words(c.S), 2}, kInt32, *x))->data_ptr());
    check_launch(flag_tokens(c, call.integers(seq_idx), stream));
  }
  return c;
}

constexpr char kConvForward[] = "cuda_conv_forward(" MAMBA3_CONV "Tensor! out) -> ()";

inline void boxed_conv_forward(StableIValue* stack, uint64_t count, uint64_t) {
  BoxedCall call(stack, count);
  const Tensor* x = call.tensor();
  const OnDevice device(*x);
  const Conv c = take_conv(call, x, device.stream());
  check_launch(conv_forward(c, lines(call, call.tensor()), device.stream()));
}

constexpr char kConvBackward[] = "cuda_conv_backward(" MAMBA3_CONV
                                 "Tensor dout, Tensor! dx, Tensor! dweight, Tensor!? dbias, Tensor!? dinitial) -> ()";

inline void boxed_conv_backward(StableIValue* stack, uint64_t count, uint64_t) {
  BoxedCall call(stack, count);
  const Tensor* x = call.tensor();
  const OnDevice device(*x);
  const Conv c = take_conv(call, x, device.stream());
  ConvGradients d{lines(call, call.tensor()), lines(call, call.tensor())};
  d.weight = partials_of(call, call.tensor(), conv_parts(c));
  d.bias = partials_of(call, call.maybe_tensor(), conv_parts(c));
  d.initial = lines(call, call.maybe_tensor());
  check_launch(conv_backward(c, d, device.stream()));
}

constexpr char kConvUpdate[] =
    "cuda_conv_update(Tensor x, Tensor! state, " MAMBA3_FILTER "Tensor? lengths, Tensor? indices, Tensor! out) -> ()";

inline void boxed_conv_update(StableIValue* stack, uint64_t count, uint64_t) {
  BoxedCall call(stack, count);
  const Tensor *x = call.tensor(), *state = call.tensor();
  const OnDevice device(*x);
  ConvUpdate u{x->size(0), state->size(0), narrow(x->size(1)), narrow(x->size(2)), narrow(state->size(2))};
  u.x = lines(call, x), u.state = lines(call, state), u.filter = take_filter(call);
  u.lengths = call.integers(call.maybe_tensor()), u.indices = call.integers(call.maybe_tensor());
  u.out = lines(call, call.tensor());
  check_launch(conv_update(u, device.stream()));
}

}  // namespace mamba3
