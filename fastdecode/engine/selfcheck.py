"""Compares a captured step with the same step run eagerly, at its own addresses, and proves that a graph replays it.

It borrows the first row of the live state for a few tokens, so it needs a copy of that row alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fastdecode.cache.state import State
from fastdecode.engine.capture import Capture
from fastdecode.engine.kernelcheck import Mismatch, error_of
from fastdecode.engine.verify import Verifier

CALLS = 3  # torch warms a graph up, records it, and only then replays it

Outcome = dict[str, Tensor]


@contextmanager
def first_row_borrowed(state: State, tokens: int) -> Iterator[None]:
    """In the block, only the first row is active, and picks its best token. Afterwards the state is as it was."""
    buffers = state.padded
    saved = [tensor.clone() for tensor in buffers.controls()]
    try:
        with state.put_back(tokens, rows=1):
            buffers.active.zero_()
            buffers.marks.zero_()
            buffers.settings.copy_(buffers.settings.new_tensor([1.0, 1, 1.0, 0.0, 1.0]))
            buffers.uniform.fill_(0.5)
            yield
    finally:
        for tensor, content in zip(buffers.controls(), saved, strict=True):
            tensor.copy_(content)


def _outcome(logits: Sequence[Tensor], picks: Sequence[Tensor], gained: Tensor) -> Outcome:
    """A token is compared by its logit, so that a near tie can't matter."""
    picked = torch.cat(list(logits)).gather(1, torch.cat(list(picks)).clamp(min=0))
    return {"logits": torch.cat(list(logits)), "tokens": picked, "lengths": gained}


def step_outcome(step: Callable[[], object], state: State) -> Outcome:
    """Each call's logits depend on the state that the call before it left."""
    buffers, logits, picks = state.padded, [], []
    with first_row_borrowed(state, CALLS):
        before = buffers.lengths.clone()
        for call in range(CALLS):
            buffers.tokens.fill_((13 + 7919 * call) % state.layout.vocabulary)
            buffers.active[0] = 1
            step()
            logits.append(buffers.logits[:1].clone())
            picks.append(buffers.tokens[:1].clone())
        return _outcome(logits, picks, buffers.lengths - before)


def verifier_outcome(verifier: Verifier, state: State) -> Outcome:
    width, logits, picks = verifier.drafts.tokens.shape[1], [], []
    with first_row_borrowed(state, CALLS * width):
        before = state.padded.lengths.clone()
        for call in range(CALLS):
            ids = [(13 + 7919 * (call + place)) % state.layout.vocabulary for place in range(width)]
            logits.append(verifier.run([ids], [0], uniform=0.5)[0].clone())
            picks.append(verifier.drafts.picks[:width].clone())
            verifier.keep([width - call % width])
        return _outcome(logits, picks, state.padded.lengths - before)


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
