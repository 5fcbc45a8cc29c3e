"""Greedy and sampled generation: our `_sample`."""

import functools
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor

from fastdecode.engine import loop, prompts, speculate
from fastdecode.engine.drafts import Drafter
from fastdecode.hf import rules as recognise
from fastdecode.hf.ledger import UNKNOWN, Ledger
from fastdecode.hf.request import Request
from fastdecode.hf.speculation import CARRIER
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
        self.speculation = getattr(config, CARRIER, None)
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
        from_ids_alone = not cache.get_seq_length() and turn.inputs.dim() == 2
        epoch = engine.prefixes.drop_if_stale()
        logits = cache._feed(engine, turn.inputs, turn.new, revived=turn.revived, more=request.budget)[:, 0]
        fixed_positions = not engine.decoder.stretches(session.longest + request.budget - 1)
        drafter = self._drafter(fixed_positions)
        rules = self._rules() if fixed_positions and (not drafter or self._rows_are_independent()) else None
        engine.report.picks["on the host" if rules is None else "in the step"] += 1
        if rules is None:
            source = self._hosted(logits, drafter)
        elif drafter:
            ends = functools.partial(self._ends, transcript.ids) if self.criteria else None
            source = speculate.chain(engine, session, logits, rules, request.budget, drafter, ends)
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
        if (rules is not None or drafter) and len(transcript.columns) > 1:
            cache._ledger += transcript.ledger(0, -1)
        if from_ids_alone and len(transcript.columns) > 1:
            prompts.keep_texts(engine, session, cache._ledger.ids, cache._ledger.fed, epoch)
        if self.streamer is not None:
            self.streamer.end()

    def _rules(self) -> loop.Rules | None:
        """The rules under which the device can go from token to token by itself, if it can."""
        if self.scores is not None or self.logits is not None:
            return None
        return recognise.as_rules(self.processors, self.sampled, self.stops, self.transcript.ids)

    def _drafter(self, fixed_positions: bool) -> Drafter | None:
        engine, ledger = self.request.engine, self.request.cache._ledger
        if self.speculation is None:
            return None
        if engine.hooked or not fixed_positions:
            cause = (
                "a hook would see rejected tokens"
                if engine.hooked
                else "the text may pass the length where RoPE stretches"
            )
            engine.report.warn(f"decoding without drafts, because {cause}")
            return None
        known = ledger.fed & (ledger.ids != UNKNOWN)
        return self.speculation.drafter(
            engine, [row[mask].tolist() for row, mask in zip(ledger.ids, known, strict=True)]
        )

    def _rows_are_independent(self) -> bool:
        """Whether a row can run ahead of the others: its end must follow from its own tokens, and change no other's."""
        alone = len(self.transcript.running) == 1 or self.pad is not None
        return not self.criteria or (alone and recognise.are_stop_strings(self.criteria))

    def _ends(self, prompt: Tensor, row: int, tokens: list[int]) -> bool:
        return bool(self.criteria(torch.cat([prompt[row], prompt.new_tensor(tokens)])[None], None))

    def _hosted(self, logits: Tensor, drafter: Drafter | None) -> Generator[list[int], None, None]:
        """The same captured steps, with the logits passing through the processors on their way to each token."""
        request, transcript = self.request, self.transcript
        engine, cache, session = request.engine, request.cache, request.cache._session
        assert session is not None
        lookahead = speculate.Lookahead(engine, session, drafter) if drafter else None
        with suppress(GeneratorExit):
            for done in range(1, request.budget + 1):
                logits = logits.to(transcript.ids.device)
                if self.logits is not None:
                    self.logits += (logits.clone(),)
                scores = self.processors(transcript.ids, logits)
                if self.scores is not None:
                    self.scores += (scores,)
                yield loop.first_pick(engine, session, scores, loop.Rules(self.sampled))[:, 0].tolist()
                if done < request.budget and lookahead:
                    logits = lookahead.feed(transcript.columns[-1], transcript.continued[-1], request.budget - done - 1)
                elif done < request.budget:
                    new = transcript.ledger(done - 1, done)
                    logits = cache._feed(engine, new.ids, new, more=request.budget - done)[:, 0]
        if lookahead:
            lookahead.settle()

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
