"""Calls the C++ kernels: at once, or recorded on a tape that one C call replays."""

import ctypes
import functools
import math
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastdecode.native import library

# These mirror `Tensor`, `Call` and `Dtype` in csrc/call.h.
_RANK = 5
_SCALARS = 13
_TENSOR = struct.Struct(f"Qq{_RANK}q{_RANK}q")
_HEADER = struct.Struct(f"2q{_SCALARS}d")
_ABSENT = bytes(_TENSOR.size)
_ORDER = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.bool, torch.uint8)
_DTYPES = {dtype: number for number, dtype in enumerate(_ORDER)}
_DTYPES[torch.float8_e4m3fn] = _DTYPES[torch.uint8]  # see `with_cache_type` in csrc/small_floats.h
_BY_RANK = [struct.Struct("Qq" + 2 * f"{rank}q{8 * (_RANK - rank)}x").pack for rank in range(_RANK + 1)]
_LINE = 16  # floats in a cache line

_recording = threading.local()


@functools.cache
def _op_number(name: str) -> int:
    return int(library.load().fastdecode_op(name.encode()))


def _describe(tensor: Tensor) -> bytes:
    shape = tensor.shape
    return _BY_RANK[len(shape)](tensor.data_ptr(), _DTYPES[tensor.dtype], *shape, *tensor.stride())


def encode(name: str, tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> bytearray:
    header = _HEADER.pack(_op_number(name), len(tensors), *scalars, *[0.0] * (_SCALARS - len(scalars)))
    return bytearray().join([header, *[_ABSENT if each is None else _describe(each) for each in tensors]])


@dataclass
class _Calls:
    encoded: bytearray
    count: int = 1
    # The tensors that the tape doesn't own, each with its offsets in `encoded`, and their addresses. Holding a tensor
    # doesn't keep its memory in place: `share_memory_`, in a hook or on another thread, moves it and frees the old.
    movable: dict[Tensor, list[int]] = field(default_factory=dict)
    addresses: list[int] = field(default_factory=list)

    def follow_moves(self) -> None:
        """Update the encoded addresses of the tensors whose memory has moved."""
        addresses = list(map(Tensor.data_ptr, self.movable))
        if addresses == self.addresses:
            return
        for (tensor, offsets), address in zip(self.movable.items(), addresses, strict=True):
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + last + 1) * tensor.itemsize:
                raise ValueError("fastdecode: the memory of a weight or a state was freed in the middle of a call")
            for offset in offsets:
                struct.pack_into("Q", self.encoded, offset, address)
        self.addresses = addresses


def _run(calls: _Calls, seconds: ctypes.Array[ctypes.c_double] | None = None) -> None:
    if calls.movable:
        calls.follow_moves()
    start = ctypes.byref(ctypes.c_char.from_buffer(calls.encoded))
    if library.load().fastdecode_run(start, calls.count, library.threads(), seconds):
        raise MemoryError("the native kernels could not allocate their scratch memory")


class Tape:
    """Native calls with their shapes and scalars frozen, as in a CUDA graph.

    The tape owns the intermediate results. It holds the other tensors, and follows them if their memory moves.
    """

    def __init__(self) -> None:
        self._segments: list[_Calls | Callable[[], object]] = []
        self._names: list[str] = []
        self._buffers: list[np.ndarray] = []
        self._own: dict[int, torch.UntypedStorage] = {}  # the memory of the intermediate results, by address
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)
        self._leases: list[weakref.ref[np.ndarray]] = []  # each frees its buffer when its tensor is gone

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Calls made by this thread in the block are recorded, and not run."""
        _recording.tape = self
        try:
            yield
        finally:
            _recording.tape = None

    def replay(self) -> None:
        for segment in self._segments:
            if isinstance(segment, _Calls):
                _run(segment)
            else:
                segment()

    def profile(self) -> list[tuple[str, float]]:
        """Replay, and return the name and the seconds of each native call."""
        times: list[float] = []
        for segment in self._segments:
            if isinstance(segment, _Calls):
                seconds = (ctypes.c_double * segment.count)()
                _run(segment, seconds)
                times.extend(seconds)
            else:
                segment()
        return list(zip(self._names, times, strict=True))

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def add_call(self, name: str, encoded: bytearray, tensors: Sequence[Tensor | None]) -> None:
        self._names.append(name)
        if not self._segments or not isinstance(calls := self._segments[-1], _Calls):
            self._segments.append(calls := _Calls(bytearray(), 0))
        for index, tensor in enumerate(tensors):
            if tensor is not None and tensor.untyped_storage().data_ptr() not in self._own:
                offsets = calls.movable.setdefault(tensor, [])
                if not offsets:
                    calls.addresses.append(tensor.data_ptr())
                offsets.append(len(calls.encoded) + _HEADER.size + index * _TENSOR.size)
        calls.encoded += encoded
        calls.count += 1

    def add_python(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        result = self.allocate(shape)
        target, *sources = map(self._alias, (result, *inputs))
        self._segments.append(lambda: target.copy_(function(*sources)))
        return result

    def _alias(self, tensor: Tensor) -> Tensor:
        """The same memory, in a tensor that doesn't keep later calls from reusing its buffer."""
        if (storage := self._own.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def allocate(self, shape: Sequence[int]) -> Tensor:
        """Return a buffer that no live tensor uses. Reusing them keeps a step's activations in the CPU's cache."""
        size = math.prod(shape)
        free = self._free[size]
        buffer = free.pop() if free else self._new_buffer(size)
        lease = buffer.reshape(shape)  # lives exactly as long as the tensor and its views
        self._leases.append(weakref.ref(lease, lambda _: free.append(buffer)))
        return torch.from_numpy(lease)

    def _new_buffer(self, size: int) -> np.ndarray:
        self._buffers.append(padded := np.zeros(size + _LINE, dtype=np.float32))
        start = -padded.ctypes.data // 4 % _LINE
        buffer = padded[start : start + size]
        storage = torch.from_numpy(buffer).untyped_storage()
        self._own[storage.data_ptr()] = storage
        return buffer


def _tape() -> Tape | None:
    return getattr(_recording, "tape", None)


def empty(shape: Sequence[int]) -> Tensor:
    """An fp32 buffer for the result of a native call."""
    tape = _tape()
    return tape.allocate(shape) if tape else torch.empty(shape, dtype=torch.float32, device="cpu")


def call(name: str, result: Tensor, arguments: Sequence[Tensor | None], scalars: Sequence[float] = ()) -> Tensor:
    """Run or record the kernel csrc/<name>.cpp, which writes `result`. The arguments must have been checked."""
    encoded = encode(name, [result, *arguments], scalars)
    if tape := _tape():
        tape.add_call(name, encoded, [result, *arguments])
    else:
        _run(_Calls(encoded))
    return result


def in_python(function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Call `function`, whose result has `shape`. On a tape it is called at each replay, between the native calls."""
    tape = None if torch.compiler.is_dynamo_compiling() else _tape()
    return tape.add_python(function, inputs, shape) if tape else function(*inputs)
