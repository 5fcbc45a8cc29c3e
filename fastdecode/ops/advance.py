"""Moves each row's length past the tokens that a step has taken in."""

from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check
from fastdecode.ops.registry import runs_natively


def advance(lengths: Tensor, counts: Tensor, backend: str) -> None:
    """lengths += counts, both (batch,)."""
    if not runs_natively(backend):
        lengths.add_(counts)
        return
    check = Check("advance", lengths, backend)
    check.tensor("lengths", lengths, ("batch",), INT32)
    check.tensor("counts", counts, lengths.shape, INT32)
    native.call("advance", lengths, [counts])
