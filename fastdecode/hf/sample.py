"""Greedy and sampled generation: our `_sample`."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.positions import Rotary
from fastdecode.engine import loop
from fastdecode.hf import rules as recognise
from fastdecode.hf.ledger import Ledger
from fastdecode.hf.request import Request
from fastdecode.ops.pick import NO_TOKEN


class Transcript:
    """The output so far. Tokens stay Python lists until someone asks for a tensor."""

    def __init__(self, prompt: Tensor) -> None:
        self.running = [True] * len(prompt)
        self.columns: list[list[int]] = []
        self.continued: list[list[bool]] = []  # for each column, which rows went on after it
        self._ids, self._joined = prompt, 0

    @property
    def ids(self) -> Tensor:
        if later := self.columns[self._joined :]:
            self._ids = torch.cat([self._ids, torch.tensor(later, device=self._ids.device).T], dim=1)
            self._joined = len(self.columns)
        return self._ids

    def ledger(self, first: int, end: int) -> Ledger:
        fed = torch.tensor(self.continued[first:end], device="cpu").T
        return Ledger.of(torch.tensor(self.columns[first:end], device="cpu").T, fed, ~fed)


class Sampler:
    def __init__(
        self, request: Request, prompt: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self.request = request
        self.transcript = Transcript(prompt)
        self.processors = processors
        self.sampled = bool(config.do_sample)
        self.streamer = streamer
        self.stops = recognise.stop_tokens(criteria)
        self.criteria = recognise.other_criteria(criteria, config.max_length)
        # As in stock code, finished rows are padded only if some criterion has an EOS. Otherwise they go on.
        pads = any(hasattr(each, "eos_token_id") for each in criteria) and config._pad_token_tensor is not None
        self.pad = int(config._pad_token_tensor.flatten()[0]) if pads else None
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None

    def run(self) -> None:
        request, transcript = self.request, self.transcript
        engine, cache, turn, session = request.engine, request.cache, request.turn, request.cache._session
        assert session is not None
        logits = cache._feed(engine, turn.inputs, turn.new, revived=turn.revived, more=request.budget)[:, 0]
        rules = self._rules(session.longest)
        if rules is None:
            source = self._hosted(logits)
        else:
            ahead = engine.layout.device.type == "cuda" and not self.criteria
            source = loop.chain(engine, session, logits, rules, request.budget, ahead)
        with closing(source):
            for tokens in source:
                ended = self._accept(tokens)
                if not any(transcript.running):
                    break
                if ended and rules is not None and self.pad is not None:
                    loop.retire(session, ended)
        if rules is not None and len(transcript.columns) > 1:
            cache._ledger += transcript.ledger(0, -1)
        if self.streamer is not None:
            self.streamer.end()

    def _rules(self, longest: int) -> loop.Rules | None:
        """The rules under which the device can go from token to token by itself, if it can."""
        positions = self.request.engine.decoder.positions
        if isinstance(positions, Rotary) and positions.limit and longest + self.request.budget - 1 > positions.limit:
            return None
        if self.scores is not None or self.logits is not None:
            return None
        return recognise.as_rules(self.processors, self.sampled, self.stops, self.transcript.ids.shape[1])

    def _hosted(self, logits: Tensor) -> Generator[list[int], None, None]:
        """The same captured step, with the logits passing through the processors on their way to each token."""
        request, transcript = self.request, self.transcript
        engine, cache, session = request.engine, request.cache, request.cache._session
        assert session is not None
        for done in range(1, request.budget + 1):
            logits = logits.to(transcript.ids.device)
            if self.logits is not None:
                self.logits += (logits.clone(),)
            scores = self.processors(transcript.ids, logits)
            if self.scores is not None:
                self.scores += (scores,)
            yield loop.first_pick(engine, session, scores, loop.Rules(self.sampled))[:, 0].tolist()
            if done < request.budget:
                new = transcript.ledger(done - 1, done)
                logits = cache._feed(engine, new.ids, new, more=request.budget - done)[:, 0]

    def _accept(self, tokens: list[int]) -> list[int]:
        """Record one token for each row. Returns the rows that a criterion on the host has ended."""
        transcript, running = self.transcript, self.transcript.running
        if self.pad is not None:
            tokens = [token if alive else self.pad for token, alive in zip(tokens, running, strict=True)]
        if any(alive and token == NO_TOKEN for token, alive in zip(tokens, running, strict=True)):
            raise RuntimeError("fastdecode: can't sample, because the logits hold nan or inf, or rule out every token")
        transcript.columns.append(tokens)
        if self.streamer is not None:
            self.streamer.put(torch.tensor(tokens, device="cpu"))
        done = self.criteria(transcript.ids, self.scores).tolist() if self.criteria else [False] * len(tokens)
        ended = [row for row, alive in enumerate(running) if alive and done[row]]
        transcript.running = [
            alive and not stop and token not in self.stops
            for alive, stop, token in zip(running, done, tokens, strict=True)
        ]
        transcript.continued.append([True] * len(tokens) if self.pad is None else transcript.running)
        return ended
