// The norm of one row, for the norm op and for the ops that begin with it.
#pragma once

#include "call.h"

namespace fastdecode {

struct Norm {
  static constexpr int kScalars = 5;

  Norm(const Tensor& weight, const Tensor& bias, const double* scalars)
      : weight(weight),
        bias(bias),
        eps(float(scalars[0])),
        groups(Index(scalars[1])),
        center(scalars[2] != 0),
        factor(float(scalars[3])),
        offset(float(scalars[4])) {}

  const Tensor &weight, &bias;  // a weight with the size of one group is shared by all groups
  float eps;
  Index groups;
  bool center;
  float factor, offset;  // the scale applied is weight·factor + offset

  // `to` may equal `from`.
  void apply(const float* from, float* to, Index width) const;
};

}  // namespace fastdecode
