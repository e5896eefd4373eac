// A sweep's way through its chunks. Where each chunk lies in each tensor is worked out ahead, for several chunks at
// once, and kept in shared memory: the sweeps have no registers to spare for it.
#pragma once

#include "scan/rotary.cuh"
#include "scan/sweeps/layout.cuh"

namespace mamba3 {

// One chunk of one unit. Pointers are to its first token. These are what is fetched into shared memory...
struct Source {
  Chunk chunk;
  const Weight* weights;
  const uint16_t* phases;  // of the first block, as are the bases
  const uint32_t* bases;
};

// ... and these the rest.
struct Stop : Source {
  char *v, *y, *z;  // y may be its gradient
  float decay;      // through the whole chunk

  MAMBA3_DEVICE char* locate(const Rows& t, const Unit& unit) const {
    return row(t, chunk.batch, chunk.start, unit.head) + 2 * unit.first_column;
  }

  MAMBA3_DEVICE void fill(const Problem& p, int index, const Unit& unit, const Rows& result) {
    chunk = p.chunks[index];
    weights = p.weights + int64_t{unit.head} * p.tokens + first_token(p, chunk);
    decay = weights[count(chunk) - 1].in;
    phases = token_phases(p, unit.head, 0, first_token(p, chunk));
    bases = chunk_bases(p, unit.head, index);
    v = locate(p.in.v, unit), z = locate(p.in.z, unit), y = locate(result, unit);
  }
};

constexpr int kStopsAtOnce = 8;

template <class S>
using Stops = S[2 * kStopsAtOnce];

// `fill(stop, chunk index)` fills one stop. The span is not empty, and a barrier follows the constructor.
template <bool Reverse, class S, class Fill>
struct Walk {
  Stops<S>& stops;
  const Fill fill;
  const int first, steps;
  int step = 0;

  MAMBA3_DEVICE Walk(Stops<S>& stops, Span span, Fill fill)
      : stops(stops), fill(fill), first(Reverse ? span.end - 1 : span.begin), steps(span.end - span.begin) {
    fill_from(0);
  }

  MAMBA3_DEVICE const S& here() const { return stops[step % (2u * kStopsAtOnce)]; }
  MAMBA3_DEVICE const S& next() const { return stops[(step + 1) % (2u * kStopsAtOnce)]; }  // the last one repeats
  MAMBA3_DEVICE bool has_next() const { return step + 1 < steps; }
  MAMBA3_DEVICE int parity() const { return step & 1; }

  // Each step must pass a barrier, which keeps the stops being filled apart from those in use.
  MAMBA3_DEVICE bool advance() {
    if (MAMBA3_SELDOM(step % unsigned{kStopsAtOnce} == kStopsAtOnce / 2)) fill_from(step + kStopsAtOnce / 2);
    return ++step < steps;
  }

 private:
  MAMBA3_DEVICE void fill_from(int start) {
    const int own = start + opaque(threadIdx.x);
    if (threadIdx.x >= kStopsAtOnce || own > steps) return;
    S stop;
    fill(stop, first + (Reverse ? -1 : 1) * min(own, steps - 1));
    stops[own % (2u * kStopsAtOnce)] = stop;
  }
};

template <bool Reverse, class S, class Fill>
MAMBA3_DEVICE Walk<Reverse, S, Fill> start_walk(Stops<S>& stops, Span span, Fill fill) {
  return {stops, span, fill};
}

}  // namespace mamba3
