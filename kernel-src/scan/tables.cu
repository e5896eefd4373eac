// Each token's weights and phases, by one warp for each chunk and head.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/rotary.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kTableWarps = 4;
constexpr int kBatch = 16;  // tokens whose angles are in flight at once

// A step of this level decays to exactly zero. Limiting steps to it keeps differences of levels accurate.
constexpr float kLowestStep = -128;

MAMBA3_DEVICE Chunk dense_chunk(const Problem& p, int index, bool record) {
  const int per_row = (p.S + p.chunk_tokens - 1) / p.chunk_tokens, batch = index / per_row;
  const Chunk chunk = describe_chunk(p, batch, batch, 0, p.S, index % per_row * p.chunk_tokens);
  if (record) {
    record_chunk(p, index, chunk);
    if (enters_sequence<false>(chunk)) p.first_chunk[batch] = index;
    if (index + 1 == p.max_chunks) p.first_chunk[p.sequences] = index + 1;
  }
  return chunk;
}

// Writes the chunk's phases and its total. Lane l holds dt of tokens l and l + 32. Returns NaN if an angle's step is
// not finite, which an integer phase cannot express, and otherwise 0.
template <Dtype D>
MAMBA3_DEVICE float write_phases(const Problem& p, const Chunk& chunk, int index, int head, const float (&dt)[2]) {
  const Values& angles = p.in.angles;
  float poison = 0;
  for (int pair = lane(); pair < turned_pairs(p); pair += kBlockPairs) {
    const bool turns = pair < p.Na;
    if (turns && enters_sequence<false>(chunk)) poison += 0 * read_or(0, p.in.initial.angle, chunk.sequence, head, pair);
    const int64_t source = offset(angles, chunk.batch, chunk.start, head, pair);
    uint16_t* target = token_phases(p, head, first_token(p, chunk)) + pair;
    uint32_t phase = 0;
    for (int base = 0; base < count(chunk); base += kBatch) {
      float raw[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        raw[i] = turns && base + i < count(chunk) ? read_as<D>(angles.data, source + (base + i) * angles.stride[1]) : 0;
      }
      const float half_dt = turns ? 0.5f : 0.0f, own_dt = base < 32 ? dt[0] : dt[1];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float step = precise_tanh(raw[i]) * half_dt * __shfl_sync(kAllLanes, own_dt, (base + i) % 32);
        poison += 0 * step;
        phase += to_phase(step);
        if (base + i < count(chunk)) target[(base + i) * turned_pairs(p)] = static_cast<uint16_t>((phase + 0x8000) >> 16);
      }
    }
    chunk_bases(p, head, index)[pair] = phase;
  }
  return sum_lanes(poison);
}

__global__ void __launch_bounds__(32 * kTableWarps) tables_kernel(const __grid_constant__ Problem p) {
  const int head_groups = (p.H + kTableWarps - 1) / kTableWarps;
  const int index = blockIdx.x / head_groups, head = blockIdx.x % head_groups * kTableWarps + warp();
  if (head >= p.H || (p.cu_seqlens && index >= p.first_chunk[p.sequences])) return;
  const Chunk chunk = p.cu_seqlens ? p.chunks[index] : dense_chunk(p, index, head == 0 && lane() == 0);

  float dt[2] = {}, level[2] = {}, self[2] = {}, later[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = lane() + 32 * i, at = chunk.start + t;
    if (t >= count(chunk)) continue;
    dt[i] = read(p.in.dt, chunk.batch, head, at);
    const float step = kLog2e * read(p.in.adt, chunk.batch, head, at);
    level[i] = step < kLowestStep ? kLowestStep : step;  // not fmaxf, which would drop a NaN
    later[i] = self[i] = sigmoid(read(p.in.trap, chunk.batch, head, at)) * dt[i];
    if (t + 1 < count(chunk) || !leaves_sequence<false>(chunk)) {
      later[i] += sigmoid(-read(p.in.trap, chunk.batch, head, at + 1)) * read(p.in.dt, chunk.batch, head, at + 1);
    }
  }
  const float poison =
      with_dtype(p.in.angles.dtype, [&](auto d) { return write_phases<decltype(d)::value>(p, chunk, index, head, dt); });

  level[0] = scan_lanes(level[0], Plus{});
  level[1] = scan_lanes(level[1], Plus{}) + __shfl_sync(kAllLanes, level[0], 31);
  const int last = count(chunk) - 1;
  const float last_level = __shfl_sync(kAllLanes, last < 32 ? level[0] : level[1], last % 32);
  Weight* weights = p.weights + int64_t{head} * p.tokens + first_token(p, chunk);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = lane() + 32 * i;
    if (t > last) continue;
    const float weight = later[i] + poison;
    weights[t] = {level[i], weight, self[i] + poison, fast_exp2(level[i]), weight * fast_exp2(last_level - level[i])};
  }
}

}  // namespace

cudaError_t build_tables(const Problem& p, cudaStream_t stream) {
  const int64_t head_groups = (p.H + kTableWarps - 1) / kTableWarps;
  return launch(tables_kernel, p.max_chunks * head_groups, 32 * kTableWarps, 0, stream, p);
}

}  // namespace mamba3
