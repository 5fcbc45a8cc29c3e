"""Makes Triton's interpreter (TRITON_INTERPRET=1) compute what a GPU would."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from fastdecode.kernels import common


def _widened(handle: Any) -> Any:
    """Convert bf16 to fp32. The interpreter holds bf16 as 16-bit integers, which are the upper half of an fp32."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_tf32(handle: Any) -> Any:
    """Round as the tensor cores do, which ignore the last 13 bits of an fp32 operand."""
    if handle.dtype.scalar != tl.float32:
        return handle
    return interpreter.TensorHandle((handle.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)


def _repair_precisions() -> None:
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self: Any, source: Any, target: Any) -> Any:
        source = _widened(source)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder.cast_impl = rounding_cast

    def truncating_dot(self: Any, a: Any, b: Any, sums: Any, precision: Any, *rest: Any) -> Any:
        operands = [_widened(a), _widened(b)]
        if precision.name == "TF32":
            operands = [_as_tf32(each) for each in operands]
        return dot(self, *operands, sums, precision, *rest)

    builder.create_dot = truncating_dot


def _repair_loop_bounds() -> None:
    """Let a loop run to a loaded bound. Triton 3.6 calls int() on a one-element array, which recent numpy refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


def _speed_up() -> None:
    """Patch the language once a launch, not at every call of a device function, which is most of the time taken."""
    launch = interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def quiet_launch(self: Any, *arguments: Any, **options: Any) -> None:
        patched.clear()
        with np.errstate(all="ignore"):  # a GPU overflows to infinity in silence, and kernels rely on it
            launch(self, *arguments, **options)

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **options)

    interpreter.GridExecutor.__call__ = quiet_launch
    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # computed, but never reported


def _reuse_types() -> None:
    """Work out each type of block once. Otherwise that takes over a third of a launch's time."""
    new_block, new_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    dtypes: dict[str, np.dtype] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *shape)) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def dtype(type: Any) -> np.dtype:
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, dtype


@functools.cache
def repair() -> None:
    """Fix bf16 casts, bf16 and TF32 products, and loops to a loaded bound. Calling it again does nothing."""
    _repair_precisions()
    common.INTERPRETER_HAS_BF16 = True
    _repair_loop_bounds()
    _speed_up()
    _reuse_types()


@contextmanager
def reversed_grid() -> Iterator[None]:
    """Run each launch's programs last to first, so that one that depends on another's writes gives other results."""
    select = interpreter.InterpreterBuilder.set_grid_idx

    def mirrored(self: Any, *index: int) -> None:
        select(self, *(size - 1 - at for size, at in zip(self.grid_dim, index, strict=True)))

    with mock.patch.object(interpreter.InterpreterBuilder, "set_grid_idx", mirrored):
        yield
