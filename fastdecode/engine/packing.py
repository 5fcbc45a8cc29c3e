"""Lays out a pass whose rows have different numbers of tokens.

The tokens lie packed, one row after another, so that no op sees padding and a mixer runs once for all prompts. Rows
with a single token come last. They are a segment of their own, because the kernels for decoding are faster for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fastdecode.blocks.base import TOKENWISE, Pass, Segment
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.store import Store
from fastdecode.engine.batch import on_host, placed
from fastdecode.engine.row import Row


def count_prompts(counts: Sequence[int]) -> int:
    """How many rows come before the last ones, which have a single token."""
    return max((row + 1 for row, count in enumerate(counts) if count > 1), default=0)


def as_packed(context: Pass, counts: Sequence[int]) -> Pass:
    """The same pass without its padding. `counts` is the host's copy of `context.counts`."""
    assert context.lengths is not None
    device = context.lengths.device
    sizes = on_host(counts)
    starts = sizes.cumsum(0, dtype=torch.int32) - sizes
    owners = torch.repeat_interleave(sizes)
    offsets = torch.arange(len(owners), dtype=torch.int32, device="cpu") - starts[owners]
    owners = owners.to(device)
    context = replace(context, positions=context.lengths, starts=starts.to(device), longest=max(counts))
    own = {name: each[owners] for name in TOKENWISE if (each := getattr(context, name)) is not None}
    own["positions"] += offsets.to(device)
    return replace(context, **own)


def packed(
    context: Pass,
    decoder: Decoder,
    store: Store,
    rows: Sequence[Row],
    counts: list[int],
    size_for: Callable[[int], int],
) -> Pass:
    """The pass that feeds counts[i] tokens to rows[i]. `size_for` adds idle rows to those with a single token."""
    whole = as_packed(placed(context, decoder, store, rows, counts, len(rows)), counts)
    prompts = count_prompts(counts)
    if prompts == len(rows):
        return whole
    total = sum(counts[:prompts])
    reading = placed(context, decoder, store, rows[:prompts], counts[:prompts], prompts)
    if len(set(counts[:prompts])) > 1:
        first = Segment(as_packed(reading, counts[:prompts]), slice(0, total), (1, total))
    else:
        first = Segment(reading, slice(0, total), (prompts, counts[0]))
    size = size_for(len(rows) - prompts)
    decoding = placed(context, decoder, store, rows[prompts:], counts[prompts:], size)
    return replace(whole, segments=(first, Segment(decoding, slice(total, sum(counts)), (size, 1))))
