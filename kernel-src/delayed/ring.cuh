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
    values = take(page.entries * (p.P + kRowPadding) * bytes_of(p.dtype));
    mimo_v = take((p.P << page.rank_shift) * 4);
  }
};

// What a kernel is compiled for. A narrow pool is one of bfloat16 inputs. The general form reads all else at run time,
// and any size that is 0.
template <bool Narrow, int P = 0, int N = 0>
struct General {
  static constexpr bool kNarrow = Narrow, kUsual = false, kMimo = true;
  static constexpr int kP = P, kN = N, kR = 0;
  static constexpr Dtype kParameters = Dtype::Float32;  // of the mimo tensors in shared memory
};

// A bfloat16 layer of the usual sizes: `is_usual` has the conditions. Its step takes a third of the instructions.
template <int R, Dtype Parameters>
struct Usual {
  static constexpr bool kNarrow = true, kUsual = true, kMimo = R > 1;
  static constexpr int kP = 64, kN = 128, kR = R;
  static constexpr Dtype kParameters = Parameters;
};

template <class Value>
MAMBA3_DEVICE Value* shared_at(int offset) {
  return reinterpret_cast<Value*>(dynamic_shared() + offset);
}

// The compiler drops a loop whose bounds these show it.
MAMBA3_DEVICE int ring_thread() { return threadIdx.x % kRingThreads; }
MAMBA3_DEVICE int ring_warp() { return ring_thread() / 32; }

// Starts a copy to shared memory, as thread `own` of `threads`. Both sides are 16-byte aligned.
MAMBA3_DEVICE void start_copy(const void* target, const void* source, int bytes, int own, int threads) {
  const uint32_t to = shared_address(target) + 16 * own;
  const char* const from = static_cast<const char*>(source) + 16 * own;
#pragma unroll 8
  for (int at = 0; at < bytes; at += 16 * threads) {
    if (at + 16 * threads <= bytes || at + 16 * own < bytes) copy_async_16(to + at, from + at, true);
  }
}

// How much has decayed by entry `last`: of what the entry in this lane added, and of the state.
struct Decays {
  float entry, state;

  MAMBA3_DEVICE Decays(int last, float adt) {
    float level = lane() <= last ? adt : 0;  // summed from each entry on, since a difference of sums would cancel
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const float above = __shfl_down_sync(kAllLanes, level, step);
      level += lane() + step < 32 ? above : 0;
    }
    const float decay = fast_exp2(kLog2e * level);
    entry = __shfl_down_sync(kAllLanes, decay, 1), state = __shfl_sync(kAllLanes, decay, 0);
  }
};

// What the entry in this lane, and the state, count for after entry `last`.
struct Weights {
  float entry, state;

  // With `closed`, that entry also gets what its successor adds for it.
  MAMBA3_DEVICE Weights(int last, bool closed, Scalars own) {
    const Decays decays(last, own.adt);
    const float late = __shfl_down_sync(kAllLanes, own.late, 1);
    entry = lane() > last ? 0 : decays.entry * (lane() < last || closed ? own.now + late : own.now);
    state = decays.state;
  }
};

template <class F>
struct Ring {
  static constexpr int kTerms = F::kNarrow ? 1 : 3;
  using Key = std::conditional_t<F::kNarrow, uint16_t, float>;
  using Mimo = Element<F::kParameters>;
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
  MAMBA3_DEVICE char* values(int entry) const {
    return shared_at<char>(layout.values) + entry * (P + kRowPadding) * bytes_of(dtype);
  }
  MAMBA3_DEVICE float value(int entry, int p) const { return read_at(values(entry), dtype, p); }
  MAMBA3_DEVICE float mimo(int offset, int r, int p) const {
    return F::kMimo ? shared_at<Mimo>(offset)[r * P + p].get() : 1;
  }

  MAMBA3_DEVICE void fetch_upper() const { start_copy(upper(), page, 2 * P * N, ring_thread(), kRingThreads); }

  // This lane's.
  MAMBA3_DEVICE Scalars load_scalars(const Mark& mark) const {
    return lane() < mark.count ? stored_scalars(position(mark, lane())) : Scalars{};
  }

  // Starts the copies of the keys and values.
  MAMBA3_DEVICE void fetch_entries(const Mark& mark) const {
    const int entries = layout.page.entries;
    fetch_rows(key(0), layout.page.keys, mark.start * ranks, mark.count * ranks, entries * ranks, N, sizeof(Key));
    fetch_rows(values(0), layout.page.values, mark.start, mark.count, entries, P, bytes_of(dtype));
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
          x[i][e] = value(min(row, rows - 1) >> rank_shift, p) * weight * mimo(layout.mimo_v, r, p);
        }
      }
      X.set(2 * half, {x[0][0], x[0][1]}), X.set(2 * half + 1, {x[1][0], x[1][1]});
    }
    return X;
  }

  // Zeros past the state, and in a pool without that plane.
  MAMBA3_DEVICE uint4 load_lower(int tile, int column) const {
    return load_if(pool.lossless && tile < P / 16 && column < N, stored_lower() + fragment(tile, column));
  }

  // Calls use(tile, column, fragment) on the state that has taken in the entries up to `last`, with `closed` as in
  // Weights. The copies of the upper plane and of mimo_v must have started.
  template <class Use>
  MAMBA3_DEVICE void fold(const Mark& mark, int last, bool closed, Use use) const {
    constexpr int kGroup = F::kNarrow ? 4 : 2;  // fragments whose sums are in registers at once
    fetch_entries(mark);
    uint4 lower[kGroup];  // each is loaded a group ahead
#pragma unroll
    for (int i = 0; i < kGroup; ++i) lower[i] = load_lower(ring_warp(), 16 * i);
    const Weights weights(last, closed, load_scalars(mark));
    await_copies();
    __syncthreads();  // publishes the upper plane, mimo_v and the entries
    const int rows = (last + 1) << rank_shift;
    const auto weight = [&](int entry) { return __shfl_sync(kAllLanes, weights.entry, entry); };
#pragma unroll 1
    for (int tile = ring_warp(); tile < P / 16; tile += kRingWarps) {
#pragma unroll 1
      for (int left = 0; left < N; left += 16 * kGroup) {
        float sums[kGroup][8] = {};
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
          const bool wraps = left + 16 * kGroup >= N;
          const uint4 own_lower = lower[i];
          lower[i] = load_lower(tile + wraps * kRingWarps, (wraps ? 0 : left + 16 * kGroup) + 16 * i);
          if (left + 16 * i >= N) continue;
          StateFragment S(upper()[fragment(tile, left + 16 * i)], own_lower);
#pragma unroll
          for (int e = 0; e < 8; ++e) S.x[e] = fmaf(weights.state, S.x[e], sums[i][e]);
          use(tile, left + 16 * i, S);
        }
      }
    }
  }

 private:
  // The ring's `rows` from its row `first` on, each of `width` elements, to padded rows in shared memory.
  MAMBA3_DEVICE void fetch_rows(const void* target, int stored_at, int first, int rows, int ring_rows, int width,
                                int size) const {
    const unsigned bytes = width * size, end = ring_rows * bytes;
#pragma unroll 1
    for (unsigned at = 16 * ring_thread(); at < rows * bytes; at += 16 * kRingThreads) {
      const unsigned from = first * bytes + at;
      copy_async_16(shared_address(target) + at + at / bytes * kRowPadding * size,
                    page + (stored_at + min(from, from - end)), true);
    }
  }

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
