"""The Python side of the C++ kernels in csrc/. Private."""

from fastdecode.native.tape import call, empty

__all__ = ["call", "empty"]
