// How a kernel takes a fused sweep's sums while the sweep still runs, on the multiprocessors that it leaves idle.
//
// The kernel is a dependent launch, which starts only once every block of the sweep has. Its blocks come in the order
// in which the sweep finishes their tokens, and each warp waits for the chunks that it needs.
#pragma once

#include <algorithm>

#include "device/dependent_launch.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/stages.h"

namespace mamba3 {

class Follower {
 public:
  // The kernel's work: intervals or chunks, which lie about evenly along the tokens.
  struct Items {
    int most;        // their number, or a bound if only the device knows that
    int64_t tokens;  // that they cover
    int each;        // thread blocks for one
    int doubtful;    // at each segment's end, which may also need the next segment and so are ready last
  };

  static Items intervals(const Problem& p, const SweepProgress& progress, int each) {
    return {p.intervals, int64_t{p.intervals} << p.interval_shift, each, !progress.cut.whole};
  }

  // Each sequence of a packed row may have a partial chunk, so the segments' ends are only known roughly.
  static Items chunks(const Problem& p, int each) {
    return {p.max_chunks, p.tokens, each, p.packed ? p.sequences / 2 : 0};
  }

  struct Task {
    int item, nth;  // of that item's blocks
  };

  Follower(const Problem& p, const SweepProgress& progress, const Items& items)
      : progress_(progress), each_(items.each), doubtful_(items.doubtful), blocks_(int64_t{items.most} * items.each) {
    if (!progress.chunks) return;
    const Cut& cut = progress.cut;
    const int64_t tokens = int64_t{cut.length} * (cut.by == Cut::kRows ? p.S : 1 << p.interval_shift);
    share_ = ((std::min(tokens, items.tokens) << 32) + items.tokens - 1) / items.tokens;
    const int64_t last_share = (int64_t{1} << 32) - (cut.segments - 1) * share_;
    longest_ = static_cast<int>(std::max(share_, last_share) * items.most >> 32) + 1;
    const int waves = (cut.segments + progress.wave_segments - 1) / progress.wave_segments;
    blocks_ = int64_t{waves} * progress.wave_segments * longest_ * each_ + 1;
  }

  int64_t blocks() const { return blocks_; }

  // A block's first call, which returns false if it has nothing to do. count_items() may read the tables.
  template <class CountItems>
  MAMBA3_DEVICE bool start(Task& task, CountItems count_items) const {
    const unsigned place = blockIdx.x / each_, width = progress_.wave_segments;
    task = {static_cast<int>(place), static_cast<int>(blockIdx.x % each_)};
    if (!progress_.chunks) return await_primary(), task.item < count_items();
    start_dependents();
    // One block outlasts the kernel before this one, so that the kernels still end in their order.
    if (blockIdx.x + 1 == gridDim.x) return await_primary(), false;

    // A wave's segments are swept side by side, each from its end. The doubtful items come last.
    const int items = count_items(), segment = place / width / longest_ * width + place % width;
    const auto first_of = [&](int nth) {
      return nth < progress_.cut.segments ? static_cast<int>(nth * share_ * items >> 32) : items;
    };
    task.item = first_of(segment + 1) - 1 - (place / width + doubtful_) % longest_;
    return task.item >= first_of(segment);
  }

  // Waits until a unit has added a chunk's dq and dk, and those of `lag` more. Lanes may ask for different ones.
  MAMBA3_DEVICE void await(const Problem& p, int unit, int index, const Chunk& chunk, int lag) const {
    const Cut& cut = progress_.cut;
    const int segment = (cut.by == Cut::kRows ? chunk.batch : interval_of(p, chunk)) / cut.length;
    await_count(progress_.chunks + segment * p.units + unit, segment_span(p, cut, segment).end - index + lag);
  }

  // Calls body(i) for each i below `count`, spread over the lanes, if there is a sweep to wait for.
  template <class Body>
  MAMBA3_DEVICE void await_each(int count, Body body) const {
    if (!progress_.chunks) return;
    for (int i = lane(); i < count; i += 32) body(i);
    __syncwarp();  // publishes what each lane has seen
  }

 private:
  SweepProgress progress_;
  int each_, doubtful_;
  int longest_ = 0;    // no segment has more items
  int64_t share_ = 0;  // the fraction of all items that one segment has, times 2^32
  int64_t blocks_;
};

}  // namespace mamba3
