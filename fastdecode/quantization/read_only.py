"""Keeps a quantised weight, and every view of it, from being written to.

Codes can't hold new values. Rounding those would lose a small edit, and an edit could not be undone. A view is an
unpacked copy, so a write to it would never reach the weight. Hence any op that writes to either is refused.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


def refuse_write() -> NoReturn:
    raise ValueError(
        "fastdecode: a quantised weight, or a view or clone of it, can't take new values: rounding would lose part of "
        "the change, and it couldn't be undone. Leave adapters unmerged. Or call model.dequantize(), make the change, "
        "and then quantise again."
    )


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an op writes to."""
    for place, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


class ReadOnly(Tensor):
    """A tensor that ops read through `values`, and that none may change."""

    def values(self) -> Tensor:
        """Its unpacked values, as a plain tensor."""
        raise NotImplementedError

    def numpy(self, *, force: bool = False) -> Any:
        array = self.values().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.values().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError("fastdecode: DLPack can't share a quantised weight's values. Export tensor.dequantize().")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, `to` and `reshape` arrive whole, though they may copy
        if func is aten.copy_.default and isinstance(args[0], ReadOnly) and _holds(args[0], args[1]):
            return args[0]  # DDP, for one, copies every weight onto itself
        if any(isinstance(each, ReadOnly) for each in _written(func, args, kwargs)):
            refuse_write()
        plain_args, plain_kwargs = tree_map_only(ReadOnly, lambda each: each.values(), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func.is_view and isinstance(args[0], ReadOnly):
            with torch.inference_mode(args[0].is_inference()):  # a view shares its base's version counter
                return tree_map_only(Tensor, View, result)
        return result


def _holds(tensor: ReadOnly, values: Any) -> bool:
    """Whether copying `values` into `tensor` would change nothing."""
    own = tensor.values()
    return own.equal(torch.empty_like(own).copy_(values))


class View(ReadOnly):
    """Some of a quantised weight's values, unpacked. A copy of it is a plain tensor."""

    unpacked: Tensor

    def __new__(cls, unpacked: Tensor) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls,
            unpacked.shape,
            strides=unpacked.stride(),
            storage_offset=unpacked.storage_offset(),
            dtype=unpacked.dtype,
            device=unpacked.device,
        )
        self.unpacked = unpacked
        return self

    def values(self) -> Tensor:
        return self.unpacked

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.unpacked)

    def __format__(self, spec: str) -> str:
        return format(self.unpacked, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self.unpacked.clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["unpacked"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, shape: Any, stride: Any) -> "View":
        return View(inner["unpacked"])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            refuse_write()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
