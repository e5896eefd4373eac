// The ends of a sequence, for kernels that give each sequence and head one thread block.
#pragma once

#include "device/values.cuh"
#include "scan/chunks.cuh"
#include "scan/rotary.cuh"

namespace mamba3 {

MAMBA3_DEVICE Span sequence_span(const Problem& p, int sequence) {
  if (!p.packed) return {sequence * dense_chunks(p), (sequence + 1) * dense_chunks(p)};
  return {p.first_chunk[sequence], p.first_chunk[sequence + 1]};
}

// The chunks between one row of the initial state and that of the final one.
MAMBA3_DEVICE Span row_span(const Problem& p, int row) {
  return p.packed ? Span{p.row_chunk[row], p.row_chunk[row + 1]} : sequence_span(p, row);
}

// One part's share of the chunks that reach the state which its segment hands on: those of the sequence that crosses
// the segment's end. Of a short one, the parts far from that end get nothing.
template <bool Reverse>
MAMBA3_DEVICE Span handed_span(const Problem& p, const Carry& carry, int part) {
  constexpr int kFewestChunks = 4;
  const Span whole = segment_span(p, carry.cut, part / carry.parts);
  if (whole.begin == whole.end) return {};
  const Chunk edge = chunk_at(p, Reverse ? whole.begin : whole.end - 1);
  if (leaves_sequence<Reverse>(edge)) return {};
  const Span sequence = sequence_span(p, edge.sequence);
  const int begin = max(whole.begin, sequence.begin), end = min(whole.end, sequence.end), nth = part % carry.parts;
  const int length = max((end - begin + carry.parts - 1) / carry.parts, kFewestChunks);
  const auto border = [&](int i) {
    return Reverse ? min(begin + i * length, end) : max(end - (carry.parts - i) * length, begin);
  };
  return {border(nth), border(nth + 1)};
}

// The weight with which a sequence's first token adds the initial state's last key.
MAMBA3_DEVICE float owed_weight(const Problem& p, const Chunk& chunk, int head) {
  return sigmoid(-read(p.in.trap, chunk.batch, head, chunk.start)) * read(p.in.dt, chunk.batch, head, chunk.start);
}

MAMBA3_DEVICE char* last_row(const Rows& t, const Chunk& chunk, int head, int rank = 0) {
  return row(t, chunk.batch, chunk.start + count(chunk) - 1, head, rank);
}

// One pair of k + k_bias at the chunk's last token.
MAMBA3_DEVICE float2 last_key(const Problem& p, const Chunk& chunk, int head, int r, int pair) {
  const char* k = last_row(p.in.k, chunk, head / (p.H / p.G), r);
  const int a = pair_column(p, pair, 0), b = pair_column(p, pair, 1);
  return {read_at(k, p.dtype, a) + read(p.in.k_bias, head, r, a),
          read_at(k, p.dtype, b) + read(p.in.k_bias, head, r, b)};
}

template <class Float>
MAMBA3_DEVICE Float* head_ssm(const Shape& s, Float* ssm, int sequence, int head) {
  return ssm + (int64_t{sequence} * s.H + head) * s.P * s.N;
}

// An empty sequence hands its state on, and its state's gradient back. Absent fields of `from` are zeros.
MAMBA3_DEVICE void copy_state(const Problem& p, const State& from, const State& to, int sequence, int head) {
  for (int i = threadIdx.x; i < p.Na; i += blockDim.x) {
    write(read_or(0, from.angle, sequence, head, i), to.angle, sequence, head, i);
  }
  for (int i = threadIdx.x; i < p.P * p.N; i += blockDim.x) {
    head_ssm(p, to.ssm, sequence, head)[i] = from.ssm ? head_ssm(p, from.ssm, sequence, head)[i] : 0;
  }
  if (p.mamba2) return;
  for (int i = threadIdx.x; i < p.R * p.N; i += blockDim.x) {
    write(read_or(0, from.k, sequence, i / p.N, head, i % p.N), to.k, sequence, i / p.N, head, i % p.N);
  }
  for (int i = threadIdx.x; i < p.P; i += blockDim.x) {
    write(read_or(0, from.v, sequence, head, i), to.v, sequence, head, i);
  }
}

}  // namespace mamba3
