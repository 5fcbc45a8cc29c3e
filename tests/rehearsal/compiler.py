"""Compiles, for a GPU that isn't there, the very launches that the kernels' wrappers make.

Inside either context manager nothing runs, so results hold garbage. Tensors may be on the CPU (`torch.empty` costs
no memory until it is written), or on the meta device when calling `fastdecode.kernels` directly.
"""

import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, KernelInterface

from fastdecode.kernels import common, linear_unfused
from fastdecode.kernels.launch import plain
from tests.rehearsal.machine_code import loops
from tests.rehearsal.miscompiles import miscompiles


class Target(NamedTuple):
    capability: int
    processors: int
    shared_limit: int  # the most bytes of shared memory that one program can have


TARGETS = {
    "sm_80": Target(80, 108, 163 << 10),  # A100
    "sm_90": Target(90, 132, 227 << 10),  # H100
    "sm_120": Target(120, 170, 99 << 10),  # RTX 5090
}
STREAMED = ("weights", "keys", "values", "new_keys", "new_values", "state")  # kernel parameters that carry the traffic
LIBRARY = "cublas"  # the name recorded for a matrix product that is left to torch
_WIDE_BYTES = 16
_MOST_IDLE_SPILL = 48  # bytes a thread
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Launch:
    """One launch. Only `kernel`, `target` and `grid` are known where it wasn't compiled."""

    kernel: str
    target: str
    grid: tuple[int, ...] = ()
    registers: int = 0  # a thread
    spills: int = 0  # bytes of stack and local memory a thread
    shared: int = 0  # bytes a program
    wide_loads: int = 0  # instructions that load 16 bytes or more through a STREAMED parameter
    narrow_loads: int = 0  # those that load less
    miscompiles: tuple[str, ...] = ()
    error: str | None = None
    ptx: str = dataclasses.field(default="", repr=False, compare=False)
    cubin: bytes = dataclasses.field(default=b"", repr=False, compare=False)


class Driver:
    """What Triton asks of a driver in order to compile."""

    def __init__(self, target: str) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", TARGETS[self._target].capability, 32)

    def get_current_device(self) -> str:
        return self._target  # only a key of the cache of compiled kernels

    def set_current_device(self, device: str) -> None:
        self._target = device

    def get_current_stream(self, device: str) -> int:
        return 0


def _parameter_names(signature: dict[str, Any]) -> list[str]:
    """The name of the Python argument behind each PTX parameter. Tuples are flattened, and constants left out."""

    def leaves(kind: Any) -> int:
        return sum(map(leaves, kind)) if isinstance(kind, tuple) else int(kind != "constexpr")

    return [name for name, kind in signature.items() for _ in range(leaves(kind))]


def _streaming_registers(ptx: str, parameters: list[str]) -> set[str]:
    """The registers whose values derive from a STREAMED parameter. On Triton 3.9 a parameter's address has 32 bits."""
    loaded = re.findall(r"(%rd?\d+), \[?\w+_param_(\d+)", ptx)  # its value, or its address to select among
    found = {register for register, index in loaded if parameters[int(index)] in STREAMED}
    arithmetic = re.findall(r"\b(?:add|sub|mad|mov|selp|cvta|or|ld\.param)\.\S+\s+(%rd?\d+),([^;]*);", ptx)
    flows = [(result, set(re.findall(r"%rd?\d+", operands))) for result, operands in arithmetic]
    while reached := {result for result, operands in flows if result not in found and operands & found}:
        found |= reached
    return found


def _streamed_load_sizes(ptx: str, parameters: list[str]) -> list[int]:
    registers = _streaming_registers(ptx, parameters)
    sizes = []
    for suffixes, address in re.findall(r"ld\.global(\S*)\s[^;\[]*\[\s*(%rd\d+)", ptx):
        if address in registers:
            lanes = re.search(r"\.v(\d)", suffixes)
            bits = re.findall(r"\.[bsuf](\d+)", suffixes)[-1]
            sizes.append(int(bits) // 8 * (int(lanes[1]) if lanes else 1))
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S*\s+\[[^\]]*\],\s*\[\s*(%rd\d+)[^\]]*\],\s*(\w+)", ptx)
    return sizes + [int(size, 0) for address, size in copies if address in registers]


@functools.cache
def _inspect(compiled: Any, target: str) -> Launch:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    ptx = compiled.asm["ptx"]
    sizes = _streamed_load_sizes(ptx, _parameter_names(compiled.src.signature))
    return Launch(
        kernel=compiled.name,
        target=target,
        registers=usage["REG"],
        spills=usage["STACK"] + usage["LOCAL"],
        shared=compiled.metadata.shared,
        wide_loads=sum(size >= _WIDE_BYTES for size in sizes),
        narrow_loads=sum(size < _WIDE_BYTES for size in sizes),
        miscompiles=miscompiles(compiled),
        ptx=ptx,
        cubin=compiled.asm["cubin"],
    )


@contextmanager
def _intercepting(target: str, describe: Callable[..., Launch]) -> Iterator[list[Launch]]:
    launches: list[Launch] = []

    def launcher(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            launches.append(dataclasses.replace(describe(kernel, arguments, options), grid=grid))

        return launch

    def multiply(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype, out: Any = None) -> torch.Tensor:
        launches.append(Launch(LIBRARY, target))
        return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype) if out is None else out

    with (
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch.object(linear_unfused, "multiply", multiply),
        mock.patch.object(common, "processors", lambda device: TARGETS[target].processors),
        mock.patch.object(common, "is_hopper", lambda device: target == "sm_90"),
    ):
        yield launches


@contextmanager
def counting(target: str = "sm_90") -> Iterator[list[Launch]]:
    """Yield a list that gains a record for each launch, which is neither compiled nor run."""
    with _intercepting(target, lambda kernel, *_: Launch(kernel.__name__, target)) as launches, plain():
        yield launches


@contextmanager
def compiling(target: str) -> Iterator[list[Launch]]:
    """Yield a list that gains a record for each launch, which is compiled for `target` and not run."""
    if not isinstance(common.silu, JITFunction):
        raise RuntimeError("the kernels were imported under TRITON_INTERPRET=1, and can't be compiled in this process")

    def describe(kernel: JITFunction, arguments: tuple[Any, ...], options: dict[str, Any]) -> Launch:
        try:
            compiled = kernel.run(*arguments, grid=None, warmup=True, **options)
        except Exception as error:  # each stage of the compiler has its own types
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            return Launch(kernel.__name__, target, error=f"{type(cause).__name__}: {cause}")
        return _inspect(compiled, target)

    with (
        mock.patch.object(triton.runtime.driver, "_active", Driver(target)),
        _intercepting(target, describe) as launches,
    ):
        yield launches


def _spills_slow_it(launch: Launch) -> bool:
    """Whether spilled registers cost time. A few that are spilled outside every inner loop do not."""
    if not 0 < launch.spills <= _MOST_IDLE_SPILL:
        return launch.spills > 0
    return any(re.search(r"\b(LDL|STL)\b", loop.text) for loop in loops(launch))


def faults(launches: Iterable[Launch]) -> list[str]:
    """What would keep these launches from running, or make them wrong or slow. Each fault is listed once."""
    found = []
    for launch in launches:
        limit = TARGETS[launch.target].shared_limit
        too_many = any(size > most for size, most in zip(launch.grid, _GRID_LIMITS, strict=False))
        checks = (
            (launch.error is not None, f"doesn't compile: {launch.error}"),
            (_spills_slow_it(launch), f"spills {launch.spills} bytes a thread"),
            (launch.shared > limit, f"needs {launch.shared} bytes of shared memory, and the limit is {limit}"),
            (launch.narrow_loads > 0, f"streams with {launch.narrow_loads} loads under {_WIDE_BYTES} bytes"),
            *((True, message) for message in launch.miscompiles),
            (too_many, f"has the grid {launch.grid}, and the limit is {_GRID_LIMITS}"),
        )
        found += [f"{launch.kernel} on {launch.target} {message}" for failed, message in checks if failed]
    return list(dict.fromkeys(found))
