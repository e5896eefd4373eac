// Reading and writing the table of chunks.
#pragma once

#include "device/ptx.cuh"
#include "scan/problem.h"

namespace mamba3 {

MAMBA3_DEVICE int count(const Chunk& chunk) { return chunk.bits & Chunk::kCount; }
MAMBA3_DEVICE int first_token(const Problem& p, const Chunk& chunk) { return chunk.batch * p.S + chunk.start; }

// A sweep in reverse enters a sequence at its last chunk.
template <bool Reverse>
MAMBA3_DEVICE bool enters_sequence(const Chunk& chunk) {
  return chunk.bits & (Reverse ? Chunk::kClosesSequence : Chunk::kOpensSequence);
}

template <bool Reverse>
MAMBA3_DEVICE bool leaves_sequence(const Chunk& chunk) {
  return enters_sequence<!Reverse>(chunk);
}

// The row of the state that a sweep takes where it enters a sequence at this chunk, or kNoRow.
constexpr int kNoRow = -1;

template <bool Reverse>
MAMBA3_DEVICE int entering_row(const Problem& p, const Chunk& chunk) {
  if (!p.seq_idx.data) return chunk.sequence;
  return (Reverse ? chunk.start + count(chunk) == p.S : chunk.start == 0) ? chunk.batch : kNoRow;
}

template <bool Reverse>
MAMBA3_DEVICE int leaving_row(const Problem& p, const Chunk& chunk) {
  return entering_row<!Reverse>(p, chunk);
}

// Whether the backward pass needs the checkpoint of the state that enters this chunk.
MAMBA3_DEVICE bool has_checkpoint(const Chunk& chunk) {
  return (chunk.bits & (Chunk::kOpensInterval | Chunk::kOpensSequence)) == Chunk::kOpensInterval;
}

// For a chunk that opens an interval.
MAMBA3_DEVICE int interval_of(const Problem& p, const Chunk& chunk) {
  return (first_token(p, chunk) + count(chunk) - 1) >> p.interval_shift;
}

// The chunk at `start` of a sequence that covers [begin, end) of its batch row.
MAMBA3_DEVICE Chunk describe_chunk(const Problem& p, int batch, int sequence, int begin, int end, int start) {
  Chunk chunk{batch, start, sequence, min(p.chunk_tokens, end - start)};
  if (interval_of(p, chunk) << p.interval_shift >= first_token(p, chunk)) chunk.bits |= Chunk::kOpensInterval;
  if (start == begin) chunk.bits |= Chunk::kOpensSequence;
  if (start + count(chunk) == end) chunk.bits |= Chunk::kClosesSequence;
  return chunk;
}

MAMBA3_DEVICE void record_chunk(const Problem& p, int index, const Chunk& chunk) {
  p.chunks[index] = chunk;
  if (chunk.bits & Chunk::kOpensInterval) p.interval_chunk[interval_of(p, chunk)] = index;
}

// In one row.
MAMBA3_DEVICE int dense_chunks(const Problem& p) { return (p.S + p.chunk_tokens - 1u) * p.ranks / kChunkRows; }

// A dense batch has no plan made ahead: one caller for each chunk records it.
MAMBA3_DEVICE Chunk dense_chunk(const Problem& p, int batch, int nth, bool record) {
  const Chunk chunk = describe_chunk(p, batch, batch, 0, p.S, nth * p.chunk_tokens);
  if (!record) return chunk;
  const int index = batch * dense_chunks(p) + nth;
  record_chunk(p, index, chunk);
  if (nth == 0) p.first_chunk[batch] = index;
  if (index + 1 == p.max_chunks) p.first_chunk[p.sequences] = p.interval_chunk[p.intervals] = index + 1;
  return chunk;
}

// With or without the table.
MAMBA3_DEVICE Chunk chunk_at(const Problem& p, int index) {
  return p.packed ? p.chunks[index] : dense_chunk(p, index / dense_chunks(p), index % dense_chunks(p), false);
}

struct Span {
  int begin, end;
};

MAMBA3_DEVICE int total_chunks(const Problem& p) { return p.packed ? p.row_chunk[p.sequences] : p.max_chunks; }

MAMBA3_DEVICE Span segment_span(const Problem& p, const Cut& cut, int segment) {
  if (cut.by == Cut::kRows && !p.packed) {
    return {segment * cut.length * dense_chunks(p), min((segment + 1) * cut.length, p.B) * dense_chunks(p)};
  }
  if (cut.by != Cut::kChunks) {
    const int* const starts = cut.by == Cut::kRows ? p.row_chunk : p.interval_chunk;
    const int items = cut.by == Cut::kRows ? p.sequences : p.intervals;
    const auto start = [&](int nth) { return starts[min(nth * cut.length, items)]; };
    return {start(segment), start(segment + 1)};
  }
  const int chunks = total_chunks(p);
  const int length = cut.length ? cut.length : (chunks + cut.segments - 1) / cut.segments;
  return {min(segment * length, chunks), min((segment + 1) * length, chunks)};
}

}  // namespace mamba3
