"""The step that checks a draft: a trial of several tokens that changes no state, and a commit of those that held.

Recurrent state can't be cropped, and a copy of it for each token would cost more than the draft saves. So the trial
keeps only each mixer's inputs, and the commit runs the mixers again on the accepted ones, without the large weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import Buffers
from fastdecode.engine.capture import Capture, draw
from fastdecode.ops.pick import SEEN, SETTINGS, pick
from fastdecode.ops.pointwise import copy


@dataclass(frozen=True)
class DraftBuffers:
    tokens: Tensor  # (batch, width): each row's latest token, and then its draft
    counts: Tensor  # (batch,) how many of those to try, or to commit
    # The arguments of `ops.pick`, with a row for each of the batch·width tokens.
    picks: Tensor
    active: Tensor
    places: Tensor
    min_places: Tensor
    marks: Tensor
    settings: Tensor
    uniform: Tensor
    results: list[Tensor] = field(default_factory=list)  # the latest trial's logits, and then what `commit` needs

    @staticmethod
    def of(batch: int, width: int, vocabulary: int, device: torch.device) -> "DraftBuffers":
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        rows = batch * width
        return DraftBuffers(
            tokens=zeros(batch, width, dtype=torch.int64),
            counts=zeros(batch),
            picks=zeros(rows, 1, dtype=torch.int64),
            active=zeros(rows),
            places=zeros(batch, width).add_(torch.arange(width, device=device)).view(rows),
            min_places=zeros(rows),
            marks=zeros(rows, vocabulary, dtype=torch.uint8),
            settings=zeros(rows, SETTINGS, dtype=torch.float32),
            uniform=zeros(rows, dtype=torch.float32),
        )

    def tensors(self) -> list[Tensor]:
        return [*(getattr(self, each.name) for each in fields(self)[:-1]), *self.results]


def trial(decoder: Decoder, buffers: Buffers, drafts: DraftBuffers, now: Pass, sampled: bool) -> None:
    """Pick a successor for each of `drafts.tokens`. The first call, which must be eager, allocates the results."""
    pending: list[Tensor] = []
    logits = decoder.logits(decoder.run(decoder.embed(drafts.tokens, now), buffers, drafts.counts, now, pending), now)
    ending = (drafts.active, drafts.places, drafts.min_places, drafts.marks)
    uniform = drafts.uniform if sampled else None
    pick(drafts.picks, logits.view(-1, logits.shape[2]), *ending, drafts.settings, uniform, now.backend)
    if not drafts.results:
        drafts.results.extend(found.new_empty(found.shape) for found in (logits, *pending))
    for result, found in zip(drafts.results, (logits, *pending), strict=True):
        copy(result, found, now.backend)


def commit(decoder: Decoder, buffers: Buffers, drafts: DraftBuffers, now: Pass) -> None:
    decoder.commit(drafts.results[1:], buffers, drafts.counts, now)


@dataclass
class Verifier:
    """Its methods take the batch's first rows. The rest of the bucket stays idle."""

    buffers: Buffers
    drafts: DraftBuffers
    trial: Capture
    commit: Capture
    _rows: int = field(default=0, init=False)
    _picked: bool = field(default=False, init=False)

    def run(self, rows: Sequence[Sequence[int]], too_early: Sequence[int] | None, uniform: float | None = 0) -> Tensor:
        """Try these tokens, and return their logits.

        With `too_early` it also picks, and the first too_early[row] picks of a row can't be stops. With `uniform` None
        it draws new random numbers.
        """
        drafts, width = self.drafts, self.drafts.tokens.shape[1]
        self._rows, self._picked = len(rows), too_early is not None
        _fill(drafts.tokens, [[*row, *[0] * (width - len(row))] for row in rows])
        _fill(drafts.counts, [len(row) for row in rows])
        _fill(drafts.active, [self._picked and place < len(row) for row in rows for place in range(width)])
        if too_early is not None:
            _fill(drafts.min_places, [min(count, width) for count in too_early for _ in range(width)])
            self._spread_settings()
            drawn = drafts.uniform[: len(rows) * width]
            draw(drawn) if uniform is None else drawn.fill_(uniform)
        self.trial()
        return self.logits

    def _spread_settings(self) -> None:
        """Give each place its row's settings and marks, with the tokens up to that place marked as seen."""
        drafts, (batch, width) = self.drafts, self.drafts.tokens.shape
        drafts.settings.view(batch, width, -1).copy_(self.buffers.settings[:, None])
        marks = drafts.marks.view(batch, width, -1).copy_(self.buffers.marks[:, None])
        places = drafts.places[:width].long()
        earlier = drafts.tokens[:, torch.minimum(places[:, None], places)].clamp(0, marks.shape[2] - 1)
        marks.scatter_(2, earlier, marks.gather(2, earlier) | SEEN)

    @property
    def logits(self) -> Tensor:
        return self.drafts.results[0][: self._rows]

    def picks(self) -> list[list[int]]:
        return self.drafts.picks.view(self.drafts.tokens.shape)[: self._rows].tolist()

    def keep(self, counts: Sequence[int]) -> None:
        _fill(self.drafts.counts, counts)
        self.commit()
        if self._picked:
            width = self.drafts.tokens.shape[1]
            places = [row * width + max(0, count - 1) for row, count in enumerate(counts)]
            self.buffers.marks[: len(counts)] = self.drafts.marks[places]


def _fill(buffer: Tensor, values: Sequence[object]) -> None:
    """`values`, and zeros in the remaining rows."""
    whole = torch.zeros(buffer.shape, dtype=buffer.dtype, device="cpu")
    whole[: len(values)] = torch.tensor(values, dtype=buffer.dtype, device="cpu")
    buffer.copy_(whole)
