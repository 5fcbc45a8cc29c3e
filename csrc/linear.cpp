// The op in fastdecode/ops/linear.py.
#include "projection.h"

namespace fastdecode {

void linear(const Call& call, Team& team) {
  const Tensor &out = call.tensors[0], &x = call.tensors[1], &residual = call.tensors[4], &gains = call.tensors[5];
  const Norm norm(call.tensors[2], call.tensors[3], call.scalars);
  const double* scalars = call.scalars + Norm::kScalars;
  const Packing packing = Packing(int(scalars[2]));

  Projection op{x.at<float>(), out.at<float>(), x.size[0], x.stride[0], out.size[2], out.size[2]};
  op.activation = Activation(int(scalars[0]));
  op.gated = scalars[1] != 0;
  op.batched = out.size[0] > 1;
  op.coarse = scalars[3] != 0;
  op.norm = norm.weight ? &norm : nullptr;
  op.gains = gains ? &gains : nullptr;
  op.residual = residual.at<float>();
  for (Index i = 0, at = 6; at < call.count; ++i, at += 1 + tensors_of(packing)) {
    op.biases[i] = call.tensors[at] ? &call.tensors[at] : nullptr;
    op.weights[i] = Weight(&call.tensors[at + 1], packing, x.size[1]);
    op.scales[i] = float(scalars[4 + i]);
    if (scalars[1] == 2) op.weights[i] = op.weights[i].slice(i * op.outputs, op.outputs);  // two halves of one weight
  }
  op.run(team);
}

}  // namespace fastdecode
