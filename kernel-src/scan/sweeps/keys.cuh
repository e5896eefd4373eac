// From a fetched chunk of q or k to Q or K: biased, rotated, and with its columns in the order of the state's.
// Each warp works on its own 8 pairs of each panel, for all 64 rows.
#pragma once

#include <type_traits>

#include "scan/sweeps/fetch.cuh"

namespace mamba3 {

// d = a b^T, summed over the panels. `a` is in registers or in shared memory.
template <class C, class Left>
MAMBA3_DEVICE void multiply_panels(Accumulator& d, const Left (&a)[C::kPanels], const Keys<C>& b) {
  const auto panel = [&](auto into, int m) {
    if constexpr (std::is_same_v<Left, typename C::Tile>) {
      multiply<decltype(into)::value, kPlain, kTransposed>(d, a[m], b.panel[m]);
    } else {
      multiply<decltype(into)::value, kTransposed>(d, a[m], b.panel[m]);
    }
  };
  panel(std::integral_constant<Into, kSet>{}, 0);
#pragma unroll
  for (int m = 1; m < C::kPanels; ++m) panel(std::integral_constant<Into, kAdd>{}, m);
}

template <class C>
MAMBA3_DEVICE bool is_rotated(const Problem& p, int panel) {
  return (!C::kWide && panel == 0) || panel < p.rotated_panels;
}

// Word e of two, from a register with their upper halves and one with their lower halves.
MAMBA3_DEVICE uint32_t join_halves(uint32_t upper, uint32_t lower, int e) {
  return __byte_perm(lower, upper, e ? 0x7632 : 0x5410);
}

// The rotation of this thread's pair at each of its tokens.
template <class C>
struct Rotations {
  Rotation at[C::kTokenGroups][2];

  MAMBA3_DEVICE Rotations(const Phases<C>& phases, int panel) {
    const Plane upper(phases, panel);
    const uint32_t base = phases.base[kPanelPairs * panel + threadIdx.x / 4];
    if constexpr (C::kWide) {
      const Plane lower(phases, 1);
      fill([&](int k, int e) {
        return static_cast<int>(join_halves(upper.two[k], lower.two[k], e) + base) * (2 * kPi * 0x1p-32f);
      });
    } else {
      const uint32_t start = __byte_perm(base, 0, 0x3232);
      fill([&](int k, int e) {
        // Under the exponent of 2^23, sixteen bits read as 2^23 + phase. A carry between the halves is 2^-16 turns.
        constexpr float kUnit = 2 * kPi * 0x1p-16f;
        const float biased = __uint_as_float(__byte_perm(upper.two[k] + start, 0x4b000000, e ? 0x7632 : 0x7610));
        return fmaf(biased, kUnit, -0x1p23f * kUnit);
      });
    }
  }

 private:
  // 16 bits of each phase, two tokens a word.
  struct Plane {
    uint32_t two[C::kTokenGroups < 4 ? 4 : C::kTokenGroups];

    MAMBA3_DEVICE Plane(const Phases<C>& phases, int plane) {
#pragma unroll
      for (int k = 0; k < C::kTokenGroups; k += 4) {
        load_matrices<true>(two + k, shared_address(&phases.since_start[plane][8 * k + lane() % C::T][8 * warp()]));
      }
    }
  };

  template <class Radians>
  MAMBA3_DEVICE void fill(Radians radians) {
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) at[i / 2][i % 2] = rotation_by(radians(i / 2, i % 2));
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
  static constexpr bool kFactored = std::is_same_v<typename C::Io, Bf16>;  // in the panels that are not rotated
  RankTable<C::R> panel[C::kPanels];

  MAMBA3_DEVICE void fill(const Problem& p, Key key, int head) {
#pragma unroll
    for (int m = 0; m < C::kPanels && !C::kMamba2; ++m) {
      const int pair = kPanelPairs * m + threadIdx.x / 4;
      panel[m].fill([&](int side, int r) {
        const float x = read(key == kQ ? p.in.q_bias : p.in.k_bias, head, min(r, p.R - 1),
                             pair_column(p, min(pair, p.pairs - 1), side));
        if (pair >= p.pairs || r >= p.R) return 0.0f;
        return kFactored && !is_rotated<C>(p, m) ? __uint_as_float(bfloat16_factors(x)) : C::kKeyScale * x;
      });
    }
  }
};

// Mamba-2's keys are used where they were fetched. This rounds float16 to bfloat16 if need be, and clears the rows past
// the chunk's end, which may hold another sequence's NaN.
template <class C, int Count>
MAMBA3_DEVICE void zero_padding(Keys<C> (&keys)[Count], int tokens) {
  constexpr bool kRounds = std::is_same_v<typename C::Io, F16> && !C::kHalf;
  if (!kRounds && !MAMBA3_SELDOM(tokens < C::T)) return;
  uint4* const pieces = reinterpret_cast<uint4*>(keys) + opaque(threadIdx.x);
  const auto rounded = [](uint32_t two) { return Bf16::pack(F16::unpack(two).x, F16::unpack(two).y); };
#pragma unroll
  for (int i = 0; i < 4 * Count * C::kTiles; ++i) {
    uint4& x = pieces[i * kThreads];
    if (i % 4 * 16 + static_cast<int>(threadIdx.x) / 8 >= tokens) {
      x = {};
    } else if (kRounds) {
      const uint4 raw = x;
      x = {rounded(raw.x), rounded(raw.y), rounded(raw.z), rounded(raw.w)};
    }
  }
}

// The usual chunk is full, uses every column and rotates its first panel alone. Code for it has no branches, which lets
// the compiler overlap its loads with other work.
enum class Form { kUsualHalves, kUsualInterleaved, kAny };

template <class C>
class Forms {
 public:
  MAMBA3_DEVICE explicit Forms(const Problem& p)
      : usual_(__shfl_sync(
            kAllLanes, p.pairs == kPanelPairs * C::kPanels && p.rotated_panels == 1 ? C::T + p.interleaved * kMark : 0,
            0)) {}

  template <class Body>
  MAMBA3_DEVICE void with(int tokens, Body body) const {
    if constexpr (C::kWide) {
      body(std::integral_constant<Form, Form::kAny>{});
    } else if (usual_ == tokens) {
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

// One panel of the tiles at `address`, in which a pair's second side lies `side_pieces` after its first.
MAMBA3_DEVICE Fragment load_halves(uint32_t address, int panel, int side_pieces, int thread) {
  const int piece = 4 * panel + thread / 32 + (thread & 8 ? side_pieces : 0);
  const uint32_t first = address + piece / 8 * sizeof(Tile) + swizzle(lane() / 16 * 8 + lane() % 8, piece % 8);
  Fragment raw;
#pragma unroll
  for (int i = 0; i < 4; ++i) load_matrices<true>(raw.x + 4 * i, first + 2048 * i);
  return raw;
}

template <class C>
MAMBA3_DEVICE void keep_tokens(Fragment& raw, int tokens) {
  const int remaining = tokens - 2 * lane_column();
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int t = i / 2 % C::kTokenGroups * 8;
    raw.x[i] &= t + 1 < remaining ? ~0u : t < remaining ? 0xffffu : 0;
  }
}

template <class C>
MAMBA3_DEVICE Accumulator biased(Accumulator keys, const PerRank<C::R>& bias) {
  for_elements<C>(keys, [&](int r, int, int h, int, float& x) { x = C::kKeyScale * x + bias.x[h][r]; });
  return keys;
}

template <class C>
MAMBA3_DEVICE Accumulator rotated(Accumulator keys, const Rotations<C>& rotations) {
  for_elements<C>(keys, [&](int r, int k, int h, int e, float& a) {
    if (h == 1) return;
    float& b = keys.at(r * C::kTokenGroups + k, 1, e);
    const float2 result = rotations.at[k][e].apply(a, b);
    a = result.x, b = result.y;
  });
  return keys;
}

MAMBA3_DEVICE Fragment load_interleaved(const Tile& tile) {
  Fragment raw;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    uint32_t pair[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const uint32_t piece = swizzle(2 * lane_column() + e, 2 * warp() + lane_row() / 4);
      pair[e] = load_shared(tile.address() + 1024 * j + piece + lane_row() % 4 * 4);
    }
    raw.at(j, 0) = join_halves(pair[1], pair[0], 0), raw.at(j, 1) = join_halves(pair[1], pair[0], 1);
  }
  return raw;
}

template <class C>
MAMBA3_DEVICE Fragment unrotated(Fragment raw, const PerRank<C::R>& bias) {
  if constexpr (Bias<C>::kFactored) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      raw.x[i] = Bf16::add_product(raw.x[i], __float_as_uint(bias.x[i % 2][i / 2 / C::kTokenGroups]));
    return raw;
  } else {
    return C::round(biased<C>(unpack<typename C::Io>(raw), bias));
  }
}

// A thread's share of `Count` fetched tensors. Once all threads hold theirs, the tiles may be overwritten.
template <class C, int Count, Form F, bool = C::kWide>
struct RawKeys {
  const Rotations<C> first_rotations;
  Fragment panel[Count][C::kPanels];

  MAMBA3_DEVICE RawKeys(const Problem& p, const Keys<C> (&fetched)[Count], const Phases<C>& phases, int tokens)
      : first_rotations(phases, 0) {
    if (F == Form::kAny ? p.interleaved : F == Form::kUsualInterleaved) {
      each([&](int i, int m, Fragment& raw) { raw = load_interleaved(fetched[i].panel[m]); });
    } else {
      each([&](int i, int m, Fragment& raw) {
        const uint32_t address = fetched[i].panel[0].address();
        raw = F == Form::kAny ? load_halves(address, m, p.side_pieces, opaque(threadIdx.x))
                              : load_halves(address, m, 4 * C::kPanels, threadIdx.x);
      });
    }
    if (F != Form::kAny || (tokens == C::T && p.pairs == kPanelPairs * C::kPanels)) return;
    each([&](int, int m, Fragment& raw) { keep_tokens<C>(raw, 8 * (4 * m + warp()) < p.pairs ? tokens : 0); });
  }

  MAMBA3_DEVICE void prepare(const Problem& p, const Bias<C> (&bias)[Count], const Phases<C>& phases,
                             Keys<C> (&keys)[Count]) const {
#pragma unroll
    for (int m = C::kPanels - 1; m >= 0; --m) {
      PerRank<C::R> shifts[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) shifts[i] = bias[i].panel[m].get();
      if (F == Form::kAny ? is_rotated<C>(p, m) : m == 0) {
        const Rotations<C> rotations = m == 0 ? first_rotations : Rotations<C>(phases, m);
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          const Accumulator shifted = biased<C>(unpack<typename C::Io>(panel[i][m]), shifts[i]);
          store<kTransposed>(keys[i].panel[m], C::round(rotated(shifted, rotations)));
        }
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i) store<kTransposed>(keys[i].panel[m], unrotated<C>(panel[i][m], shifts[i]));
      }
    }
  }

 private:
  template <class Body>
  MAMBA3_DEVICE void each(Body body) {
#pragma unroll
    for (int i = 0; i < Count * C::kPanels; ++i) body(i % Count, i / Count, panel[i % Count][i / Count]);
  }
};

// float32 comes as split_keys.cu leaves it, with one panel.
template <class C, int Count, Form F>
struct RawKeys<C, Count, F, true> {
  Fragment upper[Count], lower[Count];

  MAMBA3_DEVICE RawKeys(const Problem&, const Keys<C> (&fetched)[Count], const Phases<C>&, int tokens) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      upper[i] = load_halves(fetched[i].panel[0].high.address(), 0, 4, threadIdx.x);
      lower[i] = load_halves(fetched[i].panel[0].low.address(), 0, 4, threadIdx.x);
    }
    if (!MAMBA3_SELDOM(tokens < C::T)) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) keep_tokens<C>(upper[i], tokens), keep_tokens<C>(lower[i], tokens);
  }

  MAMBA3_DEVICE void prepare(const Problem& p, const Bias<C> (&bias)[Count], const Phases<C>& phases,
                             Keys<C> (&keys)[Count]) const {
    const auto each = [&](auto turn) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        Accumulator raw;
#pragma unroll
        for (int n = 0; n < 32; ++n)
          raw.x[n] = __uint_as_float(join_halves(upper[i].x[n / 2], lower[i].x[n / 2], n % 2));
        store<kTransposed>(keys[i].panel[0], C::round(turn(biased<C>(raw, bias[i].panel[0].get()))));
      }
    };
    if (is_rotated<C>(p, 0)) {
      const Rotations<C> rotations(phases, 0);
      each([&](const Accumulator& shifted) { return rotated(shifted, rotations); });
    } else {
      each([](const Accumulator& shifted) { return shifted; });
    }
  }
};

}  // namespace mamba3
