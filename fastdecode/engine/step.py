"""The decode step, from embedding to next token: a fixed list of ops on fixed buffers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import Buffers
from fastdecode.ops.pick import pick


def step(decoder: Decoder, buffers: Buffers, now: Pass, sampled: bool) -> Tensor:
    """Take in `buffers.tokens` for the active rows, replace them with the next ones, and return the logits."""
    hidden = decoder.run(decoder.embed(buffers.tokens, now), buffers, buffers.active, now)
    logits = decoder.logits(hidden, now)[:, 0]
    pick_next(logits, buffers, now, sampled)
    return logits


def pick_next(logits: Tensor, buffers: Buffers, now: Pass, sampled: bool) -> None:
    ending = (buffers.active, buffers.lengths, buffers.stops, buffers.min_lengths)
    pick(buffers.tokens, logits, *ending, buffers.settings, buffers.uniform if sampled else None, now.backend)


@contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """The same modes whatever the caller's are, so that they change no result and cause no recompilation."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
