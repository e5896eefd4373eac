// Whether a device has the kernels that need sm_90a.
#pragma once

namespace mamba3::warpgroups {

// Whether the device runs code that was compiled for sm_90a. A build for plain sm_90, or PTX, has empty kernels in
// place of those that need it. The first call of a thread also makes the device's context current.
bool compiled_for(int device);

}  // namespace mamba3::warpgroups
