"""Argument checks, and tensor helpers. Kernels trust their pointers and sizes, so every op checks first."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.weight import Weight

if TYPE_CHECKING:
    from fastdecode.ops.slots import RecurrentCall

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32 = (torch.float32,)
FP8 = torch.float8_e4m3fn  # only for cached keys and values
INT32 = (torch.int32,)
INDICES = (torch.int32, torch.int64)

# An exact size, a choice of sizes, or a name that stands for any positive size.
Size = int | tuple[int, ...] | str
MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

_LAYOUTS = {
    "contiguous": "be contiguous",
    "rows": "have a last stride of 1",
    "even rows": "have a last stride of 1 and evenly spaced rows",
    "distinct": "not be expanded or overlap itself",
}


class Check:
    """Checks the arguments of one call against the device of its first tensor."""

    def __init__(self, op: str, first: Tensor, backend: str = "reference") -> None:
        if not isinstance(first, Tensor):
            raise TypeError(f"{op}: expected a tensor, got {type(first).__name__}")
        self.op = op
        self.device = first.device
        self.activations = FLOAT32 if backend == "native" else FLOATS
        if backend not in ("triton", "native", "reference"):
            raise ValueError(f"{op}: unknown backend {backend!r}")
        if backend == "native" and not first.is_cpu:
            raise ValueError(f"{op}: the native backend needs CPU tensors, got {first.device}")

    def that(self, holds: bool, message: str) -> None:
        if not holds:
            raise ValueError(f"{self.op}: {message}")

    def one_of(self, name: str, value: object, allowed: Collection[object]) -> None:
        if value not in allowed:
            raise ValueError(f"{self.op}: {name} must be one of {list(allowed)}, got {value!r}")

    def tensor(
        self,
        name: str,
        tensor: Tensor | None,
        shape: Sequence[Size],
        dtypes: Sequence[torch.dtype] = FLOATS,
        layout: str = "rows",
    ) -> None:
        """Check a tensor's shape, dtype, device and strides. None passes, since `register` refuses it where it must.

        `layout` is "contiguous", "rows" (the last stride is 1), "even rows" (equally far apart, too), "distinct" (no
        two elements at one address) or "any".
        """
        if tensor is None:
            return
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(tensor).__name__}")
        if (sizes := tensor.shape) != shape and not _fits(sizes, shape):
            expected = ", ".join(" or ".join(map(str, s)) if isinstance(s, tuple) else str(s) for s in shape)
            raise ValueError(f"{self.op}: {name} must have shape ({expected}), got {tuple(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{self.op}: {name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != self.device:
            raise ValueError(f"{self.op}: {name} must be on {self.device}, got {tensor.device}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{self.op}: {name} must be dense, got {tensor.layout}")
        if not (tensor.is_contiguous() or _laid_out(tensor, layout)):
            raise self._badly_laid_out(name, tensor, layout)
        if tensor.untyped_storage().nbytes() == 0 and tensor.numel():
            raise ValueError(f"{self.op}: {name} must hold data, but its storage has been freed")

    def distinct(self, name: str, tensor: Tensor) -> None:
        if not _laid_out(tensor, "distinct"):
            raise self._badly_laid_out(name, tensor, "distinct")

    def _badly_laid_out(self, name: str, tensor: Tensor, layout: str) -> ValueError:
        return ValueError(f"{self.op}: {name} must {_LAYOUTS[layout]}, got strides {tensor.stride()}")

    def slots(self, name: str, slots: Tensor | None, rows: int, count: int) -> None:
        """Check each row's index into `count` slots. Repeats are found only on a CPU, to avoid a sync."""
        self.tensor(name, slots, (rows,), INDICES, "any")
        if type(slots) is Tensor and slots.is_cpu:  # torch.export's fake tensors have no values
            used = [slot for slot in slots.tolist() if 0 <= slot < count]
            if len(set(used)) < len(used):
                raise ValueError(f"{self.op}: {name} must give each row its own slot, or -1 to skip it, got {used}")

    def rows(self, call: "RecurrentCall", x: Tensor) -> int | str:
        """Check the arguments that describe the rows of `x`, and return the size that `call.state` must begin with."""
        rows = len(x)
        if call.starts is not None:
            self.tensor("starts", call.starts, ("rows",), INT32)
            self.that(len(x) == 1, f"with starts, the inputs must have a batch of 1, got {len(x)}")
            self.that(call.counts is not None, "starts needs counts")
            self.that(call.longest > 0, f"with starts, longest must be positive, got {call.longest}")
            rows = len(call.starts)
        self.tensor("counts", call.counts, (rows,), INT32)
        self.tensor("slots", call.slots, (rows,), INT32)
        return rows if call.slots is None else "slots"

    def norm(self, width: int, weight: Tensor | None, bias: Tensor | None, groups: int, shared: bool = False) -> None:
        """Check a norm's parameters. If `shared`, the weight may have one group's width, for all groups."""
        self.that(
            groups > 0 and width % groups == 0, f"the number of groups must divide the width {width}, got {groups}"
        )
        self.tensor("the norm's weight", weight, ((width, width // groups) if shared and groups > 1 else width,))
        self.tensor("the norm's bias", bias, (width,))

    def weight(self, name: str, weight: Weight, *, outputs: int | None, inputs: int | None, orders: int = 1) -> None:
        """Check a weight against its format. A size of None stands for any positive one.

        `orders` is the number of rows that the weight's order must have, if it has any.
        """
        expected = (weight.outputs if outputs is None else outputs, weight.inputs if inputs is None else inputs)
        if weight.shape != expected or min(expected) < 1:
            shape = f"({outputs or 'out'}, {inputs or 'in'})"
            raise ValueError(f"{self.op}: {name} must have shape {shape}, got {weight.shape}")
        if reason := weight.format.why_unfit(weight.shape):
            raise ValueError(f"{self.op}: {name} can't be in {weight.format.name}: {reason}")
        if weight.format.name not in FORMATS:
            raise ValueError(f"{self.op}: the format {weight.format.name!r} is not listed in quantization/formats.py")
        for (part, spec), tensor in zip(weight.specs.items(), weight.tensors, strict=True):
            sizes = ((0, orders) if orders else 0, weight.inputs) if part == "order" else spec.shape
            self.tensor(f"the {part} of {name}" if weight.packed else name, tensor, sizes, spec.dtypes, "contiguous")

    def alike(self, name: str, weight: Weight, like: Weight) -> None:
        """Check that two weights are stored in the same way, so that one launch can read both."""
        if not weight.is_like(like):
            expected, actual = (each.format.name if each.packed else each.matrix.dtype for each in (like, weight))
            raise TypeError(f"{self.op}: {name} must be {expected}, got {actual}")


def _fits(sizes: Sequence[int], shape: Sequence[Size]) -> bool:
    if len(sizes) != len(shape):
        return False
    for actual, expected in zip(sizes, shape, strict=False):
        if isinstance(expected, str):
            if actual <= 0:
                return False
        elif actual != expected and not (isinstance(expected, tuple) and actual in expected):
            return False
    return True


def _laid_out(tensor: Tensor, layout: str) -> bool:
    if layout == "contiguous":
        return tensor.is_contiguous()
    if layout == "rows":
        return tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    if layout == "even rows":
        even = tensor.dim() < 3 or 1 in tensor.shape[:2] or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)
        return even and _laid_out(tensor, "rows")
    if layout == "distinct" and not tensor.is_contiguous():
        reach = 0  # the largest offset within the dimensions that have smaller strides
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride <= reach:
                return False
            reach += (size - 1) * stride
    return True


def as_activation(tensor: Tensor, backend: str) -> Tensor:
    """Convert a user's tensor to what the ops take: a last stride of 1, and fp32 for the native kernels."""
    if backend == "native" and tensor.dtype in FLOATS:
        tensor = tensor.float()
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def empty_rows(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, aligned: bool) -> Tensor:
    """A new tensor. If `aligned`, its rows lie a multiple of 16 elements apart, whatever their width.

    Triton compiles a kernel anew as each stride is such a multiple or not, and only then loads 16 bytes at a time.
    """
    width = shape[-1]
    if not aligned or width % 16 == 0:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty((*shape[:-1], width + -width % 16), dtype=dtype)[..., :width]


def contiguous(tensor: MaybeTensor) -> MaybeTensor:
    """`tensor.contiguous()`, or None for None."""
    return tensor if tensor is None else tensor.contiguous()


def wide(tensor: Tensor) -> Tensor:
    """Convert to the dtype that references compute in: fp32, or fp64 when given fp64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_bytes(tensor: Tensor) -> Tensor:
    """View an FP8 tensor as uint8, and leave any other as it is. Parts of torch lack FP8, as Triton does on sm_80."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def valid_tokens(counts: Tensor | None, x: Tensor) -> Tensor:
    """(batch, T) booleans: the first counts[row] tokens of each row of `x` are real, the rest padding."""
    if counts is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[1], device=x.device) < counts[:, None]
