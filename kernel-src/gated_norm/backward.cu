// A thread group takes one group of every `parts`-th row, and adds up its part of the weight's gradient. With u the
// norm's input, r its inverse RMS, and g the gradient at u r: du = r (g - u r^2 mean(g u)).
#include <algorithm>

#include "device/launch.cuh"
#include "gated_norm/thread_group.cuh"

namespace mamba3 {
namespace {

// A value for each of a thread's columns, in shared memory because the registers are full.
class Stash {
 public:
  static constexpr int kBytes = 2 * kShare * sizeof(float);  // a thread, for the weight and its gradient

  MAMBA3_DEVICE Stash(int which, const float (&x)[kShare])
      : first_(reinterpret_cast<float4*>(dynamic_shared()) + which * kShare / 4 * blockDim.x + threadIdx.x) {
#pragma unroll
    for (int i = 0; i < kShare; i += 4) at(i) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
  }

  // Four elements, from the i-th on.
  MAMBA3_DEVICE float4& at(int i) const { return first_[i / 4 * blockDim.x]; }

  template <int V>
  MAMBA3_DEVICE void get(int pack, float (&x)[V]) const {
#pragma unroll
    for (int v = 0; v < V; v += 4) {
      const float4 four = at(V * pack + v);
      x[v] = four.x, x[v + 1] = four.y, x[v + 2] = four.z, x[v + 3] = four.w;
    }
  }

  template <int V>
  MAMBA3_DEVICE void put(int pack, const float (&x)[V]) const {
#pragma unroll
    for (int v = 0; v < V; v += 4) at(V * pack + v) = {x[v], x[v + 1], x[v + 2], x[v + 3]};
  }

 private:
  float4* first_;
};

template <Dtype D, bool NormFirst>
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    backward_kernel(const __grid_constant__ GatedNorm n, const __grid_constant__ GatedNormGradients d,
                    const Grouping grouping) {
  __shared__ float shares[2][2][kMaxGroupThreads / 32];  // by the parity of the round
  const Member<D> member(n, grouping);
  constexpr int V = Member<D>::V, kPacks = Member<D>::kPacks;
  const int parts = d.weight.parts;
  const bool present = member.first_row < parts, gated = n.z.data;
  float all_weights[kShare];
  member.read_weights(n.weight, all_weights);
  const Stash weights(0, all_weights), dweights(1, {});
  int parity = 0;
#pragma unroll 1
  for (int64_t base = 0; base < n.rows; base += parts, parity ^= 1) {
    const int64_t row = base + member.first_row;
    const bool live = present && row < n.rows;
    Pack<D, V> xs[kPacks], zs[kPacks], douts[kPacks];
    member.load(live, n.x, row, xs), member.load(live && gated, n.z, row, zs), member.load(live, d.out, row, douts);
    // A multiprocessor holds few rows, and reads nothing while it computes them, unless it asks for the next ones.
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const bool wanted = present && row + parts < n.rows && member.has(i);
      prefetch_to_l2_if(wanted, member.address(n.x, row + parts, i));
      prefetch_to_l2_if(wanted && gated, member.address(n.z, row + parts, i));
      prefetch_to_l2_if(wanted, member.address(d.out, row + parts, i));
    }

    float sums[2] = {};  // of u u and g u
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float x[V], z[V], dout[V], w[V];
      xs[i].get(x), zs[i].get(z), douts[i].get(dout), weights.get(i, w);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        const Gate<NormFirst> gate(n, z[v]);
        const float u = x[v] * gate.before;
        sums[0] = fmaf(u, u, sums[0]), sums[1] = fmaf(dout[v] * gate.after * w[v], u, sums[1]);
      }
    }
    member.sum(sums, shares[parity]);
    const float r = live ? inverse_rms(n, sums[0]) : 0, along = sums[1] * r * fast_reciprocal(n.size);

#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float x[V], z[V], dout[V], w[V], dx[V], dz[V], dw[V], out[V];
      dweights.get(i, dw);
      xs[i].get(x), zs[i].get(z), douts[i].get(dout), weights.get(i, w);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        const Gate<NormFirst> gate(n, z[v]);
        const float weight = w[v], normed = x[v] * gate.before * r, dscaled = dout[v] * gate.after;
        const float du = r * (dscaled * weight - normed * along);
        dw[v] = fmaf(dscaled, normed, dw[v]);
        dx[v] = du * gate.before;
        dz[v] = (NormFirst ? dout[v] * (normed * weight) : du * x[v]) * gate.slope;
        out[v] = normed * weight * gate.after;
      }
      dweights.put(i, dw);
      member.store(live, d.x, row, i, dx), member.store(live && gated, d.z, row, i, dz);
      member.store(live && n.out.data, n.out, row, i, out);
    }
  }
  float* const part = d.weight.data + member.first_row * d.weight.size;
#pragma unroll
  for (int i = 0; i < kShare; i += 4) {
    if (present && member.has(i / V)) *reinterpret_cast<float4*>(part + member.column(i / V) + i % V) = dweights.at(i);
  }
}

template <Dtype D, bool NormFirst>
cudaError_t launch_backward(const GatedNorm& n, const GatedNormGradients& d, cudaStream_t stream) {
  constexpr auto kKernel = backward_kernel<D, NormFirst>;
  const cudaError_t error = allow_shared<kKernel, kMaxGroupThreads * Stash::kBytes>();
  if (error != cudaSuccess) return error;
  const Grouping grouping(n);
  const int64_t blocks = pieces(int64_t{d.weight.parts} * n.groups, grouping.in_block);
  return launch(kKernel, blocks, grouping.block_threads(), grouping.block_threads() * Stash::kBytes, stream, n, d,
                grouping);
}

}  // namespace

int gated_norm_parts(const GatedNorm& n, int processors) {
  const Grouping grouping(n);
  const int resident = processors * (kMaxGroupThreads / grouping.block_threads()) * grouping.in_block;
  return std::min<int64_t>(std::max(resident / n.groups, 1), n.rows);
}

cudaError_t gated_norm_backward(const GatedNorm& n, const GatedNormGradients& d, cudaStream_t stream) {
  const cudaError_t error = pick_dtype(n.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    return (n.norm_before_gate ? launch_backward<D, true> : launch_backward<D, false>)(n, d, stream);
  });
  return error == cudaSuccess ? sum_parameters({{d.weight}}, stream) : error;
}

}  // namespace mamba3
