// The state that a sweep carries in registers, and its three forms in global memory.
#pragma once

#include "scan/checkpoints.h"
#include "scan/sequences.cuh"
#include "scan/sweeps/keys.cuh"
#include "scan/sweeps/values.cuh"

namespace mamba3 {

template <class C>
struct Carried {
  Accumulator panel[C::kPanels];
  Accumulator absorbed;  // float32 only

  template <class Body>
  MAMBA3_DEVICE void each(Body body) {
#pragma unroll
    for (int m = 0; m < C::kPanels; ++m) body(m, panel[m]);
  }

  MAMBA3_DEVICE void scale(float factor) {
    each([&](int, Accumulator& sums) { mamba3::scale(sums, factor); });
  }

  // ---- state += values * keys, as a product between these two. Tensor cores truncate each sum, which over many chunks
  // would shrink a state by more than float32 allows. So there the product is made apart, and then added.

  template <class... Others>
  MAMBA3_DEVICE void begin_products(Others&... others) {
    if constexpr (C::kWide) {
      mamba3::begin_products(others...);
    } else {
      mamba3::begin_products(panel[0], panel[C::kPanels - 1], others...);
    }
  }

  MAMBA3_DEVICE void absorb(const typename C::Fragment& values, const Keys<C>& keys) {
    if constexpr (C::kWide) {
      multiply<kSet, kPlain>(absorbed, values, keys.panel[0]);
    } else {
      each([&](int m, Accumulator& sums) { multiply<kAdd, kPlain>(sums, values, keys.panel[m]); });
    }
  }

  template <class... Others>
  MAMBA3_DEVICE void await_products(Others&... others) {
    if constexpr (C::kWide) {
      mamba3::await_products<0>(absorbed, others...);
      add_elements(panel[0], absorbed);
    } else {
      mamba3::await_products<0>(panel[0], panel[C::kPanels - 1], others...);
    }
  }

  // ---- The caller's (n, H, P, N), float32. A null pointer, or kNoRow, stands for zeros.

  MAMBA3_DEVICE void load(const Problem& p, const float* ssm, int row, const Unit& unit) {
    each([](int, Accumulator& sums) { sums = {}; });
    if (!ssm || row == kNoRow) return;
    for_quads(p, head_ssm(p, ssm, row, opaque(unit.head)), unit,
              [&](float* a, float* b, const float2* first, const float2* second) {
                const float2 x = *first, y = *second;
                a[0] = x.x, a[1] = p.interleaved ? y.x : x.y;
                b[0] = p.interleaved ? x.y : y.x, b[1] = y.y;
              });
  }

  MAMBA3_DEVICE void store(const Problem& p, float* ssm, int row, const Unit& unit) {
    if (row == kNoRow) return;
    for_quads(p, head_ssm(p, ssm, row, opaque(unit.head)), unit,
              [&](float* a, float* b, float2* first, float2* second) {
                *first = {a[0], p.interleaved ? b[0] : a[1]};
                *second = {p.interleaved ? a[1] : b[0], b[1]};
              });
  }

  // The state that enters a sequence: the initial one, and the share of the first step that its key is still owed.
  MAMBA3_DEVICE void open(const Problem& p, const Chunk& chunk, const Unit& unit) {
    const State& initial = p.in.initial;
    const int row = entering_row<false>(p, chunk);
    load(p, initial.ssm, row, unit);
    if (C::kMamba2 || !initial.ssm || row == kNoRow) return;
    const int thread = opaque(threadIdx.x), head = opaque(unit.head);
    const float owed = owed_weight(p, chunk, head);
#pragma unroll 1
    for (int r = 0; r < p.R; ++r) {
      float x[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int i = unit.column(h, thread);
        x[h] = i < p.P ? owed * read(initial.v, row, head, i) * read_or(1, p.in.mimo_v, head, r, i) : 0;
      }
      each([&](int m, Accumulator& sums) {
        const int pair = kPanelPairs * m + thread % 32;
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const float own = pair < p.pairs ? read(initial.k, row, r, head, pair_column(p, pair, side)) : 0;
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const float key = __shfl_sync(kAllLanes, own, i / 2 * 8 + thread % 4 * 2 + i % 2);
            sums.at(i / 2 * 2 + side, 0, i % 2) += x[0] * key;
            sums.at(i / 2 * 2 + side, 1, i % 2) += x[1] * key;
          }
        }
      });
    }
  }

  template <bool Reverse>
  MAMBA3_DEVICE void enter(const Problem& p, const float* dssm, const Chunk& chunk, const Unit& unit) {
    if constexpr (Reverse) {
      load(p, dssm, entering_row<true>(p, chunk), unit);
    } else {
      open(p, chunk, unit);
    }
  }

  // ---- What a segment hands on: float32, in register order

  MAMBA3_DEVICE void load(const Problem& p, const Carry& carry, int segment, const Unit& unit) {
    const float4* source = handed(p, carry, segment, unit);
    each([&](int m, Accumulator& sums) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float4 four = source[(8 * m + j) * kThreads];
        sums.x[4 * j] = four.x, sums.x[4 * j + 1] = four.y, sums.x[4 * j + 2] = four.z, sums.x[4 * j + 3] = four.w;
      }
    });
  }

  MAMBA3_DEVICE void store(const Problem& p, const Carry& carry, int segment, const Unit& unit) {
    float4* target = handed(p, carry, segment, unit);
    each([&](int m, Accumulator& sums) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        target[(8 * m + j) * kThreads] = {sums.x[4 * j], sums.x[4 * j + 1], sums.x[4 * j + 2], sums.x[4 * j + 3]};
      }
    });
  }

 private:
  static MAMBA3_DEVICE float4* handed(const Problem& p, const Carry& carry, int segment, const Unit& unit) {
    const int64_t slot = int64_t{segment} * p.units + unit.index;
    return reinterpret_cast<float4*>(carry.states + slot * C::kPanels * kTile * kTile) + threadIdx.x;
  }

  // Calls body(a, b, first, second) for each two adjacent pairs of a row: their sides in registers, and the two
  // halves of their four numbers in memory.
  template <class Float, class Body>
  MAMBA3_DEVICE void for_quads(const Problem& p, Float* ssm, const Unit& unit, Body body) {
    using Two = std::conditional_t<std::is_const_v<Float>, const float2, float2>;
    const int thread = opaque(threadIdx.x), step = p.interleaved ? 2 : 1;
    const int apart = C::kMamba2 ? 8 : p.interleaved ? 2 : p.N / 2, onward = C::kMamba2 ? 16 : 8 * step;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (unit.column(h, thread) >= p.P) continue;
      Float* own = ssm + unit.column(h, thread) * p.N + block_column(p, 0) + thread % 4 * 2 * step;
#pragma unroll
      for (int u = 0; u < 4 * C::kPanels; ++u) {
        if (8 * u >= p.pairs) continue;
        Accumulator& sums = panel[u / 4];
        body(&sums.at(u % 4 * 2, h, 0), &sums.at(u % 4 * 2 + 1, h, 0), reinterpret_cast<Two*>(own + u * onward),
             reinterpret_cast<Two*>(own + u * onward + apart));
      }
    }
  }
};

// ---- Checkpoints: see checkpoints.h

template <class C>
MAMBA3_DEVICE int64_t checkpoint_offset(const Problem& p, const Chunk& chunk, const Unit& unit) {
  return (int64_t{interval_of(p, chunk)} * p.units + opaque(unit.index)) * checkpoint_pieces(C::kTiles);
}

// A thread's share of one panel.
template <class C>
class Checkpoint {
 public:
  Checkpoint() = default;

  MAMBA3_DEVICE Checkpoint(const uint4* checkpoint, int panel, const Unit& unit) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces_[i] = checkpoint[place(panel, i, unit)];
  }

  MAMBA3_DEVICE Accumulator state() const {
    Accumulator wide{};
    Fragment narrow{};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 four = pieces_[i];
      if constexpr (C::kWide) {
        from_bits(four, wide.x + 4 * i);
      } else {
        const int j = i / 2 * 4, h = i % 2;
        narrow.at(j, h) = four.x, narrow.at(j + 1, h) = four.y;
        narrow.at(j + 2, h) = four.z, narrow.at(j + 3, h) = four.w;
      }
    }
    return C::kWide ? wide : unpack(narrow);
  }

  static MAMBA3_DEVICE void store(uint4* checkpoint, int panel, const Unit& unit, const Accumulator& state) {
    const Fragment x = pack(state);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int j = i / 2 % 2 * 4, h = i % 2;
      checkpoint[place(panel, i, unit)] =
          C::kWide ? to_bits(state.x + 4 * i) : uint4{x.at(j, h), x.at(j + 1, h), x.at(j + 2, h), x.at(j + 3, h)};
    }
  }

 private:
  static constexpr int kPieces = C::kWide ? 8 : 4;

  static MAMBA3_DEVICE int place(int panel, int i, const Unit& unit) {
    const int thread = opaque(threadIdx.x);
    if constexpr (C::kWide) return (kPieces * panel + i) * kThreads + thread;
    return checkpoint_piece(panel, i / 2, unit.column(i % 2, thread) - unit.first_column, thread % 4);
  }

  uint4 pieces_[kPieces];
};

}  // namespace mamba3
