// How the single warps walk through a segment: by runs, the chunks that one sequence has in it. Inside a run a chunk
// follows from the one before, and each tensor's row stays the same.
#pragma once

#include "device/sm90/warpgroups.cuh"
#include "scan/sequences.cuh"
#include "scan/sm90/forward/shared.cuh"

namespace mamba3::sm90 {

template <class C>
struct Run {
  Chunk first;
  int chunks;
  int end;  // of the sequence, in its row

  MAMBA3_DEVICE Run(const Problem& p, int index, Span span) : first(chunk_at(p, index)) {
    chunks = min(span.end, sequence_span(p, first.sequence).end) - index;
    end = p.packed ? p.offsets[first.sequence + 1] - first.batch * p.S : p.S;
  }
};

// One head's row of a Track.
class TrackRow {
 public:
  MAMBA3_DEVICE TrackRow(const Track& track, int batch, int head, int pair = 0)
      : track_(track), first_(track.data + batch * track.batch + head * track.head + pair * track.pair) {}

  MAMBA3_DEVICE const char* address(int position) const { return warpgroups::advance(first_, position, track_.token); }

  // In two steps, so that several loads are in flight at once.
  MAMBA3_DEVICE uint32_t load(int position) const { return warpgroups::load_bits(address(position), track_.wide); }
  MAMBA3_DEVICE float number(uint32_t loaded) const { return __uint_as_float(loaded << (track_.wide ? 0 : 16)); }

 private:
  const Track& track_;
  const char* const first_;
};

}  // namespace mamba3::sm90
