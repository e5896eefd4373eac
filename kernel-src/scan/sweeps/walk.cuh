// A sweep's way through its chunks. Where each chunk lies in each tensor is worked out ahead, for several chunks at
// once, and kept in shared memory: the sweeps have no registers to spare for it.
#pragma once

#include "scan/rotary.cuh"
#include "scan/sweeps/layout.cuh"

namespace mamba3 {

// One chunk of one unit. Pointers are to its first token.
struct Stop {
  Chunk chunk;
  const Weight* weights;
  const void* tables[3];  // the bases, and the phases of each block
  char* values[3];

  MAMBA3_DEVICE char* v() const { return values[0]; }
  MAMBA3_DEVICE char* y() const { return values[1]; }  // or its gradient
  MAMBA3_DEVICE char* z() const { return values[2]; }

  MAMBA3_DEVICE char* locate(const Rows& t, const Unit& unit) const {
    return row(t, chunk.batch, chunk.start, unit.head) + 2 * unit.first_column;
  }

  // All but `chunk`.
  MAMBA3_DEVICE void fill(const Problem& p, int index, const Unit& unit, const Rows& result) {
    const int token = first_token(p, chunk);
    weights = p.weights + int64_t{unit.head} * p.tokens + token;
    tables[0] = chunk_bases(p, unit.head, index);
    tables[1] = token_phases(p, unit.head, 0, token), tables[2] = token_phases(p, unit.head, 1, token);
    values[0] = locate(p.in.v, unit), values[1] = locate(result, unit), values[2] = locate(p.in.z, unit);
  }
};

constexpr int kStopsAtOnce = 8;  // more than a Walk's kLead; shared memory holds twice as many

template <class S>
struct Stops {
  S ring[2 * kStopsAtOnce];
  Chunk upcoming[kStopsAtOnce];
};

// `fill(stop, chunk index)` completes one stop. The span is not empty, and a barrier follows the constructor. Each
// step must await its copies and pass a barrier, which keeps the stops being filled apart from those in use.
//
// With only two warps a scheduler, a branch and the test before it cost as much as twenty multiply-adds. So a sweep
// tests once a step, in `quiet`, for everything that seldom happens.
template <bool Reverse, class S, class Fill>
class Walk {
 public:
  int step = 0;

  MAMBA3_DEVICE Walk(const Problem& p, Stops<S>& stops, Span span, Fill fill)
      : p_(p),
        stops_(stops),
        fill_(fill),
        first_(Reverse ? span.end - 1 : span.begin),
        last_step_(span.end - span.begin - 1) {
    if (threadIdx.x < kStopsAtOnce) fill_stop(threadIdx.x, p.chunks[index_of(threadIdx.x)]);
  }

  MAMBA3_DEVICE const S& here() const { return stops_.ring[step % (2u * kStopsAtOnce)]; }
  MAMBA3_DEVICE const S& next() const { return stops_.ring[(step + 1) % (2u * kStopsAtOnce)]; }  // the last repeats
  MAMBA3_DEVICE int parity() const { return step & 1; }

  // Whether ++step is all that the next step needs: nothing here to do, and no `event` of the caller's.
  MAMBA3_DEVICE bool quiet(int event) const { return !(event | refills() | (step == last_step_)); }

  // Otherwise. False at the end.
  MAMBA3_DEVICE bool advance() {
    if (step == last_step_) return false;
    if (refills() && threadIdx.x < kStopsAtOnce) {
      const int thread = opaque(threadIdx.x);
      fill_stop(step + kLead + thread, stops_.upcoming[thread]);
    }
    ++step;
    return true;
  }

 private:
  static constexpr int kLead = 3;  // how many steps before it is reached the first of a batch of stops is filled

  MAMBA3_DEVICE bool refills() const { return (step + kLead) % unsigned{kStopsAtOnce} == 0; }
  MAMBA3_DEVICE int index_of(int own) const { return first_ + (Reverse ? -1 : 1) * min(own, last_step_); }

  MAMBA3_DEVICE void fill_stop(int own, Chunk chunk) {
    S stop;
    stop.chunk = chunk;
    fill_(stop, index_of(own));
    stops_.ring[own % (2u * kStopsAtOnce)] = stop;
    copy_async_16(shared_address(stops_.upcoming + own % unsigned{kStopsAtOnce}),
                  p_.chunks + index_of(own + kStopsAtOnce), true);
  }

  const Problem& p_;
  Stops<S>& stops_;
  const Fill fill_;
  const int first_, last_step_;
};

template <bool Reverse, class S, class Fill>
MAMBA3_DEVICE Walk<Reverse, S, Fill> start_walk(const Problem& p, Stops<S>& stops, Span span, Fill fill) {
  return {p, stops, span, fill};
}

}  // namespace mamba3
