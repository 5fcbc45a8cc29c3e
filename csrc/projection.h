// Up to four projections of the same tokens, with what comes before and after them: the linear op, and one expert.
#pragma once

#include "functions.h"
#include "norm.h"
#include "team.h"
#include "weight.h"

namespace fastdecode {

constexpr Index kMostWeights = 4;
constexpr Index kFewTokens = 12;  // up to here, the time is that of reading the weights

struct Projection {
  const float* x;
  float* out;
  Index tokens, x_stride, outputs, out_stride;
  Weight weights[kMostWeights];
  Activation activation = Activation::none;
  bool gated = false;

  // The rest is optional.
  bool batched = false;  // several rows of text. One row and its draft are never rounded, so they agree with its steps
  bool coarse = false;   // see `PackedDots`
  const Norm* norm = nullptr;
  const Tensor* biases[kMostWeights] = {};  // (1 or tokens, rows)
  float scales[kMostWeights] = {1, 1, 1, 1};
  const Tensor* gains = nullptr;
  const float* residual = nullptr;
  // Token t has its results in row places[t] of `out`, and its input in row places[t] / copies of x.
  const int32_t* places = nullptr;
  Index copies = 1;

  // A task is a range of outputs for all tokens, so each weight is read from memory once. More tokens or outputs never
  // take less scratch memory, on either side of kFewTokens.
  void run(Team& team) const;
};

}  // namespace fastdecode
