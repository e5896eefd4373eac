// From q or k in global memory to Q or K in shared memory: copied raw, then biased and turned in place.
// Each warp works on its own 8 pairs of each block, for all 64 rows.
#pragma once

#include "scan/rotary.cuh"
#include "scan/sweeps/layout.cuh"

namespace mamba3 {

// The turn of this thread's pair at each of its tokens.
template <class C>
struct Turns {
  Turn at[C::K][2];
};

template <class C>
struct alignas(128) Phases {
  uint16_t since_start[C::T][kMaxPairs];  // swizzled like a tile
  uint32_t base[kMaxPairs];

  MAMBA3_DEVICE void fetch(const Problem& p, const Chunk& chunk, int index, int head) {
    const uint16_t* source = token_phases(p, head, first_token(p, chunk));
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      if (m > 0 && m >= p.turned_blocks) break;
#pragma unroll
      for (int pass = 0; pass < C::T; pass += kThreads / 4) {
        const int t = pass + threadIdx.x / 4, piece = 4 * m + threadIdx.x % 4;
        if (t >= C::T) break;
        copy_async_16(shared_address(since_start) + swizzle(t, piece), source + t * turned_pairs(p) + 8 * piece,
                      t < count(chunk));
      }
    }
    const int pair = 4 * (kThreads - 1 - static_cast<int>(threadIdx.x));  // the last warp has least to copy
    if (pair < turned_pairs(p)) copy_async_16(shared_address(base + pair), chunk_bases(p, head, index) + pair, true);
  }

  MAMBA3_DEVICE Turns<C> turns(int block) const {
    uint32_t two[C::K < 4 ? 4 : C::K];
#pragma unroll
    for (int k = 0; k < C::K; k += 4) {
      load_matrices<true>(two + k, shared_address(since_start) + swizzle((8 * k + lane()) % C::T, 4 * block + warp()));
    }
    const uint32_t start = __byte_perm(base[kBlockPairs * block + threadIdx.x / 4], 0, 0x3232);
    Turns<C> result;
#pragma unroll
    for (int k = 0; k < C::K; ++k) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        // Under the exponent of 2^23, sixteen bits read as 2^23 + phase. A carry between the halves is 2^-16 turns.
        constexpr float kUnit = 2 * kPi * 0x1p-16f;
        const float biased = __uint_as_float(__byte_perm(two[k] + start, 0x4b000000, e ? 0x7632 : 0x7610));
        result.at[k][e] = turn_by(fmaf(biased, kUnit, -0x1p23f * kUnit));
      }
    }
    return result;
  }
};

template <class C>
struct Keys {
  Tile block[C::kBlocks];

  // Rows and pairs that do not exist become zeros.
  MAMBA3_DEVICE void fetch(const Problem& p, const Rows& keys, const Chunk& chunk, int group) {
    constexpr int kPieces = 8 * C::kBlocks, kRows = kThreads / kPieces;
    const int piece = threadIdx.x % kPieces, t = threadIdx.x / kPieces, pair = piece / 2 * 8;
    const int column = p.interleaved ? 8 * piece : pair + piece % 2 * (p.N / 2);
    const int remaining = 2 * pair < p.N ? count(chunk) - t : 0;
    const char* source = row(keys, chunk.batch, chunk.start + t, group) + 2 * column;
    const uint32_t target = block[piece / 8].address() + swizzle(t, piece % 8);
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
#pragma unroll
      for (int pass = 0; pass < C::T; pass += kRows) {
        copy_async_16(target + 128 * (r * C::T + pass), source + uint64_t{keys.rank} * r + uint64_t{keys.token} * pass,
                      pass < remaining && (r < 3 || r < p.R));
      }
    }
  }
};

template <class C>
struct Bias {
  RankTable<C::R> block[C::kBlocks];

  MAMBA3_DEVICE void fill(const Problem& p, const Values& bias, int head) {
#pragma unroll 1
    for (int m = 0; m < C::kBlocks; ++m) {
      const int pair = kBlockPairs * m + threadIdx.x / 4;
      block[m].fill([&](int side, int r) {
        return 2 * pair < p.N && r < p.R ? read(bias, head, r, pair_column(p, pair, side)) : 0.0f;
      });
    }
  }
};

// A raw tile of interleaved pairs, in the layout that load<kTransposed> gives to one of halves.
MAMBA3_DEVICE Packed load_interleaved(const Tile& tile) {
  Packed packed;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    uint32_t pair[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const uint32_t piece = swizzle(2 * lane_column() + e, 2 * warp() + lane_row() / 4);
      pair[e] = load_shared(tile.address() + 1024 * j + piece + lane_row() % 4 * 4);
    }
    packed.at(j, 0) = __byte_perm(pair[0], pair[1], 0x5410);
    packed.at(j, 1) = __byte_perm(pair[0], pair[1], 0x7632);
  }
  return packed;
}

template <class C, bool Turned>
MAMBA3_DEVICE void prepare_tile(Tile& tile, const RankTable<C::R>& table, const Turns<C>& turns, bool interleaved) {
  const PerRank<C::R> bias = table.get();
  Sums keys = unpack<typename C::Io>(interleaved ? load_interleaved(tile) : load<kTransposed>(tile));
  for_elements<C>(keys, [&](int r, int, int h, int, float& x) { x += bias.x[h][r]; });
  if constexpr (Turned) {
    for_elements<C>(keys, [&](int r, int k, int h, int e, float& a) {
      if (h == 1) return;
      float& b = keys.at(r * C::K + k, 1, e);
      const float2 turned = turns.at[k][e].apply(a, b);
      a = turned.x, b = turned.y;
    });
  }
  __syncwarp();
  store<kTransposed>(tile, pack(keys));
}

// Prepares `Count` tensors, which share their turns.
template <class C, int Count>
MAMBA3_DEVICE void prepare_keys(const Problem& p, Keys<C> (&keys)[Count], const Bias<C> (&bias)[Count],
                                const Phases<C>& phases) {
#pragma unroll
  for (int m = 0; m < C::kBlocks; ++m) {
    if (m == 0 || m < p.turned_blocks) {
      const Turns<C> turns = phases.turns(m);
#pragma unroll
      for (int i = 0; i < Count; ++i) prepare_tile<C, true>(keys[i].block[m], bias[i].block[m], turns, p.interleaved);
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i) prepare_tile<C, false>(keys[i].block[m], bias[i].block[m], {}, p.interleaved);
    }
  }
}

}  // namespace mamba3
