"""Sends a decoder through the Triton wrappers, and holds its blocks to their numbers of launches."""

import torch

from bench.rehearsal.compiler import LIBRARY, counting
from fastdecode.blocks.base import Block, Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import State
from fastdecode.engine import verify
from fastdecode.engine.step import plain_modes

CAPACITY = 4096
# A Llama layer is the first two. A norm after a block, or a shared expert, adds its own.
LIMITS = {"Attention": 4, "Mlp": 2, "Mamba2": 4, "Mamba": 8, "DeltaNet": 5, "ShortConv": 3, "Moe": 6}


def launch_all(decoder: Decoder, batch: int, tokens: int, as_trial: bool = False) -> None:
    """One pass from the first layer to the logits. Call it inside `counting` or `compiling`."""
    buffers, now = State(decoder.layout(), batch, CAPACITY).buffers, decoder.on("triton")
    with plain_modes(decoder.device):
        if as_trial:
            drafts = verify.DraftBuffers.of(batch, tokens, decoder.device)
            verify.commit(decoder, buffers, drafts, now, verify.trial(decoder, buffers, drafts, now, False))
        else:
            hidden = decoder.run(torch.empty(batch, tokens, decoder.width), buffers, buffers.active, now)
            decoder.logits(hidden[:, -1:].contiguous(), now)


def _limit(block: Block) -> int:
    shared = getattr(block, "shared", None)
    return LIMITS[type(block).__name__] + bool(getattr(block, "last_norm", None)) + (_limit(shared) if shared else 0)


def count(decoder: Decoder, batch: int) -> tuple[dict[str, int], list[str]]:
    """The launches of each kind of block in a decode step, and the faults."""
    buffers, x = State(decoder.layout(), batch, CAPACITY).buffers, torch.empty(batch, 1, decoder.width)
    now = Pass("triton", decoder.dtype, decoder.dtype, buffers.lengths, buffers.active)
    counts, faults = {}, set()
    for layer, state in zip(decoder.layers, buffers.layers, strict=True):
        for block in layer.blocks:
            with plain_modes(decoder.device), counting() as launches:
                block(x, x, state, now)
            name = type(block).__name__
            counts[name] = len(launches)
            if len(launches) > _limit(block):
                faults.add(f"{name} takes {len(launches)} launches at batch {batch}, and the limit is {_limit(block)}")
            if any(launch.kernel == LIBRARY for launch in launches):
                faults.add(f"{name} calls cuBLAS at batch {batch}")
    return counts, sorted(faults)
