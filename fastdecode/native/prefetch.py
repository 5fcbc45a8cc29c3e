"""Asks the CPU for many scattered cache lines at once, so that Python code doesn't wait for them one by one."""

import ctypes
import functools
from collections.abc import Callable, Iterable

import numpy as np

from fastdecode.native import library

_LINE = 64  # bytes


def prefetcher(addresses: Iterable[int]) -> Callable[[], object]:
    """A function that prefetches `addresses`. They are only hints, so one that is stale or unmapped does no harm."""
    try:
        loaded = library.load()
    except RuntimeError:
        return lambda: None
    lines = np.unique(np.fromiter(addresses, np.uint64) // _LINE) * _LINE
    keeping_the_gil = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
    return functools.partial(keeping_the_gil(("fastdecode_prefetch", loaded)), lines.tobytes(), len(lines))
