// The sizes that kernels are compiled for, and the way from a problem to them.
#pragma once

#include <type_traits>

#include "device/ptx.cuh"
#include "scan/problem.h"

namespace mamba3 {

template <class Io_, int R_, int Panels, bool Mamba2>
struct Config {
  using Io = Io_;  // of q, k, v, z and y; products always run in bfloat16, whose range the state needs
  static constexpr int R = R_;
  static constexpr int kPanels = Panels;
  static constexpr bool kMamba2 = Mamba2;
  static constexpr int T = kChunkRows / R;  // tokens a chunk
  // A thread's tokens are 8k + 2c + e for k < kTokenGroups, so j = r * kTokenGroups + k.
  static constexpr int kTokenGroups = T / 8;
};

// Returns body(Io, R), with the problem's dtype and padded rank as types.
template <class Body>
auto with_types(const Problem& p, Body body) {
  const auto with_io = [&](auto io) {
    if (p.ranks == 1) return body(io, std::integral_constant<int, 1>{});
    return p.ranks == 2 ? body(io, std::integral_constant<int, 2>{}) : body(io, std::integral_constant<int, 4>{});
  };
  return p.dtype == Dtype::Bfloat16 ? with_io(Bf16{}) : with_io(F16{});
}

// Returns body(Config), for the problem's number of panels.
template <class Io, int R, bool Mamba2 = false, class Body>
auto with_config(const Problem& p, Body body) {
  return p.panels == 1 ? body(Config<Io, R, 1, Mamba2>{}) : body(Config<Io, R, 2, Mamba2>{});
}

}  // namespace mamba3
