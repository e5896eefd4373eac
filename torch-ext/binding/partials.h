// Room for the parts of a parameter's gradient, which are summed in a fixed order.
#pragma once

#include "boxed_call.h"
#include "parameters.h"

namespace mamba3 {

inline Partials partials_of(BoxedCall& call, const Tensor* gradient, int64_t parts) {
  if (!gradient) return {};
  return {call.workspace.take<float>(parts * gradient->numel()), narrow(parts), narrow(gradient->numel()),
          gradient->data_ptr(), dtype_of(code_of(*gradient))};
}

}  // namespace mamba3
