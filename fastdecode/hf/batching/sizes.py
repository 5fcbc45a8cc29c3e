"""Sizes the store for continuous batching, from a `ContinuousBatchingConfig`, the workload and the free memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastdecode.cache.layout import Layout
from fastdecode.cache.paged import Sizes
from fastdecode.cache.store import free_bytes
from fastdecode.ops.attention import SMALLEST_PAGE

_SLOTS = {"cpu": 32, "cuda": 256}  # more rows than these make a step slower in proportion
_SHARE = {"cpu": 0.6, "cuda": 0.9}  # of the free memory, as in transformers
_SHARE_FOR_PASSES = 0.125  # of that: activations, graphs and snapshots
_LEAST_CAPACITY = 1 << 15  # for a model whose config names a shorter context, or none


def _size(config: Any, *names: str) -> int | None:
    """The first of these fields that the installed version has."""
    name = next(name for name in names if hasattr(config, name))
    value = getattr(config, name)
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise ValueError(f"fastdecode: ContinuousBatchingConfig's {name} must be a positive integer, got {value!r}")
    return value


def chunk_tokens(config: Any) -> int | None:
    return _size(config, "max_batch_tokens")


def allowance(layout: Layout, config: Any) -> int:
    """The bytes that continuous batching may take on each of the layout's devices."""
    share = _SHARE.get(layout.device.type, 0.6) if config.max_memory_percent is None else config.max_memory_percent
    if not 0 < share <= 1:
        raise ValueError(f"fastdecode: max_memory_percent must be a share above 0 and up to 1, got {share!r}")
    return int(share * min(free_bytes(part.device) or 1 << 32 for part in layout.by_device()))


def choose(layout: Layout, config: Any, context: int, longest: int | None, requests: int | None) -> Sizes:
    """`context` is the model's. `longest`, in tokens, and `requests` describe the workload, where that is known."""
    return smallest([_choose(part, config, context, longest, requests) for part in layout.by_device()])


def smallest(choices: Sequence[Sizes]) -> Sizes:
    """Sizes that fit wherever one of these does. A device without a paged layer has no pages."""
    slots, capacity = min(each.slots for each in choices), min(each.capacity for each in choices)
    return Sizes(slots, min((each.pages for each in choices if each.pages), default=0), choices[0].page_size, capacity)


def _choose(layout: Layout, config: Any, context: int, longest: int | None, requests: int | None) -> Sizes:
    asked_size, blocks = _size(config, "page_size", "block_size") or 256, _size(config, "num_blocks")
    page_size = max(SMALLEST_PAGE, 1 << asked_size.bit_length() - 1)
    slots = _size(config, "max_requests_per_batch") or _SLOTS.get(layout.device.type, _SLOTS["cpu"])
    slots = min(slots, requests or slots, chunk_tokens(config) or slots)
    sizes = Sizes(slots, pages=0, page_size=page_size, capacity=longest or max(context, _LEAST_CAPACITY))

    budget = int(allowance(layout, config) * (1 - _SHARE_FOR_PASSES))
    page_bytes = replace(sizes, slots=0, pages=1).nbytes(layout)
    slot_bytes = replace(sizes, slots=1).nbytes(layout) + 3 * 9 * layout.vocabulary  # logits and marks, in each bucket
    slots = max(1, min(slots, budget // (2 if page_bytes else 1) // max(1, slot_bytes)))
    if not page_bytes:
        return replace(sizes, slots=slots)
    enough = slots * -(-sizes.capacity // page_size)
    pages = -(-blocks * asked_size // page_size) if blocks else max(1, (budget - slots * slot_bytes) // page_bytes)
    pages = min(pages, enough)
    return Sizes(min(slots, pages), pages, page_size, min(sizes.capacity, pages * page_size))
