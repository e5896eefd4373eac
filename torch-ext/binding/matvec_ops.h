// The product of a few rows and a weight. It checks its own arguments, which costs the host less than Python would.
#pragma once

#include "device.h"
#include "fused_ops.h"
#include "matvec.h"

namespace mamba3 {

// A weight with `axes` axes and rows of `width`, beside x and in its dtype, that the kernel can read in place.
inline bool suits_matvec(const Tensor& weight, int64_t axes, int64_t width, const Tensor& x) {
  if (weight.dim() != axes || code_of(weight) != code_of(x)) return false;
  if (device_type_of(weight) != device_type_of(x) || weight.get_device_index() != x.get_device_index()) return false;
  const auto strides = weight.strides();
  return weight.sizes().back() == width && strides.back() == 1 && (axes == 1 || strides[0] % 8 == 0) &&
         reinterpret_cast<uintptr_t>(weight.data_ptr()) % 16 == 0;
}

constexpr char kMatvec[] = MAMBA3_SCHEMA("matvec",
                                         "Tensor x, Tensor weight, Tensor? norm_weight, Tensor? residual, float eps, "
                                         "bool gated, bool overlaps, Tensor! y, Tensor!? total");

inline bool run_matvec(BoxedCall& call) {
  const Tensor *x = call.tensor(), *weight = call.tensor();
  const Tensor *norm_weight = call.maybe_tensor(), *residual = call.maybe_tensor();
  const float eps = static_cast<float>(call.scalar<double>());
  const bool gated = call.scalar<bool>(), overlaps = call.scalar<bool>();
  const Tensor *y = call.tensor(), *total = call.maybe_tensor();

  const auto is_dense = [&](const Tensor& t) {
    return t.is_contiguous() && reinterpret_cast<uintptr_t>(t.data_ptr()) % 16 == 0 && t.numel() == x->numel() &&
           device_type_of(t) == device_type_of(*x) && t.get_device_index() == x->get_device_index();
  };
  const int64_t width = x->sizes().back(), outputs = y->sizes().back(), rows = width ? x->numel() / width : 0;
  if (rows < 1 || rows > Matvec::kMostRows || outputs < 1 || width % 8 || (width | outputs) >= kMaxStride) return false;
  if (code_of(*x) != kBfloat16 && (code_of(*x) != kFloat16 || norm_weight)) return false;
  if (!is_dense(*x) || !suits_matvec(*weight, 2, width, *x) || weight->size(0) != outputs << gated) return false;
  if (norm_weight && (rows > Matvec::kMostNormedRows || !suits_matvec(*norm_weight, 1, width, *x))) return false;
  if (residual && !(code_of(*residual) == kFloat32 && is_dense(*residual) && residual->sizes().equals(x->sizes())))
    return false;

  const Matvec m{narrow(rows),
                 narrow(width),
                 narrow(outputs),
                 matrix(call, x),
                 call.values(weight),
                 matrix(call, y),
                 matrix(call, norm_weight),
                 matrix(call, residual),
                 matrix(call, total),
                 eps,
                 gated,
                 overlaps};
  launch_beside(call, *x, matvec, m, processors_beside(*x));
  return true;
}

}  // namespace mamba3
