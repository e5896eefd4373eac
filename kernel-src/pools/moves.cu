// Copies states into a pool or out of it, and clears the y of padding.
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "pools/slots.cuh"

namespace mamba3 {
namespace {

constexpr int kMoveWarps = 8, kMoveThreads = 32 * kMoveWarps;
constexpr int kBatch = 4;   // elements in flight, a thread
constexpr int kParts = 64;  // blocks that share one sequence's y

// Whether each head's ssm is one aligned run of float32.
MAMBA3_DEVICE bool is_flat(const StateMove& m, const Values& ssm) {
  const int64_t offsets = reinterpret_cast<intptr_t>(ssm.data) / 4 | ssm.stride[0] | ssm.stride[1] | m.N;
  return ssm.dtype == Dtype::Float32 && ssm.stride[3] == 1 && ssm.stride[2] == m.N && offsets % 4 == 0;
}

// A null source stands for zeros.
MAMBA3_DEVICE void copy_flat(const uint4* source, uint4* target, int size) {
  for (int base = threadIdx.x; base < size; base += kMoveThreads * kBatch) {
    uint4 x[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      x[i] = load_if(source && base + kMoveThreads * i < size, source + base + kMoveThreads * i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) store_if(base + kMoveThreads * i < size, target + base + kMoveThreads * i, x[i]);
  }
}

// A thread block takes one head of one sequence.
__global__ void __launch_bounds__(kMoveThreads) move_kernel(const __grid_constant__ StateMove m) {
  const int sequence = blockIdx.x / m.H, head = blockIdx.x % m.H;
  const int64_t slot = slot_of(m.slots, sequence);
  if (slot == kPadding && m.into_pool) return;
  const int64_t from = m.into_pool ? sequence : slot, to = m.into_pool ? slot : sequence;
  // One warp's copy of a line along the axis `last`, which starts at the indices after the row's.
  const auto copy = [&](const Values& source, const Values& target, int last, int size, auto... index) {
    const int64_t start = offset(source, from, index...), end = offset(target, to, index...);
    for (int base = lane(); base < size; base += 32 * kBatch) {
      float x[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = min(base + 32 * i, size - 1);
        if (slot != kPadding) x[i] = read_at(source.data, source.dtype, start + at * source.stride[last]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + 32 * i < size)
          write_at(target.data, target.dtype, end + (base + 32 * i) * target.stride[last], x[i]);
      }
    }
  };
  if (is_flat(m, m.from.ssm) && is_flat(m, m.to.ssm)) {
    const auto flat = [&](const Values& t, int64_t row) {
      return reinterpret_cast<uint4*>(static_cast<float*>(t.data) + offset(t, row, head));
    };
    copy_flat(slot == kPadding ? nullptr : flat(m.from.ssm, from), flat(m.to.ssm, to), m.P * m.N / 4);
  } else {
    for (int row = warp(); row < m.P; row += kMoveWarps) copy(m.from.ssm, m.to.ssm, 3, m.N, head, row);
  }
  for (int r = warp(); r < m.R; r += kMoveWarps) copy(m.from.k, m.to.k, 3, m.N, r, head);
  if (warp() == kMoveWarps - 2) copy(m.from.angle, m.to.angle, 2, m.Na, head);
  if (warp() == kMoveWarps - 1) copy(m.from.v, m.to.v, 2, m.P, head);
}

__global__ void __launch_bounds__(kMoveThreads) clear_kernel(const __grid_constant__ Padding p) {
  const int sequence = blockIdx.x / kParts;
  if (slot_of(p.slots, sequence) != kPadding) return;
  const auto first_token = [&](int64_t i) {
    return p.cu_seqlens.data ? min(max(read(p.cu_seqlens, i), int64_t{0}), int64_t{p.S}) : i * p.S;
  };
  const int64_t begin = first_token(sequence) * p.width, end = first_token(sequence + 1) * p.width;
  for (int64_t i = begin + blockIdx.x % kParts * kMoveThreads + threadIdx.x; i < end; i += kParts * kMoveThreads) {
    p.y[i] = 0;
  }
}

}  // namespace

cudaError_t move_states(const StateMove& move, cudaStream_t stream) {
  return launch(move_kernel, int64_t{move.sequences} * move.H, kMoveThreads, 0, stream, move);
}

cudaError_t clear_padding(const Padding& padding, cudaStream_t stream) {
  return launch(clear_kernel, int64_t{padding.sequences} * kParts, kMoveThreads, 0, stream, padding);
}

}  // namespace mamba3
