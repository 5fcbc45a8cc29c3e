"""Greedy and sampled generation: our `_sample`."""

import functools
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from fastdecode import families
from fastdecode.engine import loop, prompts, speculate
from fastdecode.engine.drafts import Drafter
from fastdecode.engine.session import Session
from fastdecode.errors import Obstacle
from fastdecode.hf import inputs, served
from fastdecode.hf import rules as recognise
from fastdecode.hf.ledger import UNKNOWN, Ledger
from fastdecode.hf.request import Request
from fastdecode.hf.runtime import runtime_of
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
        self.criteria = recognise.other_criteria(criteria)
        # As in stock code, finished rows are padded only if some criterion has an EOS. Otherwise they go on.
        pads = any(hasattr(each, "eos_token_id") for each in criteria) and config._pad_token_tensor is not None
        self.pad = int(config._pad_token_tensor.flatten()[0]) if pads else None
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        self.users_code = served.is_users_code([*processors, *criteria, streamer]) or request.engine.hooked
        self.watched = self.users_code and request.held  # the cache has to be current at every token
        self.fell_back = False
        # Stock code goes on feeding a finished row. So do we, if anyone can tell, and put its state back at the end.
        recorded = self.scores is not None or self.logits is not None
        self.feeds_finished = recorded or served.is_users_code(processors) or request.engine.hooked
        self.feeds_finished |= self.watched and request.mirror is not None
        self._put_back: list[Callable[[], None]] = []
        self._parked: set[int] = set()

    def run(self) -> None:
        request, transcript = self.request, self.transcript
        engine, cache, turn, session = request.engine, request.cache, request.turn, request.cache._session
        assert session is not None
        from_ids_alone = not cache.get_seq_length() and turn.inputs.dim() == 2
        epoch = engine.prefixes.drop_if_stale()
        logits = cache._feed(engine, turn.inputs, turn.new, revived=turn.revived, more=request.budget)[:, 0]
        fixed_positions = not engine.decoder.stretches(session.longest + request.budget - 1)
        drafter, start = self._drafter(fixed_positions), cache.get_seq_length()
        free_running = fixed_positions and not self.watched and not engine.hooked
        rules = self._rules() if free_running and (not drafter or self._rows_are_independent()) else None
        engine.report.picks["on the host" if rules is None else "in the step"] += 1
        if rules is None:
            self._hosted(logits, drafter)
        elif drafter:
            ends = functools.partial(self._ends, transcript.ids) if self.criteria else None
            self._drain(speculate.chain(engine, session, logits, rules, request.budget, drafter, ends), session)
        else:
            ahead = engine.layout.device.type == "cuda" and not self.criteria and not self.users_code
            self._drain(loop.chain(engine, session, logits, rules, request.budget, ahead), session)
        if any(transcript.running) and len(transcript.columns) < request.budget:  # the model has changed
            self._record(start)
            self._follow_model()
            self._hosted(self._feed(), None)
        for put_back in self._put_back:
            put_back()
        self._record(start)
        if from_ids_alone and len(transcript.columns) > 1 and not self.watched and request.engine is engine:
            prompts.keep_texts(engine, session, cache._ledger.ids, cache._ledger.fed, -1 if self.fell_back else epoch)

    def _drain(self, source: Generator[list[int], None, None], session: Session) -> None:
        with closing(source):
            for tokens in source:
                ended = self._accept(tokens)
                if not any(self.transcript.running):
                    break
                if ended and self.pad is not None:
                    loop.retire(session, ended)
                if self._model_changed():
                    break

    def _record(self, start: int) -> None:
        """Note in the cache's ledger all the new columns but the last, which is not in the state."""
        cache, ledger = self.request.cache, self.request.cache._ledger
        if len(self.transcript.columns) > 1:
            before = Ledger(ledger.ids[:, :start], ledger.fed[:, :start], ledger.skipped[:, :start])
            cache._ledger = before + self.transcript.ledger(0, -1)

    def _model_changed(self) -> bool:
        return self.users_code and not self.fell_back and runtime_of(self.request.model).changed(self.request.engine)

    def _follow_model(self) -> None:
        request, runtime = self.request, runtime_of(self.request.model)
        try:
            families.check_entry(request.model, calls_forward=False)
            request.engine = runtime.engine(request.model)
            request.cache._bind(request.model, request.engine, len(self.transcript.running))
            self.feeds_finished |= request.engine.hooked
        except Obstacle as obstacle:
            runtime.report.fall_back(str(obstacle))
            self.fell_back = self.feeds_finished = True

    def _park_finished(self) -> None:
        request = self.request
        if rows := [row for row, on in enumerate(self.transcript.continued[-1]) if not on and row not in self._parked]:
            self._put_back.append(request.cache._checkpoint(request.engine, rows))
            self._parked.update(rows)

    def _feed(self) -> Tensor:
        """Take in the latest column, and return the logits after it."""
        request, done = self.request, len(self.transcript.columns)
        cache, new = request.cache, self.transcript.ledger(done - 1, done)
        if self.feeds_finished:
            self._park_finished()
            new = Ledger.of(new.ids, torch.ones_like(new.fed))
        if not self.fell_back:
            return cache._feed(request.engine, new.ids, new, more=request.budget - done)[:, 0]
        device, mask = request.engine.layout.device, (cache._ledger + new).fed.long()
        output = request.model(new.ids.to(device), attention_mask=mask.to(device), past_key_values=cache)
        return output.logits[:, -1].to(torch.float32, copy=True)

    def _rules(self) -> loop.Rules | None:
        """The rules under which the device can go from token to token by itself, if it can."""
        if self.scores is not None or self.logits is not None:
            return None
        return recognise.as_rules(self.processors, self.sampled, self.stops, self.transcript.ids)

    def _drafter(self, fixed_positions: bool) -> Drafter | None:
        engine, ledger = self.request.engine, self.request.cache._ledger
        if self.speculation is None or self.watched:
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
        return not self.users_code and (not self.criteria or (alone and recognise.are_stop_strings(self.criteria)))

    def _ends(self, prompt: Tensor, row: int, tokens: list[int]) -> bool:
        return bool(self.criteria(torch.cat([prompt[row], prompt.new_tensor(tokens)])[None], None))

    def _hosted(self, logits: Tensor, drafter: Drafter | None) -> None:
        """The same captured steps, with the logits passing through the processors on their way to each token."""
        request, transcript = self.request, self.transcript
        engine, cache, session = request.engine, request.cache, request.cache._session
        assert session is not None
        lookahead = speculate.Lookahead(engine, session, drafter) if drafter else None
        while True:
            columns = cache.get_seq_length()
            if self.watched and request.mirror:
                request.mirror.show()
            logits = logits.to(transcript.ids.device)
            if self.logits is not None:
                self.logits += (logits.clone(),)
            scores = self.processors(transcript.ids, logits)
            if self.scores is not None:
                self.scores += (scores,)
            self._accept(self._pick(session, scores))
            inputs.check_unmoved(columns, cache.get_seq_length())
            if self.watched and request.mirror:
                request.mirror.take_edits()
            room = request.budget - len(transcript.columns)
            if not room or not any(transcript.running):
                break
            changed = self._model_changed()
            if lookahead and (changed or (self.feeds_finished and not all(transcript.continued[-1]))):
                lookahead.settle()
                lookahead = None
                self._record(columns)
            if changed:
                self._follow_model()
            if lookahead:
                logits = lookahead.feed(transcript.columns[-1], transcript.continued[-1], room - 1)
            else:
                logits = self._feed()
        if lookahead:
            lookahead.settle()

    def _pick(self, session: Session, scores: Tensor) -> list[int]:
        if scores.shape == session.state.buffers.logits.shape and scores.dtype == torch.float32:
            return loop.first_pick(self.request.engine, session, scores, loop.Rules(self.sampled))[:, 0].tolist()
        picks = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self.sampled else scores.argmax(-1)
        inputs.check_ids(picks, self.request.engine.decoder.embedding.outputs)
        return picks.tolist()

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
