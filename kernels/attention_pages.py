"""Where a row's keys lie in the cache, which is (pool_size, KV_HEADS, page size, HEAD_DIM).

PAGE_SIZE is None if each row has one page. That page is then looked up once for a whole program, and its size,
`capacity`, is known only at run time. `table` points at one row's entries. Offsets count keys, not elements, and have
64 bits.
"""

import triton
import triton.language as tl

from fastdecode.kernels.common import pick


@triton.jit
def exists(page: tl.tensor, pool_size: tl.tensor) -> tl.tensor:
    return (page >= 0) & (page < pool_size)


@triton.jit
def first_page(table: tl.tensor, row: tl.tensor) -> tl.tensor:
    page = row
    if table is not None:
        page = tl.load(table).to(tl.int64)
    return page


@triton.jit
def head_offset(
    page: tl.tensor, kv_head: tl.tensor, capacity: tl.tensor, KV_HEADS: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """The part of a key's offset that is the same for all keys of one head of a row, whose first page is `page`."""
    return (page * KV_HEADS + kv_head) * capacity if PAGE_SIZE is None else kv_head * PAGE_SIZE


@triton.jit
def locate_writes(
    table: tl.tensor,
    pool_size: tl.tensor,
    place: tl.tensor,
    wanted: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tuple:
    """The offset of each `place`, to add to `head_offset`, and whether it is `wanted` and has a page."""
    offset = place.to(tl.int64)
    if PAGE_SIZE is not None:
        page = tl.load(table + place // PAGE_SIZE, wanted, -1)
        wanted = exists(page, pool_size)
        offset = page.to(tl.int64) * (KV_HEADS * PAGE_SIZE) + offset % PAGE_SIZE
    return offset, wanted


@triton.jit
def wrapped(place: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """place % capacity, for a place from -capacity up to the capacity."""
    return tl.where(place < 0, place + capacity, place)


@triton.jit
def look_up_tile(
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    capacity: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Load the page table's entries for the tile that begins at the unwrapped place `start`, up to `end`."""
    entries: tl.tuple = ()
    for lane in tl.static_range(0, BLOCK_KEYS, PAGE_SIZE):
        entries += (tl.load(table + wrapped(start + lane, capacity) // PAGE_SIZE, start + lane < end, 0),)
    return entries


@triton.jit
def locate_tile(
    entries: tl.tuple,
    pool_size: tl.tensor,
    start: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """The offset of each key in a tile, to add to `head_offset`. A tile lies in one page, or covers whole pages."""
    starts: tl.tuple = ()
    for part in tl.static_range(len(entries)):
        page = tl.minimum(tl.maximum(entries[part], 0), pool_size - 1)
        starts += (page.to(tl.int64) * (KV_HEADS * PAGE_SIZE) - part * PAGE_SIZE,)
    lanes = tl.arange(0, BLOCK_KEYS)
    if PAGE_SIZE > BLOCK_KEYS:
        lanes += start & (PAGE_SIZE - 1)
    return pick(starts, lanes // PAGE_SIZE) + lanes
