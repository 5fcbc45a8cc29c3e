"""Moves each row's length past the tokens that a step has taken in."""

from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check
from fastdecode.ops.registry import register, triton_kernels


@register(fake=lambda *_: None, mutates=("lengths",))
def advance(lengths: Tensor, counts: Tensor, backend: str) -> None:
    """lengths += counts, both (batch,)."""
    check = Check("advance", lengths, backend)
    check.tensor("lengths", lengths, ("batch",), INT32)
    check.tensor("counts", counts, lengths.shape, INT32)
    if backend == "native":
        native.call("advance", lengths, [counts])
    elif backend == "triton":
        triton_kernels("advance").advance(lengths, counts)
    else:
        lengths.add_(counts)
