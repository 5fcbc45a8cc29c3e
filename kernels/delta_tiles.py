"""What `delta_chunks` and `delta_scan` share: the places in a chunk, and matrices that are held in parts.

A matrix *in parts* is a tuple of tiles that sum to it: one in fp32, or two in bf16 for the tensor cores.
"""

import triton
import triton.language as tl


@triton.jit
def in_parts(x: tl.tensor, OPERAND: tl.constexpr) -> tl.tuple:
    """Split x into tiles of OPERAND that sum to it. In bf16, x rounded and its remainder together keep 16 bits."""
    parts = (x.to(OPERAND),)
    if tl.float32 != OPERAND:
        parts += ((x - parts[0].to(tl.float32)).to(OPERAND),)
    return parts


@triton.jit
def product(left: tl.tuple, right: tl.tuple, total: tl.tensor = None) -> tl.tensor:
    """total + left·right, for matrices in parts. The product of two remainders is too small to matter."""
    total = tl.dot(left[0], right[0], total, input_precision="ieee")
    if len(left) > 1:
        total = tl.dot(left[1], right[0], total)
    if len(right) > 1:
        total = tl.dot(left[0], right[1], total)
    return total


@triton.jit
def store_parts(pointers: tl.tensor, parts: tl.tuple, STRIDE: tl.constexpr) -> None:
    for part in tl.static_range(len(parts)):
        tl.store(pointers + part * STRIDE, parts[part])


@triton.jit
def load_parts(pointers: tl.tensor, PARTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        parts += (tl.load(pointers + part * STRIDE),)
    return parts


@triton.jit
def transposed(parts: tl.tuple) -> tl.tuple:
    turned: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        turned += (tl.trans(parts[part]),)
    return turned


@triton.jit
def locate_updates(start: tl.tensor, count: tl.tensor, UPDATES: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """For each place in the chunk that begins at token `start`: its token, its update, and whether it is real."""
    offsets = tl.arange(0, CHUNK)
    token = start + offsets // UPDATES
    real = token < count
    if CHUNK % UPDATES != 0:
        real &= offsets < CHUNK // UPDATES * UPDATES
    return token, (offsets % UPDATES).to(tl.int64), real
