// The convolution's kernels for each layout of its results.
#pragma once

#include "conv.h"

namespace mamba3 {

namespace channel_last {
cudaError_t forward(const Conv& c, const Values& out, cudaStream_t stream);
int64_t parts(const Conv& c);
cudaError_t backward(const Conv& c, const ConvGradients& d, cudaStream_t stream);
}  // namespace channel_last

namespace channel_first {
cudaError_t forward(const Conv& c, const Values& out, cudaStream_t stream);
int64_t parts(const Conv& c);
cudaError_t backward(const Conv& c, const ConvGradients& d, cudaStream_t stream);
}  // namespace channel_first

}  // namespace mamba3
