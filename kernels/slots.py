"""What the recurrent kernels share: finding a row's state, and the result of a row that has none."""

import triton
import triton.language as tl


@triton.jit
def find_slot(slots: tl.tensor, row: tl.tensor, slot_count: tl.tensor) -> tl.tuple:
    """The index of a row's state, and whether it is out of range, so that the row is skipped."""
    slot = row
    skipped = tl.full((), False, tl.int1)
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
        skipped = (slot < 0) | (slot >= slot_count)
    return slot, skipped


@triton.jit
def store_zeros(pointers: tl.tensor, mask: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr) -> None:
    """Zero a tile of the result for each of `tokens` tokens, which lie STRIDE elements apart."""
    for index in range(tokens):
        tl.store(pointers + (tl.full((), 0, tl.int64) + index) * STRIDE, tl.zeros(pointers.shape, tl.float32), mask)
