// The operators around the scan and the projections. Their tensors are matrices, and the parameters vectors.
#pragma once

#include "device.h"
#include "fused.h"
#include "partials.h"

namespace mamba3 {

// A vector as a matrix of one row.
inline Values one_row(BoxedCall& call, const Tensor* t) {
  const Values vector = call.values(t);
  return {vector.data, {0, vector.stride[0]}, vector.dtype};
}

// A matrix, or a contiguous tensor of any other rank as the matrix of its rows.
inline Values matrix(BoxedCall& call, const Tensor* t) {
  return !t || t->dim() == 2 ? call.values(t) : Values{t->data_ptr(), {t->sizes().back(), 1}, dtype_of(code_of(*t))};
}

inline int64_t count_rows(const Tensor& t) { return t.numel() / std::max<int64_t>(t.sizes().back(), 1); }

#define MAMBA3_NORM_OF(total) total " total, Tensor weight, float eps, bool rms, "

inline Norm take_row_norm(BoxedCall& call, const Tensor* total) {
  Norm n{count_rows(*total), narrow(total->sizes().back()), matrix(call, total), one_row(call, call.tensor())};
  n.eps = static_cast<float>(call.scalar<double>()), n.rms = call.scalar<bool>();
  return n;
}

constexpr char kAddNorm[] =
    MAMBA3_SCHEMA("add_norm", MAMBA3_NORM_OF("Tensor!") "Tensor x, Tensor? residual, Tensor? bias, Tensor! normed");

inline void run_add_norm(BoxedCall& call) {
  const Tensor* total = call.tensor();
  const AddNorm a{take_row_norm(call, total), matrix(call, call.tensor()), matrix(call, call.maybe_tensor()),
                  one_row(call, call.maybe_tensor()), matrix(call, call.tensor())};
  launch_beside(call, *total, add_norm, a);
}

constexpr char kAddNormBackward[] =
    MAMBA3_SCHEMA("add_norm_backward", MAMBA3_NORM_OF("Tensor") "Tensor? dnormed, Tensor? dtotal, Tensor! dx, "
                                                                "Tensor!? dresidual, Tensor!? dweight, Tensor!? dbias");

inline void run_add_norm_backward(BoxedCall& call) {
  const Tensor* total = call.tensor();
  AddNormGradients g{take_row_norm(call, total), call.values(call.maybe_tensor()), call.values(call.maybe_tensor()),
                     call.values(call.tensor()), call.values(call.maybe_tensor())};
  g.parts = add_norm_parts(g, processors_beside(*total));
  g.dweight = partials_of(call, call.maybe_tensor(), g.parts),
  g.dbias = partials_of(call, call.maybe_tensor(), g.parts);
  launch_beside(call, *total, add_norm_backward, g);
}

inline Swiglu take_swiglu(BoxedCall& call, const Tensor* x) {
  return {count_rows(*x), narrow(x->sizes().back() / 2), x->dim() == 2 ? call.contiguous_rows(x) : matrix(call, x)};
}

constexpr char kSwiglu[] = MAMBA3_SCHEMA("swiglu", "Tensor x, Tensor! result");

inline void run_swiglu(BoxedCall& call) {
  const Tensor* x = call.tensor();
  Swiglu s = take_swiglu(call, x);
  s.result = matrix(call, call.tensor());
  launch_beside(call, *x, swiglu, s);
}

constexpr char kSwigluBackward[] =
    MAMBA3_SCHEMA("swiglu_backward", "Tensor x, Tensor dresult, Tensor! dx, Tensor!? result");

inline void run_swiglu_backward(BoxedCall& call) {
  const Tensor* x = call.tensor();
  Swiglu s = take_swiglu(call, x);
  s.dresult = call.contiguous_rows(call.tensor());
  s.dx = call.values(call.tensor()), s.result = call.values(call.maybe_tensor());
  launch_beside(call, *x, swiglu_backward, s);
}

#define MAMBA3_SCAN_INPUTS(type)                                                                            \
  "Tensor x, Tensor k_weight, Tensor q_weight, Tensor dt_bias, float eps, float A_floor, " type " k, " type \
  " q, " type " dt, " type " adt"

inline ScanInputs take_scan_inputs(BoxedCall& call, const Tensor* x) {
  const Tensor *k_weight = call.tensor(), *q_weight = call.tensor(), *dt_bias = call.tensor();
  const int N = narrow(k_weight->size(0)), H = narrow(dt_bias->size(0));
  return {x->size(0),
          narrow((x->size(1) / 2 - H) / N),
          N,
          H,
          call.values(x),
          {one_row(call, k_weight), one_row(call, q_weight)},
          one_row(call, dt_bias),
          static_cast<float>(call.scalar<double>()),
          static_cast<float>(call.scalar<double>()),
          {call.values(call.tensor()), call.values(call.tensor())},
          call.values(call.tensor()),
          call.values(call.tensor())};
}

constexpr char kScanInputs[] = MAMBA3_SCHEMA("scan_inputs", MAMBA3_SCAN_INPUTS("Tensor!"));

inline void run_scan_inputs(BoxedCall& call) {
  const Tensor* x = call.tensor();
  launch_beside(call, *x, scan_inputs, take_scan_inputs(call, x));
}

// Here k, q, dt and adt are the gradients of those results.
constexpr char kScanInputsBackward[] =
    MAMBA3_SCHEMA("scan_inputs_backward",
                  MAMBA3_SCAN_INPUTS("Tensor") ", Tensor! dx, Tensor! dk_weight, Tensor! dq_weight, Tensor! ddt_bias");

inline void run_scan_inputs_backward(BoxedCall& call) {
  const Tensor* x = call.tensor();
  const ScanInputs a = take_scan_inputs(call, x);
  const auto partials = [&, parts = scan_inputs_parts(a, processors_beside(*x))] {
    return partials_of(call, call.tensor(), parts);
  };
  launch_beside(call, *x, scan_inputs_backward, a,
                ScanInputGradients{call.values(call.tensor()), {partials(), partials()}, partials()});
}

#define MAMBA3_STEPS(type) \
  "Tensor raw, Tensor A, Tensor? bias, bool softplus, float lowest, float highest, " type " dt, " type " adt"

inline Mamba2Steps take_mamba2_steps(BoxedCall& call, const Tensor* raw) {
  return {narrow(raw->size(0)),
          narrow(raw->size(1)),
          narrow(raw->size(2)),
          call.values(raw),
          call.values(call.tensor()),
          call.values(call.maybe_tensor()),
          call.scalar<bool>(),
          static_cast<float>(call.scalar<double>()),
          static_cast<float>(call.scalar<double>()),
          call.values(call.tensor()),
          call.values(call.tensor())};
}

constexpr char kMamba2Steps[] = MAMBA3_SCHEMA("mamba2_steps", MAMBA3_STEPS("Tensor!"));

inline void run_mamba2_steps(BoxedCall& call) {
  const Tensor* raw = call.tensor();
  launch_beside(call, *raw, mamba2_steps, take_mamba2_steps(call, raw));
}

// Here dt and adt are the gradients of those results.
constexpr char kMamba2StepsBackward[] =
    MAMBA3_SCHEMA("mamba2_steps_backward", MAMBA3_STEPS("Tensor") ", Tensor! draw, Tensor! dA, Tensor!? dbias");

inline void run_mamba2_steps_backward(BoxedCall& call) {
  const Tensor* raw = call.tensor();
  const Mamba2Steps a = take_mamba2_steps(call, raw);
  const Mamba2StepGradients g{call.values(call.tensor()), partials_of(call, call.tensor(), mamba2_steps_parts(a)),
                              partials_of(call, call.maybe_tensor(), mamba2_steps_parts(a))};
  launch_beside(call, *raw, mamba2_steps_backward, a, g);
}

constexpr char kCrossEntropy[] =
    MAMBA3_SCHEMA("cross_entropy", "Tensor! logits, Tensor targets, Tensor! losses, float scale");

inline void run_cross_entropy(BoxedCall& call) {
  const Tensor* logits = call.tensor();
  const CrossEntropy a{logits->size(0),
                       narrow(logits->size(1)),
                       call.values(logits),
                       call.integers(call.tensor()),
                       static_cast<float*>(call.tensor()->data_ptr()),
                       static_cast<float>(call.scalar<double>())};
  launch_beside(call, *logits, cross_entropy, a);
}

constexpr char kScale[] = MAMBA3_SCHEMA("scale", "Tensor x, Tensor! result, Tensor factor");

inline void run_scale(BoxedCall& call) {
  const Tensor* x = call.tensor();
  const Scale a{x->numel(), one_row(call, x), one_row(call, call.tensor()),
                static_cast<const float*>(call.tensor()->data_ptr())};
  launch_beside(call, *x, scale, a);
}

constexpr char kAddRows[] = MAMBA3_SCHEMA("add_rows", "Tensor! table, Tensor rows, Tensor ids, Tensor order");

inline void run_add_rows(BoxedCall& call) {
  const Tensor *table = call.tensor(), *rows = call.tensor();
  const auto integers = [&] { return static_cast<const int64_t*>(call.tensor()->data_ptr()); };
  const AddRows a{rows->size(0), narrow(rows->size(1)), call.values(table), call.values(rows), integers(), integers()};
  launch_beside(call, *rows, add_rows, a);
}

constexpr char kArgmax[] = MAMBA3_SCHEMA("argmax", "Tensor logits, Tensor! columns");

inline void run_argmax(BoxedCall& call) {
  const Tensor* logits = call.tensor();
  const Argmax a{logits->size(0), narrow(logits->size(1)), call.contiguous_rows(logits),
                 static_cast<int64_t*>(call.tensor()->data_ptr())};
  launch_beside(call, *logits, argmax, a);
}

}  // namespace mamba3
