"""The step that checks a draft: a trial of several tokens that changes no state, and a commit of those that held.

Recurrent state can't be cropped, and a copy of it for each token would cost more than the draft saves. So the trial
keeps only each mixer's inputs, and the commit runs the mixers again on the accepted ones, without the large weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import Buffers
from fastdecode.engine.capture import Graphed, Taped
from fastdecode.ops.pick import pick


@dataclass(frozen=True)
class DraftBuffers:
    tokens: Tensor  # (batch, width): each row's latest token, and then its draft
    counts: Tensor  # (batch,) how many of those to try, or to commit
    # The rest are the arguments of `ops.pick`, with a row for each of the batch·width tokens.
    picks: Tensor
    active: Tensor
    places: Tensor
    min_places: Tensor
    uniform: Tensor

    @staticmethod
    def of(batch: int, width: int, device: torch.device) -> "DraftBuffers":
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        rows = batch * width
        return DraftBuffers(
            *(zeros(batch, width, dtype=torch.int64), zeros(batch), zeros(rows, 1, dtype=torch.int64), zeros(rows)),
            *(zeros(batch, width).add_(torch.arange(width, device=device)).view(rows), zeros(rows)),
            zeros(rows, dtype=torch.float32),
        )

    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


def trial(decoder: Decoder, buffers: Buffers, drafts: DraftBuffers, now: Pass, sampled: bool) -> list[Tensor]:
    """Pick a successor for each of `drafts.tokens`. Returns their logits, and then what `commit` needs."""
    pending: list[Tensor] = []
    logits = decoder.logits(decoder.run(decoder.embed(drafts.tokens, now), buffers, drafts.counts, now, pending), now)
    ending = (drafts.active, drafts.places, buffers.stops, drafts.min_places)
    uniform = drafts.uniform if sampled else None
    pick(drafts.picks, logits.view(-1, logits.shape[2]), *ending, buffers.settings, uniform, now.backend)
    return [logits, *pending]


def trial_into(
    decoder: Decoder, buffers: Buffers, drafts: DraftBuffers, now: Pass, sampled: bool, results: Sequence[Tensor]
) -> None:
    """For graphs: nothing that anyone reads afterwards may live in their memory."""
    for result, found in zip(results, trial(decoder, buffers, drafts, now, sampled), strict=True):
        result.copy_(found)


def commit(decoder: Decoder, buffers: Buffers, drafts: DraftBuffers, now: Pass, results: Sequence[Tensor]) -> None:
    decoder.commit(results[1:], buffers, drafts.counts, now)


@dataclass(frozen=True)
class Verifier:
    drafts: DraftBuffers
    trial: Callable[[], object]
    commit: Callable[[], object]
    results: Sequence[Tensor]  # of the latest trial

    def run(self, rows: Sequence[Sequence[int]], too_early: Sequence[int] | None, sampled: bool) -> Tensor:
        """Try these tokens, and return their logits. The first too_early[row] picks of a row can't be stops."""
        drafts, width = self.drafts, self.drafts.tokens.shape[1]
        _fill(drafts.tokens, [[*row, *[0] * (width - len(row))] for row in rows])
        _fill(drafts.counts, [len(row) for row in rows])
        _fill(drafts.active, [too_early is not None and place < len(row) for row in rows for place in range(width)])
        if too_early is not None:
            _fill(drafts.min_places, [min(count, width) for count in too_early for _ in range(width)])
        if sampled:
            drafts.uniform.uniform_()
        self.trial()
        return self.results[0]

    def picks(self) -> list[list[int]]:
        return self.drafts.picks.view(self.drafts.tokens.shape).tolist()

    def keep(self, counts: Sequence[int]) -> None:
        _fill(self.drafts.counts, counts)
        self.commit()


def _fill(buffer: Tensor, values: Sequence[object]) -> None:
    buffer.copy_(torch.tensor(values, dtype=buffer.dtype, device="cpu"))


def plain_verifier(
    decoder: Decoder,
    buffers: Buffers,
    drafts: DraftBuffers,
    now: Pass,
    sampled: bool,
    capture: type[Taped[Any]] | type[Graphed[Any]] | None,
) -> Verifier:
    """Without compiling: on two tapes, in two CUDA graphs, or eager."""
    attempt = partial(trial, decoder, buffers, drafts, now, sampled)
    if capture:
        drafts.counts.zero_()  # a graph runs once while it is captured
        first = capture(attempt)
        return Verifier(
            drafts, first, capture(partial(commit, decoder, buffers, drafts, now, first.result)), first.result
        )
    results: list[Tensor] = []

    def eager() -> None:
        results[:] = attempt()

    return Verifier(drafts, eager, partial(commit, decoder, buffers, drafts, now, results), results)
