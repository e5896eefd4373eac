// The operators that work on a pool with delayed writes.
#pragma once

#include <cmath>

#include "delayed.h"
#include "device.h"
#include "operands.h"

namespace mamba3 {

// `dtype` counts as Dtype does.
#define MAMBA3_DELAYED_POOL                                                                                     \
  "Tensor! pages, Tensor! marks, int P, int N, int R, int Na, int window, int dtype, bool lossless, int seed, " \
  "Tensor? indices, int null_index, "

// Returns the indices.
inline const Tensor* take_pool(BoxedCall& call, DelayedPool& pool, Slots& slots) {
  const auto heads = [](const Tensor* t) {
    return Rows{static_cast<char*>(t->data_ptr()), 4 * t->stride(0), 4 * t->stride(1)};
  };
  const Tensor* pages = call.tensor();
  pool.H = narrow(pages->size(1)), pool.pages = heads(pages), pool.marks = heads(call.tensor());
  for (int* size : {&pool.P, &pool.N, &pool.R, &pool.Na, &pool.window}) *size = narrow(call.scalar<int64_t>());
  pool.dtype = static_cast<Dtype>(call.scalar<int64_t>()), pool.lossless = call.scalar<bool>();
  pool.seed = static_cast<uint32_t>(call.scalar<int64_t>());
  const Tensor* indices = call.maybe_tensor();
  slots = {call.integers(indices), pages->size(0), call.scalar<int64_t>()};
  return indices;
}

#define MAMBA3_DELAYED_STEP \
  MAMBA3_DELAYED_POOL "Tensor? cu_seqlens, Tensor? num_accepted, int longest, bool early, Tensor! y, "

// Returns y.
inline const Tensor* take_step(BoxedCall& call, DelayedStep& s) {
  const Tensor *indices = take_pool(call, s.pool, s.slots), *cu_seqlens = call.maybe_tensor();
  s.J = indices && indices->dim() == 2 ? narrow(indices->size(1)) : 0;
  s.cu_seqlens = call.integers(cu_seqlens), s.num_accepted = call.integers(call.maybe_tensor());
  s.longest = narrow(call.scalar<int64_t>()), s.early = call.scalar<bool>();
  const Tensor* y = call.tensor();
  s.y = y->data_ptr(), s.y_dtype = dtype_of(code_of(*y)), s.S = narrow(y->size(1));
  s.sequences = narrow(cu_seqlens ? cu_seqlens->size(0) - 1 : y->size(0));
  return y;
}

inline int32_t code_of(Dtype dtype) {
  return dtype == Dtype::Float32 ? kFloat32 : dtype == Dtype::Bfloat16 ? kBfloat16 : kFloat16;
}

// The next argument, as a contiguous copy if need be.
inline Parameter take_parameter(BoxedCall& call) {
  const Tensor* t = call.maybe_tensor();
  if (t && (!t->is_contiguous() || reinterpret_cast<uintptr_t>(t->data_ptr()) % 8))
    return {call.floats(t), Dtype::Float32};
  const Values values = call.values(t);
  return {values.data, values.dtype};
}

// The next argument, (H), as the same for every token.
inline Values take_heads(BoxedCall& call) {
  const Values t = call.values(call.maybe_tensor());
  return {t.data, {0, t.stride[0]}, t.dtype};
}

// The next argument, D, which is (H) or (H, P).
inline void take_skip(BoxedCall& call, DelayedStep& s) {
  const Values D = call.values(call.maybe_tensor());
  if (D.stride[1] == 0) s.scalars[s.kSkip] = {D.data, {0, D.stride[0]}, D.dtype};
  if (D.stride[1] != 0) s.D = D;
}

inline void launch_step(BoxedCall& call, const Tensor& y, DelayedStep& s) {
  s.early = s.early && call.workspace.needed() == 0;  // a copy of a parameter may be the kernel just before
  launch_beside(call, y, delayed_step, s);
}

constexpr char kDelayedStep[] = MAMBA3_SCHEMA(
    "delayed_step", MAMBA3_DELAYED_STEP
    "Tensor q, Tensor k, Tensor v, Tensor? q_bias, Tensor? k_bias, Tensor? mimo_v, Tensor? mimo_o, Tensor? angles, "
    "Tensor? adt, Tensor dt, Tensor? trap, Tensor? z, Tensor? mimo_z, Tensor? D, Tensor? norm_weight, "
    "bool interleaved, float norm_eps, Tensor? A, Tensor? dt_bias, bool dt_softplus, float dt_lowest, float "
    "dt_highest");

inline void run_delayed_step(BoxedCall& call) {
  DelayedStep s{};
  const Tensor *y = take_step(call, s), *q = call.tensor();
  const auto vectors = [&](const Tensor* t) { return call.rows(t, code_of(s.pool.dtype), 2); };
  const auto parameters = [&](auto&... t) { ((t = take_parameter(call)), ...); };
  Values &dt = s.scalars[s.kDt], &decay = s.scalars[s.kDecay], &trap = s.scalars[s.kTrap],
         &dt_bias = s.scalars[s.kDtBias];
  s.G = narrow(q->size(3)), s.q = vectors(q), s.k = vectors(call.tensor()), s.v = vectors(call.tensor());
  parameters(s.biases[0], s.biases[1], s.mimo_v, s.mimo_o);
  s.angles = call.values(call.maybe_tensor()), decay = call.values(call.maybe_tensor());
  dt = call.values(call.tensor()), trap = call.values(call.maybe_tensor()), s.z = vectors(call.maybe_tensor());
  parameters(s.mimo_z), take_skip(call, s), parameters(s.norm_weight);
  s.interleaved = call.scalar<bool>(), s.norm_eps = static_cast<float>(call.scalar<double>());
  if (const Values A = take_heads(call); A.data) decay = A, s.decay = Decay::A;
  dt_bias = take_heads(call), s.dt_softplus = call.scalar<bool>();
  s.dt_lowest = static_cast<float>(call.scalar<double>()), s.dt_highest = static_cast<float>(call.scalar<double>());
  launch_step(call, *y, s);
}

// The projection is (B, S, width) in the pool's dtype, with contiguous rows in the order z, v, k, q, dt, a, trap,
// angles.
constexpr char kDelayedProjection[] = MAMBA3_SCHEMA(
    "delayed_projection", MAMBA3_DELAYED_STEP
    "Tensor projection, Tensor? k_weight, Tensor? q_weight, Tensor? dt_bias, Tensor? q_bias, Tensor? k_bias, "
    "Tensor? mimo_v, Tensor? mimo_o, Tensor? mimo_z, Tensor? D, Tensor? norm_weight, int G, float eps, float A_floor, "
    "bool interleaved");

inline void run_delayed_projection(BoxedCall& call) {
  DelayedStep s{};
  const Tensor* y = take_step(call, s);
  const Values x = call.values(call.tensor());
  const auto parameters = [&](auto&... t) { ((t = take_parameter(call)), ...); };
  parameters(s.key_weights[1], s.key_weights[0]), s.scalars[s.kDtBias] = take_heads(call);
  parameters(s.biases[0], s.biases[1], s.mimo_v, s.mimo_o, s.mimo_z);
  take_skip(call, s), parameters(s.norm_weight);
  s.G = narrow(call.scalar<int64_t>());
  s.norm_eps = static_cast<float>(call.scalar<double>()), s.A_floor = static_cast<float>(call.scalar<double>());
  s.interleaved = call.scalar<bool>(), s.dt_softplus = true, s.dt_highest = INFINITY, s.decay = Decay::RawRate;

  const int64_t size = x.dtype == Dtype::Float32 ? 4 : 2, batch = x.stride[0], token = s.S > 1 ? x.stride[1] : 0;
  STD_TORCH_CHECK(token < kMaxStride, "mamba3: one token's row is too wide for the CUDA kernels");
  char* column = static_cast<char*>(x.data);
  const auto vectors = [&](int ranks, int heads, int width) {
    const Rows rows{column, size * batch, size * width, uint32_t(size * token), uint32_t(size * heads * width)};
    return column += size * ranks * heads * width, rows;
  };
  const auto scalars = [&] { return Values{vectors(1, s.pool.H, 1).data, {batch, 1, token}, x.dtype}; };
  s.z = vectors(1, s.pool.H, s.pool.P), s.v = vectors(1, s.pool.H, s.pool.P);
  s.k = vectors(s.pool.R, s.G, s.pool.N), s.q = vectors(s.pool.R, s.G, s.pool.N);
  for (int i = 0; i < 3; ++i) s.scalars[i] = scalars();
  s.angles = {column, {batch, token, 0, 1}, x.dtype};
  launch_step(call, *y, s);
}

constexpr char kMoveDelayed[] =
    MAMBA3_SCHEMA("move_delayed", MAMBA3_DELAYED_POOL MAMBA3_STATE("Tensor!", "") ", bool into_pool");

// On the way out, ssm is contiguous float32.
inline void run_move_delayed(BoxedCall& call) {
  DelayedMove move{};
  take_pool(call, move.pool, move.slots);
  const StateTensors state(call);
  move.sequences = narrow(state.ssm->size(0)), move.ssm = call.floats(state.ssm);
  move.angle = call.values(state.angle), move.k = call.values(state.k), move.v = call.values(state.v);
  move.into_pool = call.scalar<bool>();
  launch_beside(call, *state.ssm, move_delayed, move);
}

}  // namespace mamba3
