"""Makes a launch in Triton's interpreter fail when it touches memory that isn't its own.

A launch runs on copies of its tensors, with NaN before and after each and in the gaps between a slice's rows. A NaN
shows only if it reaches a result, so the address of every load and store is checked as well.
The tensors in a table of pointers stay where it says they are, so only their addresses are checked.
"""

import bisect
import ctypes
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime import interpreter

from fastdecode.kernels import addresses as tables
from fastdecode.quantization.weight import Weight

ZONE_BYTES = 4096
LARGEST_COPY = 16 << 20  # bytes; a larger tensor stays where it is, and only its addresses are checked
_NAN_BYTE = 0xFF  # repeated, it is NaN in every float dtype, and -1 in the signed integers


class StrayAccess(Exception):
    """A kernel read or wrote outside the tensors that it was given."""


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _bits(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, which can be written without autograd noticing."""
    size = tensor.element_size()
    memory = (ctypes.c_uint8 * _span(tensor)).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, f"u{size}", memoryview(memory), strides=[size * step for step in tensor.stride()])


@dataclass
class _Region:
    """Arguments that overlap in memory, and so must move together. `start` and `stop` are addresses."""

    names: list[str]
    tensors: list[Tensor]
    start: int
    stop: int
    buffer: Tensor | None = None
    copies: list[Tensor] = field(default_factory=list)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(self.names))

    def move_between_zones(self) -> None:
        first = ZONE_BYTES + self.start % 16  # keeps the alignment
        self.buffer = torch.full((first + self.stop - self.start + ZONE_BYTES,), _NAN_BYTE, dtype=torch.uint8)
        for tensor in self.tensors:
            memory = self.buffer[first + tensor.data_ptr() - self.start :][: _span(tensor)]
            self.copies.append(memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()))
            _bits(self.copies[-1])[...] = _bits(tensor)
        shift = self.buffer.data_ptr() + first - self.start
        self.start += shift
        self.stop += shift

    def move_back(self, kernel: str) -> None:
        assert self.buffer is not None
        for tensor, copy in zip(self.tensors, self.copies, strict=True):
            if not np.array_equal(_bits(tensor), _bits(copy)):
                _bits(tensor)[...] = _bits(copy)
        for copy in self.copies:
            bits = _bits(copy)
            bits.fill(np.iinfo(bits.dtype).max)
        if self.buffer.numpy().min() != _NAN_BYTE:
            raise StrayAccess(f"{kernel} stores between the elements of {self}")


def _regions(arguments: dict[str, Any]) -> list[_Region]:
    leaves = [(name, leaf) for name, value in arguments.items() for leaf in tree_leaves(value)]
    named = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()]
    regions: list[_Region] = []
    for name, tensor in sorted(named, key=lambda pair: pair[1].data_ptr()):
        start = tensor.data_ptr()
        if not regions or start >= regions[-1].stop:
            regions.append(_Region([], [], start, start))
        regions[-1].names.append(name)
        regions[-1].tensors.append(tensor)
        regions[-1].stop = max(regions[-1].stop, start + _span(tensor))
    return regions


class _Bounds:
    """The memory that one launch may touch."""

    def __init__(self, kernel: str, regions: list[_Region]) -> None:
        self._kernel = kernel
        self._regions = sorted(regions, key=lambda region: region.start)
        self._starts = [region.start for region in self._regions]

    def check(self, verb: str, pointers: Any, mask: Any) -> None:
        if mask.data.dtype != np.bool_:
            raise TypeError(f"{self._kernel} {verb} under a mask that Triton 3.9 refuses: see kernels.common.as_mask")
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        addresses = pointers.data[mask.data]
        while addresses.size:
            lowest = int(addresses.min())
            region = self._regions[bisect.bisect(self._starts, lowest) - 1]
            if not region.start <= lowest <= region.stop - size:
                raise StrayAccess(f"{self._kernel} {verb} {self._describe(lowest)}")
            addresses = addresses[addresses > region.stop - size]

    def _describe(self, address: int) -> str:
        nearest = min(self._regions, key=lambda region: max(region.start - address, address - region.stop))
        return f"at byte {address - nearest.start} of {nearest}, which has {nearest.stop - nearest.start} bytes"


_running: list[_Bounds] = []
_targets = WeakIdKeyDictionary()  # for each table of pointers, the tensors that it was last asked for, held weakly


def _note_tables() -> None:
    table_of = tables.table_of

    def noted(stack: Weight) -> tables.Table:
        table = table_of(stack)
        if table.addresses is not None:
            _targets[table.addresses] = [*map(weakref.ref, stack.tensors)]
        return table

    tables.table_of = noted


def _reached_through(regions: list[_Region]) -> list[_Region]:
    """The memory that the tables of pointers among these arguments lead to."""
    targets = [each() for region in regions for tensor in region.tensors for each in _targets.get(tensor, ())]
    return _regions({"a tensor in a table of pointers": targets})


def _guard_launches() -> None:
    launch = interpreter.GridExecutor.__call__

    def guarded(self: Any, *arguments: Any, **options: Any) -> None:
        regions = _regions({**dict(zip(self.arg_names, arguments, strict=False)), **options})
        if not all(tensor.is_cpu for region in regions for tensor in region.tensors):
            return launch(self, *arguments, **options)
        moved = [region for region in regions if region.stop - region.start <= LARGEST_COPY]
        copies: dict[int, Tensor] = {}
        for region in moved:
            region.move_between_zones()
            copies.update(zip(map(id, region.tensors), region.copies, strict=True))
        arguments, options = tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), (arguments, options))
        _running.append(_Bounds(self.fn.__name__, regions + _reached_through(regions)))
        try:
            launch(self, *arguments, **options)
        finally:
            _running.pop()
        for region in moved:
            region.move_back(self.fn.__name__)

    interpreter.GridExecutor.__call__ = guarded


def _checked(access: Callable[..., Any], verb: str, pointers_at: int, mask_at: int) -> Callable[..., Any]:
    def checked(self: Any, *arguments: Any) -> Any:
        if _running:
            _running[-1].check(verb, arguments[pointers_at], arguments[mask_at])
        return access(self, *arguments)

    return checked


@functools.cache
def install() -> None:
    """Guard every later launch of this process. Calling it again does nothing."""
    _guard_launches()
    _note_tables()
    builder = interpreter.InterpreterBuilder  # its loads and stores without a mask go through those with one
    builder.create_masked_load = _checked(builder.create_masked_load, "loads", 0, 1)
    builder.create_masked_store = _checked(builder.create_masked_store, "stores", 0, 2)
    builder.create_atomic_rmw = _checked(builder.create_atomic_rmw, "updates", 1, 3)
