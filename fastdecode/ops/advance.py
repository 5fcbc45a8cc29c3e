"""Adds the tokens of a step to each row's length."""

from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check
from fastdecode.ops.registry import register, triton_kernels


@register(mutates=("lengths",))
def advance(lengths: Tensor, counts: Tensor, backend: str) -> None:
    """lengths += counts, both (batch,)."""
    check = Check("advance", lengths, backend)
    check.tensor("lengths", lengths, ("batch",), INT32)
    check.tensor("counts", counts, lengths.shape, INT32)
    if backend == "native":
        native.call("advance", lengths, [counts])
    elif backend == "triton":
        triton_kernels("advance").advance(lengths=lengths, counts=counts)
    else:
        lengths.add_(counts)
