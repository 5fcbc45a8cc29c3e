"""A call's output, a column at a time, with the processors, criteria and streamer that see each column."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdecode.engine.row import Row, Sampling, new_seeds
from fastdecode.errors import CANT_SAMPLE
from fastdecode.hf import rules, served
from fastdecode.hf.generation.call import Call
from fastdecode.hf.state.ledger import Ledger
from fastdecode.ops.pick import NO_TOKEN


class Columns:
    """The columns so far. Tokens stay Python lists until someone asks for a tensor."""

    def __init__(
        self,
        call: Call,
        prompt: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        streamer: Any,
        streamed_shape: tuple[int, ...],
    ) -> None:
        self.processors = processors
        self.stops = rules.stop_tokens(criteria)
        self.criteria = rules.other_criteria(criteria)
        self.seeds = new_seeds(len(prompt), call.runner.layout.device) if config.do_sample else None
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        self._has_callbacks = served.is_users_code([*processors, *criteria, streamer])
        self.is_watched = self._has_callbacks or call.runner.hooked  # the user's code runs during the call
        self.returns_logits = self.scores is not None or self.logits is not None
        self.shows_logits = self.returns_logits or served.is_users_code(processors)
        self.tokens: list[list[int]] = []
        self.logprobs: list[list[float]] = [[] for _ in prompt]  # by row
        self.going_on = [True] * len(prompt)  # the rows whose text goes on after the latest column
        self.done = False
        self._running = [True] * len(prompt)  # the rows that no criterion has ended
        self._went_on: list[list[bool]] = []
        self._prompt = self._ids = prompt
        self._budget = call.budget
        self._streamer, self._streamed_shape = streamer, streamed_shape
        # As in stock code, finished rows are padded only if some criterion has an EOS. Otherwise they go on.
        pads = any(hasattr(each, "eos_token_id") for each in criteria) and config._pad_token_tensor is not None
        self._pad = int(config._pad_token_tensor.flatten()[0]) if pads else None

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def ids(self) -> Tensor:
        if later := self.tokens[self._ids.shape[1] - self._prompt.shape[1] :]:
            self._ids = torch.cat([self._ids, torch.tensor(later, device=self._ids.device).T], dim=1)
        return self._ids

    @property
    def pads(self) -> bool:
        """Whether a row can finish, and be padded while others go on."""
        return self._pad is not None and len(self._prompt) > 1

    @property
    def ends_are_independent(self) -> bool:
        alone = len(self._prompt) == 1 or self._pad is not None
        return not self.criteria or (alone and rules.are_stop_strings(self.criteria))

    @cached_property
    def host_samplings(self) -> list[Sampling]:
        """How each row picks from scores that the processors have already made."""
        return rules.as_samplings([], (), self._prompt, self.seeds)

    def stop_rule(self, row: Row) -> Callable[[list[int]], bool] | None:
        """Asks the criteria about this row's tokens alone."""
        prompt, criteria, start = self._prompt[row.slot], self.criteria, row.start

        def ends(tokens: list[int]) -> bool:
            return bool(criteria(torch.cat([prompt, prompt.new_tensor(tokens[start:])])[None], None))

        return ends if criteria else None

    def next_picks(self, rows: Sequence[Row]) -> dict[int, int]:
        """The next column's token for each row that goes on, once all of those have picked it. Until then, nothing."""
        at = len(self.tokens)
        live = [row for row, goes_on in zip(rows, self.going_on, strict=True) if goes_on]
        if self.done or any(len(row.tokens) <= row.start + at for row in live):
            return {}
        return {row.slot: row.tokens[row.start + at] for row in live}

    def ledger(self, first: int, end: int) -> Ledger:
        shape = (end - first, len(self._prompt))
        fed = torch.tensor(self._went_on[first:end], dtype=torch.bool, device="cpu").view(shape).T
        return Ledger.of(torch.tensor(self.tokens[first:end], device="cpu").view(shape).T, fed, ~fed)

    def process(self, logits: Tensor) -> Tensor:
        if self.logits is not None:
            self.logits += (logits.clone(),)
        scores = self.processors(self.ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        return scores

    def keep(self, logits: Tensor | None = None, scores: Tensor | None = None) -> None:
        """Keep the (batch, vocabulary) outputs of a step that has applied the processors by itself."""
        if self.logits is not None and logits is not None:
            self.logits += (logits.to(self._ids.device),)
        if self.scores is not None and scores is not None:
            self.scores += (scores.to(self._ids.device),)

    def padded_logprobs(self) -> Tensor:
        """The log-probabilities (batch, columns), with 0 after a row's end."""
        padded = [[*each, *[0.0] * len(self)][: len(self)] for each in self.logprobs]
        real = torch.tensor([[True] * len(padded), *self._went_on[:-1]], device=self._ids.device).T
        return torch.tensor(padded, dtype=torch.float32, device=self._ids.device).where(real, 0)

    def add(self, picks: Mapping[int, int], scores: Tensor | None = None) -> None:
        """Add a column. `picks` has a token for each row that goes on. With `scores`, note their log-probabilities."""
        if scores is not None:
            chances = scores.float().log_softmax(-1)[list(picks), list(picks.values())].tolist()
            for found, chance in zip(self.logprobs, chances, strict=True):
                found[len(self) :] = [*[0.0] * (len(self) - len(found)), chance]
        tokens = [picks[row] if goes_on else self._pad or 0 for row, goes_on in enumerate(self.going_on)]
        if NO_TOKEN in tokens and any(picks[row] == NO_TOKEN for row, on in enumerate(self.going_on) if on):
            raise RuntimeError(CANT_SAMPLE)
        self.tokens.append(tokens)
        if self._streamer is not None:
            column = np.array(tokens, dtype=np.int64).reshape(self._streamed_shape)  # quicker than torch.tensor
            self._streamer.put(torch.from_numpy(column))
        ended = self.criteria(self.ids, self.scores).tolist() if self.criteria else [False] * len(tokens)
        self._running = [
            running and not end and token not in self.stops
            for running, end, token in zip(self._running, ended, tokens, strict=True)
        ]
        if self.criteria and self._has_callbacks:  # stock code would feed an id that a criterion has edited
            self.tokens[-1] = self._ids[:, -1].tolist()
        self.going_on = self.going_on if self._pad is None else self._running
        self._went_on.append(self.going_on)
        self.done = len(self.tokens) == self._budget or not any(self._running)
