// A thread group of up to 32 lanes takes a tile of one channel's tokens, and each lane 16 bytes of it at a time. Packs
// follow the alignment of the result's row, so for any S only those at a row's ends are moved by the element. A lane
// reads its neighbours' tokens again, from L1.
#include <algorithm>

#include "conv/layouts.h"
#include "conv/taps.cuh"
#include "device/launch.cuh"

namespace mamba3::channel_first {
namespace {

// Plain rows are whole, aligned packs with no initial state. Their kernels leave out the branches for all else.
enum class Kind { Plain, General, Packed };

constexpr int kThreads = 128;
constexpr int kHalo = 4;  // tokens in the pack on either side

// Packs of a lane: enough to pay for reading the taps, and in backward for adding the lanes' sums. With fewer, the
// blocks that run together cover less memory.
constexpr int kForwardPacks = 4, kBackwardPacks = 8;

// Packs whose loads are in flight together. Blocks on a multiprocessor, which set the registers.
constexpr int kForwardBatch = 4, kForwardBlocks = 6;
template <Kind K>
constexpr int kBackwardBatch = K == Kind::Packed ? 3 : 1;
template <Kind K>
constexpr int kBackwardBlocks = K == Kind::Packed ? 4 : 6;
template <Dtype D>
constexpr int kPlainBackwardBlocks = D == Dtype::Float32 ? 7 : 6;

// A lane gets about `wanted` packs, or up to half as many again if that saves a group.
struct Grouping {
  int lanes = 1, tiles, lane_packs;  // of a thread group, in a row, and of a lane

  Grouping(const Conv& c, int wanted) {
    const int V = c.x.dtype == Dtype::Float32 ? 4 : 8, packs = pieces(c.S + (c.S % V ? V - 1 : 0), V);
    while (lanes < 8 && lanes * kForwardBatch < packs) lanes *= 2;  // eight move a whole line of 128 bytes
    while (lanes < 32 && lanes * wanted * 3 / 2 < packs) lanes *= 2;
    tiles = std::max(pieces(packs - lanes * wanted / 2, lanes * wanted), 1);
    lane_packs = pieces(packs, tiles * lanes);
  }

  int64_t blocks(const Conv& c) const { return pieces(c.B * c.C * tiles, kThreads / lanes); }
};

template <Dtype D, Kind K>
struct Place {
  static constexpr int V = kWidestPack<D>;
  int64_t batch;
  int channel, tile;
  bool present;
  Element<D>* result;  // the row, which is contiguous, in a contiguous and aligned tensor
  int start, end;      // the lane's first pack's first token, which may be negative, and the end of the tile
  int step;            // tokens between the lane's packs

  MAMBA3_DEVICE Place(const Conv& c, const Grouping& grouping, const Values& results) : step(grouping.lanes * V) {
    const int64_t thread_group = int64_t{blockIdx.x} * (kThreads / grouping.lanes) + threadIdx.x / grouping.lanes;
    present = thread_group < c.B * c.C * grouping.tiles;
    const int64_t row = present ? thread_group / grouping.tiles : 0;
    tile = present ? thread_group - row * grouping.tiles : 0, batch = row / c.C, channel = row - batch * c.C;
    result = elements<D>(results, row * c.S);
    const int tokens = grouping.lane_packs * step;
    const int first = tile * tokens - (K == Kind::Plain ? 0 : static_cast<int>(row * c.S & (V - 1)));
    start = first + (threadIdx.x & (grouping.lanes - 1)) * V;
    end = present ? min(first + tokens, c.S) : first;
  }

  MAMBA3_DEVICE void store(int S, int t, const float* values) const {
    const bool whole = K == Kind::Plain || (t >= 0 && t + V <= S);
    Pack<D, V>::store(whole, result + t, values);
    if (MAMBA3_SELDOM(!whole)) {
#pragma unroll
      for (int i = 0; i < V; ++i) Pack<D, 1>::store(t + i >= 0 && t + i < S, result + t + i, values + i);
    }
  }
};

// A row of an input, read as the pack at token t, with a halo before or after it. Tokens outside the row are zeros.
template <Dtype D, Kind K, bool Before, bool After>
class Reader {
 public:
  static constexpr int V = kWidestPack<D>;
  static constexpr int kSize = kHalo + V + kHalo;

  struct Loaded {
    Pack<D, kHalo> before, after;
    Pack<D, V> own;
  };

  MAMBA3_DEVICE Reader(const Values& t, const Place<D, K>& p, int S)
      : row_(elements<D>(t, offset(t, p.batch, p.channel))), stride_(t.stride[2]), S_(S) {
    aligned_ = stride_ == 1 && (reinterpret_cast<uintptr_t>(row_) ^ reinterpret_cast<uintptr_t>(p.result)) % 16 == 0;
  }

  MAMBA3_DEVICE Loaded load(bool wanted, int t) const {
    Loaded loaded;
    wanted &= K == Kind::Plain || aligned_;
    loaded.own.load(wanted && (K == Kind::Plain || (t >= 0 && t + V <= S_)), row_ + t);
    loaded.before.load(Before && wanted && t >= kHalo, row_ + t - kHalo);
    loaded.after.load(After && wanted && t + V + kHalo <= S_, row_ + t + V);
    return loaded;
  }

  // x[kHalo] becomes token t.
  MAMBA3_DEVICE void get(const Loaded& loaded, int t, float (&x)[kSize]) const {
    loaded.before.get(x), loaded.own.get(x + kHalo), loaded.after.get(x + kHalo + V);
    const bool straddles = S_ % V != 0 && (t < kHalo || t + V + kHalo > S_);
    if (K != Kind::Plain && MAMBA3_SELDOM(!aligned_ || straddles)) {
      constexpr int kFirst = Before ? -kReach : 0, kEnd = After ? V + kReach : V;
      const Element<D>* source = row_ + (t + kFirst) * stride_;
#pragma unroll
      for (int i = kFirst; i < kEnd; ++i, source += stride_) {
        Pack<D, 1> element;
        element.load(static_cast<unsigned>(t + i) < static_cast<unsigned>(S_), source);
        element.get(x + kHalo + i);
      }
    }
  }

 private:
  const Element<D>* row_;
  int64_t stride_;
  int S_;
  bool aligned_;
};

// The initial state, in the place of the zeros before a row.
class Initial {
 public:
  template <Dtype D, Kind K>
  MAMBA3_DEVICE Initial(const Conv& c, const Place<D, K>& p)
      : needed_(K != Kind::Plain && c.initial.data && p.start < kReach) {
    if (MAMBA3_SELDOM(needed_)) {
#pragma unroll
      for (int k = 1; k <= kReach; ++k) values_[k - 1] = read_initial(c, p.batch, p.channel, k);
    }
  }

  // x[kHalo] is token t.
  template <int Size>
  MAMBA3_DEVICE void insert(int t, float (&x)[Size]) const {
    if (MAMBA3_SELDOM(needed_ && t < kReach)) {
#pragma unroll
      for (int i = kHalo - kReach; i < Size - kHalo; ++i) {
#pragma unroll
        for (int k = 1; k <= kReach; ++k) x[i] = t == kHalo - i - k ? values_[k - 1] : x[i];
      }
    }
  }

 private:
  bool needed_;
  float values_[kReach] = {};
};

// A lane has links of its own, which would be a third of the instructions of a call that does not need them.
template <Kind K>
MAMBA3_DEVICE auto links_at(const Conv& c, int64_t batch, int t) {
  if constexpr (K == Kind::Packed) {
    return Links(c, batch, t);
  } else {
    return Unbroken{c.filter.W};
  }
}

template <int Tokens, class Seen>
MAMBA3_DEVICE void zero_padding(const Seen& links, float* values) {
  if (MAMBA3_SELDOM(links.has_padding(Tokens))) {
#pragma unroll
    for (int i = 0; i < Tokens; ++i) values[i] = links.is_padding(i) ? 0 : values[i];
  }
}

template <Dtype D, Kind K>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    forward_kernel(const __grid_constant__ Conv c, const __grid_constant__ Values out, const Grouping grouping) {
  using Input = Reader<D, K, true, false>;
  const Place<D, K> p(c, grouping, out);
  const Input input(c.x, p, c.S);
  const Taps taps = read_taps(c.filter, p.channel);
  const Initial initial(c, p);
#pragma unroll 1
  for (int first = p.start; first < p.end; first += kForwardBatch * p.step) {
    typename Input::Loaded loaded[kForwardBatch];
#pragma unroll
    for (int j = 0; j < kForwardBatch; ++j) loaded[j] = input.load(first + j * p.step < p.end, first + j * p.step);
#pragma unroll
    for (int j = 0; j < kForwardBatch; ++j) {
      const int t = first + j * p.step;
      if (t >= p.end) break;
      const auto links = links_at<K>(c, p.batch, t);
      float x[Input::kSize], y[Input::V];
      input.get(loaded[j], t, x), initial.insert(t, x);
#pragma unroll
      for (int i = 0; i < Input::V; ++i) y[i] = activate(c.filter, convolve(taps, x + kHalo + i, links, i));
      zero_padding<Input::V>(links, y);
      p.store(c.S, t, y);
    }
  }
}

// Adds up the group's sums, as its tile's part of the parameters' gradients.
template <Dtype D, Kind K>
MAMBA3_DEVICE void write_sums(const Conv& c, const ConvGradients& d, const Grouping& grouping, const Place<D, K>& p,
                              Taps sums) {
#pragma unroll 1
  for (int step = grouping.lanes / 2; step > 0; step /= 2) {
#pragma unroll
    for (int k = 0; k < kTaps; ++k) sums.weight[k] += __shfl_xor_sync(kAllLanes, sums.weight[k], step);
    sums.bias += __shfl_xor_sync(kAllLanes, sums.bias, step);
  }
  if (p.present && (threadIdx.x & (grouping.lanes - 1)) == 0) {
    write_part(d, c.filter.W, p.batch * grouping.tiles + p.tile, p.channel, sums);
  }
}

// A pack's dx also needs the gradients at the next kReach tokens.
template <Dtype D, Kind K>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks<K>)
    backward_kernel(const __grid_constant__ Conv c, const __grid_constant__ ConvGradients d, const Grouping grouping) {
  using Input = Reader<D, K, true, true>;
  using Gradient = Reader<D, K, false, true>;
  const Place<D, K> p(c, grouping, d.x);
  const Input input(c.x, p, c.S);
  const Gradient gradient(d.out, p, c.S);
  const Taps taps = read_taps(c.filter, p.channel);
  const Initial initial(c, p);
  Taps sums{};
#pragma unroll 1
  for (int first = p.start; first < p.end; first += kBackwardBatch<K> * p.step) {
    typename Input::Loaded loaded[kBackwardBatch<K>];
    typename Gradient::Loaded dloaded[kBackwardBatch<K>];
#pragma unroll
    for (int j = 0; j < kBackwardBatch<K>; ++j) {
      const int t = first + j * p.step;
      loaded[j] = input.load(t < p.end, t), dloaded[j] = gradient.load(t < p.end, t);
    }
#pragma unroll
    for (int j = 0; j < kBackwardBatch<K>; ++j) {
      const int t = first + j * p.step;
      if (t >= p.end) break;
      const auto links = links_at<K>(c, p.batch, t);
      float x[Input::kSize], dout[Input::kSize], dx[Input::kSize] = {};
      input.get(loaded[j], t, x), initial.insert(t, x), gradient.get(dloaded[j], t, dout);
      zero_padding<Input::V + kReach>(links, x + kHalo), zero_padding<Input::V + kReach>(links, dout + kHalo);
#pragma unroll
      for (int i = 0; i < Input::V + kReach; ++i) {
        differentiate(c.filter, taps, x + kHalo + i, links, i, dout[kHalo + i], dx + kHalo + i, i < Input::V, sums);
      }
      p.store(c.S, t, dx + kHalo);
    }
  }
  write_sums(c, d, grouping, p, sums);
}

// The same for plain rows, without finding any token's gradient twice. A group walks its tile from the end, so a lane
// gets the next tokens' from its neighbour, and the last lane from the first lane's pack before.
template <Dtype D>
__global__ void __launch_bounds__(kThreads, kPlainBackwardBlocks<D>)
    plain_backward_kernel(const __grid_constant__ Conv c, const __grid_constant__ ConvGradients d,
                          const Grouping grouping) {
  using Input = Reader<D, Kind::Plain, true, false>;
  using Gradient = Reader<D, Kind::Plain, false, false>;
  constexpr int V = Input::V;
  const Place<D, Kind::Plain> p(c, grouping, d.x);
  const Input input(c.x, p, c.S);
  const Gradient gradient(d.out, p, c.S);
  const Unbroken links{c.filter.W};
  const bool leads = (lane() & (grouping.lanes - 1)) == 0;
  const int neighbour = (lane() & -grouping.lanes) | ((lane() + 1) & (grouping.lanes - 1));

  // A row of several tiles starts with the pack after this tile, for the first lane alone.
  int t = p.start + (grouping.lane_packs - (grouping.tiles == 1)) * p.step;
  const bool wanted = t < p.end || (leads && t < c.S && p.present);
  typename Input::Loaded loaded = input.load(wanted, t);
  typename Gradient::Loaded dloaded = gradient.load(wanted, t);
  const Taps taps = read_taps(c.filter, p.channel);
  Taps sums{};
  float earlier[kReach] = {};
#pragma unroll 1
  for (; t >= p.start; t -= p.step) {
    float x[Input::kSize], dout[Input::kSize], dsums[V + kReach], dx[V];
    input.get(loaded, t, x), gradient.get(dloaded, t, dout);
    const int next = t - p.step;
    const bool has_next = next >= p.start && next < p.end;
    loaded = input.load(has_next, next), dloaded = gradient.load(has_next, next);
#pragma unroll
    for (int i = 0; i < V; ++i) dsums[i] = before_activation(c.filter, taps, x + kHalo + i, links, i, dout[kHalo + i]);
#pragma unroll
    for (int k = 0; k < kReach; ++k) {
      dsums[V + k] = __shfl_sync(kAllLanes, leads ? earlier[k] : dsums[k], neighbour), earlier[k] = dsums[k];
    }
    if (t >= p.end) continue;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      add_to_sums(x + kHalo + i, links, i, dsums[i], sums);
      dx[i] = taps.weight[0] * dsums[i];
#pragma unroll
      for (int k = 1; k < kTaps; ++k) dx[i] = links.sees(i + k, k) ? fmaf(taps.weight[k], dsums[i + k], dx[i]) : dx[i];
    }
    p.store(c.S, t, dx);
  }
  write_sums(c, d, grouping, p, sums);
}

bool is_plain(const Conv& c, const Values& t) {
  const int V = c.x.dtype == Dtype::Float32 ? 4 : 8;
  return !c.flags && !c.initial.data && c.S % V == 0 && fits_packs(t, 2, V);
}

}  // namespace

cudaError_t forward(const Conv& c, const Values& out, cudaStream_t stream) {
  const Grouping grouping(c, kForwardPacks);
  return pick_dtype(c.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    auto kernel = c.flags ? forward_kernel<D, Kind::Packed> : forward_kernel<D, Kind::General>;
    if (is_plain(c, c.x)) kernel = forward_kernel<D, Kind::Plain>;
    return launch(kernel, grouping.blocks(c), kThreads, 0, stream, c, out, grouping);
  });
}

int64_t parts(const Conv& c) { return c.B * Grouping(c, kBackwardPacks).tiles; }

cudaError_t backward(const Conv& c, const ConvGradients& d, cudaStream_t stream) {
  const Grouping grouping(c, kBackwardPacks);
  return pick_dtype(c.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    auto kernel = c.flags ? backward_kernel<D, Kind::Packed> : backward_kernel<D, Kind::General>;
    if (is_plain(c, c.x) && is_plain(c, d.out)) kernel = plain_backward_kernel<D>;
    return launch(kernel, grouping.blocks(c), kThreads, 0, stream, c, d, grouping);
  });
}

}  // namespace mamba3::channel_first
