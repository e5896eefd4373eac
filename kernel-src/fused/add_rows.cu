// An embedding's gradient, added to one that is already there. The tokens come sorted by their ids. The thread blocks
// of an id's first token add up all of its tokens in that order, so the sum has the same bits on every run.
#include "device/launch.cuh"
#include "device/vec4.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 16;  // tokens in flight at once: one id may have thousands

template <bool Aligned>
__global__ void __launch_bounds__(kThreads) add_rows_kernel(const __grid_constant__ AddRows a, int row_blocks) {
  const int64_t first = blockIdx.x / row_blocks, id = a.ids[first];
  if (first > 0 && a.ids[first - 1] == id) return;
  const int column = 4 * (blockIdx.x % row_blocks * kThreads + threadIdx.x);
  const Vec4Row<Aligned> target(a.table, id, a.width);
  Vec4 sum = target.read(column);
  for (int64_t base = first; base < a.tokens && a.ids[base] == id; base += kBatch) {
    uint4 loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t at = base + i < a.tokens ? base + i : first;
      const bool own = base + i < a.tokens && a.ids[at] == id;
      loaded[i] = Vec4Row<Aligned>(a.rows, a.order[at], own ? a.width : 0).load(column);
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) sum[i % 4] += target.numbers(loaded[i / 4])[i % 4];
  }
  target.store(sum, column);
}

}  // namespace

cudaError_t add_rows(const AddRows& a, cudaStream_t stream) {
  const int row_blocks = pieces(a.width, 4 * kThreads);
  return launch(fit_vec4s(a.width, a.table, a.rows) ? add_rows_kernel<true> : add_rows_kernel<false>,
                a.tokens * row_blocks, kThreads, 0, stream, a, row_blocks);
}

}  // namespace mamba3
