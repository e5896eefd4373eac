// kernel-src/device/sm90/warpgroups.h for the emulator.
#pragma once

namespace mamba3::warpgroups {

inline bool compiled_for(int) { return true; }

}  // namespace mamba3::warpgroups
