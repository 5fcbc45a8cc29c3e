// The op in fastdecode/ops/advance.py.
#include "team.h"

namespace fastdecode {

void advance(const Call& call, Team& team) {
  const Tensor &lengths = call.tensors[0], &counts = call.tensors[1];
  team.run(1, [&](Index) {
    for (Index row = 0; row < lengths.size[0]; ++row) *lengths.at<uint32_t>(row) += *counts.at<uint32_t>(row);
  });
}

}  // namespace fastdecode
