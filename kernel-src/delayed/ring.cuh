// A head's page in shared memory, and the fold of its ring into its state.
//
// In shared memory the ring's entries are in order, from the oldest. A row is one rank of one entry. Lane e of each
// warp holds entry e's scalars, and a warp takes every fourth tile of 16 rows of the state.
#pragma once

#include "delayed/page.cuh"
#include "delayed/terms.cuh"
#include "device/functions.cuh"
#include "device/warp.cuh"

namespace mamba3 {

constexpr int kRingWarps = 4, kRingThreads = 32 * kRingWarps;
constexpr int kMostRingBytes = 99 * 1024;
constexpr int kRowPadding = 8;  // elements, which keeps the rows of one product out of each other's banks

// The upper plane comes first.
struct RingLayout : Offsets {
  PageLayout page;
  int keys, values, mimo_v;

  explicit RingLayout(const DelayedPool& p) : Offsets{2 * p.P * p.N}, page(p) {
    keys = take((page.entries << page.rank_shift) * (p.N + kRowPadding) * page.key_bytes);
    values = take(page.entries * p.P * bytes_of(p.dtype));
    mimo_v = take((p.P << page.rank_shift) * 4);
  }
};

// What a kernel is compiled for. A size of 0 is read at run time. A narrow pool is one of bfloat16 inputs.
template <bool Narrow, int P = 0, int N = 0, int R = 0>
struct Form {
  static constexpr bool kNarrow = Narrow;
  static constexpr int kP = P, kN = N, kR = R;
};

template <class Value>
MAMBA3_DEVICE Value* shared_at(int offset) {
  return reinterpret_cast<Value*>(dynamic_shared() + offset);
}

// Starts a copy to shared memory, as thread `own` of `threads`. Both sides are 16-byte aligned.
MAMBA3_DEVICE void start_copy(void* target, const void* source, int bytes, int own, int threads) {
#pragma unroll 8
  for (int first = 0; first < bytes; first += 16 * threads) {
    const int at = first + 16 * own;
    if (at < bytes) copy_async_16(shared_address(target) + at, static_cast<const char*>(source) + at, true);
  }
}

// What each entry, in its lane, and the state count for after one entry.
struct Weights {
  float entry, state;
};

// With `closed`, the last entry also gets what its successor adds for it.
MAMBA3_DEVICE Weights weights_after(int last, bool closed, Scalars own) {
  float level = lane() <= last ? own.adt : 0;  // summed from each entry on, since a difference of sums would cancel
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float above = __shfl_down_sync(kAllLanes, level, step);
    if (lane() + step < 32) level += above;
  }
  const float decay = fast_exp2(kLog2e * level), after = __shfl_down_sync(kAllLanes, decay, 1);
  const float late = __shfl_down_sync(kAllLanes, own.late, 1);
  const float weight = after * (lane() < last || closed ? own.now + late : own.now);
  return {lane() <= last ? weight : 0, __shfl_sync(kAllLanes, decay, 0)};
}

template <class F>
struct Ring {
  static constexpr int kTerms = F::kNarrow ? 1 : 3;
  using Key = std::conditional_t<F::kNarrow, uint16_t, float>;
  using Left = Terms<kTerms, 4>;
  using Right = Terms<kTerms, 2>;

  const DelayedPool& pool;
  const RingLayout& layout;
  char* const page;
  const int P = F::kP ? F::kP : pool.P, N = F::kN ? F::kN : pool.N, R = F::kR ? F::kR : pool.R;
  const int rank_shift = F::kR ? (F::kR > 1) + (F::kR > 2) + (F::kR > 4) : layout.page.rank_shift;
  const int ranks = 1 << rank_shift;
  const Dtype dtype = F::kNarrow ? Dtype::Bfloat16 : pool.dtype;
  const int g = lane() / 4, c = lane() % 4;

  MAMBA3_DEVICE Ring(const DelayedPool& pool, const RingLayout& layout, int64_t slot, int head)
      : pool(pool), layout(layout), page(pool.pages.data + slot * pool.pages.batch + head * pool.pages.head) {}

  // ---- In the page, by an entry's position

  MAMBA3_DEVICE int position(const Mark& mark, int entry) const {
    return mark.start + entry - (mark.start + entry > pool.window ? pool.window + 1 : 0);
  }
  template <class Value>
  MAMBA3_DEVICE Value* stored(int offset) const {
    return reinterpret_cast<Value*>(page + offset);
  }
  MAMBA3_DEVICE uint4* stored_upper() const { return stored<uint4>(0); }
  MAMBA3_DEVICE uint4* stored_lower() const { return stored<uint4>(layout.page.lower); }
  MAMBA3_DEVICE Key* stored_key(int at, int r) const { return stored<Key>(layout.page.keys) + (at * ranks + r) * N; }
  MAMBA3_DEVICE char* stored_value(int at) const { return page + layout.page.values + at * P * bytes_of(dtype); }
  MAMBA3_DEVICE float* stored_angles(int at) const {
    return stored<float>(layout.page.angles) + at * layout.page.angle_count;
  }
  MAMBA3_DEVICE Scalars& stored_scalars(int at) const { return stored<Scalars>(layout.page.scalars)[at]; }
  MAMBA3_DEVICE float* stored_mimo_v() const { return stored<float>(layout.page.mimo_v); }

  // ---- In shared memory

  MAMBA3_DEVICE uint4* upper() const { return shared_at<uint4>(0); }
  MAMBA3_DEVICE int fragment(int tile, int column) const { return (tile * (N / 16) + column / 16) * 32 + lane(); }
  MAMBA3_DEVICE Key* key(int row) const { return shared_at<Key>(layout.keys) + row * (N + kRowPadding); }
  MAMBA3_DEVICE char* values(int entry) const { return shared_at<char>(layout.values) + entry * P * bytes_of(dtype); }
  MAMBA3_DEVICE float value(int entry, int p) const { return read_at(values(entry), dtype, p); }
  MAMBA3_DEVICE float* mimo_v() const { return shared_at<float>(layout.mimo_v); }

  MAMBA3_DEVICE void fetch_upper() const { start_copy(upper(), page, 2 * P * N, threadIdx.x, kRingThreads); }

  // Starts the copies of the keys and values, and returns this lane's scalars.
  MAMBA3_DEVICE Scalars fetch_entries(const Mark& mark) const {
    const Scalars own = lane() < mark.count ? stored_scalars(position(mark, lane())) : Scalars{};
#pragma unroll 1
    for (int row = threadIdx.x / 16; row < mark.count << rank_shift; row += kRingThreads / 16) {
      const Key* source = stored_key(position(mark, row >> rank_shift), row & (ranks - 1));
      start_copy(key(row), source, N * sizeof(Key), threadIdx.x % 16, 16);
    }
#pragma unroll 1
    for (int entry = threadIdx.x / 8; entry < mark.count; entry += kRingThreads / 8) {
      start_copy(values(entry), stored_value(position(mark, entry)), P * bytes_of(dtype), threadIdx.x % 8, 8);
    }
    return own;
  }

  // X^T for one tile of the state and 16 rows from `first`, times factor(entry). Past `rows` the last entry repeats.
  template <int Count, class Factor>
  MAMBA3_DEVICE Terms<Count, 4> inputs(int tile, int first, int rows, Factor factor) const {
    Terms<Count, 4> X;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float x[2][2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        // From R = 2 on, two adjacent rows are of one entry.
        const int row = first + 8 * half + 2 * c + (F::kR > 1 ? 0 : e), r = (2 * c + e) & (ranks - 1);
        const float weight = factor(row >> rank_shift);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int p = 16 * tile + 8 * i + g;
          x[i][e] = value(min(row, rows - 1) >> rank_shift, p) * weight * mimo_v()[r * P + p];
        }
      }
      X.set(2 * half, {x[0][0], x[0][1]}), X.set(2 * half + 1, {x[1][0], x[1][1]});
    }
    return X;
  }

  // Calls use(tile, column, fragment) on the state that has taken in the first `entries`.
  template <class Use>
  MAMBA3_DEVICE void fold(int entries, Weights weights, Use use) const {
    constexpr int kGroup = F::kNarrow ? 4 : 2;  // fragments whose sums are in registers at once
    const int rows = entries << rank_shift;
    const auto weight = [&](int entry) { return __shfl_sync(kAllLanes, weights.entry, entry); };
#pragma unroll 1
    for (int tile = warp(); tile < P / 16; tile += kRingWarps) {
#pragma unroll 1
      for (int left = 0; left < N; left += 16 * kGroup) {
        uint4 lower[kGroup];
        float sums[kGroup][8] = {};
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          lower[i] = load_if(pool.lossless && left + 16 * i < N, stored_lower() + fragment(tile, left + 16 * i));
        }
        // X^T K. X has two terms even in a narrow pool, so that the state is as exact as the plain step's.
#pragma unroll 1
        for (int first = 0; first < rows; first += 16) {
          const auto X = inputs<F::kNarrow ? 2 : 3>(tile, first, rows, weight);
#pragma unroll
          for (int i = 0; i < kGroup; ++i) {
            if (left + 16 * i >= N) break;
            Right K[2];
            load_key_columns(K, first, rows, left + 16 * i);
            multiply_terms(sums[i], X, K[0]), multiply_terms(sums[i] + 4, X, K[1]);
          }
        }
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          if (left + 16 * i >= N) break;
          StateFragment S(upper()[fragment(tile, left + 16 * i)], lower[i]);
#pragma unroll
          for (int e = 0; e < 8; ++e) S.x[e] = fmaf(weights.state, S.x[e], sums[i][e]);
          use(tile, left + 16 * i, S);
        }
      }
    }
  }

 private:
  // 16 rows and 16 columns of the keys, as the right operands of two products that sum over the rows.
  MAMBA3_DEVICE void load_key_columns(Right (&K)[2], int first, int rows, int column) const {
    if constexpr (F::kNarrow) {
      uint32_t m[4];
      load_matrices<true>(m, shared_address(key(min(first + lane() % 16, rows - 1)) + column + lane() / 16 * 8));
      K[0] = {{{m[0], m[1]}}}, K[1] = {{{m[2], m[3]}}};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first + i % 2 * 8 + 2 * c, n = column + i / 2 * 8 + g;
        K[i / 2].set(i % 2, {key(min(row, rows - 1))[n], key(min(row + 1, rows - 1))[n]});
      }
    }
  }
};

}  // namespace mamba3
