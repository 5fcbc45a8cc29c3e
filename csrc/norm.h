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

  const Tensor &weight, &bias;  // a weight as long as one group serves them all
  float eps;
  Index groups;
  bool center;
  float factor, offset;  // the weight stands for weight·factor + offset

  // `to` may be `from`.
  void apply(const float* from, float* to, Index width) const;
};

}  // namespace fastdecode
