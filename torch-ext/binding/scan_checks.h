// Whether the scan's kernels take these tensors. A plain call without gradients relies on this alone; where it fails,
// the Python package finds out why. So it must accept nothing that scan/checks.py or scan/cuda.py refuses.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "operands.h"

namespace mamba3 {

inline bool kernels_take(const OperandTensors& in, const Tensor* cu_seqlens, const Tensor* seq_idx) {
  const auto q = in.q->sizes(), v = in.v->sizes();
  const bool mamba3 = in.q_bias && in.k_bias && in.angles && in.trap;
  const bool mamba2 =
      !(in.q_bias || in.k_bias || in.angles || in.trap || in.mimo_v || in.mimo_o || in.mimo_z || in.norm_weight);
  if (q.size() != 5 || v.size() != 4 || (mamba3 ? in.angles->dim() != 4 : !mamba2 || q[2] != 1) ||
      (cu_seqlens && cu_seqlens->dim() != 1))
    return false;
  const int64_t B = q[0], S = q[1], R = q[2], G = q[3], N = q[4], H = v[2], P = v[3],
                Na = mamba3 ? in.angles->size(3) : 0;
  const int64_t n = cu_seqlens ? cu_seqlens->size(0) - 1 : B;
  if (std::min({B, S, R, G, N, H, P, n}) < 1 || H % G != 0 || 2 * Na > N || (in.mimo_z && !in.z)) return false;
  if (R > 8 || P > 256 || P % 4 != 0 || N > 256 || N % 16 != 0 || B * S >= 1 << 29 || H >= 1 << 15) return false;
  if ((cu_seqlens && B != 1) ||
      (code_of(*in.v) != kBfloat16 && code_of(*in.v) != kFloat16 && code_of(*in.v) != kFloat32))
    return false;

  const int32_t device_type = device_type_of(*in.v), device = in.v->get_device_index();
  using Sizes = std::initializer_list<int64_t>;
  const auto placed = [&](const Tensor& t, Sizes expected) {
    const auto sizes = t.sizes();
    return std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end()) &&
           device_type_of(t) == device_type && t.get_device_index() == device;
  };
  const auto floats = [&](std::initializer_list<const Tensor*> tensors, Sizes expected) {
    return std::all_of(tensors.begin(), tensors.end(), [&](const Tensor* t) {
      const int32_t code = t ? code_of(*t) : kFloat32;
      return (code == kFloat32 || code == kBfloat16 || code == kFloat16 || code == kFloat64) &&
             (!t || placed(*t, expected));
    });
  };
  const auto integers = [&](const Tensor* t, Sizes expected) {
    return !t || ((code_of(*t) == kInt32 || code_of(*t) == kInt64) && placed(*t, expected));
  };
  return floats({in.q, in.k}, {B, S, R, G, N}) && floats({in.v, in.z}, {B, S, H, P}) &&
         floats({in.q_bias, in.k_bias}, {H, R, N}) && floats({in.mimo_v, in.mimo_o, in.mimo_z}, {H, R, P}) &&
         floats({in.angles}, {B, S, H, Na}) && floats({in.adt, in.dt, in.trap}, {B, H, S}) &&
         (mamba3 ? floats({in.D}, {H}) : floats({in.D}, {H, P})) && floats({in.norm_weight}, {H, P}) &&
         floats({in.state.angle}, {n, H, Na}) && floats({in.state.ssm}, {n, H, P, N}) &&
         floats({in.state.k}, {n, R, H, N}) && floats({in.state.v}, {n, H, P}) && integers(cu_seqlens, {n + 1}) &&
         integers(seq_idx, {B, S});
}

}  // namespace mamba3
