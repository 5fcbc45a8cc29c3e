"""The embedding lookup."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check, wide
from fastdecode.ops.registry import register, triton_kernels
from fastdecode.ops.weights import check_weight
from fastdecode.quantization.weight import Weight


def reference(*, ids: Tensor, weight: Weight) -> Tensor:
    return wide(weight.dequantize(ids.clamp(0, weight.outputs - 1))).contiguous()


def _fake(ids: Tensor, weight: Weight) -> Tensor:
    return ids.new_empty((*ids.shape, weight.inputs), dtype=torch.float32)


@register(fake=_fake)
def embed(*, ids: Tensor, weight: Weight, backend: str) -> Tensor:
    """Rows of `weight`, in fp32, for `ids` (batch, T). Those are clamped, since a finished row may hold any id."""
    check = Check("embed", ids, backend)
    check.tensor("ids", ids, ("batch", "T"), (torch.int64,), "any")
    check_weight(check, name="weight", weight=weight, outputs=None, inputs=None, orders=0)
    if backend == "native":
        result = native.empty((*ids.shape, weight.inputs))
        return native.call("embed", result, [ids, *weight.tensors], scalars=[weight.format.packing_number])
    run = triton_kernels("embed").embed if backend == "triton" else reference
    return run(ids=ids, weight=weight)
