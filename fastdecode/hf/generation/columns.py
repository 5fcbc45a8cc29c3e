"""A call's output, a column at a time, with the processors, criteria and streamer that see each column."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastdecode.hf import rules, served
from fastdecode.hf.state.ledger import Ledger
from fastdecode.ops.pick import NO_TOKEN


class Columns:
    """Tokens stay Python lists until someone asks for a tensor."""

    def __init__(self, prompt: Tensor, budget: int, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.processors, self.sampled = processors, bool(config.do_sample)
        self.stops, self.criteria = rules.stop_tokens(criteria), rules.other_criteria(criteria)
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        self.has_users_code = served.is_users_code([*processors, *criteria, streamer])
        self.returns_logits = self.scores is not None or self.logits is not None
        self.shows_logits = self.returns_logits or served.is_users_code(processors)
        self.tokens: list[list[int]] = []
        self.going_on = [True] * len(prompt)  # the rows whose text goes on after the latest column
        self.done = False
        self._running = [True] * len(prompt)  # the rows that no criterion has ended
        self._went_on: list[list[bool]] = []
        self._prompt, self._ids, self._budget, self._streamer = prompt, prompt, budget, streamer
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

    def end_of(self, row: int) -> Callable[[list[int]], bool] | None:
        """Asks the criteria about one row's generated tokens."""
        prompt, criteria = self._prompt[row], self.criteria

        def ends(tokens: list[int]) -> bool:
            return bool(criteria(torch.cat([prompt, prompt.new_tensor(tokens)])[None], None))

        return ends if criteria else None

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

    def show(self, logits: Tensor | None, scores: Tensor | None) -> None:
        """Keep the (batch, 1, vocabulary) outputs of a step that has applied the processors by itself."""
        if self.logits is not None and logits is not None:
            self.logits += (logits[:, 0].to(self._ids.device),)
        if self.scores is not None and scores is not None:
            self.scores += (scores[:, 0].to(self._ids.device),)

    def logprobs(self, by_row: list[list[float]]) -> Tensor:
        """(batch, columns), with 0 after a row's end."""
        padded = [[*each, *[0.0] * len(self)][: len(self)] for each in by_row]
        real = torch.tensor([[True] * len(by_row), *self._went_on[:-1]], device=self._ids.device).T
        return torch.tensor(padded, dtype=torch.float32, device=self._ids.device).where(real, 0)

    def add(self, picks: Mapping[int, int]) -> None:
        """`picks` has a token for each row that goes on."""
        tokens = [picks[row] if goes_on else self._pad or 0 for row, goes_on in enumerate(self.going_on)]
        if NO_TOKEN in tokens and any(picks[row] == NO_TOKEN for row, on in enumerate(self.going_on) if on):
            raise RuntimeError("fastdecode: can't sample, because the logits hold nan or inf, or rule out every token")
        self.tokens.append(tokens)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        ended = self.criteria(self.ids, self.scores).tolist() if self.criteria else [False] * len(tokens)
        self._running = [
            running and not end and token not in self.stops
            for running, end, token in zip(self._running, ended, tokens, strict=True)
        ]
        if self.criteria and self.has_users_code:  # stock code would feed an id that a criterion has edited
            self.tokens[-1] = self._ids[:, -1].tolist()
        self.going_on = self.going_on if self._pad is None else self._running
        self._went_on.append(self.going_on)
        self.done = len(self.tokens) == self._budget or not any(self._running)
