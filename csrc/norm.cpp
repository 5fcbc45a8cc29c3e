// fastdecode/ops/norm.py. A task is a few rows.
#include "norm.h"

#include "functions.h"
#include "team.h"

namespace fastdecode {

void Norm::apply(const float* from, float* to, Index width) const {
  const Index size = width / groups;
  for (Index first = 0; first < width; first += size) {
    const Index end = first + size;
    Vec total{}, squares{};
    for (Index i = first; center && i < end; i += kLanes) total += load(from + i, end - i);
    const float mean = center ? sum(total) / size : 0.0f;
    for (Index i = first; i < end; i += kLanes) {
      const Vec deviation = lane_numbers() < int32_t(end - i) ? load(from + i, end - i) - mean : Vec{};
      squares += deviation * deviation;
    }
    const float scale = 1.0f / std::sqrt(sum(squares) / size + eps);
    for (Index i = first; i < end; i += kLanes) {
      Vec y = (load(from + i, end - i) - mean) * scale * load(weight, i, end - i);
      if (bias) y += load(bias, i, end - i);
      store(to + i, y, end - i);
    }
  }
}

void norm(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &x = call.tensors[1], &gate = call.tensors[2];
  const Norm spec{call.tensors[3], call.tensors[4], float(call.scalars[0]), Index(call.scalars[1]),
                  call.scalars[2] != 0};
  const Index tokens = x.size[1], width = x.size[2];
  team.each(x.size[0] * tokens, ceil_div(8192, width), [&](Index index) {
    const Index row = index / tokens, token = index % tokens;
    const float* from = x.at<float>(row, token);
    float* to = out.at<float>(row, token);
    for (Index i = 0; gate && i < width; i += kLanes) {
      store(to + i, load(from + i, width - i) * silu(load(gate.at<float>(row, token) + i, width - i)), width - i);
    }
    spec.apply(gate ? to : from, to, width);
  });
}

}  // namespace fastdecode
