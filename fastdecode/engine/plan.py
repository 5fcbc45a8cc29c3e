"""What the scheduler asks of a pass, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, Records
from fastdecode.engine.batch import Picks
from fastdecode.engine.graphs.capturer import CapturedStep
from fastdecode.engine.ranking import Ranked
from fastdecode.engine.row import Row

WIDTHS = (2, 4, 8, 16)  # tokens a row in the verifying steps, each of which is captured once
_NO_LOGITS = torch.empty(0, device="cpu")

# What `Records` asks for, as (tokens, ...) for each row. The keys are ("points", 0), and for the wanted tokens alone
# ("positions", 0), ("dt", layer) and (STATE + name, layer).
Found = dict[tuple[str, int], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Plan:
    """One pass. A "prefill" feeds any number of tokens to each row. A "step" is captured, and also runs the head."""

    kind: str
    rows: list[Row]
    tokens: list[list[int]]  # to feed to each row: its unfed tokens or a chunk of them, then any draft or room for one
    picks: bool = False  # the next tokens are picked on the device
    records: Records = NO_RECORDS
    writes_state: bool = False  # someone copies the recurrent state before each step, so no log may hold part of it
    follows_draft: bool = False  # by a few steps at most, so another draft is likely

    @property
    def width(self) -> int:
        return max(map(len, self.tokens), default=0)

    @property
    def commits_at_once(self) -> bool:
        """Whether the device can tell by itself how much of each draft is accepted."""
        return self.width > 1 and self.picks and all(row.unfed == 1 and not row.ends for row in self.rows)

    @property
    def sampled(self) -> bool:
        return self.picks and any(row.sampling.temperature > 0 for row in self.rows)


@dataclass(frozen=True)
class Result:
    """What a pass gives. The next one may overwrite `hidden` and `logits`."""

    hidden: Sequence[Tensor] = ()  # of a prefill: the last layer's output (tokens, width) for each row
    logits: Tensor = _NO_LOGITS  # (rows, columns, vocabulary)
    read: Callable[[], Picks] = lambda: ([], [])  # waits for the device's picks
    tokens: Callable[[], list[list[int]]] = list  # of a step: the plan's, with what a draft head has filled in
    committed: bool = False  # the accepted drafts count already
    ranked: Callable[[], dict[int, Ranked]] = dict  # by each pick's index, once they are read
    # If some rows pick late: picks for them from their tokens as they are by then, and returns the whole result.
    finish: Callable[["Result"], "Result"] | None = None
    step: CapturedStep | None = None
    recorded: Found = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)  # copies of the pick's "logits" and "scores", if wanted


def padded_width(tokens: int) -> int:
    return next(width for width in (1, *WIDTHS) if width >= tokens)
