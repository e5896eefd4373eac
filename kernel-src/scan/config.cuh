// The sizes that kernels are compiled for, and the way from a problem to them.
#pragma once

#include <type_traits>

#include "device/operands.cuh"
#include "scan/problem.h"

namespace mamba3 {

// `Io` is the dtype of q, k, v, z and y, and `Math` the form of the products' operands.
template <class Io_, int R_, int Panels, bool Mamba2,
          class Math = std::conditional_t<std::is_same_v<Io_, F32>, F32, Bf16>>
struct Config {
  using Io = Io_;
  using Tile = typename Operand<Math>::Tile;
  using Fragment = typename Operand<Math>::Fragment;
  static constexpr bool kWide = std::is_same_v<Io, F32>, kHalf = std::is_same_v<Math, F16>;
  static constexpr int R = R_;
  static constexpr int kPanels = Panels;
  static constexpr int kTiles = kWide ? 2 * Panels : Panels;  // of 16 bits, in a chunk of Q or K
  static constexpr bool kMamba2 = Mamba2;
  static constexpr int T = kChunkRows / R;  // tokens a chunk
  // A thread's tokens are 8k + 2c + e for k < kTokenGroups, so j = r * kTokenGroups + k.
  static constexpr int kTokenGroups = T / 8;
  // Q and K are held times this, so that a bias and a rotation do not take them past float16.
  static constexpr float kKeyScale = kHalf && !Mamba2 ? 0.5f : 1;

  // The forward pass multiplies in the inputs' own precision.
  using Forward = Config<Io, R, Panels, Mamba2, Io>;

  static MAMBA3_DEVICE Fragment round(const Accumulator& sums) { return Operand<Math>::round(sums); }
};

// Returns body(Io, R), with the problem's dtype and padded rank as types.
template <class Body>
auto with_types(const Problem& p, Body body) {
  const auto with_io = [&](auto io) {
    if (p.ranks == 1) return body(io, std::integral_constant<int, 1>{});
    if (p.ranks == 2) return body(io, std::integral_constant<int, 2>{});
    return p.ranks == 4 ? body(io, std::integral_constant<int, 4>{}) : body(io, std::integral_constant<int, 8>{});
  };
  return p.dtype == Dtype::Bfloat16 ? with_io(Bf16{}) : p.dtype == Dtype::Float16 ? with_io(F16{}) : with_io(F32{});
}

// Returns body(Config), for the problem's number of panels.
template <class Io, int R, bool Mamba2 = false, class Body>
auto with_config(const Problem& p, Body body) {
  constexpr bool kWide = std::is_same_v<Io, F32>;
  using Narrowest = Config<Io, R, block_panels(kWide, R, 1), Mamba2>;
  using Widest = Config<Io, R, block_panels(kWide, R, kMaxWidth), Mamba2>;
  return p.panels == 1 ? body(Narrowest{}) : body(Widest{});
}

}  // namespace mamba3
