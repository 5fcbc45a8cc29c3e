"""Gathers the hidden states, recurrent states and probes that a pass has noted, by row."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from fastdecode.blocks.base import STATE, Records
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.store import Store
from fastdecode.engine.batch import on_host
from fastdecode.engine.row import Row

# What `Records` asks for, as (tokens, ...) for each row. The keys are ("points", 0), and for the wanted tokens alone
# ("positions", 0), ("dt", layer) and (STATE + name, layer).
Found = dict[tuple[str, int], Tensor | Sequence[Tensor]]


def gather(
    decoder: Decoder,
    store: Store,
    rows: Sequence[Row],
    lengths: list[int],
    records: Records,
    found: dict[tuple[str, int], Tensor],
    packed: bool = False,
) -> Found:
    """What `records` asks for, out of what the decoder has `found` in a pass of lengths[i] tokens for rows[i]."""
    recorded: Found = {}
    if points := records.points:
        gathered = torch.stack([found["point", point].to(store.layout.device) for point in points]).movedim(0, 2)
        recorded["points", 0] = gathered[0].split(lengths) if packed else gathered[: len(rows)]
    if records.states:
        recorded |= _states(decoder, store, rows, lengths, records, found)
    for key in records.probes:
        recorded[key] = found[key][: len(rows)].clone()
    return recorded


def _states(
    decoder: Decoder,
    store: Store,
    rows: Sequence[Row],
    lengths: list[int],
    records: Records,
    found: dict[tuple[str, int], Tensor],
) -> Found:
    """A pass of single tokens leaves their states in the store, and in a longer one the mixers have noted them."""
    spans = [range(row.fed, row.fed + length) for row, length in zip(rows, lengths, strict=True)]
    positions = [[span[at] for at in records.wanted(span)] for span in spans]
    counts = list(map(len, positions))
    if not any(counts):
        return {}
    flat = {key: values for key, values in found.items() if key[0] == "dt" or key[0].startswith(STATE)}
    if max(lengths) == 1:
        wanting = [index for index, count in enumerate(counts) if count]
        slots = on_host([rows[index].slot for index in wanting])
        for key, dt in flat.items():
            flat[key] = records.take(
                decoder.step_sizes(key[1], dt[:, 0]), on_host(wanting).to(dt.device, non_blocking=True)
            )
        for layer in records.states:
            for name in decoder.layers[layer].recorded():
                state = store.layers[layer][name]
                flat[STATE + name, layer] = records.take(state, slots.to(state.device, non_blocking=True))
    if records.positions is not None:
        flat["positions", 0] = on_host(list(chain(*positions)), torch.int64)
    if len(set(counts)) == 1:
        return {key: values.unflatten(0, (len(counts), -1)) for key, values in flat.items()}
    return {key: values.split(counts) for key, values in flat.items()}
