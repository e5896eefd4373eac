// Brings a chunk's q, k and phases into shared memory as they lie in global memory: by bulk copies on Hopper, and
// elsewhere by each thread's own asynchronous copies. Past the chunk's end the contents are undefined.
#pragma once

#include "scan/sweeps/walk.cuh"

#ifdef MAMBA3_HOPPER
#include "device/bulk.cuh"
#endif

namespace mamba3 {

template <class C>
struct Keys {
  Tile block[C::kBlocks];
};

template <class C>
struct alignas(16) Phases {
  uint16_t since_start[C::kBlocks][C::T][kBlockPairs];
  uint32_t base[C::kBlocks * kBlockPairs];
};

enum Key : int { kQ, kK };

// Fetches `Count` of q and k, one chunk at a time.
template <class C, int Count>
class KeyFetcher {
 public:
  // A barrier must follow.
  MAMBA3_DEVICE void init() {
#ifdef MAMBA3_HOPPER
    if (threadIdx.x == 0) bulk::init(shared_address(&barrier_), Count + 1);
#endif
  }

  // keys[0] gets `first`, and keys[1] the other one. All threads must be done with the targets.
  MAMBA3_DEVICE void start(const Problem& p, const Source& stop, int group, Key first, Keys<C> (&keys)[Count],
                           Phases<C>& phases) {
    constexpr int kRowBytes = 2 * kBlockPairs;
#ifdef MAMBA3_HOPPER
    // One warp for each tensor and one for the phases; the first warp has the weights to fetch.
    const int job = __shfl_sync(kAllLanes, kWarps - 1 - warp(), 0);
    if (job > Count || !bulk::elect()) return;
    const uint32_t barrier = shared_address(&barrier_);
    const Chunk chunk = stop.chunk;
    if (job < Count) {
      bulk::expect(barrier, sizeof(Keys<C>));
#pragma unroll
      for (int m = 0; m < C::kBlocks; ++m) {
        bulk::copy_box(keys[job].block[m].address(), p.key_maps[first ^ job], kTile * m, chunk.start, group, chunk.batch,
                       barrier);
      }
      return;
    }
    const int bytes = count(chunk) * kRowBytes, base_bytes = 4 * turned_pairs(p);
    bulk::expect(barrier, bytes * p.turned_blocks + base_bytes);
    bulk::copy(shared_address(phases.base), stop.bases, base_bytes, barrier);
    bulk::copy(shared_address(phases.since_start), stop.phases, bytes, barrier);
    if (p.turned_blocks > 1) {
      bulk::copy(shared_address(phases.since_start + 1), stop.phases + int64_t{p.tokens} * kBlockPairs, bytes, barrier);
    }
#else
    const int thread = opaque(threadIdx.x);
#pragma unroll
    for (int i = 0; i < Count; ++i) copy_keys(p, (first ^ i) == kQ ? p.in.q : p.in.k, stop.chunk, group, keys[i], thread);
    for (int m = 0; m < p.turned_blocks; ++m) {
      const uint16_t* source = stop.phases + int64_t{m} * p.tokens * kBlockPairs;
      for (int piece = thread; piece < count(stop.chunk) * kRowBytes / 16; piece += kThreads) {
        copy_async_16(shared_address(phases.since_start + m) + 16 * piece, source + 8 * piece, true);
      }
    }
    if (4 * thread < turned_pairs(p)) copy_async_16(shared_address(phases.base + 4 * thread), stop.bases + 4 * thread, true);
#endif
  }

  // `fetched` counts the fetches that were awaited before this one.
  MAMBA3_DEVICE void await(int fetched) {
#ifdef MAMBA3_HOPPER
    bulk::wait(shared_address(&barrier_), fetched & 1);
#else
    await_copies();
    __syncthreads();
#endif
  }

 private:
  static MAMBA3_DEVICE void copy_keys(const Problem& p, const Rows& rows, const Chunk& chunk, int group, Keys<C>& keys,
                                      int thread) {
    constexpr int kPieces = 8 * C::kBlocks, kRows = kThreads / kPieces;
    const int piece = thread % kPieces, t = thread / kPieces;
    const int remaining = 8 * piece < p.N ? count(chunk) - t : 0;
    const char* source = row(rows, chunk.batch, chunk.start + t, group) + 16 * piece;
    const uint32_t target = keys.block[piece / 8].address() + swizzle(t, piece % 8);
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
#pragma unroll
      for (int pass = 0; pass < C::T; pass += kRows) {
        copy_async_16(target + 128 * (r * C::T + pass), source + uint64_t{rows.rank} * r + uint64_t{rows.token} * pass,
                      pass < remaining && (r < 3 || r < p.R));
      }
    }
  }

  uint64_t barrier_;
};

}  // namespace mamba3
