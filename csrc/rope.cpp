// The ops in fastdecode/ops/rope.py. A task is a few tokens.
#include <cmath>

#include "simd.h"
#include "team.h"

namespace fastdecode {

void rope(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &lengths = call.tensors[1], &frequencies = call.tensors[2];
  const Tensor& shifts = call.tensors[3];
  const float scale = float(call.scalars[0]);
  const Index tokens = out.size[1], half = out.size[3];
  team.each(out.size[0] * tokens, 16, [&](Index index) {
    const Index row = index / tokens, token = index % tokens;
    const float position = float(*lengths.at<int32_t>(row) + token + (shifts ? *shifts.at<int32_t>(row) : 0));
    for (Index i = 0; i < half; ++i) {
      const float angle = position * element(frequencies, frequencies.offset(row, i));
      *out.at<float>(row, token, 0, i) = std::cos(angle) * scale;
      *out.at<float>(row, token, 1, i) = std::sin(angle) * scale;
    }
  });
}

void query_gains(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &lengths = call.tensors[1];
  const Index tokens = out.size[1], period = Index(call.scalars[1]);
  team.each(out.size[0] * tokens, 1024, [&](Index index) {
    const Index position = most(0, *lengths.at<int32_t>(index / tokens)) + index % tokens;
    out.at<float>()[index] = 1 + float(call.scalars[0]) * std::log(float(1 + position / period));
  });
}

}  // namespace fastdecode
