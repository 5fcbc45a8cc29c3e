// Tokens times a plain matrix that is stored with a row for each input, as gpt-oss's experts are.
#pragma once

#include "simd.h"
#include "team.h"

namespace fastdecode {

struct InputsMajor {
  const char* matrix;  // at the first of the outputs
  Dtype dtype;
  Index inputs, outputs, stride;  // `stride` is in elements, from one input's row to the next
  const float* x;
  float* out;
  Index tokens, out_stride;
  // Token t has its results in row places[t] of `out`, and its input in row places[t] / copies of x.
  const int32_t* places;
  Index copies;

  // Runs on the calling thread, in the local scratch memory of `team`. That never shrinks as tokens or outputs grow,
  // except across kFewTokens. With `places` null it only measures that memory.
  void run(Team& team) const;
};

}  // namespace fastdecode
