// The table that picks the sweeps by card and shape. Code for one architecture has a folder, such as sm90/, and a row
// here.
#include <algorithm>

#include "scan/config.cuh"
#include "scan/dispatch.h"
#include "scan/sm90/key_maps.h"
#include "scan/sm90/sweeps.h"

namespace mamba3 {
namespace {

struct Call {
  const Problem& p;
  const Card& card;
  const Job& job;
};

// The sweeps that are written against device/tile.cuh, and so run on every card. Hopper fetches their q and k by bulk
// copies.
Kernels tile_kernels(const Call& call) {
  const auto& [p, card, job] = call;
  const Sweeps sweeps = with_types(p, [&](auto io, auto r) {
    using Io = decltype(io);
    return call.p.mamba2 ? compiled_sweeps<Io, 1, true>() : compiled_sweeps<Io, decltype(r)::value>();
  });
  const int slots = card.processors * std::clamp(card.shared_bytes / kSweepSharedBytes, 1, kSweepsPerSm);
  const auto nothing = [](Problem&) { return cudaSuccess; };
  return {sweeps, card.warpgroups ? sm90::encode_key_maps : +nothing, {slots, p.units, 0.45, 0.18}};
}

// Nothing here depends on the batch or on the lengths, so a sequence gets the same sweeps alone and among others.
bool suits_hopper(const Call& call) {
  const auto& [p, card, job] = call;
  return card.warpgroups && job.aligned && sm90::serves(p);
}

Kernels hopper_forward(const Call& call) {
  const Capacity capacity{call.card.processors, sm90::forward_blocks(call.p), 0.35};
  return {{sm90::carry, sm90::outputs}, sm90::encode_key_maps, capacity, false, true};
}

Kernels hopper_backward(const Call& call) {
  Kernels kernels = tile_kernels(call);
  kernels.capacity = {call.card.processors, call.p.units, 0, 0.2}, kernels.fused = sm90::gradients;
  return kernels;
}

struct Choice {
  bool (*serves)(const Call&);
  Kernels (*kernels)(const Call&);
};

// The first row that serves is taken. The last serves everything.
constexpr Choice kChoices[] = {
    {[](const Call& call) {
       return call.job.kind == Job::kForward && suits_hopper(call) && sm90::serves_forward(call.p);
     },
     hopper_forward},
    {[](const Call& call) { return call.job.kind == Job::kBackward && suits_hopper(call); }, hopper_backward},
    {[](const Call&) { return true; }, tile_kernels},
};

}  // namespace

Kernels choose_kernels(const Problem& p, const Card& card, const Job& job) {
  const Choice* choice = kChoices;
  while (!choice->serves({p, card, job})) ++choice;
  return choice->kernels({p, card, job});
}

}  // namespace mamba3
