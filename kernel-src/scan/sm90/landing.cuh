// Past the end of a partial chunk a bulk copy brings the next sequence's tokens, which may be NaN. The warp that
// fetches such a chunk lets it land on a signal of its own, clears those rows, and only then hands it over. So the
// warpgroups have no code for partial chunks.
#pragma once

#include "device/sm90/signal.cuh"

namespace mamba3::sm90 {

template <class C>
class Landing {
 public:
  MAMBA3_DEVICE explicit Landing(const Signal<1>& signal) : signal_(signal) {}

  // The barrier on which the warp expects its copies.
  MAMBA3_DEVICE uint32_t barrier(int tokens, uint32_t fetched) const { return tokens < C::T ? signal_.at(0) : fetched; }

  // After the copies have started. clear() calls `clear_rows` for each of their targets.
  template <class Clear>
  MAMBA3_DEVICE void finish(int tokens, uint32_t fetched, Clear clear) {
    if (!MAMBA3_SELDOM(tokens < C::T)) return;
    signal_.await(uses_++);
    clear();
    fence_tiles();
    __syncwarp();
    bulk::arrive_if(lane() == 0, fetched);
  }

  // `tiles` is any number of (token, 64 columns).
  template <class Tiles>
  static MAMBA3_DEVICE void clear_rows(Tiles& tiles, int tokens) {
    constexpr int kPieces = 8 * C::T;
#pragma unroll 1
    for (int piece = 8 * tokens + lane(); piece < kPieces; piece += 32) {
#pragma unroll
      for (int i = 0; i < int{sizeof tiles / 16}; i += kPieces) reinterpret_cast<uint4*>(&tiles)[i + piece] = {};
    }
  }

 private:
  const Signal<1>& signal_;
  int uses_ = 0;
};

}  // namespace mamba3::sm90
