// A lane takes V adjacent channels and walks along a tile of tokens, with the last few in registers. The warps of a
// block take the same channels in successive tiles. V is 1 for tensors that cannot be moved in packs.
#include "conv/layouts.h"
#include "conv/taps.cuh"
#include "device/launch.cuh"

namespace mamba3::channel_last {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocks = 3;  // on a multiprocessor, which leaves a thread 168 registers

// Tokens whose loads are in flight together: 128 bytes a thread.
constexpr int kForwardBatch = 8;
template <Dtype D>
constexpr int kBackwardBatch = D == Dtype::Float32 ? 4 : 8;

// A longer tile reads fewer of its neighbours' tokens and writes fewer partial sums; a shorter one evens out the end
// of the grid. Backward walks kReach tokens past its tile, and so through whole batches.
constexpr int kForwardTile = 32;
constexpr int kBackwardTile = 64 - kReach;

constexpr int kBackwardChannels = 4;  // a lane: each needs 16 registers for its taps, sums and windows

template <int V, int Tile>
struct Place {
  int64_t part, batch;
  int first_channel, channel;  // the block's and the lane's
  int start, end;              // tokens; none for a lane past the last channel or a warp past the last tile

  MAMBA3_DEVICE explicit Place(const Conv& c) {
    const unsigned groups = pieces(c.C, 32 * V), tiles = pieces(c.S, Tile);
    part = blockIdx.x / groups;
    first_channel = blockIdx.x % groups * 32 * V, channel = first_channel + V * lane();
    const int64_t tile = part * kWarps + warp();
    batch = tile / tiles, start = (tile - batch * tiles) * Tile;
    end = batch < c.B && channel < c.C ? min(start + Tile, c.S) : start;
  }

  static int64_t parts(const Conv& c) { return pieces(c.B * pieces(c.S, Tile), kWarps); }
  static int64_t blocks(const Conv& c) { return parts(c) * pieces(c.C, 32 * V); }
};

// The block reads its channels' parameters once, whatever their dtype and strides.
template <int V>
MAMBA3_DEVICE void share_taps(const Conv& c, int first_channel, Taps (&taps)[V]) {
  __shared__ Taps shared[V][32];
#pragma unroll
  for (int round = 0; round < pieces(V, kWarps); ++round) {
    const int i = threadIdx.x + round * 32 * kWarps;
    if (i < 32 * V) shared[i % V][i / V] = read_taps(c.filter, min(first_channel + i, c.C - 1));
  }
  __syncthreads();  // publishes the taps
#pragma unroll
  for (int v = 0; v < V; ++v) taps[v] = shared[v][lane()];
}

// A lane's channels at the tokens of one batch, and at the kReach tokens before it.
template <int V, int Batch>
struct Window {
  float values[V][kReach + Batch];

  MAMBA3_DEVICE float* at(int v, int token) { return &values[v][kReach + token]; }

  template <Dtype D>
  MAMBA3_DEVICE void put(int token, const Pack<D, V>& pack) {
    float x[V];
    pack.get(x);
#pragma unroll
    for (int v = 0; v < V; ++v) *at(v, token) = x[v];
  }

  MAMBA3_DEVICE void advance() {
#pragma unroll
    for (int i = 0; i < V * kReach; ++i) values[i / kReach][i % kReach] = values[i / kReach][i % kReach + Batch];
  }
};

// A batch of a lane's tokens, as loaded. The kernels fetch at the end of their loops, because within a loop's body the
// compiler would wait for the first load before it issued the last.
template <Dtype D, int V, int Batch>
struct Fetched {
  Pack<D, V> packs[Batch];
  const Element<D>* next;

  template <int Tile>
  MAMBA3_DEVICE Fetched(const Values& t, const Place<V, Tile>& p, int count)
      : next(elements<D>(t, offset(t, p.batch, p.channel, p.start))) {
    fetch(t, count);
  }

  // Zeros after the first `count`.
  MAMBA3_DEVICE void fetch(const Values& t, int count) {
#pragma unroll
    for (int i = 0; i < Batch; ++i, next += t.stride[2]) packs[i].load_once(i < count, next);
  }
};

// Loads the parameters and the tokens before the tile.
template <Dtype D, int V, int Tile, int Batch>
MAMBA3_DEVICE void begin(const Conv& c, const Place<V, Tile>& p, Taps (&taps)[V], Window<V, Batch>& x) {
  const Element<D>* source = elements<D>(c.x, offset(c.x, p.batch, p.channel, p.start));
  Pack<D, V> before[kReach];
#pragma unroll
  for (int k = 1; k <= kReach; ++k) before[k - 1].load_once(0 < p.start && p.start < p.end, source - k * c.x.stride[2]);
  share_taps(c, p.first_channel, taps);
#pragma unroll
  for (int k = 1; k <= kReach; ++k) x.put(-k, before[k - 1]);
  if (MAMBA3_SELDOM(c.initial.data && p.start == 0 && p.end > 0)) {
#pragma unroll
    for (int i = 0; i < V * kReach; ++i)
      *x.at(i % V, -1 - i / V) = read_initial(c, p.batch, p.channel + i % V, 1 + i / V);
  }
}

// Overwrites what this lane has stored at its tile's padding. Inside the main loop this would spill registers.
template <Dtype D, int V>
MAMBA3_DEVICE void zero_padding(const Conv& c, const Values& out, const Place<V, kForwardTile>& p) {
  static_assert(kForwardTile == 32, "a tile has one word of flags");
  if (p.start == p.end) return;
  const float zeros[V] = {};
  Element<D>* target = elements<D>(out, offset(out, p.batch, p.channel, p.start));
  uint32_t padding = c.flags[p.batch * flag_words(c.S) + p.start / 32 + 1].padding;
#pragma unroll 1
  for (; padding != 0; padding >>= 1, target += out.stride[2]) Pack<D, V>::store(padding & 1, target, zeros);
}

template <Dtype D, int V>
__global__ void __launch_bounds__(32 * kWarps, kBlocks)
    forward_kernel(const __grid_constant__ Conv c, const __grid_constant__ Values out) {
  constexpr int kBatch = kForwardBatch;
  const Place<V, kForwardTile> p(c);
  Fetched<D, V, kBatch> input(c.x, p, p.end - p.start);
  Element<D>* target = elements<D>(out, offset(out, p.batch, p.channel, p.start));
  Taps taps[V];
  Window<V, kBatch> x;
  begin<D>(c, p, taps, x);
#pragma unroll 1
  for (int t = p.start; t < p.end; t += kBatch) {
    const Links links(c, p.batch, t);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, target += out.stride[2]) {
      x.put(i, input.packs[i]);
      float y[V];
#pragma unroll
      for (int v = 0; v < V; ++v) y[v] = activate(c.filter, convolve(taps[v], x.at(v, i), links, i));
      Pack<D, V>::store(i < p.end - t, target, y);
    }
    x.advance();
    input.fetch(c.x, p.end - t - kBatch);
  }
  if (c.flags) zero_padding<D>(c, out, p);
}

// Adds the warps' sums in order, and writes the block's part.
template <int V>
MAMBA3_DEVICE void write_sums(const Conv& c, const ConvGradients& d, const Place<V, kBackwardTile>& p,
                              const Taps (&sums)[V]) {
  static_assert(V <= kWarps, "a thread adds one channel");
  __shared__ Taps shares[kWarps][V][32];
#pragma unroll
  for (int v = 0; v < V; ++v) shares[warp()][v][lane()] = sums[v];
  __syncthreads();  // publishes the warps' shares
  const int i = threadIdx.x;
  if (i >= min(32 * V, c.C - p.first_channel)) return;
  Taps total{};
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    const Taps& share = shares[w][i % V][i / V];
#pragma unroll
    for (int k = 0; k < kTaps; ++k) total.weight[k] += share.weight[k];
    total.bias += share.bias;
  }
  write_part(d, c.filter.W, p.part, p.first_channel + i, total);
}

// A token's dx is complete kReach tokens later.
template <Dtype D, int V>
__global__ void __launch_bounds__(32 * kWarps, kBlocks)
    backward_kernel(const __grid_constant__ Conv c, const __grid_constant__ ConvGradients d) {
  constexpr int kBatch = kBackwardBatch<D>;
  static_assert((kBackwardTile + kReach) % kBatch == 0);
  const Place<V, kBackwardTile> p(c);
  const int stop = p.start < p.end ? p.end + kReach : 0, readable = min(stop, c.S);
  Fetched<D, V, kBatch> input(c.x, p, readable - p.start), gradient(d.out, p, readable - p.start);
  Element<D>* target = elements<D>(d.x, offset(d.x, p.batch, p.channel, p.start - kReach));
  Taps taps[V], sums[V] = {};
  Window<V, kBatch> x, dx{};
  begin<D>(c, p, taps, x);
#pragma unroll 1
  for (int t = p.start; t < stop; t += kBatch) {
    const Links links(c, p.batch, t);
    if (MAMBA3_SELDOM(links.has_padding(kBatch))) {  // with zeros for x and dout, a token adds nothing
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (links.is_padding(i)) input.packs[i] = {}, gradient.packs[i] = {};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i, target += d.x.stride[2]) {
      x.put(i, input.packs[i]);
      float dout[V], complete[V];
      gradient.packs[i].get(dout);
      const bool counted = i < kBatch - kReach || t + i < p.end;  // tokens past S add zeros
#pragma unroll
      for (int v = 0; v < V; ++v) {
        differentiate(c.filter, taps[v], x.at(v, i), links, i, dout[v], dx.at(v, i), counted, sums[v]);
        complete[v] = *dx.at(v, i - kReach);
      }
      Pack<D, V>::store((i >= kReach || t > p.start) && i < stop - t, target, complete);
    }
    x.advance(), dx.advance();
    input.fetch(c.x, readable - t - kBatch), gradient.fetch(d.out, readable - t - kBatch);
  }
  write_sums(c, d, p, sums);
}

template <Dtype D, int V>
cudaError_t launch_forward(const Conv& c, const Values& out, cudaStream_t stream) {
  return launch(forward_kernel<D, V>, Place<V, kForwardTile>::blocks(c), 32 * kWarps, 0, stream, c, out);
}

template <Dtype D, int V>
cudaError_t launch_backward(const Conv& c, const ConvGradients& d, cudaStream_t stream) {
  return launch(backward_kernel<D, V>, Place<V, kBackwardTile>::blocks(c), 32 * kWarps, 0, stream, c, d);
}

}  // namespace

cudaError_t forward(const Conv& c, const Values& out, cudaStream_t stream) {
  return pick_dtype(c.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    constexpr int V = kWidestPack<D>;
    const bool packs = c.C % V == 0 && fits_packs(c.x, 1, V) && fits_packs(out, 1, V);
    return packs ? launch_forward<D, V>(c, out, stream) : launch_forward<D, 1>(c, out, stream);
  });
}

int64_t parts(const Conv& c) { return Place<1, kBackwardTile>::parts(c); }

cudaError_t backward(const Conv& c, const ConvGradients& d, cudaStream_t stream) {
  return pick_dtype(c.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    constexpr int V = kBackwardChannels;
    const bool packs = c.C % V == 0 && fits_packs(c.x, 1, V) && fits_packs(d.out, 1, V) && fits_packs(d.x, 1, V);
    return packs ? launch_backward<D, V>(c, d, stream) : launch_backward<D, 1>(c, d, stream);
  });
}

}  // namespace mamba3::channel_last
