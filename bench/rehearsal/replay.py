"""Records one step's ops and replays them on the same buffers, which freezes what a CUDA graph would freeze."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import State
from fastdecode.engine import verify
from fastdecode.engine.prefill import set_positions
from fastdecode.engine.step import plain_modes, step

STEPS = 12  # past the window of a toy shape
BATCH = 2
_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")  # a graph can hold none of these

Step = Callable[[], Tensor]


class Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        for op, args, kwargs, recorded in self.calls:
            if not op.is_view:
                for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor):
                        old.copy_(new)


def plain_step(decoder: Decoder, state: State) -> Step:
    def run() -> Tensor:
        step(decoder, state.buffers, decoder.on("reference"), True)
        return state.buffers.logits

    return run


def verifying_step(decoder: Decoder, state: State) -> Step:
    """A trial of four tokens that keeps three, and goes on from its picks."""
    drafts, now = (
        verify.DraftBuffers.of(state.batch, 4, state.layout.vocabulary, decoder.device),
        decoder.on("reference"),
    )
    drafts.settings.fill_(1)
    verify.trial(decoder, state.buffers, drafts, now, False)

    def run() -> Tensor:
        drafts.counts.fill_(4)
        drafts.active.fill_(1)
        verify.trial(decoder, state.buffers, drafts, now, False)
        drafts.counts.fill_(3)
        verify.commit(decoder, state.buffers, drafts, now)
        drafts.tokens.copy_(drafts.picks.view(state.batch, 4))
        return drafts.results[0]

    return run


def faults(decoder: Decoder, make_step: Callable[[Decoder, State], Step] = plain_step) -> list[str]:
    states = [State(decoder.layout(), BATCH, 4 * STEPS) for _ in range(2)]
    with plain_modes(decoder.device):
        for state in states:
            set_positions(decoder, state, [4 * STEPS])
            state.buffers.active.fill_(1)
            state.buffers.settings.copy_(torch.tensor([1.0, 20, 0.9, 0.01, 1.2]))
            state.buffers.uniform.copy_(torch.tensor([0.3, 0.8]))
        eager, captured = (make_step(decoder, state) for state in states)
        with Recording() as recording:
            logits = captured()
        found = {f"calls {op} on the host" for op, *_ in recording.calls if op.overloadpacket.__name__ in _HOST}
        for index in range(STEPS):
            if index:
                recording.replay()
            if not torch.equal(eager(), logits):
                found.add(f"differs from the eager one at step {index}")
                break
    return [f"the recorded step {fault}" for fault in sorted(found)]
