// fastdecode/ops/embed.py. A task is a few tokens.
#include "simd.h"
#include "team.h"

namespace fastdecode {

void embed(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &ids = call.tensors[1], &weight = call.tensors[2];
  const Index tokens = ids.size[1], width = weight.size[1];
  team.each(ids.size[0] * tokens, 16, [&](Index index) {
    const Index id = clamp(*ids.at<int64_t>(index / tokens, index % tokens), 0, weight.size[0] - 1);
    float* to = out.at<float>() + index * width;
    for (Index i = 0; i < width; i += kLanes) store(to + i, load(weight, weight.offset(id) + i, width - i), width - i);
  });
}

}  // namespace fastdecode
