// v, z, y and their gradients, which move between global memory and registers without touching shared memory.
#pragma once

#include "scan/block_floats.cuh"
#include "scan/stages.h"
#include "scan/sweeps/chunk_iterator.cuh"

namespace mamba3 {

// A number for each of a thread's tokens and its two columns of the values.
template <class C>
struct PerValue {
  float x[C::kTokenGroups][2][2];  // (k, h, e)
};

// Calls body(exists, k, address) for the 8 bytes that this lane moves of each token 8k + g.
template <class C, class Body>
MAMBA3_DEVICE void for_rows(const Rows& t, char* first, int tokens, Body body) {
  char* own = first + (t.token * lane_row() + 32 * warp() + 8 * lane_column());
#pragma unroll
  for (int k = 0; k < C::kTokenGroups; ++k) {
    body(8 * k < tokens - lane_row(), k, reinterpret_cast<uint2*>(own + t.token * (8 * k)));
  }
}

// A thread's share of one chunk of a tensor, in 16 bits. It is fetched ahead, and transposed when first needed.
template <class C, bool = C::kWide>
struct ValueFragment {
  uint2 x[C::kTokenGroups] = {};

  static MAMBA3_DEVICE ValueFragment fetch(const Rows& t, char* first, int tokens) {
    ValueFragment fragment;
    for_rows<C>(t, first, tokens,
                [&](bool exists, int k, const uint2* address) { fragment.x[k] = load_if(exists, address); });
    return fragment;
  }

  MAMBA3_DEVICE void transpose() {
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) x[k] = {transpose_matrix(x[k].x), transpose_matrix(x[k].y)};
  }

  template <class Type>
  static MAMBA3_DEVICE ValueFragment round(const PerValue<C>& values) {
    ValueFragment fragment;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) {
      const auto& x = values.x[k];
      fragment.x[k] = {Type::pack(x[0][0], x[0][1]), Type::pack(x[1][0], x[1][1])};
    }
    return fragment;
  }

  // Calls put(exists, address, bits) for all that this lane moves.
  template <class Put>
  MAMBA3_DEVICE void store(const Rows& t, char* first, int tokens, Put put) {
    transpose();
    for_rows<C>(t, first, tokens, [&](bool exists, int k, uint2* address) { put(exists, address, x[k]); });
  }

  MAMBA3_DEVICE void park(Tile& tile) const {
    Fragment bits;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) bits.at(k, 0) = x[k].x, bits.at(k, 1) = x[k].y;
    mamba3::store<kPlain>(tile, bits);
  }

  static MAMBA3_DEVICE ValueFragment unpark(const Tile& tile) {
    const Fragment bits = load<kPlain>(tile);
    ValueFragment fragment;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) fragment.x[k] = {bits.at(k, 0), bits.at(k, 1)};
    return fragment;
  }

  template <class Type = typename C::Io>
  MAMBA3_DEVICE PerValue<C> numbers() const {
    PerValue<C> result;
#pragma unroll
    for (int k = 0; k < C::kTokenGroups; ++k) {
      const float2 first = Type::unpack(x[k].x), second = Type::unpack(x[k].y);
      result.x[k][0][0] = first.x, result.x[k][0][1] = first.y;
      result.x[k][1][0] = second.x, result.x[k][1][1] = second.y;
    }
    return result;
  }
};

// In float32 a lane moves its own two columns of its own tokens, and nothing is transposed.
template <class C>
struct ValueFragment<C, true> {
  PerValue<C> values = {};

  static MAMBA3_DEVICE ValueFragment fetch(const Rows& t, char* first, int tokens) {
    ValueFragment fragment;
    each(t, first, tokens, [&](bool exists, int k, int e, const uint2* address) {
      const uint2 two = load_if(exists, address);
      fragment.values.x[k][0][e] = __uint_as_float(two.x), fragment.values.x[k][1][e] = __uint_as_float(two.y);
    });
    return fragment;
  }

  MAMBA3_DEVICE void transpose() {}

  template <class>
  static MAMBA3_DEVICE ValueFragment round(const PerValue<C>& values) {
    return {values};
  }

  template <class Put>
  MAMBA3_DEVICE void store(const Rows& t, char* first, int tokens, Put put) {
    each(t, first, tokens, [&](bool exists, int k, int e, uint2* address) {
      put(exists, address, uint2{__float_as_uint(values.x[k][0][e]), __float_as_uint(values.x[k][1][e])});
    });
  }

  template <class = F32>
  MAMBA3_DEVICE PerValue<C> numbers() const {
    return values;
  }

  template <class Body>
  static MAMBA3_DEVICE void each(const Rows& t, char* first, int tokens, Body body) {
    char* own = first + (t.token * 2 * lane_column() + 64 * warp() + 8 * lane_row());
#pragma unroll
    for (int i = 0; i < 2 * C::kTokenGroups; ++i) {
      const int token = i / 2 * 8 + i % 2;
      body(token < tokens - 2 * lane_column(), i / 2, i % 2, reinterpret_cast<uint2*>(own + t.token * token));
    }
  }
};

// Stores the values, or `adds` them to what an earlier kernel stored.
template <class C>
MAMBA3_DEVICE void put_values(const Rows& t, char* first, int tokens, bool adds, PerValue<C> values) {
  using Io = typename C::Io;
#ifdef MAMBA3_ADDS_IN_MEMORY
  const auto put = [&](bool exists, uint2* address, uint2 x) {
    store_if(exists && !adds, address, x), add_if(Io{}, exists && adds, address, x);
  };
#else
  if (MAMBA3_SELDOM(adds)) {
    ValueFragment<C> fragment = ValueFragment<C>::fetch(t, first, tokens);
    fragment.transpose();
    const PerValue<C> earlier = fragment.numbers();
#pragma unroll
    for (int i = 0; i < 4 * C::kTokenGroups; ++i)
      values.x[i / 4][i / 2 % 2][i % 2] += earlier.x[i / 4][i / 2 % 2][i % 2];
  }
  const auto put = [](bool exists, uint2* address, uint2 x) { store_if(exists, address, x); };
#endif
  ValueFragment<C>::template round<Io>(values).store(t, first, tokens, put);
}

template <class C>
MAMBA3_DEVICE void store_block_floats(const Rows& t, char* first, int tokens, const PerValue<C>& values) {
  ValueFragment<C> fragment;
#pragma unroll
  for (int k = 0; k < C::kTokenGroups; ++k) {
    const auto encode = [&](int e) { return encode_block(values.x[k][0][e], values.x[k][1][e], lane_row() % 2, 4); };
    const uint2 even = encode(0), odd = encode(1);
    fragment.x[k] = {(even.x & 0xffff) | odd.x << 16, (even.y & 0xffff) | odd.y << 16};
  }
  fragment.store(t, first, tokens, [](bool exists, uint2* address, uint2 x) { store_if(exists, address, x); });
}

// Asks L2 for a chunk's v, dy and z, of those that are given: one warp for each, and one line a token or in float32
// two.
template <class C>
class ValuePrefetch {
 public:
  MAMBA3_DEVICE ValuePrefetch(const Rows* v, const Rows* dy, const Rows* z) {
    const int w = warp();
    const Rows* own = w == 0 ? v : w == 1 ? dy : w == 2 ? z : nullptr;
    stride_ = own && own->data ? own->token : 0;
  }

  // Read ahead of a product, as a Source is.
  static MAMBA3_DEVICE const char* first(const ChunkDescriptor& descriptor) {
    return descriptor.values[min(warp(), 2)];
  }

  MAMBA3_DEVICE void start(const char* first, int tokens) const {
#pragma unroll
    for (int pass = 0; pass < C::T; pass += 32) {
#pragma unroll
      for (int line = 0; line < (C::kWide ? 2 : 1); ++line)
        prefetch_to_l2_if(stride_ != 0 && pass + lane() < tokens, first + stride_ * (pass + lane()) + 128 * line);
    }
  }

 private:
  uint32_t stride_;
};

// Reads rank r of a mimo parameter at this thread's column h. Ranks and columns that do not exist are zero.
struct MimoReader {
  const Problem& p;
  const Unit& unit;

  MAMBA3_DEVICE float operator()(const Values& mimo, int h, int r) const {
    const float x = read_or(1, mimo, unit.head, min(r, p.R - 1), min(unit.column(h), p.P - 1));
    return unit.column(h) < p.P && r < p.R ? x : 0.0f;
  }
};

// D, mimo_v, mimo_o and half of mimo_z: silu(2x) = x + x tanh(x).
template <class C, bool = C::kMamba2>
struct Mimo {
  RankTable<C::R> v, o, half_z;
  float D;

  MAMBA3_DEVICE void fill(const Problem& p, const Unit& unit) {
    const MimoReader entry{p, unit};
    v.fill([&](int h, int r) { return entry(p.in.mimo_v, h, r); });
    o.fill([&](int h, int r) { return entry(p.in.mimo_o, h, r); });
    half_z.fill([&](int h, int r) { return 0.5f * entry(p.in.mimo_z, h, r); });
    if (threadIdx.x == 0) D = read_or(0, p.in.D, unit.head);
  }
};

// Mamba-2 has constants in place of those tables, and a D for each column.
template <class C>
struct Mimo<C, true> {
  template <int Halves>
  struct Constant {
    MAMBA3_DEVICE PerRank<1> get() const { return {{{0.5f * Halves}, {0.5f * Halves}}}; }
  };
  Constant<2> v, o;
  Constant<1> half_z;
  RankTable<1> skips;
  static constexpr float D = 0;

  MAMBA3_DEVICE void fill(const Problem& p, const Unit& unit) {
    skips.fill([&](int h, int) { return read_or(0, p.in.D, unit.head, min(unit.column(h), p.P - 1)); });
  }

  // sums += D values
  MAMBA3_DEVICE void add_skip(Accumulator& sums, const Accumulator& values) const {
    const PerRank<1> factor = skips.get();
    for_elements<C>(sums, [&](int, int k, int h, int e, float& x) { x += factor.x[h][0] * values.at(k, h, e); });
  }
};

// Each rank's copy of the values, times its row of the table.
template <class C>
MAMBA3_DEVICE Accumulator spread(const PerValue<C>& values, const PerRank<C::R>& factor) {
  Accumulator result;
  for_elements<C>(result, [&](int r, int k, int h, int e, float& x) { x = values.x[k][h][e] * factor.x[h][r]; });
  return result;
}

template <class C, class Table>
MAMBA3_DEVICE Accumulator spread(const PerValue<C>& values, const Table& table) {
  return spread(values, table.get());
}

// The transpose of spread.
template <class C, class Table>
MAMBA3_DEVICE PerValue<C> gather(const Accumulator& matrix, const Table& table) {
  const PerRank<C::R> factor = table.get();
  PerValue<C> result{};
  for_elements<C>(matrix, [&](int r, int k, int h, int e, float x) {
    result.x[k][h][e] = C::kMamba2 ? x : result.x[k][h][e] + x * factor.x[h][r];
  });
  return result;
}

template <class C>
MAMBA3_DEVICE Accumulator gate(const PerValue<C>& z, const Mimo<C>& mimo) {
  Accumulator gates = spread(z, mimo.half_z);
#pragma unroll
  for (float& half : gates.x) half = fmaf(half, gate_tanh<C::kWide>(half), half);
  return gates;
}

// One chunk of the gradient that reaches the scan from above.
template <class C>
struct UpstreamFragments {
  ValueFragment<C> dy, z;  // by rank, dy is the first rank's

  static MAMBA3_DEVICE UpstreamFragments fetch(const Problem& p, const Upstream& up, const ChunkDescriptor& descriptor,
                                               int tokens) {
    return {ValueFragment<C>::fetch(up.dy, descriptor.y(), tokens),
            ValueFragment<C>::fetch(p.in.z, descriptor.z(), p.in.z.data && !up.by_rank ? tokens : 0)};
  }

  // Returns use(dY), and leaves dy and z transposed. Each branch has its own copy of `use`, whose arithmetic fills
  // the gaps between the gate's special-function instructions.
  template <class Use>
  MAMBA3_DEVICE typename C::Fragment with_gradient(const Problem& p, const Upstream& up,
                                                   const ChunkDescriptor& descriptor, const ChunkDescriptor& next,
                                                   const Unit& unit, const Mimo<C>& mimo, Use use) {
    if (p.in.z.data && !up.by_rank) {
      z.transpose(), dy.transpose();
      Accumulator dY = gate(z.numbers(), mimo);
      multiply_elements(dY, spread(dy.numbers(), mimo.o));
      return use(dY);
    }
    if (C::kMamba2 || !up.by_rank) {
      dy.transpose();
      return use(spread(dy.numbers(), mimo.o));
    }
    ValueFragment<C> fragments[C::R] = {dy};
#pragma unroll
    for (int r = 1; r < C::R; ++r) {
      fragments[r] =
          ValueFragment<C>::fetch(up.dy, descriptor.y() + r * up.dy.rank, r < p.R ? unit.tokens(descriptor.chunk) : 0);
    }
    const int thread = opaque(threadIdx.x), t = thread % C::T, r = thread / C::T;
    prefetch_to_l2_if(r < p.R && t < count(next.chunk), next.y() + (t * up.dy.token + r * up.dy.rank));
    PerValue<C> ranks[C::R];
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
      fragments[r].transpose();
      ranks[r] = fragments[r].template numbers<Bf16>();
    }
    Accumulator dY;
    for_elements<C>(dY, [&](int r, int k, int h, int e, float& x) { x = ranks[r].x[k][h][e]; });
    return use(dY);
  }
};

}  // namespace mamba3
