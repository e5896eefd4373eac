// From a fetched chunk of q or k to Q or K, 16 rows at a time, and back. Only the first panel is rotated.
#pragma once

#include "device/sm90/signal.cuh"
#include "scan/sweeps/keys.cuh"

namespace mamba3::sm90 {

// A chunk's tokens come in blocks of 16. A row block is one block of one rank: four registers of a Fragment.
template <class C>
constexpr int kBlocks = C::T / 16;

template <class C>
constexpr int row_block_of(int rank, int block) {
  return rank * kBlocks<C> + block;
}

template <class C>
MAMBA3_DEVICE void fetch_keys(const TensorMap& map, const Chunk& chunk, int group, Keys<C>& target, uint32_t barrier) {
#pragma unroll
  for (int m = 0; m < C::kPanels; ++m)
    bulk::copy_box(target.panel[m].address(), map, kTile * m, chunk.start, group, chunk.batch, barrier);
}

// Loads a thread's share of the panels of fetched keys, with zeros past N. SISO's pairs are interleaved.
template <class C>
class PanelLoader {
 public:
  MAMBA3_DEVICE explicit PanelLoader(const Problem& p) {
#pragma unroll
    for (int m = 0; m < C::kPanels; ++m) {
      // The bulk copy has filled the last piece with zeros, unless every warp has pairs.
      const int own = 4 * m + warp();
      const int piece = 8 * own >= p.pairs ? 8 * C::kPanels - 1 : own + (lane() & 8 ? p.side_pieces : 0);
      offsets_[m] = piece / 8 * sizeof(Tile) + swizzle(lane() / 16 * 8 + lane() % 8, piece % 8);
    }
  }

  MAMBA3_DEVICE Fragment load(const Keys<C>& fetched, int panel) const {
    Fragment raw;
    if constexpr (C::R == 1) {
      raw = load_interleaved(fetched.panel[panel]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        load_matrices<true>(raw.x + 4 * i,
                            fetched.panel[0].address() + (panel ? offsets_[C::kPanels - 1] : offsets_[0]) + 2048 * i);
    }
    return raw;
  }

 private:
  uint32_t offsets_[C::kPanels];
};

// The rotation of a thread's pair at its four tokens (k, e) of one block.
struct BlockRotations {
  Rotation at[2][2];

  // In 2^-32 turns.
  MAMBA3_DEVICE BlockRotations(const uint32_t (&first)[2], const uint32_t (&second)[2], float poison) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int phase = static_cast<int>((i / 2 ? second : first)[i % 2]);
      at[i / 2][i % 2] = rotation_by(fmaf(static_cast<float>(phase), 2 * kPi * 0x1p-32f, poison));
    }
  }

  // One row block of Q or K, from q or k and each side's bias.
  MAMBA3_DEVICE void prepare(uint32_t* keys, const uint32_t* raw, float first_bias, float second_bias) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const float2 a = Bf16::unpack(raw[2 * k]), b = Bf16::unpack(raw[2 * k + 1]);
      const float2 even = at[k][0].apply(a.x + first_bias, b.x + second_bias);
      const float2 odd = at[k][1].apply(a.y + first_bias, b.y + second_bias);
      keys[2 * k] = Bf16::pack(even.x, odd.x), keys[2 * k + 1] = Bf16::pack(even.y, odd.y);
    }
  }

  // One row block of dq or dk, from dQ or dK. It adds the angle's gradient to `angle`. `keys` holds the rounded values
  // that the products saw: only on those do a query's and a key's terms cancel as they should.
  MAMBA3_DEVICE void undo(uint32_t* result, const float* gradient, const uint32_t* keys, float (&angle)[2][2]) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const float2 a = Bf16::unpack(keys[2 * k]), b = Bf16::unpack(keys[2 * k + 1]);
      const float *da = gradient + 4 * k, *db = da + 2;
      angle[k][0] = fmaf(db[0], a.x, fmaf(-da[0], b.x, angle[k][0]));
      angle[k][1] = fmaf(db[1], a.y, fmaf(-da[1], b.y, angle[k][1]));
      const float2 even = at[k][0].undo(da[0], db[0]), odd = at[k][1].undo(da[1], db[1]);
      result[2 * k] = Bf16::pack(even.x, odd.x), result[2 * k + 1] = Bf16::pack(even.y, odd.y);
    }
  }
};

// A thread's pair's phases, two tokens a word.
template <class C>
struct PairPhases {
  uint32_t two[C::kTokenGroups];
  float poison = 0;

  // Below the upper phase, the lower one is less than its last bit.
  MAMBA3_DEVICE BlockRotations of(int block) const {
    const uint32_t first = two[2 * block], second = two[2 * block + 1];
    return {{first << 16, first}, {second << 16, second}, poison};
  }

  // The first panel of Q or K.
  MAMBA3_DEVICE Fragment prepare(Fragment keys, const PerRank<C::R>& bias) const {
#pragma unroll
    for (int block = 0; block < kBlocks<C>; ++block) {
      const BlockRotations rotations = of(block);
#pragma unroll
      for (int r = 0; r < C::R; ++r) {
        uint32_t* const row_block = keys.x + 4 * row_block_of<C>(r, block);
        rotations.prepare(row_block, row_block, bias.x[0][r], bias.x[1][r]);
      }
    }
    return keys;
  }
};

}  // namespace mamba3::sm90
