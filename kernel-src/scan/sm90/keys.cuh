// From a fetched chunk of q or k to Q or K, 16 rows at a time, and back. Only the first panel is rotated.
#pragma once

#include "device/sm90/signal.cuh"
#include "scan/sweeps/keys.cuh"

namespace mamba3::sm90 {

// A chunk's tokens come in blocks of 16. A slab is one block of one rank: four registers of a Fragment.
template <class C>
constexpr int kBlocks = C::T / 16;

template <class C>
constexpr int slab_of(int rank, int block) {
  return rank * kBlocks<C> + block;
}

template <class C>
MAMBA3_DEVICE void fetch_keys(const Problem& p, Key key, const Chunk& chunk, int group, Keys<C>& target,
                              uint32_t barrier) {
#pragma unroll
  for (int m = 0; m < C::kPanels; ++m)
    bulk::copy_box(target.panel[m].address(), p.key_maps[key], kTile * m, chunk.start, group, chunk.batch, barrier);
}

// Loads a thread's share of one panel of fetched keys, with zeros past the chunk's end and past N.
template <class C>
class PanelLoader {
 public:
  MAMBA3_DEVICE PanelLoader(const Problem& p, int panel) : panel_(panel), interleaved_(p.interleaved) {
    // The bulk copy has filled the last piece with zeros, unless every warp has pairs.
    const int own = 4 * panel + warp();
    const int piece = 8 * own >= p.pairs ? 8 * C::kPanels - 1 : own + (lane() & 8 ? p.side_pieces : 0);
    offset_ = piece / 8 * sizeof(Tile) + swizzle(lane() / 16 * 8 + lane() % 8, piece % 8);
  }

  template <int Count>
  MAMBA3_DEVICE void load(Fragment (&raw)[Count], const Keys<C>* const (&fetched)[Count], int tokens) const {
    if (!C::kMamba2 && interleaved_) {
#pragma unroll
      for (int n = 0; n < Count; ++n) raw[n] = load_interleaved(fetched[n]->panel[panel_]);
    } else {
#pragma unroll
      for (int n = 0; n < Count; ++n) raw[n] = load_sides(*fetched[n]);
    }
    if (!MAMBA3_SELDOM(tokens < C::T)) return;
#pragma unroll
    for (int n = 0; n < Count; ++n) keep_tokens<C>(raw[n], opaque(tokens));
  }

 private:
  MAMBA3_DEVICE Fragment load_sides(const Keys<C>& fetched) const {
    if constexpr (C::kMamba2) return mamba3::load<kTransposed>(fetched.panel[panel_]);
    Fragment raw;
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices<true>(raw.x + 4 * i, fetched.panel[0].address() + offset_ + 2048 * i);
    return raw;
  }

  const int panel_;
  const bool interleaved_;
  uint32_t offset_;
};

// The rotation of a thread's pair at its four tokens (k, e) of one block.
struct BlockRotations {
  Rotation at[2][2];

  BlockRotations() = default;

  MAMBA3_DEVICE BlockRotations(uint32_t first, uint32_t second, float poison = 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i / 2][i % 2] = rotation_by(short_phase_radians(i / 2 ? second : first, i % 2, poison));
  }

  // One slab of Q or K, from q or k and each side's bias.
  MAMBA3_DEVICE void prepare(uint32_t* keys, const uint32_t* raw, float first_bias, float second_bias) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const float2 a = Bf16::unpack(raw[2 * k]), b = Bf16::unpack(raw[2 * k + 1]);
      const float2 even = at[k][0].apply(a.x + first_bias, b.x + second_bias);
      const float2 odd = at[k][1].apply(a.y + first_bias, b.y + second_bias);
      keys[2 * k] = Bf16::pack(even.x, odd.x), keys[2 * k + 1] = Bf16::pack(even.y, odd.y);
    }
  }

  // One slab of dq or dk, from dQ or dK. It adds the angle's gradient to `angle`. `keys` holds the rounded values that
  // the products saw: only on those do a query's and a key's terms cancel as they should.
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

}  // namespace mamba3::sm90
