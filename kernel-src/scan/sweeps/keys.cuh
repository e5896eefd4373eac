// From a fetched chunk of q or k to Q or K: biased, turned, and with its columns in the order of the state's.
// Each warp works on its own 8 pairs of each block, for all 64 rows.
#pragma once

#include <type_traits>

#include "scan/sweeps/fetch.cuh"

namespace mamba3 {

MAMBA3_DEVICE bool is_turned(const Problem& p, int block) { return block == 0 || block < p.turned_blocks; }

// The turn of this thread's pair at each of its tokens.
template <class C>
struct Turns {
  Turn at[C::K][2];

  MAMBA3_DEVICE Turns(const Phases<C>& phases, int block) {
    uint32_t two[C::K < 4 ? 4 : C::K];
#pragma unroll
    for (int k = 0; k < C::K; k += 4) {
      load_matrices<true>(two + k, shared_address(&phases.since_start[block][8 * k + lane() % C::T][8 * warp()]));
    }
    const uint32_t start = __byte_perm(phases.base[kBlockPairs * block + threadIdx.x / 4], 0, 0x3232);
#pragma unroll
    for (int k = 0; k < C::K; ++k) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        // Under the exponent of 2^23, sixteen bits read as 2^23 + phase. A carry between the halves is 2^-16 turns.
        constexpr float kUnit = 2 * kPi * 0x1p-16f;
        const float biased = __uint_as_float(__byte_perm(two[k] + start, 0x4b000000, e ? 0x7632 : 0x7610));
        at[k][e] = turn_by(fmaf(biased, kUnit, -0x1p23f * kUnit));
      }
    }
  }
};

// Two bfloat16 numbers whose product is close to x. With it one packed multiply-add adds a float32 bias to two
// bfloat16 keys, with a single rounding.
MAMBA3_DEVICE uint32_t bfloat16_factors(float x) {
  uint32_t best = Bf16::pack(x, 1);
  float least = fabsf(Bf16::unpack(best).x - x);
#pragma unroll
  for (int i = 1; i < 8; ++i) {
    const float factor = 1 + 17 * i / 128.0f;
    const uint32_t both = Bf16::pack(x * (1 / factor), factor);
    const float error = fabsf(fmaf(Bf16::unpack(both).x, factor, -x));
    if (error < least) least = error, best = both;
  }
  return best;
}

template <class C>
struct Bias {
  static constexpr bool kFactored = std::is_same_v<typename C::Io, Bf16>;  // in the blocks that are not turned
  RankTable<C::R> block[C::kBlocks];

  MAMBA3_DEVICE void fill(const Problem& p, Key key, int head) {
#pragma unroll
    for (int m = 0; m < C::kBlocks && !C::kMamba2; ++m) {
      const int pair = kBlockPairs * m + threadIdx.x / 4;
      block[m].fill([&](int side, int r) {
        const float x = read(key == kQ ? p.in.q_bias : p.in.k_bias, head, min(r, p.R - 1),
                             pair_column(p, min(pair, p.N / 2 - 1), side));
        if (2 * pair >= p.N || r >= p.R) return 0.0f;
        return kFactored && !is_turned(p, m) ? __uint_as_float(bfloat16_factors(x)) : x;
      });
    }
  }
};

// Mamba-2's keys are used where they were fetched. This rounds float16 to bfloat16, and clears the rows past the
// chunk's end, which may hold another sequence's NaN.
template <class C, int Count>
MAMBA3_DEVICE void settle(Keys<C> (&keys)[Count], int tokens) {
  constexpr bool kRounds = !std::is_same_v<typename C::Io, Bf16>;
  if (!kRounds && !MAMBA3_SELDOM(tokens < C::T)) return;
  uint4* const pieces = reinterpret_cast<uint4*>(keys) + opaque(threadIdx.x);
  const auto rounded = [](uint32_t couple) { return Bf16::pack(F16::unpack(couple).x, F16::unpack(couple).y); };
#pragma unroll
  for (int i = 0; i < 4 * Count * C::kBlocks; ++i) {
    uint4& x = pieces[i * kThreads];
    if (i % 4 * 16 + static_cast<int>(threadIdx.x) / 8 >= tokens) {
      x = {};
    } else if (kRounds) {
      const uint4 raw = x;
      x = {rounded(raw.x), rounded(raw.y), rounded(raw.z), rounded(raw.w)};
    }
  }
}

// The usual chunk is full, uses every column and turns its first block alone. Code for it has no branches, which lets
// the compiler overlap its loads with other work.
enum class Form { kUsualHalves, kUsualInterleaved, kAny };

template <class C>
class Forms {
 public:
  MAMBA3_DEVICE explicit Forms(const Problem& p)
      : usual_(__shfl_sync(kAllLanes,
                           p.N == kTile * C::kBlocks && p.turned_blocks == 1 ? C::T + p.interleaved * kMark : 0, 0)) {}

  template <class Body>
  MAMBA3_DEVICE void with(int tokens, Body body) const {
    if (usual_ == tokens) {
      body(std::integral_constant<Form, Form::kUsualHalves>{});
    } else if (MAMBA3_SELDOM(usual_ != tokens + kMark)) {
      body(std::integral_constant<Form, Form::kAny>{});
    } else {
      body(std::integral_constant<Form, Form::kUsualInterleaved>{});
    }
  }

 private:
  static constexpr int kMark = 256;  // above any count
  const int usual_;  // the count of a usual chunk, marked if interleaved; through a shuffle, so that it is kept
};

// A thread's share of `Count` fetched tensors. Once all threads hold theirs, the tiles may be overwritten.
template <class C, int Count, Form F>
struct RawKeys {
  const Turns<C> first_turns;
  Packed block[Count][C::kBlocks];

  MAMBA3_DEVICE RawKeys(const Problem& p, const Keys<C> (&fetched)[Count], const Phases<C>& phases, int tokens)
      : first_turns(phases, 0) {
    if (F == Form::kAny ? p.interleaved : F == Form::kUsualInterleaved) {
      each([&](int i, int m, Packed& raw) { raw = load_interleaved(fetched[i].block[m]); });
    } else {
      each([&](int i, int m, Packed& raw) {
        raw = load_halves(fetched[i], m, F == Form::kAny ? p.N : kTile * C::kBlocks);
      });
    }
    if (F != Form::kAny || (tokens == C::T && p.N == kTile * C::kBlocks)) return;
    each([&](int, int m, Packed& raw) {
      const int remaining = (16 * (4 * m + warp()) < p.N ? tokens : 0) - 2 * lane_column();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int t = i / 2 % C::K * 8;
        raw.x[i] &= t + 1 < remaining ? ~0u : t < remaining ? 0xffffu : 0;
      }
    });
  }

  MAMBA3_DEVICE void prepare(const Problem& p, const Bias<C> (&bias)[Count], const Phases<C>& phases,
                             Keys<C> (&keys)[Count]) const {
#pragma unroll
    for (int m = C::kBlocks - 1; m >= 0; --m) {
      PerRank<C::R> shifts[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) shifts[i] = bias[i].block[m].get();
      if (F == Form::kAny ? is_turned(p, m) : m == 0) {
        const Turns<C> turns = m == 0 ? first_turns : Turns<C>(phases, m);
#pragma unroll
        for (int i = 0; i < Count; ++i)
          store<kTransposed>(keys[i].block[m], turned(biased(block[i][m], shifts[i]), turns));
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i) store<kTransposed>(keys[i].block[m], unturned(block[i][m], shifts[i]));
      }
    }
  }

 private:
  template <class Body>
  MAMBA3_DEVICE void each(Body body) {
#pragma unroll
    for (int i = 0; i < Count * C::kBlocks; ++i) body(i % Count, i / Count, block[i % Count][i / Count]);
  }

  static MAMBA3_DEVICE Packed load_halves(const Keys<C>& keys, int m, int N) {
    const int thread = F == Form::kAny ? opaque(threadIdx.x) : threadIdx.x;
    const int piece = 4 * m + thread / 32 + (thread & 8 ? N / 16 : 0);
    const uint32_t first =
        keys.block[0].address() + piece / 8 * sizeof(Tile) + swizzle(lane() / 16 * 8 + lane() % 8, piece % 8);
    Packed raw;
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices<true>(raw.x + 4 * i, first + 2048 * i);
    return raw;
  }

  static MAMBA3_DEVICE Packed load_interleaved(const Tile& tile) {
    Packed raw;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      uint32_t pair[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const uint32_t piece = swizzle(2 * lane_column() + e, 2 * warp() + lane_row() / 4);
        pair[e] = load_shared(tile.address() + 1024 * j + piece + lane_row() % 4 * 4);
      }
      raw.at(j, 0) = (pair[0] & 0xffff) | pair[1] << 16;
      raw.at(j, 1) = pair[0] >> 16 | (pair[1] & 0xffff0000);
    }
    return raw;
  }

  static MAMBA3_DEVICE Sums biased(const Packed& raw, const PerRank<C::R>& bias) {
    Sums keys = unpack<typename C::Io>(raw);
    for_elements<C>(keys, [&](int r, int, int h, int, float& x) { x += bias.x[h][r]; });
    return keys;
  }

  static MAMBA3_DEVICE Packed turned(Sums keys, const Turns<C>& turns) {
    for_elements<C>(keys, [&](int r, int k, int h, int e, float& a) {
      if (h == 1) return;
      float& b = keys.at(r * C::K + k, 1, e);
      const float2 result = turns.at[k][e].apply(a, b);
      a = result.x, b = result.y;
    });
    return pack(keys);
  }

  static MAMBA3_DEVICE Packed unturned(Packed raw, const PerRank<C::R>& bias) {
    if constexpr (Bias<C>::kFactored) {
#pragma unroll
      for (int i = 0; i < 16; ++i) raw.x[i] = Bf16::add_product(raw.x[i], __float_as_uint(bias.x[i % 2][i / 2 / C::K]));
      return raw;
    } else {
      return pack(biased(raw, bias));
    }
  }
};

}  // namespace mamba3
