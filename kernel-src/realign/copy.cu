// A warp copies one token, in pieces of 16 bytes.
#include "device/launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "realign.h"

namespace mamba3 {
namespace {

constexpr int kCopyWarps = 4;
constexpr int kBatch = 4;  // a lane's pieces in flight at once

// Three whole words, and the two halves that are left: the last element, and the first or the one before the last.
struct Piece {
  uint32_t words[5];
  bool odd;

  MAMBA3_DEVICE void load(const char* source) {
    odd = reinterpret_cast<uintptr_t>(source) & 2;
    const uint16_t* const halves = reinterpret_cast<const uint16_t*>(source);
    const uint32_t* const whole = reinterpret_cast<const uint32_t*>(halves + odd);
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = whole[i];
    words[3] = halves[7], words[4] = halves[odd ? 0 : 6];
  }

  MAMBA3_DEVICE uint4 bits() const {
    const auto join = [](uint32_t high_of, uint32_t low_of) { return __byte_perm(high_of, low_of, 0x5432); };
    if (!odd) return {words[0], words[1], words[2], words[4] | words[3] << 16};
    return {words[4] | words[0] << 16, join(words[0], words[1]), join(words[1], words[2]), join(words[2], words[3])};
  }
};

__global__ void __launch_bounds__(32 * kCopyWarps) realign_kernel(const __grid_constant__ Realign r) {
  const int token = blockIdx.x * kCopyWarps + warp();
  if (token >= r.B * r.S) return;
  const unsigned row_pieces = r.width / 8, pieces = r.ranks * r.heads * row_pieces;
  const char* const source = row(r.source, token / r.S, token % r.S, 0);
  uint4* const target = static_cast<uint4*>(r.target) + int64_t{token} * pieces;
  for (unsigned first = lane(); first < pieces; first += 32 * kBatch) {
    Piece batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned piece = first + 32 * i < pieces ? first + 32 * i : first, nth = piece / row_pieces;
      const unsigned rank = nth / r.heads, head = nth % r.heads;
      batch[i].load(source + uint64_t{r.source.rank} * rank + r.source.head * head + 16 * (piece % row_pieces));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) store_if(first + 32 * i < pieces, target + first + 32 * i, batch[i].bits());
  }
}

}  // namespace

cudaError_t realign(const Realign& r, cudaStream_t stream) {
  return launch(realign_kernel, (r.B * r.S + kCopyWarps - 1) / kCopyWarps, 32 * kCopyWarps, 0, stream, r);
}

}  // namespace mamba3
