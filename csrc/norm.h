// The norm of one row, for the norm op and for the projections that begin with it.
#pragma once

#include "call.h"

namespace fastdecode {

struct Norm {
  const Tensor &weight, &bias;
  float eps;
  Index groups;
  bool center;

  // `to` may be `from`.
  void apply(const float* from, float* to, Index width) const;
};

}  // namespace fastdecode
