"""Lays out the tokens of a prefill.

If the rows have different numbers of them, they lie packed, one row after another, so that no op sees padding and a
mixer runs once for all prompts. Rows with a single token come last. They are a segment of their own, because the
kernels for decoding are faster for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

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


def embed(decoder: Decoder, rows: Sequence[Row], counts: list[int], ids: Tensor, context: Pass, packed: bool) -> Tensor:
    """The first layer's input, from the rows' ids or from the embeddings that they were given."""
    given = [row.prompt.embeddings for row in rows]
    # Where in its chunk each row's given embeddings begin.
    starts = [row.unfed - (0 if own is None else len(own)) for row, own in zip(rows, given, strict=True)]
    if any(start > 0 for start in starts):
        hidden = decoder.embed(ids, context)
    else:
        hidden = torch.zeros(*ids.shape, decoder.width, dtype=torch.float32, device=ids.device)
    for own, start, chunk in zip(given, starts, by_row(hidden, counts, packed), strict=True):
        if own is not None and start < len(chunk):
            chunk[max(0, start) :] = own[max(0, -start) : len(chunk) - start]
    return hidden


def by_row(hidden: Tensor, counts: list[int], packed: bool) -> Sequence[Tensor]:
    """Views of each row's real tokens."""
    return hidden[0].split(counts) if packed else [own[:count] for own, count in zip(hidden, counts, strict=False)]
