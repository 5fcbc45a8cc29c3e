"""What the kernels share: sizes of tiles and grids on the host, and small device functions.

Grids put whatever grows with the input on their first axis, the only one that may exceed 65,535. Indices that are
multiplied by a stride are 64-bit.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, num_threads

LOG2_E = tl.constexpr(1.4426950408889634)  # exponents are kept in base 2, which the hardware exponentiates
SMALLEST_DOT = 16  # the least extent of a tensor-core product, on each axis
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
INTERPRETER_HAS_BF16 = False  # Triton's interpreter gets bf16 arithmetic wrong, until the rehearsal patches it
_INTERPRETER_PROCESSORS = 4  # enough to split work, and few enough to interpret quickly


@functools.cache
def processors(device: torch.device) -> int:
    """How many multiprocessors a launch should keep busy."""
    if device.type != "cuda":
        return _INTERPRETER_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Whether the device is an sm_90, where larger tiles fit.

    A program gets 227 KB of shared memory there, from which the tensor cores read both operands. That leaves the
    registers to the sums.
    """
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def register_budget(registers: int) -> dict[str, int]:
    """Launch options that grant each thread this many registers.

    Left alone, NVIDIA's assembler saves registers by issuing loads one at a time, just before their use.
    """
    return {} if torch.version.hip else {"maxnreg": registers}


def row_stride(x: Tensor) -> int:
    """The stride between tokens in a (batch, T, width) tensor with evenly spaced tokens, or 0 if it has one."""
    return x.stride(1) if x.shape[1] > 1 else x.stride(0) if x.shape[0] > 1 else 0


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The power of two that holds `size`, kept within the bounds."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def strides(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """The first `axes` strides, with 0 on an axis of size 1 so that it broadcasts."""
    if tensor is None:
        return (0,) * axes
    return tuple(0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in range(axes))


@triton.jit
def wait_for_inputs(DEPENDENT: tl.constexpr, BRIEF: tl.constexpr = False) -> None:
    """Wait until all earlier kernels have finished, and then let the next one start. See `launch.launch`.

    A kernel whose last parameter is `DEPENDENT: tl.constexpr = False` calls this once, outside any branch or loop, and
    before any load, store or return. Only `prefetch` may come earlier, and under `launch.constant_weights` a load of
    weights. `launch` sets DEPENDENT, and wrappers never do.

    A BRIEF kernel lets the next one start before the wait, since its own work would hide little of a prefetch. That is
    as safe: the next one still waits for this one to finish, which it does only after all earlier ones have.
    """
    if DEPENDENT and BRIEF:
        gdc_launch_dependents()
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, nbytes: tl.tensor) -> None:
    """Start to bring `nbytes` after each pointer into the L2 cache. Call it only if DEPENDENT, with a pointer a thread.

    The instruction wants multiples of 16 bytes, so both are rounded down. A prefetch of each 128-byte line would hold
    up the program's own loads.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b64 a; .reg .b32 n; and.b64 a, $1, -16; and.b32 n, $2, -16; setp.gt.s32 p, n, 0;"
        " @p cp.async.bulk.prefetch.L2.global [a], n; mov.b32 $0, 0; }",
        "=r,l,r",
        [pointers, nbytes],
        tl.int32,
        False,
        1,
    )


@triton.jit
def prefetch_span(pointer: tl.tensor, count: tl.tensor) -> None:
    """`prefetch` for `count` elements from one pointer, in pieces of 8 KB, of which each thread takes up to one."""
    ITEM: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
    first = tl.arange(0, num_threads()) * (8192 // ITEM)
    prefetch(pointer + first, tl.minimum((count - first) * ITEM, 8192))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """Make a comparison of scalars usable in a tile's mask. On a GPU this compiles to nothing.

    Triton's interpreter broadcasts a bare comparison in its operands' dtype, and from 3.9 on refuses that as a mask.
    """
    return tl.full((), True, tl.int1) & condition


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as fp32, with zeros where `mask` is false."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def real_tokens(counts: tl.tensor, row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """How many of a row's `tokens` are not padding."""
    count = tl.full((), 0, tl.int32) + tokens
    if counts is not None:
        count = tl.minimum(tl.maximum(tl.load(counts + row), 0), count)
    return count


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e^x). It corrects for the rounding of 1 + e^x, which would cost a small result its digits."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    return tl.where(x < 0, 0.0, x) + tl.where(rounded == 0, small, tl.log(1.0 + small) * (small / rounded))


@triton.jit
def pick(choices: tl.tuple, index: tl.tensor) -> tl.tensor:
    """choices[index], for an index that is known only at run time."""
    chosen = choices[0]
    for other in tl.static_range(1, len(choices)):
        chosen = tl.where(index == other, choices[other], chosen)
    return chosen
