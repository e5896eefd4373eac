// The threads that hold one group of one row in their registers: some lanes of a warp, or a whole block.
#pragma once

#include <algorithm>

#include "device/functions.cuh"
#include "device/pack.cuh"
#include "device/warp.cuh"
#include "gated_norm.h"

namespace mamba3 {

constexpr int kShare = 16;  // elements a thread: backward needs all of its 128 registers for them
constexpr int kMaxGroupThreads = GatedNorm::kWidest / kShare;

struct Grouping {
  int threads, in_block;

  explicit Grouping(const GatedNorm& n) : threads(1) {
    while (threads * kShare < n.size) threads += threads < 32 ? threads : 32;
    in_block = threads <= 32 ? 128 / threads : 1;
  }

  int block_threads() const { return threads * in_block; }
};

// A thread's place in its thread group.
template <Dtype D>
class Member {
 public:
  static constexpr int V = kWidestPack<D>, kPacks = kShare / V;

  MAMBA3_DEVICE Member(const GatedNorm& n, const Grouping& grouping) : threads_(grouping.threads) {
    const int64_t thread_group = int64_t{blockIdx.x} * grouping.in_block + threadIdx.x / threads_;
    const int within = V * (threadIdx.x % threads_);
    first_row = thread_group / n.groups;
    first_ = (thread_group - first_row * n.groups) * n.size + within, left_ = n.size - within;
  }

  MAMBA3_DEVICE bool has(int pack) const { return pack * V * threads_ < left_; }
  MAMBA3_DEVICE int column(int pack) const { return first_ + pack * V * threads_; }

  MAMBA3_DEVICE Element<D>* address(const Values& t, int64_t row, int pack) const {
    return elements<D>(t, offset(t, row) + column(pack));
  }

  // The forward kernel is 2% faster with loads that pass through L1.
  template <bool Cached = false>
  MAMBA3_DEVICE void load(bool wanted, const Values& t, int64_t row, Pack<D, V> (&packs)[kPacks]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Element<D>* source = address(t, row, i);
      Cached ? packs[i].load(wanted && has(i), source) : packs[i].load_once(wanted && has(i), source);
    }
  }

  MAMBA3_DEVICE void store(bool wanted, const Values& t, int64_t row, int pack, const float* values) const {
    Pack<D, V>::store(wanted && has(pack), address(t, row, pack), values);
  }

  // Zeros past the end of the group.
  MAMBA3_DEVICE void read_weights(const Values& weight, float (&w)[kShare]) const {
    if (weight.dtype == Dtype::Float32) return read_weights<Dtype::Float32>(weight, w);
    if (weight.dtype == Dtype::Bfloat16) return read_weights<Dtype::Bfloat16>(weight, w);
    read_weights<Dtype::Float16>(weight, w);
  }

  // Each value's sum over the thread group, in all of its threads. `shares` must not be in use by the previous sum.
  template <int Count>
  MAMBA3_DEVICE void sum(float (&x)[Count], float (&shares)[Count][kMaxGroupThreads / 32]) const {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float other = __shfl_xor_sync(kAllLanes, x[i], step);
        x[i] += step < threads_ ? other : 0;
      }
    }
    if (threads_ <= 32) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (lane() == 0) shares[i][warp()] = x[i];
    }
    __syncthreads();  // publishes the warps' shares
    const int source = lane() % (kMaxGroupThreads / 32);
#pragma unroll
    for (int i = 0; i < Count; ++i)
      x[i] = sum_lanes(32 * source < threads_ ? shares[i][source] : 0, kMaxGroupThreads / 32);
  }

  int64_t first_row;

 private:
  template <Dtype Own>
  MAMBA3_DEVICE void read_weights(const Values& weight, float (&w)[kShare]) const {
    constexpr int kCount = std::min(V, kWidestPack<Own>);
#pragma unroll
    for (int i = 0; i < kShare; i += kCount) {
      Pack<Own, kCount> pack;
      pack.load(has(i / V), elements<Own>(weight, column(i / V) + i % V));
      pack.get(w + i);
    }
  }

  int threads_, first_, left_;
};

// silu(z) as the factor before the norm and the factor after it, of which one is 1. An absent z reads as zeros.
template <bool NormFirst>
struct Gate {
  float before, after, slope;

  MAMBA3_DEVICE Gate(const GatedNorm& n, float z) {
    const float open = sigmoid(z), gate = fmaf(z, open, n.z.data ? 0 : 1);
    before = NormFirst ? 1 : gate, after = NormFirst ? gate : 1;
    slope = silu_slope(z, open);
  }
};

MAMBA3_DEVICE float inverse_rms(const GatedNorm& n, float squares) {
  return fast_rsqrt(fmaf(squares, fast_reciprocal(n.size), n.eps));
}

}  // namespace mamba3
