// The op in fastdecode/ops/embed.py. A task is a few tokens.
#include "team.h"
#include "weight.h"

namespace fastdecode {

void embed(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &ids = call.tensors[1];
  const Index tokens = ids.size[1], width = out.size[2];
  const Weight table(&call.tensors[2], Packing(int(call.scalars[0])), width);
  team.each(ids.size[0] * tokens, 16, [&](Index index) {
    const Index id = clamp(*ids.at<int64_t>(index / tokens, index % tokens), 0, table.rows - 1);
    table.widen(id, 0, width, out.at<float>() + index * width);
  });
}

}  // namespace fastdecode
