"""The decode step, from embedding to next token: a fixed list of ops on fixed buffers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import Buffers
from fastdecode.ops.pick import pick
from fastdecode.ops.pointwise import copy


def step(decoder: Decoder, buffers: Buffers, now: Pass, sampled: bool) -> None:
    """Take in `buffers.tokens` for the active rows, fill `buffers.logits`, and pick the next tokens."""
    hidden = decoder.run(decoder.embed(buffers.tokens, now), buffers, buffers.active, now)
    logits = decoder.logits(hidden, now)[:, 0]
    copy(buffers.logits, logits, now.backend)
    pick_next(logits, buffers, now, sampled)


def pick_next(logits: Tensor, buffers: Buffers, now: Pass, sampled: bool) -> None:
    ending = (buffers.active, buffers.lengths, buffers.min_lengths, buffers.marks)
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
