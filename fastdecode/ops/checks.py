"""Argument checks. Kernels trust their pointers and sizes, so every op checks here first."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)

# An exact size, a choice of sizes, or a name that stands for any positive size.
Size = int | tuple[int, ...] | str
MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

_LAYOUTS = {
    "contiguous": "be contiguous",
    "rows": "have a last stride of 1",
    "even rows": "have a last stride of 1 and evenly spaced rows",
    "distinct": "not be expanded",
}


class Check:
    """Checks the arguments of one call against the device of its first tensor."""

    def __init__(self, op: str, first: Tensor, backend: str = "reference") -> None:
        if not isinstance(first, Tensor):
            raise TypeError(f"{op}: expected a tensor, got {type(first).__name__}")
        self.op = op
        self.device = first.device
        self.activations = FLOAT32 if backend == "native" else FLOATS
        self.that(backend in ("triton", "native", "reference"), f"unknown backend {backend!r}")
        self.that(backend != "native" or first.is_cpu, f"the native backend needs CPU tensors, got {first.device}")

    def that(self, holds: bool, message: str) -> None:
        if not holds:
            raise ValueError(f"{self.op}: {message}")

    def tensor(
        self,
        name: str,
        tensor: Tensor | None,
        shape: Sequence[Size],
        dtypes: Sequence[torch.dtype] = FLOATS,
        layout: str = "rows",
    ) -> None:
        """`layout` is "contiguous", "rows" (the last stride is 1), "even rows" (equally far apart, too), "distinct"
        (not expanded) or "any".
        """
        if tensor is None:
            return
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dim() != len(shape) or not all(map(_fits, tensor.shape, shape)):
            expected = ", ".join(" or ".join(map(str, s)) if isinstance(s, tuple) else str(s) for s in shape)
            raise ValueError(f"{self.op}: {name} must have shape ({expected}), got {tuple(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{self.op}: {name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != self.device:
            raise ValueError(f"{self.op}: {name} must be on {self.device}, got {tensor.device}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{self.op}: {name} must be dense, got {tensor.layout}")
        if not _laid_out(tensor, layout):
            raise ValueError(f"{self.op}: {name} must {_LAYOUTS[layout]}, got strides {tensor.stride()}")
        if tensor.untyped_storage().nbytes() == 0:
            raise ValueError(f"{self.op}: {name} must hold data, but its storage has been freed")


def _fits(actual: int, expected: Size) -> bool:
    if isinstance(expected, str):
        return actual > 0
    return actual in expected if isinstance(expected, tuple) else actual == expected


def _laid_out(tensor: Tensor, layout: str) -> bool:
    if layout == "contiguous":
        return tensor.is_contiguous()
    if layout == "rows":
        return tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    if layout == "even rows":
        even = tensor.dim() < 3 or 1 in tensor.shape[:2] or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)
        return even and _laid_out(tensor, "rows")
    if layout == "distinct":
        return all(stride > 0 or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return True


def as_activation(tensor: Tensor, backend: str) -> Tensor:
    """A user's tensor as the ops want an activation: adjacent last elements, and fp32 for the native kernels."""
    if backend == "native" and tensor.dtype in FLOATS:
        tensor = tensor.float()
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def packed(tensor: MaybeTensor) -> MaybeTensor:
    """A user's tensor made contiguous. Anything else is passed on, for the op's checks to name."""
    return tensor.contiguous() if isinstance(tensor, Tensor) else tensor


def wide(tensor: Tensor) -> Tensor:
    """The dtype that references compute in: fp32, or fp64 when given fp64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def valid_tokens(counts: Tensor | None, x: Tensor) -> Tensor:
    """(batch, T) booleans: the first counts[row] tokens of each row of `x` are real, the rest padding."""
    if counts is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[1], device=x.device) < counts[:, None]
