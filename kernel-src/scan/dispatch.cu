// The table that picks the sweeps by card and shape. Code for one architecture has a folder, such as sm90/, and a row
// here.
#include <algorithm>

#include "scan/config.cuh"
#include "scan/dispatch.h"
#include "scan/sm90/key_maps.h"

namespace mamba3 {
namespace {

// The sweeps that are written against device/tile.cuh, and so run on every card.
Kernels tile_kernels(const Problem& p, const Card& card, cudaError_t (*prepare)(Problem&)) {
  const Sweeps sweeps = with_types(p, [&](auto io, auto r) {
    using Io = decltype(io);
    return p.mamba2 ? compiled_sweeps<Io, 1, true>() : compiled_sweeps<Io, decltype(r)::value>();
  });
  return {sweeps, prepare, card.processors * std::clamp(card.shared_bytes / kSweepSharedBytes, 1, kSweepsPerSm)};
}

struct Choice {
  bool (*serves)(const Problem&, const Card&);
  Kernels (*kernels)(const Problem&, const Card&);
};

// The first row that serves is taken. The last serves everything.
constexpr Choice kChoices[] = {
    // Hopper fetches q and k by bulk copies.
    {[](const Problem&, const Card& card) { return card.major == 9; },
     [](const Problem& p, const Card& card) { return tile_kernels(p, card, sm90::encode_key_maps); }},
    {[](const Problem&, const Card&) { return true; },
     [](const Problem& p, const Card& card) { return tile_kernels(p, card, [](Problem&) { return cudaSuccess; }); }},
};

}  // namespace

Kernels choose_kernels(const Problem& p, const Card& card) {
  const Choice* choice = kChoices;
  while (!choice->serves(p, card)) ++choice;
  return choice->kernels(p, card);
}

}  // namespace mamba3
