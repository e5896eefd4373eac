// The iterator over a sweep's chunks. Where each chunk lies in each tensor is worked out ahead, for several chunks at
// once, and kept in shared memory: the sweeps have no registers to spare for it.
#pragma once

#include "scan/rotary.cuh"
#include "scan/sweeps/layout.cuh"

namespace mamba3 {

// One chunk of one unit. Pointers are to its first token.
struct ChunkDescriptor {
  Chunk chunk;
  const Weight* weights;
  const void* tables[3];  // the bases, and each plane of the phases
  char* values[3];

  MAMBA3_DEVICE char* v() const { return values[0]; }
  MAMBA3_DEVICE char* y() const { return values[1]; }  // or its gradient
  MAMBA3_DEVICE char* z() const { return values[2]; }

  MAMBA3_DEVICE char* locate(const Rows& t, const Unit& unit) const {
    return row(t, chunk.batch, chunk.start, unit.head) + (unit.wide ? 4 : 2) * unit.first_column;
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

constexpr int kRefillCount = 8;  // more than a ChunkIterator's kLead; shared memory holds twice as many

template <class Descriptor>
struct DescriptorRing {
  Descriptor ring[2 * kRefillCount];
  Chunk upcoming[kRefillCount];
};

// `fill(descriptor, chunk index)` completes one descriptor. The span is not empty, and a barrier follows the
// constructor. Each step must await its copies and pass a barrier, which keeps the descriptors being filled apart from
// those in use.
//
// With only two warps a scheduler, a branch and the test before it cost as much as twenty multiply-adds. So a sweep
// tests once a step, in `quiet`, for everything that seldom happens.
template <bool Reverse, class Descriptor, class Fill>
class ChunkIterator {
 public:
  int step = 0;

  MAMBA3_DEVICE ChunkIterator(const Problem& p, DescriptorRing<Descriptor>& descriptors, Span span, Fill fill)
      : p_(p),
        ring_(descriptors),
        fill_(fill),
        first_(Reverse ? span.end - 1 : span.begin),
        last_step_(span.end - span.begin - 1) {
    if (threadIdx.x < kRefillCount) fill_descriptor(threadIdx.x, p.chunks[index_of(threadIdx.x)]);
  }

  MAMBA3_DEVICE const Descriptor& here() const { return ring_.ring[step % (2u * kRefillCount)]; }
  MAMBA3_DEVICE const Descriptor& next() const {
    return ring_.ring[(step + 1) % (2u * kRefillCount)];
  }  // the last repeats
  MAMBA3_DEVICE int parity() const { return step & 1; }

  // Whether ++step is all that the next step needs: nothing here to do, and no `event` of the caller's.
  MAMBA3_DEVICE bool quiet(int event) const { return !(event | refills() | (step == last_step_)); }

  // Moves to the next chunk and refills the ring if needed. Returns false after the last chunk.
  MAMBA3_DEVICE bool advance() {
    if (step == last_step_) return false;
    if (refills() && threadIdx.x < kRefillCount) {
      const int thread = opaque(threadIdx.x);
      fill_descriptor(step + kLead + thread, ring_.upcoming[thread]);
    }
    ++step;
    return true;
  }

 private:
  static constexpr int kLead = 3;  // how many steps before it is reached the first of a batch of descriptors is filled

  MAMBA3_DEVICE bool refills() const { return (step + kLead) % unsigned{kRefillCount} == 0; }
  MAMBA3_DEVICE int index_of(int own) const { return first_ + (Reverse ? -1 : 1) * min(own, last_step_); }

  MAMBA3_DEVICE void fill_descriptor(int own, Chunk chunk) {
    Descriptor descriptor;
    descriptor.chunk = chunk;
    fill_(descriptor, index_of(own));
    ring_.ring[own % (2u * kRefillCount)] = descriptor;
    copy_async_16(shared_address(ring_.upcoming + own % unsigned{kRefillCount}),
                  p_.chunks + index_of(own + kRefillCount), true);
  }

  const Problem& p_;
  DescriptorRing<Descriptor>& ring_;
  const Fill fill_;
  const int first_, last_step_;
};

template <bool Reverse, class Descriptor, class Fill>
MAMBA3_DEVICE ChunkIterator<Reverse, Descriptor, Fill> iterate_chunks(const Problem& p,
                                                                      DescriptorRing<Descriptor>& descriptors,
                                                                      Span span, Fill fill) {
  return {p, descriptors, span, fill};
}

}  // namespace mamba3
