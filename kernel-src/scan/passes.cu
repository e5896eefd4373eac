// The forward and the backward pass: their workspace and the order of their stages.
#include <stdexcept>
#include <string>

#include "device/sm90/warpgroups.h"
#include "scan/dispatch.h"

namespace mamba3 {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("mamba3: CUDA error: ") + cudaGetErrorString(error));
}

Card read_card(int device) {
  Card card;
  check(cudaDeviceGetAttribute(&card.major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&card.processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device));
  card.warpgroups = card.major == 9 && warpgroups::compiled_for(device);
  return card;
}

bool aligned(std::initializer_list<Rows> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [](const Rows& t) { return is_aligned(t); });
}

// Hands out pieces of one allocation.
class Arena {
 public:
  // Runs `lay_out(arena)` twice: to learn the size, and to get the addresses. False if there is no memory.
  template <class LayOut>
  static bool allocate(const Queue& queue, LayOut lay_out) {
    Arena sizing(0);
    lay_out(sizing);
    void* const memory = queue.allocate(queue.context, sizing.next_);
    Arena arena(reinterpret_cast<uintptr_t>(memory));
    lay_out(arena);
    return memory;
  }

  template <class Element>
  void take(Element*& piece, int64_t count) {
    piece = count ? reinterpret_cast<Element*>(next_) : nullptr;
    next_ += (count * sizeof(Element) + 255) / 256 * 256;
  }

 private:
  explicit Arena(uintptr_t start) : next_(start) {}
  uintptr_t next_;
};

void take_chunks(Arena& arena, Problem& p) {
  arena.take(p.chunks, p.max_chunks);
  arena.take(p.offsets, p.packed ? p.max_sequences + 1 : 0);
  arena.take(p.first_chunk, p.max_sequences + 1);
  p.row_chunk = p.first_chunk;
  if (p.seq_idx.data) arena.take(p.row_chunk, p.sequences + 1);
  arena.take(p.interval_chunk, p.intervals + 1);
}

// `p` is the first key block, which has the most angles.
void take_tables(Arena& arena, Problem& p) {
  const int64_t heads = p.H, pairs = kPanelPairs * p.rotated_panels;
  take_chunks(arena, p);
  arena.take(p.weights, heads * p.tokens);
  arena.take(p.phases, heads * p.tokens * kPanelPairs * p.phase_planes);
  arena.take(p.bases, heads * p.max_chunks * pairs);
  for (int i = 0; p.wide && i < 2; ++i) {
    const uint32_t group = 2 * p.key_width, rank = p.G * group, token = p.R * rank;
    p.keys[i] = {nullptr, int64_t{p.S} * token, group, token, rank};
    arena.take(p.keys[i].data, p.B * p.keys[i].batch);
  }
}

void take_carry(Arena& arena, const Problem& p, Carry& carry, bool with_phases = false) {
  const int64_t slots = carry.cut.whole ? 0 : int64_t{carry.cut.segments} * carry.parts * p.units;
  arena.take(carry.links, slots);
  arena.take(carry.states, slots * unit_state_size(p));
  arena.take(carry.phases, with_phases ? slots * kPanelPairs : 0);
}

// Each rank's Y, as (B, S, H, R, P). In 16 bits each key block has its own, since block floats cannot be added to.
void take_ranks(Arena& arena, const Problem& p, Rows& Y) {
  const uint32_t rank = (p.wide ? 4 : 2) * p.P, head = p.R * rank, token = p.H * head;
  Y = {nullptr, int64_t{p.S} * token, head, token, rank};
  arena.take(Y.data, p.B * Y.batch * (p.wide ? 1 : p.key_blocks));
}

// One call's problem, with its kernels and its stream, and the stages that all passes share.
class Pass {
 public:
  Problem p;
  const Card card;
  const Kernels kernels;
  const cudaStream_t stream;
  const bool normed;

  Pass(const Shape& shape, const Operands& in, const Queue& queue, const Job& job)
      : p(size_problem(shape, in)),
        card(read_card(queue.device)),
        kernels(choose_kernels(p, card, job)),
        stream(queue.stream),
        normed(in.norm_weight.data),
        shape_(shape),
        in_(in) {
    select_block(p, shape, in, 0);
  }

  // What all key blocks share.
  void start(const Tail& tail) {
    Problem whole = p;
    whole.Na = shape_.Na;
    if (p.packed) check(plan_packed(whole, tail, stream));
    if (p.wide) check(split_keys(p, stream));
  }

  // Calls body(block) for each key block, once `p` is that block and has its tables. They also write `final`.
  template <class Body>
  void each_block(const State& final, Body body) {
    for (int block = 0; block < p.key_blocks; ++block) {
      if (block != built_) {
        select_block(p, shape_, in_, block);
        if (kernels.needs_tables) check(build_tables(p, from_pair(final, p.first_pair), stream));
        if (built_ < 0) check(kernels.prepare(p));
        built_ = block;
      }
      body(block);
    }
  }

  void run_carry(const CarrySweep& sweep, bool reverse) const {
    if (sweep.carry.cut.whole) return;
    check(kernels.carry(p, sweep, reverse, stream));
    if (handing_parts(sweep.carry) > 1) check(join_carry(p, sweep.carry, reverse, stream));
  }

  void run_outputs(OutputSweep sweep, const State& final) {
    const bool apart = normed && !p.wide;  // see take_ranks
    each_block(final, [&](int block) {
      sweep.adds = block > 0 && !apart;
      run_carry({sweep.carry, {}, sweep.as_gradients}, false);
      check(kernels.outputs(p, sweep, stream));
      if (sweep.checkpoints) sweep.checkpoints += block_checkpoint_pieces(p);
      if (apart) sweep.y.data += p.B * sweep.y.batch;
    });
  }

  // Returns each rank's dY. Y is found again, not kept from the forward pass, where it would be R times the size of y.
  Rows run_norm(OutputSweep outputs, NormGradients norm) {
    outputs.block_floats = outputs.as_gradients = true;
    run_outputs(outputs, {});
    norm.Y = outputs.y;
    check(normalize_backward(p, norm, stream));
    return norm.Y;
  }

 private:
  const Shape& shape_;
  const Operands& in_;
  int built_ = -1;  // the key block whose tables are in the workspace
};

class Backward : Pass {
 public:
  Backward(const Shape& shape, const Operands& in, const void* checkpoints, const Rows& dy, const State& dfinal,
           const Operands& grad, const Queue& queue)
      : Pass(shape, in, queue, {Job::kBackward, aligned({in.v, in.z, dy, grad.v, grad.z})}),
        grad(grad),
        cut(cut_backward(p, kernels.capacity)),
        blocks(cut.segments * p.units) {
    sweep.carry = {cut, kernels.fused ? backward_parts(p, cut, card.processors) : 1};
    sweep.slicing = slice_units(p, cut, kernels.fused);
    p.counter_count = 2 * (1 + blocks);  // the turns of both sweeps, or a fused one's and then its slots
    sweep.checkpoints = static_cast<const uint4*>(checkpoints);
    sweep.upstream = {dy, normed || p.by_rank, dfinal.ssm};
    outputs = {{cut_forward(p, kernels.capacity)}, {}, true};
    norm = {{}, dy, grad.z, norm_parts(p, kernels.capacity.slots)};
    states = {dfinal, grad.initial, nullptr, grad.k, grad.v};
  }

  void run(const Queue& queue) {
    if (!Arena::allocate(queue, [this](Arena& arena) { lay_out(arena); })) return;
    start({{}, nullptr, grad});
    if (normed) sweep.upstream.dy = run_norm(outputs, norm);
    each_block({}, [&](int block) {
      const SweepProgress progress = run_sweeps(block);
      if (states.ends) run_states(block);
      const TokenGradients tokens{sweep.sums,
                                  states.ends,
                                  from_pair(grad.angles, 3, p.first_pair),
                                  grad.adt,
                                  grad.dt,
                                  grad.trap,
                                  kernels.fused != nullptr};
      const auto run_tokens = p.mamba2 ? decay_gradients : token_gradients;
      check(run_tokens(p, tokens, states.ends ? SweepProgress{} : progress, stream));
      sweep.checkpoints += block_checkpoint_pieces(p);
    });
    check(sum_parameters({{q_bias, k_bias, mimo_v, mimo_o, mimo_z, D, norm_weight}}, stream));
  }

 private:
  void lay_out(Arena& arena) {
    take_tables(arena, p);
    take_carry(arena, p, sweep.carry);
    arena.take(p.counters, p.counter_count);
    const int64_t unit_tokens = int64_t{p.units} * p.tokens;
    arena.take(p.mamba2 ? sweep.sums.mamba2.read : sweep.sums.level, unit_tokens);
    arena.take(p.mamba2 ? sweep.sums.mamba2.write : sweep.sums.later, unit_tokens);
    arena.take(p.mamba2 ? sweep.sums.mamba2.dt : sweep.sums.self, unit_tokens);
    arena.take(sweep.sums.dtheta, (unit_tokens + kChunkRows) * kPanelPairs * p.rotated_panels);  // see add_angles
    arena.take(sweep.sums.boundaries, int64_t{p.intervals} * p.units * kSweepWarps);
    const int64_t slices = int64_t{p.G} * sweep.slicing.per_group * sweep.slicing.planes * plane_size(p);
    arena.take(sweep.dkeys, slices);
    if (kernels.fused) {
      fused_slots = std::min(blocks, card.processors);
      arena.take(fused_dkeys, slices);
      arena.take(replayed, int64_t{fused_slots} * replayed_states(p) * checkpoint_pieces(p.tiles));
    }
    if (normed) {
      take_carry(arena, p, outputs.carry);
      take_ranks(arena, p, outputs.y);
    }

    const State& dfinal = states.dfinal;
    const bool has_ends = grad.initial.ssm || dfinal.angle.data || dfinal.ssm || dfinal.k.data || dfinal.v.data;
    const int64_t slots = int64_t{p.sequences} * p.H;
    arena.take(states.ends, has_ends ? slots : 0);
    arena.take(final_ssm, dfinal.ssm && !p.mamba2 ? slots * p.P * p.N : 0);
    states.final_ssm = final_ssm;

    // The states' shares of k_bias and mimo_v follow the sweeps' as further parts. Each key block has its own
    // columns of the biases', and its own parts of the mimo parameters'.
    const int segments = cut.segments, unit_parts = segments * p.head_units;
    const int gate_parts = normed ? norm.parts : p.key_blocks * segments, keys = p.H * p.R * p.N,
              values = p.H * p.R * p.P;
    const auto take = [&](const Values& result, int parts, int size) {
      Partials partials{nullptr, parts, size, result.data, result.dtype};
      arena.take(partials.data, result.data ? int64_t{parts} * size : 0);
      return partials;
    };
    q_bias = take(grad.q_bias, unit_parts, keys);
    k_bias = take(grad.k_bias, unit_parts + (dfinal.k.data ? p.sequences : 0), keys);
    mimo_v = take(grad.mimo_v, p.key_blocks * (segments + (grad.initial.ssm ? p.sequences : 0)), values);
    mimo_o = take(grad.mimo_o, gate_parts, values);
    mimo_z = take(grad.mimo_z, gate_parts, values);
    D = p.mamba2 ? take(grad.D, segments, values) : take(grad.D, unit_parts * kSweepWarps, p.H);
    norm_weight = take(grad.norm_weight, gate_parts, p.H * p.P);
    norm.mimo_o = mimo_o.data, norm.mimo_z = mimo_z.data, norm.norm_weight = norm_weight.data;
    states.k_bias = dfinal.k.data && k_bias.data ? k_bias.data + int64_t{unit_parts} * keys : nullptr;
  }

  float* block_parts(const Partials& partials, int block) const {
    return partials.data ? partials.data + int64_t{partials.parts} / p.key_blocks * block * partials.size : nullptr;
  }

  // Also sums the slices. A fused sweep may be followed before it has ended.
  SweepProgress run_sweeps(int block) {
    GradientSweep queries = sweep, keys = sweep;
    queries.dvalue = grad.z, queries.ssm = final_ssm, queries.bias = q_bias.data, queries.turns = p.counters;
    if (!normed) queries.mimo = block_parts(mimo_o, block), queries.mimo_z = block_parts(mimo_z, block);
    keys.dvalue = grad.v, keys.ssm = grad.initial.ssm, keys.bias = k_bias.data;
    keys.mimo = block_parts(mimo_v, block), keys.D = block ? nullptr : D.data;
    keys.turns = p.counters + p.counter_count / 2;

    run_carry({sweep.carry, sweep.upstream}, true);
    if (kernels.fused) {
      keys.dkeys = fused_dkeys;
      const SweepProgress progress{queries.turns + 1, cut, wave_segments(p, cut, card.processors)};
      check(kernels.fused(p, {queries, keys, fused_slots, keys.turns, replayed}, stream));
      check(sum_slices(p, {sweep.slicing, 2, {{queries.dkeys, grad.q}, {keys.dkeys, grad.k}}}, progress, stream));
      return progress;
    }
    check(kernels.gradients(p, queries, false, stream));
    check(sum_slices(p, {sweep.slicing, 1, {{queries.dkeys, grad.q}}}, {}, stream));
    check(kernels.gradients(p, keys, true, stream));
    check(sum_slices(p, {sweep.slicing, 1, {{keys.dkeys, grad.k}}}, {}, stream));
    return {};
  }

  void run_states(int block) {
    StateGradients own = states;
    own.dfinal = from_pair(own.dfinal, p.first_pair), own.dinitial = from_pair(own.dinitial, p.first_pair);
    if (grad.initial.ssm && mimo_v.data) own.mimo_v = block_parts(mimo_v, block) + int64_t{cut.segments} * mimo_v.size;
    check(state_gradients(p, own, stream));
  }

  const Operands& grad;
  const Cut cut;
  const int blocks;  // of a gradient sweep
  GradientSweep sweep{};
  // A fused sweep sums Q's and K's gradients at once, so K's need slices of their own.
  uint2* fused_dkeys = nullptr;
  int fused_slots = 0;
  uint4* replayed = nullptr;  // FusedSweep::states
  OutputSweep outputs{};
  NormGradients norm{};
  StateGradients states{};
  float* final_ssm = nullptr;
  Partials q_bias, k_bias, mimo_v, mimo_o, mimo_z, D, norm_weight;
};

}  // namespace

CheckpointLayout checkpoint_layout(bool wide, int R, int P, int N) {
  const int panels = block_panels(wide, padded_ranks(R), N), blocks = ceil_div(N, 2 * kPanelPairs * panels);
  return {1 << interval_shift(R), 16 * blocks * ceil_div(P, kUnitWidth) * checkpoint_pieces(panels << wide)};
}

bool reads_unaligned_values(const Shape& shape, const Operands& in, const Rows& y, int device) {
  return choose_kernels(size_problem(shape, in), read_card(device), {Job::kForward, is_aligned(y)}).reads_unaligned;
}

void scan_forward(const Shape& shape, const Operands& in, const Rows& y, const State& final, void* checkpoints,
                  const Queue& queue) {
  Pass pass(shape, in, queue, {Job::kForward, is_aligned(y)});
  Problem& p = pass.p;
  const Capacity& capacity = pass.kernels.capacity;
  const bool tables = pass.kernels.needs_tables;
  const Cut cut = cut_forward(p, capacity);
  OutputSweep sweep{
      {cut, forward_parts(p, cut)}, y, pass.normed || p.by_rank, final.ssm, static_cast<uint4*>(checkpoints)};
  sweep.block_floats = pass.normed && p.dtype == Dtype::Float16, sweep.angle = final.angle;
  sweep.spread = int64_t{cut.segments} * p.units <= pass.card.processors;
  const bool allocated = Arena::allocate(queue, [&](Arena& arena) {
    tables ? take_tables(arena, p) : take_chunks(arena, p);
    take_carry(arena, p, sweep.carry, !tables && !p.mamba2);
    if (pass.normed) take_ranks(arena, p, sweep.y);
  });
  if (!allocated) return;

  pass.start({y, sweep.checkpoints});
  pass.run_outputs(sweep, final);
  if (!tables && final.ssm) check(finish_states(p, final, queue.stream));
  if (pass.normed) check(normalize(p, sweep.y, y, forward_norm_parts(p, capacity.slots), queue.stream));
}

void scan_summary(const Shape& shape, const Operands& in, const Rows& dy, const State& result, const Queue& queue) {
  Pass pass(shape, in, queue, {Job::kSummary});
  Problem& p = pass.p;
  const int slots = pass.kernels.capacity.slots;
  const bool reverse = dy.data, normed = reverse && pass.normed;
  CarrySweep sweep{{cut_summary(p, slots)}, {dy, normed || (reverse && p.by_rank)}};
  OutputSweep outputs{{cut_forward(p, pass.kernels.capacity)}, {}, true};
  NormGradients norm{{}, dy, {}, norm_parts(p, slots)};
  const bool allocated = Arena::allocate(queue, [&](Arena& arena) {
    take_tables(arena, p);
    take_carry(arena, p, sweep.carry);
    if (!normed) return;
    take_carry(arena, p, outputs.carry);
    take_ranks(arena, p, outputs.y);
    arena.take(norm.norm_weight, int64_t{norm.parts} * p.H * p.P);
  });
  if (!allocated) return;

  pass.start({});
  if (normed) sweep.upstream.dy = pass.run_norm(outputs, norm);
  pass.each_block(reverse ? State{} : result, [&](int) {
    pass.run_carry(sweep, reverse);
    check(export_carry(p, sweep.carry, reverse, result.ssm, queue.stream));
  });
}

void scan_backward(const Shape& shape, const Operands& in, const void* checkpoints, const Rows& dy, const State& dfinal,
                   const Operands& grad, const Queue& queue) {
  Backward(shape, in, checkpoints, dy, dfinal, grad, queue).run(queue);
}

}  // namespace mamba3
