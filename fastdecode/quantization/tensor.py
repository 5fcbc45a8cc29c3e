"""A quantised weight that acts as a float tensor, so that the model's own modules, and PEFT's, need no change."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.quantization import affine
from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.read_only import ReadOnly, View, refuse_write
from fastdecode.quantization.weight import Rows, Weight

aten = torch.ops.aten

TRANSPOSED = ".T"  # after a format's name: the tensor has the shape (..., inputs, outputs), as gpt-oss's experts are


def stored_shape(shape: Sequence[int], packing: str) -> tuple[int, ...]:
    """(..., outputs, inputs) for a packed tensor of this `shape`."""
    return (*shape[:-2], shape[-1], shape[-2]) if packing.endswith(TRANSPOSED) else tuple(shape)


def rebuild(
    codes: Tensor,
    scales: Tensor,
    packing: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    parameter: bool,
    extra: Tensor | None = None,
) -> Any:
    """Unpickle a `PackedTensor`. Pickles name this function, so keep its name, its module and its arguments."""
    tensor = PackedTensor(codes=codes, scales=scales, packing=packing, shape=shape, dtype=dtype, extra=extra)
    return torch.nn.Parameter(tensor, requires_grad=False) if parameter else tensor


class _Linear(torch.autograd.Function):
    """A linear layer on a packed weight. Its backward unpacks the weight again, so that autograd keeps no copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: "PackedTensor") -> Tensor:
        context.weight, context.dtype = weight, x.dtype
        return F.linear(x, weight.values().to(x.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient @ context.weight.values().to(gradient.dtype)).to(context.dtype), None


class _ElementSize(float):
    """A fractional number of bytes. Its product with a number of elements is rounded, since callers expect an int."""

    def __mul__(self, count: Any) -> Any:
        return round(float(self) * count) if isinstance(count, int) else float(self) * count

    __rmul__ = __mul__


class PackedTensor(ReadOnly):
    """A matrix, or a stack of matrices, in a format of affine.py, grouped.py or fp4.py.

    Reading it unpacks it. The only write that it takes is a whole packed tensor, whose codes it then holds exactly.
    """

    codes: Tensor  # of all its rows, if it is a stack of matrices
    scales: Tensor
    extra: Tensor | None  # the format's third tensor, if it has one
    packing: str  # the format's name, and then any TRANSPOSED

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        packing: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        extra: Tensor | None = None,
    ) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        self.codes, self.scales, self.extra, self.packing = codes, scales, extra, packing
        return self

    @staticmethod
    def holding(weight: Weight, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> "PackedTensor":
        """A tensor of this shape and dtype that shares the memory of `weight`."""
        return _assemble(weight.tensors, weight.format.name + TRANSPOSED * transposed, shape, dtype)

    @property
    def transposed(self) -> bool:
        return self.packing.endswith(TRANSPOSED)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self.codes, self.scales) if self.extra is None else (self.codes, self.scales, self.extra)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts)

    def element_size(self) -> Any:
        """The bytes that it holds for each value, scales included. transformers works out a model's size from this."""
        return _ElementSize(self.nbytes / max(1, self.numel()))

    def storage(self) -> NoReturn:
        """Raise an error that says how to save the weight. safetensors calls this before it writes a tensor."""
        raise ValueError(
            "fastdecode: a quantised weight can't be written as one plain tensor. Save the model with save_pretrained, "
            "and an adapter without save_embedding_layers=True."
        )

    @staticmethod
    def of(weight: Tensor, packing: str, moments: Tensor | None = None) -> "PackedTensor":
        values = weight.detach().mT if packing.endswith(TRANSPOSED) else weight.detach()
        packed = affine.BY_NAME[packing.removesuffix(TRANSPOSED)].quantize(values.flatten(0, -2), moments)
        return _assemble(packed.tensors, packing, weight.shape, weight.dtype)

    def as_weight(self) -> Weight:
        """A `Weight` that shares this memory. A stack becomes one tall matrix."""
        *outputs, inputs = stored_shape(self.shape, self.packing)
        return Weight(FORMATS[self.packing.removesuffix(TRANSPOSED)], (math.prod(outputs), inputs), self.parts)

    def rows(self, rows: Rows) -> Tensor:
        return self.as_weight().dequantize(rows).to(self.dtype)

    def values(self) -> Tensor:
        values = self.rows(slice(None)).reshape(stored_shape(self.shape, self.packing))
        return (values.mT if self.transposed else values).contiguous()

    def _copy(self, source: "PackedTensor") -> "PackedTensor":
        """Copy the codes of `source`. A parameter takes on its format, so that any quantised state dict loads whole."""
        self._check_replacement(source)
        if self._is_laid_out_like(source):
            for part, given in zip(self.parts, source.parts, strict=True):
                part.copy_(given)
        elif isinstance(self, torch.nn.Parameter):
            self._share(source._with(part.to(self.device, copy=True) for part in source.parts))
        else:
            refuse_write()  # an alias can't change its parameter's format
        return self

    def _is_laid_out_like(self, other: "PackedTensor") -> bool:
        """Whether the two have one format and one order of columns, so that captured steps stay valid after a copy."""
        if other.packing != self.packing:
            return False
        own, theirs = self.as_weight().order, other.as_weight().order
        if own is None or theirs is None:
            return own is theirs
        return own.equal(theirs.to(own.device))

    def _check_replacement(self, source: Tensor) -> None:
        if source.shape != self.shape:
            raise ValueError(
                f"fastdecode: a quantised weight keeps its shape {tuple(self.shape)}, got {tuple(source.shape)}. "
                "Resize the model before quantising it."
            )
        if not isinstance(source, PackedTensor) or source.transposed != self.transposed:
            refuse_write()

    def _share(self, source: "PackedTensor") -> None:
        """Refer to the memory of `source`. The old memory is not changed, since an alias may still use it."""
        self.codes = source.codes
        self.scales = source.scales
        self.extra = source.extra
        self.packing = source.packing

    def _with(self, parts: Iterable[Tensor], dtype: torch.dtype | None = None) -> "PackedTensor":
        return _assemble(parts, self.packing, self.shape, dtype or self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedTensor({self.packing}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        parameter = isinstance(self, torch.nn.Parameter)
        return rebuild, (
            self.codes,
            self.scales,
            self.packing,
            tuple(self.shape),
            self.dtype,
            parameter,
            *self.parts[2:],
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self._with(map(Tensor.clone, self.parts))
        return torch.nn.Parameter(twin, requires_grad=False) if isinstance(self, torch.nn.Parameter) else twin

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["codes", "scales", "extra"][: len(self.parts)], (self.packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, stride: Any) -> "PackedTensor":
        packing, dtype = context
        return PackedTensor(**inner, packing=packing, shape=shape, dtype=dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.linear, F.embedding) and isinstance(args[1], cls):
            _check_frozen(args[1])
        if func is F.linear and isinstance(args[1], cls) and not isinstance(args[0], cls):
            y, bias = _Linear.apply(*args[:2]), args[2] if len(args) > 2 else kwargs.get("bias")
            return y if bias is None else y + bias.to(y.dtype)
        if func is F.embedding and kwargs.get("max_norm") is None:
            return args[1].rows(args[0])
        if func is Tensor.__getitem__ and args[0].dim() == 3 and torch.as_tensor(_index(args[1])).dim() == 0:
            _check_frozen(args[0])
            expert, rows = range(len(args[0]))[args[1]], stored_shape(args[0].shape, args[0].packing)[1]
            matrix = args[0].rows(slice(expert * rows, (expert + 1) * rows))
            return View((matrix.T if args[0].transposed else matrix).contiguous())
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            args[0]._check_replacement(args[1])
            with torch._C.DisableTorchFunctionSubclass():
                func(*args)
            return args[0]._share(args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(first.is_inference()):  # an alias shares its base's version counter
                return first._with(first.parts)
        dtype = kwargs.get("dtype")
        if func in (aten.clone.default, aten._to_copy.default) and (dtype is None or dtype.is_floating_point):
            device = kwargs.get("device") or first.device
            return first._with((part.to(device, copy=True) for part in first.parts), dtype)
        if func is aten.copy_.default and isinstance(first, cls) and isinstance(args[1], cls):
            return first._copy(args[1])
        if func.namespace == "c10d" and func._opname.endswith("_"):  # these don't declare that they write
            refuse_write()
        return super().__torch_dispatch__(func, types, args, kwargs)


def _check_frozen(weight: Tensor) -> None:
    if torch.is_grad_enabled() and weight.requires_grad:
        raise RuntimeError(
            "fastdecode: a quantised weight can't be trained. Freeze it, and train an adapter on it; "
            "PEFT's modules_to_save must not name a quantised layer."
        )


def _assemble(parts: Iterable[Tensor], packing: str, shape: tuple[int, ...], dtype: torch.dtype) -> PackedTensor:
    named = dict(zip(("codes", "scales", "extra"), parts, strict=False))
    return PackedTensor(**named, packing=packing, shape=shape, dtype=dtype)


torch.serialization.add_safe_globals([rebuild])


def _index(index: Any) -> Any:
    """`index` if it may pick one matrix of a stack, and otherwise an empty list, which picks none."""
    return index if type(index) is int or (isinstance(index, Tensor) and index.dtype == torch.int64) else []
