// Brings a chunk's q, k and phases into shared memory as they lie in global memory: by bulk copies on Hopper, and
// elsewhere by each thread's own asynchronous copies. Past the chunk's end the contents are undefined.
#pragma once

#include "scan/sweeps/chunk_iterator.cuh"

#ifdef MAMBA3_HOPPER
#include "device/sm90/bulk.cuh"
#endif

namespace mamba3 {

template <class C>
struct Keys {
  typename C::Tile panel[C::kPanels];
};

template <class C>
struct alignas(16) Phases {
  uint16_t since_start[C::kTiles][C::T][kPanelPairs];
  uint32_t base[C::kPanels * kPanelPairs];
};

enum Key : int { kQ, kK };

// What one warp needs to fetch a chunk. It is read ahead of a product, during which shared memory is slow to answer.
struct Source {
  Chunk chunk;
  const Weight* weights;
  const void* table;  // warps 0 to 2 take one each

  MAMBA3_DEVICE explicit Source(const ChunkDescriptor& descriptor)
      : chunk(descriptor.chunk), weights(descriptor.weights), table(descriptor.tables[min(warp(), 2)]) {}
};

// Fetches `Count` of q and k, one chunk at a time. The last fetch too must be awaited.
template <class C, int Count>
class KeyFetcher {
 public:
  MAMBA3_DEVICE explicit KeyFetcher(uint64_t& barrier)
      : barrier_(shared_address(&barrier)), warp_(__shfl_sync(kAllLanes, warp(), 0)) {
#ifdef MAMBA3_HOPPER
    if (threadIdx.x == 0) bulk::init(barrier_, kWarps);
#endif
  }

  // A barrier, and then the copies: keys[0] gets `first`, and keys[1] the other one. Every warp must have awaited its
  // products on the targets.
  //
  // A bulk copy writes through the async proxy. A bare barrier does not order it after the ordinary loads and stores
  // of the targets, so this one is publish_tiles, with its fence. `meanwhile` runs between the two, and may start
  // products on other tiles.
  template <class Meanwhile>
  MAMBA3_DEVICE void refill(const Problem& p, const Source& source, int group, Key first, Keys<C> (&keys)[Count],
                            Phases<C>& phases, Meanwhile meanwhile) const {
    publish_tiles();
    meanwhile();
    start_copies(p, source, group, first, keys, phases);
  }

  MAMBA3_DEVICE void await() {
#ifdef MAMBA3_HOPPER
    bulk::wait(barrier_, parity_);
    parity_ ^= 1;
#else
    await_copies();
    __syncthreads();  // publishes the other threads' copies
#endif
  }

 private:
  MAMBA3_DEVICE void start_copies(const Problem& p, const Source& source, int group, Key first, Keys<C> (&keys)[Count],
                                  Phases<C>& phases) const {
    const uint32_t table = warp_ == 0
                               ? shared_address(phases.base)
                               : shared_address(phases.since_start) + (warp_ - 1) * sizeof(phases.since_start[0]);
    const int bytes = warp_ == 0                ? 4 * rotated_pairs(p)
                      : warp_ <= p.phase_planes ? count(source.chunk) * 2 * kPanelPairs
                                                : 0;
#ifdef MAMBA3_HOPPER
    // Each warp also takes one tile, from the last warp down.
    const int tile = kWarps - 1 - warp_;
    const bool has_tile = Count * C::kTiles == kWarps || tile < Count * C::kTiles;
    if (!bulk::elect()) return;
    bulk::expect(barrier_, bytes + (has_tile ? sizeof(Tile) : 0));
    if (has_tile) {
      bulk::copy_box(keys[0].panel[0].address() + tile * sizeof(Tile), p.key_maps[first ^ tile / unsigned{C::kTiles}],
                     p.tile_columns[tile % unsigned{C::kTiles}], source.chunk.start, group, source.chunk.batch,
                     barrier_);
    }
    if (bytes) bulk::copy(table, source.table, bytes, barrier_);
#else
    const int thread = opaque(threadIdx.x);
#pragma unroll
    for (int i = 0; i < Count; ++i) copy_keys(p, p.keys[first ^ i], source.chunk, group, keys[i], thread);
    for (int at = 16 * lane(); at < bytes; at += 16 * 32) {
      copy_async_16(table + at, static_cast<const char*>(source.table) + at, true);
    }
#endif
  }

  static MAMBA3_DEVICE void copy_keys(const Problem& p, const Rows& rows, const Chunk& chunk, int group, Keys<C>& keys,
                                      int thread) {
    constexpr int kPieces = 8 * C::kTiles, kRows = kThreads / kPieces;
    const int piece = thread % kPieces, t = thread / kPieces;
    const int column = p.tile_columns[piece / 8] + 8 * (piece % 8),
              remaining = column < p.key_width ? count(chunk) - t : 0;
    const char* source = row(rows, chunk.batch, chunk.start + t, group) + 2 * column;
    const uint32_t target = keys.panel[0].address() + piece / 8 * sizeof(Tile) + swizzle(t, piece % 8);
#pragma unroll
    for (int r = 0; r < C::R; ++r) {
#pragma unroll
      for (int pass = 0; pass < C::T; pass += kRows) {
        copy_async_16(target + 128 * (r * C::T + pass), source + uint64_t{rows.rank} * r + uint64_t{rows.token} * pass,
                      pass < remaining && (2 * r <= C::R || r < p.R));
      }
    }
  }

  const uint32_t barrier_;
  const int warp_;  // known to the compiler to be the same in all lanes
  int parity_ = 0;
};

}  // namespace mamba3
