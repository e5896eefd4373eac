// v, z, y and their gradients, which move between global memory and registers without touching shared memory.
#pragma once

#include "scan/stages.h"
#include "scan/sweeps/walk.cuh"

namespace mamba3 {

// A number for each of a thread's tokens and its two columns of the values.
template <class C>
struct PerValue {
  float x[C::K][2][2];  // (k, h, e)
};

// Calls body(k, address) for the 8 bytes that this lane moves of each token 8k + g below `tokens`.
template <class C, class Body>
MAMBA3_DEVICE void for_rows(const Rows& t, char* first, int tokens, Body body) {
  char* own = in_global(first) + (t.token * lane_row() + 32 * warp() + 8 * lane_column());
#pragma unroll
  for (int k = 0; k < C::K; ++k) {
    if (8 * k < tokens - lane_row()) body(k, reinterpret_cast<uint2*>(own + t.token * (8 * k)));
  }
}

// A thread's share of one chunk of a tensor, in 16 bits. It is fetched ahead, and transposed when first needed.
template <class C>
struct Slab {
  uint2 x[C::K] = {};

  static MAMBA3_DEVICE Slab fetch(const Rows& t, char* first, int tokens) {
    Slab slab;
    for_rows<C>(t, first, tokens, [&](int k, const uint2* address) { slab.x[k] = load_once(address); });
    return slab;
  }

  MAMBA3_DEVICE void transpose() {
#pragma unroll
    for (int k = 0; k < C::K; ++k) x[k] = {transpose_matrix(x[k].x), transpose_matrix(x[k].y)};
  }

  template <class Type = typename C::Io>
  MAMBA3_DEVICE PerValue<C> numbers() const {
    PerValue<C> result;
#pragma unroll
    for (int k = 0; k < C::K; ++k) {
      const float2 first = Type::unpack(x[k].x), second = Type::unpack(x[k].y);
      result.x[k][0][0] = first.x, result.x[k][0][1] = first.y;
      result.x[k][1][0] = second.x, result.x[k][1][1] = second.y;
    }
    return result;
  }
};

template <class C, class Type = typename C::Io>
MAMBA3_DEVICE void store_values(const Rows& t, char* first, int tokens, const PerValue<C>& values) {
  Slab<C> slab;
#pragma unroll
  for (int k = 0; k < C::K; ++k) {
    const auto& x = values.x[k];
    slab.x[k] = {Type::pack(x[0][0], x[0][1]), Type::pack(x[1][0], x[1][1])};
  }
  slab.transpose();
  for_rows<C>(t, first, tokens, [&](int k, uint2* address) { *address = slab.x[k]; });
}

// Asks L2 for a chunk's v, dy and z: one warp for each, and one line a token. It is set up ahead of a product, during
// which shared memory is slow to answer.
template <class C>
class ValuePrefetch {
 public:
  MAMBA3_DEVICE ValuePrefetch(const Problem& p, const Rows* dy, const Stop& stop, bool wants_v, bool wants_z) {
    const int w = warp();
    stride_ = w == 1 ? p.in.v.token : w == 3 || !dy ? p.in.z.token : dy->token;
    first_ = (&stop.v)[max(w - 1, 0)];
    tokens_ = (w == 1 && wants_v) || (w == 2 && dy) || (w == 3 && wants_z) ? count(stop.chunk) : 0;
  }

  MAMBA3_DEVICE void start() const {
#pragma unroll
    for (int pass = 0; pass < C::T; pass += 32) {
      if (pass + lane() < tokens_) prefetch_to_l2(first_ + stride_ * (pass + lane()));
    }
  }

 private:
  const char* first_;
  uint32_t stride_;
  int tokens_;
};

// D, mimo_v, mimo_o and half of mimo_z: silu(2x) = x + x tanh(x). Ranks and columns that do not exist are zero.
template <class C>
struct Mimo {
  RankTable<C::R> v, o, half_z;
  float D;

  MAMBA3_DEVICE void fill(const Problem& p, const Unit& unit) {
    const auto fill_one = [&](RankTable<C::R>& table, const Values& mimo, float factor) {
      table.fill([&](int h, int r) {
        const float x = read_or(1, mimo, unit.head, min(r, p.R - 1), min(unit.column(h), p.P - 1));
        return unit.column(h) < p.P && r < p.R ? factor * x : 0.0f;
      });
    };
    fill_one(v, p.in.mimo_v, 1), fill_one(o, p.in.mimo_o, 1), fill_one(half_z, p.in.mimo_z, 0.5f);
    if (threadIdx.x == 0) D = read_or(0, p.in.D, unit.head);
  }
};

// Each rank's copy of the values, times its row of the table.
template <class C>
MAMBA3_DEVICE Sums spread(const PerValue<C>& values, const RankTable<C::R>& table) {
  const PerRank<C::R> factor = table.get();
  Sums result;
  for_elements<C>(result, [&](int r, int k, int h, int e, float& x) { x = values.x[k][h][e] * factor.x[h][r]; });
  return result;
}

// The transpose of spread.
template <class C>
MAMBA3_DEVICE PerValue<C> gather(const Sums& matrix, const RankTable<C::R>& table) {
  const PerRank<C::R> factor = table.get();
  PerValue<C> result{};
  for_elements<C>(matrix, [&](int r, int k, int h, int e, float x) { result.x[k][h][e] += x * factor.x[h][r]; });
  return result;
}

template <class C>
MAMBA3_DEVICE Sums gate(const PerValue<C>& z, const Mimo<C>& mimo) {
  Sums gates = spread(z, mimo.half_z);
#pragma unroll
  for (float& half : gates.x) half = fmaf(half, fast_tanh(half), half);
  return gates;
}

// One chunk of the gradient that reaches the scan from above.
template <class C>
struct UpstreamSlabs {
  Slab<C> dy[C::R], z;

  static MAMBA3_DEVICE UpstreamSlabs fetch(const Problem& p, const Upstream& up, const Stop& stop, const Unit& unit) {
    const int tokens = unit.tokens(stop.chunk);
    UpstreamSlabs slabs;
    slabs.dy[0] = Slab<C>::fetch(up.dy, stop.y, tokens);
    slabs.z = Slab<C>::fetch(p.in.z, stop.z, p.in.z.data && !up.by_rank ? tokens : 0);
    if (up.by_rank) {
#pragma unroll
      for (int r = 1; r < C::R; ++r) slabs.dy[r] = Slab<C>::fetch(up.dy, stop.y + r * up.dy.rank, r < p.R ? tokens : 0);
    }
    return slabs;
  }

  // Returns use(dY), and leaves dy[0] and z transposed. Each branch has its own copy of `use`, whose arithmetic
  // fills the gaps between the gate's special-function instructions.
  template <class Use>
  MAMBA3_DEVICE Packed with_gradient(const Problem& p, const Upstream& up, const Mimo<C>& mimo, Use use) {
    if (MAMBA3_SELDOM(up.by_rank)) {
      PerValue<C> ranks[C::R];
#pragma unroll
      for (int r = 0; r < C::R; ++r) {
        dy[r].transpose();
        ranks[r] = dy[r].template numbers<Bf16>();
      }
      Sums dY;
      for_elements<C>(dY, [&](int r, int k, int h, int e, float& x) { x = ranks[r].x[k][h][e]; });
      return use(dY);
    }
    if (!p.in.z.data) {
      dy[0].transpose();
      return use(spread(dy[0].numbers(), mimo.o));
    }
    z.transpose(), dy[0].transpose();
    Sums dY = gate(z.numbers(), mimo);
    multiply_elements(dY, spread(dy[0].numbers(), mimo.o));
    return use(dY);
  }
};

}  // namespace mamba3
