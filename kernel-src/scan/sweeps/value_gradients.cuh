// From Y or dX in registers to dz or dv, and to a thread's running sums for the parameters on that side.
#pragma once

#include "scan/sweeps/values.cuh"

namespace mamba3 {

template <class C>
class ValueGradients {
 public:
  // ---- The forward sweep

  MAMBA3_DEVICE void add_ungated(const Accumulator& Y, const PerValue<C>& dy) {
    if constexpr (!C::kMamba2) add_products(Y, dy);
  }

  // Returns dz.
  MAMBA3_DEVICE PerValue<C> add_gated(const Accumulator& Y, const PerValue<C>& dy, const PerValue<C>& z,
                                      const Mimo<C>& mimo) {
    const PerRank<C::R> half_z = mimo.half_z.get(), o = mimo.o.get();
    PerValue<C> dz{};
    for_elements<C>(Y, [&](int r, int k, int h, int e, float x) {
      // The gate is half (1 + tanh), and its slope in `half` is (1 + tanh) (1 + half (1 - tanh)).
      const float half = z.x[k][h][e] * half_z.x[h][r], tanh = gate_tanh<C::kWide>(half);
      const float product = x * dy.x[k][h][e], opened = fmaf(product, tanh, product);
      const float dhalf = fmaf(opened, fmaf(-half, tanh, half), opened);
      if constexpr (!C::kMamba2) mimo_.x[h][r] += opened * half, mimo_z_.x[h][r] += dhalf * z.x[k][h][e];
      dz.x[k][h][e] += dhalf * (o.x[h][r] * half_z.x[h][r]);
    });
    return dz;
  }

  // ---- The reverse sweep

  // D's gradient may nearly cancel, so it is taken before X and dY are rounded.
  MAMBA3_DEVICE void add_skip(const Accumulator& X, const Accumulator& dY) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& sum = C::kMamba2 ? mimo_.x[i / 2 % 2][0] : D_;
      sum = fmaf(X.x[i], dY.x[i], sum);
    }
  }

  // Returns dv.
  MAMBA3_DEVICE PerValue<C> add_spread(const Accumulator& dX, const PerValue<C>& v, const Mimo<C>& mimo) {
    if constexpr (!C::kMamba2) add_products(dX, v);
    return gather<C>(dX, mimo.v);
  }

  // ---- Both

  template <bool Reverse>
  MAMBA3_DEVICE void store(const Problem& p, const GradientSweep& sweep, int segment, const Unit& unit,
                           const Mimo<C>& mimo) const {
    const auto put = [&](float* target, int h, int r, float sum) {
      if (!target || unit.column(h) >= p.P || r >= p.R) return;
      target[((int64_t{segment} * p.H + unit.head) * p.R + r) * p.P + unit.column(h)] = sum;
    };
    finish_rows(mimo_, [&](int h, int r, float sum) { put(C::kMamba2 ? sweep.D : sweep.mimo, h, r, sum); });
    if constexpr (C::kMamba2) return;
    if constexpr (Reverse) {
      const float D = sum_lanes(D_);
      if (sweep.D && lane() == 0) sweep.D[(unit.part(p, segment) * kWarps + warp()) * p.H + unit.head] = D;
    } else {
      const PerRank<C::R> o = mimo.o.get();
      finish_rows(mimo_z_, [&](int h, int r, float sum) { put(sweep.mimo_z, h, r, 0.5f * o.x[h][r] * sum); });
    }
  }

 private:
  MAMBA3_DEVICE void add_products(const Accumulator& matrix, const PerValue<C>& values) {
    for_elements<C>(matrix, [&](int r, int k, int h, int e, float x) { mimo_.x[h][r] += x * values.x[k][h][e]; });
  }

  PerRank<C::R> mimo_ = {};    // mimo_o's, or in reverse mimo_v's or Mamba-2's D's
  PerRank<C::R> mimo_z_ = {};  // still without its factor mimo_o / 2
  float D_ = 0;
};

}  // namespace mamba3
