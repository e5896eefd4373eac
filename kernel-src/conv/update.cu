// The convolution of a few new tokens, from a state that it updates in place.
#include "conv/taps.cuh"
#include "device/launch.cuh"

namespace mamba3 {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;  // of the batch, a thread: they share the taps, and their loads are in flight together

// Negative for padding.
MAMBA3_DEVICE int64_t slot_of(const ConvUpdate& u, int64_t batch, int j = 0) {
  const int64_t slot = u.indices.data ? read(u.indices, batch, j) : batch;
  return slot < u.slots && slot != u.null ? slot : -1;
}

// The state of two adjacent channels, in the layout (slots, C, L) or, if ChannelLast, (slots, L, C).
template <Dtype D, int L, bool ChannelLast>
struct PairState {
  static constexpr int kCount = !ChannelLast && L == 4 ? kWidestPack<D> : 2;  // elements in a pack
  static constexpr int kPacks = 2 * L / kCount;

  // Where a channel's column lies among the 2 L elements.
  static constexpr int index(int channel, int column) {
    return ChannelLast ? 2 * column + channel : L * channel + column;
  }

  static MAMBA3_DEVICE Element<D>* pack(const Values& state, int64_t slot, int channel, int i) {
    const int64_t within = ChannelLast ? channel + i * state.stride[2] : int64_t{channel} * L + i * kCount;
    return elements<D>(state, offset(state, slot) + within);
  }

  static bool fits(const Values& state) {
    if (ChannelLast) return fits_packs(state, 1, kCount);
    return state.stride[1] == L && fits_packs({state.data, {state.stride[0], state.stride[2]}, D}, 1, kCount);
  }
};

// A thread takes two channels of kRows rows, and keeps their states in registers.
template <Dtype D, int L, bool ChannelLast>
__global__ void __launch_bounds__(kThreads) pairs_kernel(const __grid_constant__ ConvUpdate u) {
  using State = PairState<D, L, ChannelLast>;
  const unsigned groups = pieces(u.C, 2 * kThreads);
  const int64_t first = int64_t{blockIdx.x / groups} * kRows;
  const int channel = 2 * (blockIdx.x % groups * kThreads + threadIdx.x), rows = min(u.B - first, int64_t{kRows});
  if (channel >= u.C) return;
  const Element<D>* source = elements<D>(u.x, offset(u.x, first) + channel);
  Element<D>* target = elements<D>(u.out, offset(u.out, first) + channel);

  int64_t slots[kRows];
  Pack<D, 2> token[kRows];
  Pack<D, State::kCount> loaded[kRows][State::kPacks];
#pragma unroll
  for (int r = 0; r < kRows; ++r) token[r].load(r < rows, source + offset(u.x, r));
#pragma unroll
  for (int r = 0; r < kRows; ++r) slots[r] = first + r;
  if (u.indices.data) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) slots[r] = read(u.indices, first + min(r, rows - 1));
  }
  const auto live = [&](int r) {
    return r < rows && static_cast<uint64_t>(slots[r]) < static_cast<uint64_t>(u.slots) && slots[r] != u.null;
  };
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < State::kPacks; ++i) loaded[r][i].load(live(r), State::pack(u.state, slots[r], channel, i));
  }
  const Taps taps[] = {read_taps(u.filter, channel), read_taps(u.filter, channel + 1)};
  const Unbroken links{u.filter.W};
  float state[kRows][2 * L];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < State::kPacks; ++i) loaded[r][i].get(state[r] + i * State::kCount);
  }

#pragma unroll 1
  for (int left = u.S; left > 0; --left, target += u.out.stride[2]) {
    source += u.x.stride[2];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float newest[2], y[2];
      token[r].get(newest);
      token[r].load(r < rows && left > 1, source + offset(u.x, r));
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        float x[L + 1];
#pragma unroll
        for (int i = 0; i < L; ++i) x[i] = state[r][State::index(v, i)];
        x[L] = newest[v];
        const float result = activate(u.filter, convolve(taps[v], x + L, links, 0));
        y[v] = live(r) ? result : 0;
#pragma unroll
        for (int i = 0; i < L; ++i) state[r][State::index(v, i)] = x[i + 1];
      }
      Pack<D, 2>::store(r < rows, target + offset(u.out, r), y);
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < State::kPacks; ++i) {
      Pack<D, State::kCount>::store(live(r), State::pack(u.state, slots[r], channel, i), state[r] + i * State::kCount);
    }
  }
}

// Any dtypes, strides and L, and rings. A thread takes one channel of one row.
__global__ void __launch_bounds__(kThreads) general_kernel(const __grid_constant__ ConvUpdate u) {
  const unsigned groups = pieces(u.C, kThreads);
  const int64_t batch = blockIdx.x / groups, slot = slot_of(u, batch);
  const int channel = blockIdx.x % groups * kThreads + threadIdx.x;
  if (channel >= u.C) return;
  if (slot < 0) {
    for (int t = 0; t < u.S; ++t) write(0, u.out, batch, channel, t);
    return;
  }
  const Taps taps = read_taps(u.filter, channel);
  const Unbroken links{u.filter.W};
  const bool ring = u.lengths.data && u.L > 0;
  const int head = ring ? (read(u.lengths, batch) % u.L + u.L) % u.L : 0;  // the column of the oldest token
  float x[kTaps];
#pragma unroll
  for (int k = 1; k <= kReach; ++k) {
    x[kReach - k] = k < u.filter.W ? read(u.state, slot, channel, head - k + (head < k ? u.L : 0)) : 0;
  }
#pragma unroll 1
  for (int i = 0; !ring && i < u.L - u.S; ++i) write(read(u.state, slot, channel, i + u.S), u.state, slot, channel, i);
#pragma unroll 1
  for (int t = 0, column = ring ? head : u.L - u.S; t < u.S; ++t) {
    x[kReach] = read(u.x, batch, channel, t);
    write(activate(u.filter, convolve(taps, x + kReach, links, 0)), u.out, batch, channel, t);
    if (column >= 0) write(x[kReach], u.state, slot, channel, column);
    column = ring && column + 1 == u.L ? 0 : column + 1;
#pragma unroll
    for (int i = 0; i < kReach; ++i) x[i] = x[i + 1];
  }
}

// A thread takes one channel of one sequence. The last sequence also has the row's padding.
__global__ void __launch_bounds__(kThreads) draft_kernel(const __grid_constant__ ConvDraft d) {
  const ConvUpdate& u = d.update;
  const unsigned groups = pieces(u.C, kThreads);
  const int sequence = blockIdx.x / groups, channel = blockIdx.x % groups * kThreads + threadIdx.x;
  if (channel >= u.C) return;
  const auto bounded = [](int64_t x, int64_t least, int64_t most) {
    return static_cast<int>(min(max(x, least), most));
  };
  const bool packed = d.cu_seqlens.data;
  const int batch = packed ? 0 : sequence, first = packed ? bounded(read(d.cu_seqlens, sequence), 0, u.S) : 0;
  const int next = packed ? bounded(read(d.cu_seqlens, sequence + 1), first, u.S) : u.S;
  const int64_t slot =
      slot_of(u, sequence, d.num_accepted.data ? bounded(read(d.num_accepted, sequence), 1, d.J) - 1 : 0);
  const int T = slot < 0 ? 0 : min(next - first, d.J);
  for (int t = first + T; t < (sequence + 1 < d.sequences ? next : u.S); ++t) write(0, u.out, batch, channel, t);
  if (T == 0) return;
  const Taps taps = read_taps(u.filter, channel);
  float x[kTaps];  // the last inputs, of which the state has L
#pragma unroll
  for (int k = 0; k < kTaps; ++k) x[kReach - k] = k < u.L ? read(u.state, slot, channel, u.L - 1 - k) : 0;
#pragma unroll 1
  for (int j = 0; j < T; ++j) {
#pragma unroll
    for (int i = 0; i < kReach; ++i) x[i] = x[i + 1];
    x[kReach] = read(u.x, batch, channel, first + j);
    write(activate(u.filter, convolve(taps, x + kReach, Unbroken{u.filter.W}, 0)), u.out, batch, channel, first + j);
    const int64_t target = slot_of(u, sequence, j);
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      if (target >= 0 && k < u.L) write(x[kReach - k], u.state, target, channel, u.L - 1 - k);
    }
  }
}

using Kernel = void (*)(ConvUpdate);

template <Dtype D, int L>
Kernel pairs_kernel_for(const Values& state) {
  if (PairState<D, L, false>::fits(state)) return pairs_kernel<D, L, false>;
  return PairState<D, L, true>::fits(state) ? pairs_kernel<D, L, true> : nullptr;
}

}  // namespace

cudaError_t conv_update(const ConvUpdate& u, cudaStream_t stream) {
  const bool usual = (u.L == 3 || u.L == 4) && u.state.dtype == u.x.dtype && !u.lengths.data;
  if (usual && u.C % 2 == 0 && fits_packs(u.x, 1, 2) && fits_packs(u.out, 1, 2)) {
    const Kernel kernel = pick_dtype(u.x.dtype, [&](auto dtype) {
      constexpr Dtype D = decltype(dtype)::value;
      return u.L == 3 ? pairs_kernel_for<D, 3>(u.state) : pairs_kernel_for<D, 4>(u.state);
    });
    if (kernel) return launch(kernel, pieces(u.B, kRows) * pieces(u.C, 2 * kThreads), kThreads, 0, stream, u);
  }
  return launch(general_kernel, u.B * pieces(u.C, kThreads), kThreads, 0, stream, u);
}

cudaError_t conv_draft(const ConvDraft& d, cudaStream_t stream) {
  return launch(draft_kernel, int64_t{d.sequences} * pieces(d.update.C, kThreads), kThreads, 0, stream, d);
}

}  // namespace mamba3
