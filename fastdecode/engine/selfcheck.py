"""Compares a captured step with the same step run eagerly, at its own addresses, and proves that a graph replays it.

It borrows the first slot of the live store for a few tokens, so it needs a copy of those alone.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.store import Store
from fastdecode.engine.batch import Batch
from fastdecode.engine.capture import Capture
from fastdecode.engine.kernelcheck import Mismatch, error_of
from fastdecode.engine.row import Row, Sampling

CALLS = 3  # torch warms a graph up, records it, and only then replays it
_PROMPT_TOKENS = 5  # for each call of a prefill, so that all fit the smallest page

Outcome = dict[str, Tensor]


def outcome(decoder: Decoder, store: Store, batch: Batch, step: Sequence[Callable[[], object]]) -> Outcome:
    """What a few calls of a step give. Each depends on the state that the call before it left."""
    width = batch.width if batch.hidden is None else min(batch.width, _PROMPT_TOKENS)
    row, found = Row(0, sampling=Sampling(1.0, top_k=1)), defaultdict(list)
    with store.borrowed(CALLS * width):
        for call in range(CALLS):
            tokens = [(13 + 7919 * (call + column)) % store.layout.vocabulary for column in range(width)]
            batch.load(decoder, store, [row], [tokens])
            if batch.hidden is None:
                batch.draw(fed=1)
            step[0]()
            batch.note_step()
            accepted = width - call % width if step[1:] else width
            for commit in step[1:]:
                batch.counts[0] = accepted
                commit()
            row.fed += accepted
            if batch.hidden is None:  # a token is compared by its logit, so that a near tie can't matter
                found["logits"].append(batch.logits[0].clone())
                found["tokens"].append(batch.logits[0].gather(1, batch.picks[:width].clamp(min=0)))
            else:
                found["hidden states"].append(batch.hidden[0, :width].clone())
            found["lengths"].append(batch.lengths.clone())
    return {name: torch.cat(parts) for name, parts in found.items()}


def seconds(decoder: Decoder, store: Store, batch: Batch, step: Capture) -> float:
    """The time of a plain step, over a few calls that are queued one after another."""

    def now() -> float:
        if decoder.device.type == "cuda":
            torch.cuda.current_stream(decoder.device).synchronize()
        return time.perf_counter()

    with store.borrowed(CALLS):
        batch.load(decoder, store, [Row(0, sampling=Sampling(1.0, top_k=1))], [[0]])
        batch.draw(fed=1)
        began = now()
        for _ in range(CALLS):
            step()
            batch.note_step()
        return (now() - began) / CALLS


def compare(actual: Outcome, expected: Outcome, dtype: torch.dtype) -> None:
    """An opaque step is exact. The limit leaves room for how Inductor rounds within traced modules."""
    limit = 0.01 if dtype == torch.float32 else 0.2
    for name, theirs in expected.items():
        error = error_of(actual[name], theirs)
        if not error <= (limit if theirs.is_floating_point() else 0):
            raise Mismatch(f"its {name} differ from the eager step's by {error:.0%}")


def expects_graph(device: torch.device) -> bool:
    return device.type == "cuda"


def prove(captures: Sequence[Capture], device: torch.device) -> None:
    """Torch can leave a function uncompiled, or give up on its graph, without a word."""
    if not all(capture.compiled for capture in captures):
        raise RuntimeError(
            "torch ran the step without compiling it, as it does under set_stance or TORCHDYNAMO_DISABLE"
        )
    if expects_graph(device) and not all(capture.replayed for capture in captures):
        raise RuntimeError("its third call still ran the ops' Python, not a graph; TORCH_LOGS=perf_hints may show why")
