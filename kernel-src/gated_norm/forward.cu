// A thread group takes one group of one row.
#include "device/launch.cuh"
#include "gated_norm/thread_group.cuh"

namespace mamba3 {
namespace {

constexpr int kBlocks = 2;  // of the largest thread group on a multiprocessor, which leaves a thread 64 registers

template <Dtype D, bool NormFirst>
__global__ void __launch_bounds__(kMaxGroupThreads, kBlocks)
    forward_kernel(const __grid_constant__ GatedNorm n, const Grouping grouping) {
  __shared__ float shares[1][kMaxGroupThreads / 32];
  const Member<D> member(n, grouping);
  constexpr int V = Member<D>::V, kPacks = Member<D>::kPacks;
  const int64_t row = member.first_row;
  Pack<D, V> xs[kPacks], zs[kPacks];
  member.template load<true>(row < n.rows, n.x, row, xs);
  member.template load<true>(row < n.rows && n.z.data, n.z, row, zs);
  float y[kShare], squares[1] = {};
  member.read_weights(n.weight, y);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    float x[V], z[V];
    xs[i].get(x), zs[i].get(z);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const Gate<NormFirst> gate(n, z[v]);
      const float u = x[v] * gate.before;
      squares[0] = fmaf(u, u, squares[0]);
      y[V * i + v] *= u * gate.after;
    }
  }
  member.sum(squares, shares);
  const float factor = inverse_rms(n, squares[0]);
#pragma unroll
  for (int i = 0; i < kShare; ++i) y[i] *= factor;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) member.store(row < n.rows, n.out, row, i, y + V * i);
}

}  // namespace

cudaError_t gated_norm_forward(const GatedNorm& n, cudaStream_t stream) {
  const Grouping grouping(n);
  return pick_dtype(n.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    return launch(n.norm_before_gate ? forward_kernel<D, true> : forward_kernel<D, false>,
                  pieces(n.rows * n.groups, grouping.in_block), grouping.block_threads(), 0, stream, n, grouping);
  });
}

}  // namespace mamba3
