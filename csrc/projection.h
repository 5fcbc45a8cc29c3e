// Up to four projections of the same tokens, fused with norm, bias, activation and residual. For linear and experts.
#pragma once

#include "functions.h"
#include "norm.h"
#include "team.h"
#include "weight.h"

namespace fastdecode {

constexpr Index kMostWeights = 4;
constexpr Index kFewTokens = 12;  // up to this many, reading the weights takes longer than the arithmetic

struct Projection {
  const float* x;
  float* out;
  Index tokens, x_stride, outputs, out_stride;
  Weight weights[kMostWeights];
  Activation activation = Activation::none;
  bool gated = false;

  // The rest is optional.
  // Whether the tokens come from several rows, which allows rounding a few tokens' inputs to bf16. A single row's are
  // not rounded, so that verifying its draft gives the same logits as its plain steps.
  bool batched = false;
  bool coarse = false;  // see `linear` in fastdecode/ops/linear.py
  const Norm* norm = nullptr;
  const Tensor* biases[kMostWeights] = {};  // (1 or tokens, rows)
  float scales[kMostWeights] = {1, 1, 1, 1};
  const Tensor* gains = nullptr;
  const float* residual = nullptr;
  // Token t has its results in row places[t] of `out`, and its input in row places[t] / copies of x.
  const int32_t* places = nullptr;
  Index copies = 1;

  // A task is a range of outputs for all tokens, so each weight is read from memory once. The scratch memory needed
  // never shrinks as tokens or outputs grow, except across kFewTokens. experts.cpp relies on that to size its own.
  void run(Team& team) const;
};

}  // namespace fastdecode
