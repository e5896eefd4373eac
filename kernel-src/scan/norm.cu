// The output norm, with the gate and the sum over ranks that follow it. It needs all of a head's columns at once,
// which the sweeps spread over warps and thread blocks, so it runs apart from them on each rank's Y.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kNormThreads = 128;
constexpr int kWidth = 4;  // columns a thread

struct Four {
  float x[kWidth];
};

template <class Type>
MAMBA3_DEVICE Four unpack_four(uint2 bits) {
  const float2 low = Type::unpack(bits.x), high = Type::unpack(bits.y);
  return {low.x, low.y, high.x, high.y};
}

template <class Type>
MAMBA3_DEVICE uint2 pack_four(const Four& four) {
  return {Type::pack(four.x[0], four.x[1]), Type::pack(four.x[2], four.x[3])};
}

// A thread block takes one head and one part of the tokens; a team of adjacent lanes takes one token at a time.
template <class Io, int R>
struct Team {
  const Problem& p;
  int head, part, lanes, column;
  Four weighted[R], mimo_z[R];  // norm_weight * mimo_o

  MAMBA3_DEVICE explicit Team(const Problem& p) : p(p), head(blockIdx.x % p.H), part(blockIdx.x / p.H), lanes(1) {
    while (lanes * kWidth < p.P) lanes *= 2;
    column = threadIdx.x % lanes * kWidth;
#pragma unroll
    for (int r = 0; r < R; ++r) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool exists = column < p.P && r < p.R;
        const int at = column + i;
        weighted[r].x[i] = exists ? read(p.in.norm_weight, head, at) * read_or(1, p.in.mimo_o, head, r, at) : 0;
        mimo_z[r].x[i] = exists ? read_or(1, p.in.mimo_z, head, r, at) : 0;
      }
    }
  }

  struct Place {
    int batch, position;
    bool exists;
  };

  // All threads go round together, for the sake of the shuffles.
  template <class Body>
  MAMBA3_DEVICE void for_tokens(int parts, Body body) const {
    const int teams = kNormThreads / lanes;
    for (int base = part * teams; base < p.tokens; base += parts * teams) {
      const int token = base + threadIdx.x / lanes;
      body(Place{token / p.S, token % p.S, token < p.tokens && column < p.P});
    }
  }

  MAMBA3_DEVICE uint2* at(const Rows& t, const Place& place, int r = 0) const {
    return place.exists && t.data && r < p.R ? reinterpret_cast<uint2*>(row(t, place.batch, place.position, head, r) + 2 * column)
                                             : nullptr;
  }

  MAMBA3_DEVICE uint2 load(const Rows& t, const Place& place, int r = 0) const {
    const uint2* source = at(t, place, r);
    return source ? *source : uint2{};
  }

  MAMBA3_DEVICE void store(const Rows& t, const Place& place, uint2 bits, int r = 0) const {
    if (uint2* target = at(t, place, r)) *target = bits;
  }

  MAMBA3_DEVICE float mean(const Four& a, const Four& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum += a.x[i] * b.x[i];
    return sum_lanes(sum, lanes) * fast_reciprocal(p.P);
  }

  // Scales Y to a unit mean square, and returns the factor. Rows that do not exist stay zero whatever norm_eps is.
  MAMBA3_DEVICE float normalize(Four& Y, const Place& place, int r) const {
    const float square = mean(Y, Y), factor = place.exists && r < p.R ? rsqrtf(square + p.norm_eps) : 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) Y.x[i] *= factor;
    return factor;
  }
};

MAMBA3_DEVICE float quick_sigmoid(float x) { return fmaf(0.5f, fast_tanh(0.5f * x), 0.5f); }

template <class Io, int R>
__global__ void __launch_bounds__(kNormThreads)
    norm_kernel(const __grid_constant__ Problem p, const __grid_constant__ Rows ranks, const __grid_constant__ Rows y,
                int parts) {
  const Team<Io, R> team(p);
  team.for_tokens(parts, [&](const auto& place) {
    uint2 bits[R];
#pragma unroll
    for (int r = 0; r < R; ++r) bits[r] = team.load(ranks, place, r);
    const Four z = unpack_four<Io>(team.load(p.in.z, place));
    Four sum{};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Four Y = unpack_four<Bf16>(bits[r]);
      team.normalize(Y, place, r);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float x = z.x[i] * team.mimo_z[r].x[i], gate = p.in.z.data ? x * quick_sigmoid(x) : 1;
        sum.x[i] += Y.x[i] * team.weighted[r].x[i] * gate;
      }
    }
    team.store(y, place, pack_four<Io>(sum));
  });
}

template <class Io, int R>
__global__ void __launch_bounds__(kNormThreads)
    norm_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ NormGradients g) {
  const Team<Io, R> team(p);
  Four dweighted[R] = {}, dmimo_z[R] = {};
  team.for_tokens(g.parts, [&](const auto& place) {
    uint2 bits[R];
#pragma unroll
    for (int r = 0; r < R; ++r) bits[r] = team.load(g.Y, place, r);
    const Four z = unpack_four<Io>(team.load(p.in.z, place)), dy = unpack_four<Io>(team.load(g.dy, place));
    Four dz{};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Four Y = unpack_four<Bf16>(bits[r]), dY;
      const float factor = team.normalize(Y, place, r);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float x = z.x[i] * team.mimo_z[r].x[i], open = quick_sigmoid(x), gate = p.in.z.data ? x * open : 1;
        const float dgated = dy.x[i] * team.weighted[r].x[i], dx = dgated * Y.x[i] * (open + gate * (1 - open));
        dY.x[i] = dgated * gate;
        dweighted[r].x[i] += dy.x[i] * gate * Y.x[i];
        dmimo_z[r].x[i] += dx * z.x[i];
        dz.x[i] += dx * team.mimo_z[r].x[i];
      }
      const float along = team.mean(dY, Y);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) dY.x[i] = factor * (dY.x[i] - along * Y.x[i]);
      team.store(g.Y, place, pack_four<Bf16>(dY), r);
    }
    team.store(g.dz, place, pack_four<Io>(dz));
  });

  __shared__ Four shares[2][R][kNormThreads];
#pragma unroll
  for (int r = 0; r < R; ++r) shares[0][r][threadIdx.x] = dweighted[r], shares[1][r][threadIdx.x] = dmimo_z[r];
  __syncthreads();
  const int column = threadIdx.x;
  if (column >= p.P) return;
  const int64_t slot = int64_t{team.part} * p.H + team.head;
  float dnorm_weight = 0;
  for (int r = 0; r < p.R; ++r) {
    float sums[2] = {};
    for (int thread = column / kWidth; thread < kNormThreads; thread += team.lanes) {
      for (int i = 0; i < 2; ++i) sums[i] += shares[i][r][thread].x[column % kWidth];
    }
    dnorm_weight += sums[0] * read_or(1, p.in.mimo_o, team.head, r, column);
    if (g.mimo_o) g.mimo_o[(slot * p.R + r) * p.P + column] = sums[0] * read(p.in.norm_weight, team.head, column);
    if (g.mimo_z) g.mimo_z[(slot * p.R + r) * p.P + column] = sums[1];
  }
  g.norm_weight[slot * p.P + column] = dnorm_weight;
}

// Calls body(Io, R) with the problem's dtype and padded rank as types.
template <class Body>
cudaError_t with_types(const Problem& p, Body body) {
  const auto with_io = [&](auto io) {
    if (p.ranks == 1) return body(io, std::integral_constant<int, 1>{});
    return p.ranks == 2 ? body(io, std::integral_constant<int, 2>{}) : body(io, std::integral_constant<int, 4>{});
  };
  return p.dtype == Dtype::Bfloat16 ? with_io(Bf16{}) : with_io(F16{});
}

}  // namespace

cudaError_t normalize(const Problem& p, const Rows& Y, const Rows& y, int parts, cudaStream_t stream) {
  return with_types(p, [&](auto io, auto r) {
    return launch(norm_kernel<decltype(io), decltype(r)::value>, int64_t{parts} * p.H, kNormThreads, 0, stream, p, Y, y,
                  parts);
  });
}

cudaError_t normalize_backward(const Problem& p, const NormGradients& g, cudaStream_t stream) {
  return with_types(p, [&](auto io, auto r) {
    return launch(norm_gradients_kernel<decltype(io), decltype(r)::value>, int64_t{g.parts} * p.H, kNormThreads, 0, stream,
                  p, g);
  });
}

}  // namespace mamba3
