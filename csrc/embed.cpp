// The op in fastdecode/ops/embed.py. A task is a few tokens.
#include "team.h"
#include "weight.h"

namespace fastdecode {

void embed(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &ids = call.tensors[1];
  const Index tokens = ids.size[1], width = out.size[2], first = Index(call.scalars[1]);
  const Weight table(&call.tensors[2], Packing(int(call.scalars[0])), width);
  team.each(ids.size[0] * tokens, 16, [&](Index index) {
    Index id = *ids.at<int64_t>(index / tokens, index % tokens);
    for (Index alias = 1; alias < Index(call.scalars[2]); ++alias) {
      if (id == Index(call.scalars[3 + alias])) id = Index(call.scalars[3]);
    }
    float* row = out.at<float>() + index * width;
    if (first < 0) {
      table.widen(clamp(id, 0, table.rows - 1), 0, width, row);
    } else if (id >= first && id - first < table.rows) {
      table.widen(id - first, 0, width, row);
    } else {
      for (Index column = 0; column < width; ++column) row[column] = 0;
    }
  });
}

}  // namespace fastdecode
