// float32 q and k as the sweeps fetch them: for each key block two tiles of 16 bits, whose columns are the block's 32
// first sides and then its 32 second sides, with zeros past N. A thread takes 8 columns.
//
// Mamba-3 puts each number together again to add its bias, so its tiles hold the upper and the lower bits. Mamba-2
// multiplies by them as they are, so they hold two bfloat16 terms, in the columns' own order.
#include "device/launch.cuh"
#include "device/values.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kSplitThreads = 128;

MAMBA3_DEVICE void load_columns(const Problem& p, const float* source, int block, int piece, float (&x)[8]) {
  const int side = piece / 4, pair = kPanelPairs * block + 8 * (piece % 4);
  const int column = p.mamba2        ? 2 * kPanelPairs * block + 8 * piece
                     : p.interleaved ? 2 * pair
                                     : pair + side * (p.N / 2);
  const bool exists = p.mamba2 ? column < p.N : 2 * pair < p.N, paired = p.interleaved && !p.mamba2;
  uint4 loaded[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    loaded[i] = load_if(exists && (i < 2 || paired), reinterpret_cast<const uint4*>(source + column) + i);
  const auto at = [&](int i) {
    const uint4& four = loaded[i / 4];
    return __uint_as_float(i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w);
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = !paired ? at(i) : side ? at(2 * i + 1) : at(2 * i);
}

__global__ void __launch_bounds__(kSplitThreads)
    split_keys_kernel(const __grid_constant__ Problem p, int token_blocks) {
  const int token = blockIdx.x / token_blocks, own = blockIdx.x % token_blocks * kSplitThreads + threadIdx.x;
  const int piece = own % 8, block = own / 8 % p.key_blocks, vector = own / 8 / p.key_blocks;
  const int group = vector % p.G, r = vector / p.G % p.R, which = vector / p.G / p.R;
  if (which > 1) return;
  const auto in_row = [&](const Rows& t) { return row(t, token / p.S, token % p.S, group, r); };
  float x[8];
  load_columns(p, reinterpret_cast<const float*>(in_row(which ? p.in.k : p.in.q)), block, piece, x);
  uint32_t high[4], low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float first = x[2 * i], second = x[2 * i + 1];
    if (p.mamba2) {
      high[i] = Bf16::pack(first, second);
      low[i] = Bf16::pack(first - Bf16::unpack(high[i]).x, second - Bf16::unpack(high[i]).y);
    } else {
      high[i] = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
      low[i] = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x5410);
    }
  }
  uint4* const target = reinterpret_cast<uint4*>(in_row(p.keys[which])) + 16 * block + piece;
  target[0] = {high[0], high[1], high[2], high[3]}, target[8] = {low[0], low[1], low[2], low[3]};
}

}  // namespace

cudaError_t split_keys(const Problem& p, cudaStream_t stream) {
  const int token_blocks = (2 * p.R * p.G * p.key_blocks * 8 + kSplitThreads - 1) / kSplitThreads;
  return launch(split_keys_kernel, int64_t{p.tokens} * token_blocks, kSplitThreads, 0, stream, p, token_blocks);
}

}  // namespace mamba3
