"""Sends a decoder through the Triton wrappers, to count its launches and find what isn't one."""

from collections.abc import Callable

import torch

from bench.rehearsal.compiler import LIBRARY, counting
from bench.rehearsal.graphs import TorchOps
from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Block, Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.moe import Moe
from fastdecode.cache.state import State
from fastdecode.engine import verify
from fastdecode.engine.step import pick_next, plain_modes, step

CAPACITY = 4096
# A Llama layer is the first two.
# A norm or a gate after a block, a shared expert, and a batch's sort by expert add theirs.
LIMITS = {"Attention": 4, "Mlp": 2, "Mamba2": 4, "Mamba": 8, "DeltaNet": 5, "ShortConv": 3, "Moe": 7}


def launch_all(decoder: Decoder, batch: int, tokens: int, as_trial: bool = False) -> None:
    """One pass from the embedding to both kinds of pick. Call it inside `counting` or `compiling`."""
    _pass(decoder, batch, tokens, as_trial)()


def _pass(decoder: Decoder, batch: int, tokens: int, as_trial: bool) -> Callable[[], None]:
    buffers, now = State(decoder.layout(), batch, CAPACITY).buffers, decoder.on("triton")
    drafts = verify.DraftBuffers.of(batch, tokens, decoder.head.outputs if as_trial else 1, decoder.device)

    def run() -> None:
        if as_trial:
            verify.trial(decoder, buffers, drafts, now, True)
            return verify.commit(decoder, buffers, drafts, now)
        if tokens == 1:
            step(decoder, buffers, now, False)
        else:
            hidden = decoder.run(decoder.embed(drafts.tokens, now), buffers, buffers.active, now)
            pick_next(decoder.logits(hidden[:, -1:].contiguous(), now)[:, 0], buffers, now, False)
        pick_next(buffers.logits, buffers, now, True)

    return plain_modes(decoder.device)(run)


def loose_ops(decoder: Decoder, batch: int, tokens: int = 1) -> list[str]:
    """The faults of a step, or with more tokens of a verifying step: torch ops in it, cuBLAS's product aside."""
    run, found = _pass(decoder, batch, tokens, tokens > 1), set()
    with counting(), TorchOps(lambda op, *_: found.add(str(op))).watching():
        run()
    return [f"the step calls {op} at batch {batch}" for op in sorted(found)]


def _limit(block: Block, batch: int) -> int:
    own = LIMITS[type(block).__name__] + bool(getattr(block, "last_norm", None))
    if isinstance(block, Moe):
        return own + (batch > 1) + (_limit(block.shared, batch) if block.shared else 0)
    return own + (isinstance(block, Attention) and block.gated)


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
            if len(launches) > (limit := _limit(block, batch)):
                faults.add(f"{name} takes {len(launches)} launches at batch {batch}, and the limit is {limit}")
            if any(launch.kernel == LIBRARY for launch in launches):
                faults.add(f"{name} calls cuBLAS at batch {batch}")
    return counts, sorted(faults)
