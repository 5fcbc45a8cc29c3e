"""Many tokens a row, in chunks, straight into the state."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.positions import Alibi, Rotary
from fastdecode.cache.state import State

# Tokens in a chunk, over all rows: enough to reach the device's arithmetic peak. They bound the activations.
CHUNK_TOKENS = {"cpu": 256, "cuda": 8192}
MIN_CHUNK_COLUMNS = 16  # a large batch gets more, since each chunk reads and writes all the recurrent state


def set_positions(decoder: Decoder, state: State, lengths: Sequence[int]) -> None:
    """Fill the state's position tables for rows that will have these lengths."""
    if isinstance(decoder.positions, Rotary):
        state.buffers.frequencies.copy_(decoder.positions.frequencies(lengths))
    elif isinstance(decoder.positions, Alibi) and not state.has_key_bias:
        state.buffers.key_bias.copy_(decoder.positions.table(state.capacity, state.layout.device))
        state.has_key_bias = True


def prefill(
    decoder: Decoder,
    state: State,
    pass_for: Callable[[int], Pass],
    inputs: Tensor,
    real: Tensor,
    keep: int,
    whole: bool,
) -> Tensor:
    """Take in the `real` tokens of `inputs`, and return the logits (batch, keep, vocabulary) of the last columns.

    inputs: ids (batch, T) or embeddings (batch, T, width). real: (batch, T) booleans on the CPU. A padding column
    gets the logits of the real token before it, if there is one. `whole` runs a single chunk. pass_for(T) says how to
    run a chunk of T columns.
    """
    device, batch = state.layout.device, len(inputs)
    counts = real.sum(1)
    longest = int(counts.max())
    if not real.all():  # the ops want each row's real tokens first
        order = (~real).byte().argsort(dim=1, stable=True)[:, :longest].to(device)
        inputs = inputs[torch.arange(batch, device=device)[:, None], order]
    wanted = real.cumsum(1)[:, -keep:] - 1
    chunk = CHUNK_TOKENS.get(device.type, CHUNK_TOKENS["cpu"])
    columns = max(1, longest) if whole else max(MIN_CHUNK_COLUMNS, chunk // batch)

    kept = torch.zeros(batch, keep, decoder.width, dtype=torch.float32, device=device)
    for start in range(0, longest, columns):
        part = inputs[:, start : start + columns]
        now = pass_for(part.shape[1])
        hidden = decoder.embed(part, now) if part.dim() == 2 else part.float().contiguous()
        hidden = decoder.run(hidden, state.buffers, (counts - start).clamp(0, columns).to(device, torch.int32), now)
        row, column = ((wanted >= start) & (wanted < start + columns)).nonzero(as_tuple=True)
        if len(row):
            kept[row, column] = hidden[row, wanted[row, column] - start]
    return decoder.logits(kept, pass_for(min(columns, max(1, longest))))
