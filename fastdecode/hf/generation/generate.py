"""`generate` on a patched model: the call becomes rows, and their tokens become columns."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from fastdecode.blocks.base import NO_RECORDS
from fastdecode.cache.store import Store
from fastdecode.engine.row import Row, Sampling, new_seeds
from fastdecode.engine.scheduler import Scheduler
from fastdecode.errors import Obstacle
from fastdecode.guard.entry import check_entry
from fastdecode.guard.watch import WeightWatch
from fastdecode.hf import inputs, media, rules, served
from fastdecode.hf.cache import Cache
from fastdecode.hf.generation import route
from fastdecode.hf.generation.ahead import Lookahead, can_undo_steps
from fastdecode.hf.generation.columns import Columns
from fastdecode.hf.generation.request import Request
from fastdecode.hf.generation.route import Route
from fastdecode.hf.ranks import on_all_ranks, share_the_clock
from fastdecode.hf.runtime import runtime_of, stock_class
from fastdecode.hf.state.ledger import Ledger
from fastdecode.hf.state.mirror import noted_ledger
from fastdecode.hf.state.recording import check_stock_can_record
from fastdecode.hf.state.texts import Texts
from fastdecode.ops.modes import plain_modes

_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


class Generates:
    """Overrides of a model's methods, in the order in which stock's `generate` calls them."""

    @on_all_ranks
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        cache = inputs.take_cache(kwargs)
        candidates = (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
        prompt = next((each for each in candidates if isinstance(each, Tensor)), None)
        if prompt is not None:
            cached = 0
            with suppress(ValueError):  # a stock cache with no attention layer may refuse to tell
                cached = 0 if cache is None else int(cache.get_seq_length())
            inputs.check_shapes(prompt, kwargs.get("attention_mask"), cached)
        if isinstance(cache, Cache) and cache.texts:
            media.restore_rope_shifts(self, cache.texts.ledger)
        elif media.rope_shifts(self) is not None and (ledger := noted_ledger(cache)):
            media.restore_rope_shifts(self, ledger)
        named = dict(zip(_PARAMETERS, args, strict=False)) | {key: kwargs[key] for key in _PARAMETERS if key in kwargs}
        kwargs[route.KEY] = chosen = Route()
        if not isinstance(named.get("custom_generate"), str):
            chosen.take_outputs(kwargs)
        try:
            served.check_generate_arguments(named)
            chosen.take_assistant(self, kwargs)
        except Obstacle as obstacle:
            chosen.obstacle = Obstacle(str(obstacle))
            if isinstance(named.get("custom_generate"), str):  # that gets the arguments as they are
                del kwargs[route.KEY]
                runtime_of(self).report.fall_back(str(obstacle))
        # transformers 5.17 skips the cached tokens only if it finds the cache under the usual name.
        name = self.fastdecode_cache_name
        names = () if cache is None else (name, inputs.CACHE_FIELD) if isinstance(cache, Cache) else (name,)
        return chosen.finish(stock_class(self).generate(self, *args, **kwargs, **dict.fromkeys(names, cache)))

    def _prepare_generation_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = kwargs.pop(route.KEY, None)
        config, model_kwargs = stock_class(self)._prepare_generation_config(self, *args, **kwargs)
        if chosen:
            chosen.take_lookup(config)
            model_kwargs[route.KEY] = chosen
        return config, model_kwargs

    def _validate_model_kwargs(self: Any, kwargs: dict[str, Any]) -> None:
        """A class of the user's own need not name a cache or a mask for the fast path to take them."""
        others = kwargs.keys() - {*served.CACHE_NAMES, "attention_mask", route.KEY}
        stock_class(self)._validate_model_kwargs(self, {key: kwargs[key] for key in others})

    def _prepare_cache_for_generation(self: Any, config: Any, kwargs: dict[str, Any], *rest: Any) -> None:
        chosen = kwargs.pop(route.KEY, None) or Route()
        if chosen.judge_config(self, config, kwargs, cache_arguments=rest):
            kwargs[route.KEY] = chosen

    def _get_stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        share_the_clock(self, criteria := stock_class(self)._get_stopping_criteria(self, *args, **kwargs))
        return criteria

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        chosen, callbacks = model_kwargs.pop(route.KEY, None) or Route(), (logits_processor, stopping_criteria)
        request = chosen.open(self, input_ids, generation_config, callbacks, synced_gpus, model_kwargs)
        if request is None:
            return stock_class(self)._sample(
                self, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer,
                **model_kwargs,
            )  # fmt: skip
        columns = Columns(input_ids, request.budget, logits_processor, stopping_criteria, generation_config, streamer)
        generation = Generation(request, columns, chosen)
        request.serve(generation.run, not (columns.has_users_code or request.runner.hooked))
        if streamer is not None:
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return columns.ids
        cache = {inputs.CACHE_FIELD: request.users_cache if chosen.returns_cache else None}
        output = GenerateDecoderOnlyOutput(columns.ids, columns.scores, columns.logits, **cache)
        if chosen.recording:
            chosen.recording.add_to(output, by_step=True)
        if chosen.logprobs:
            output["logprobs"] = columns.logprobs(generation.logprobs)
        return output

    def _beam_search(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        """Stock's search, which steps through `forward` and reorders our cache."""
        chosen, callbacks = model_kwargs.pop(route.KEY, None) or Route(), (logits_processor, stopping_criteria)
        search = partial(
            stock_class(self)._beam_search, self, input_ids, logits_processor, stopping_criteria, generation_config
        )
        request = chosen.open(self, input_ids, generation_config, callbacks, synced_gpus, model_kwargs)
        if request is None:
            return search(synced_gpus, **model_kwargs)
        generation_config.use_cache = True
        runtime_of(self).report.picks["on the host"] += 1
        inputs.take_cache(model_kwargs)
        model_kwargs.pop("position_ids", None)  # they were checked, and stock's would count from any right padding
        model_kwargs |= {inputs.CACHE_FIELD: request.cache, "use_cache": True}

        def run() -> Any:
            if (shifts := request.turn.new.shifts) is not None:
                request.texts.follow(replace(request.texts.ledger, shifts=shifts))
            return search(synced_gpus, **model_kwargs)

        output = request.serve(run, only_appends=False)
        if not generation_config.return_dict_in_generate:
            return output
        cache = {inputs.CACHE_FIELD: request.users_cache if chosen.returns_cache else None}
        return type(output)(**(dict(output) | cache))


def _end_draft(scheduler: Scheduler, texts: Texts) -> None:
    """Commit a draft from within the user's code, during which the lease is paused."""
    if scheduler.accepted:
        texts.lease.resume(scheduler.store)
        scheduler.end_draft()
        texts.lease.pause()


class Generation:
    """One greedy or sampled call. Tokens are picked in the step, or on the host if processors must see the logits."""

    def __init__(self, request: Request, columns: Columns, chosen: Route) -> None:
        self._request, self._columns, self._route = request, columns, chosen
        self._texts, self._rows = request.texts, request.texts.rows
        hooked = request.runner.hooked
        self._users_code = columns.has_users_code or hooked
        self._watched = self._users_code and request.held  # the cache has to be current at every token
        # Stock code goes on feeding a finished row. That is done here too if the user can see its logits or states, or
        # gets a stock cache from a model that they may change. The row's own state is put back at the end.
        shown = columns.shows_logits or hooked or chosen.recording is not None
        mirrored = self._users_code and request.mirror is not None
        self._feeds_finished = ((shown or mirrored) and columns.pads) or (mirrored and request.held)
        self.logprobs: list[list[float]] = [[] for _ in self._rows]
        self._scheduler: Scheduler | None = None
        self._lookahead: Lookahead | None = None  # if the host runs ahead of a streamer of the user's own
        self._put_back: dict[Row, Callable[[], None]] = {}
        self._model_changed = False
        self._first_turn = not self._texts.ledger.columns
        self._seeds = new_seeds(len(self._rows), request.runner.layout.device) if columns.sampled else None
        self._samplings: list[Sampling] = []
        self._prompt = self._texts.ledger  # and then the ledger with this call's prompt in it

    def run(self) -> None:
        request, columns, texts = self._request, self._columns, self._texts
        self._prompt = texts.begin(request.turn)
        scheduler, on_host = self._schedule()
        while not columns.done:
            self._scheduler = scheduler
            scheduler.step(self._choose if on_host else None)
            if not on_host:
                self._collect(scheduler)
            if self._model_changed and not columns.done:
                if not self._follow_model():
                    self._finish_on_stock_code()
                    break
                records = self._route.recording.records if self._route.recording else NO_RECORDS
                scheduler = Scheduler(request.runner, texts.store, self._rows_that_go_on(), records=records)
                on_host = True
            self._park_finished()
        if self._feeds_finished and request.mirror:  # while the finished rows are as stock code would leave them
            self._record(len(columns) - 1)
            request.mirror.write()
        for put_back in dict.fromkeys(self._put_back.values()):
            put_back()
        self._record(len(columns) - 1)
        texts.follow(texts.ledger.first(self._prompt.columns) + columns.ledger(0, len(columns) - 1))
        if not self._users_code and len(columns) > 1 and request.turn.embeddings is None:  # it may have edited weights
            for row in self._rows:
                scheduler.sharing.snapshot(row)

    def _schedule(self) -> tuple[Scheduler, bool]:
        """A scheduler with the rows in it, and whether their tokens must be picked on the host."""
        runner, columns, budget = self._request.runner, self._columns, self._request.budget
        drafts = self._route.draft_tokens > 0 and not self._watched
        stretches = runner.decoder.stretches(max(len(row.tokens) for row in self._rows) + budget - 1)
        recording = self._route.recording
        against_drafts = {
            "a hook would see rejected tokens": runner.hooked,
            "the recorded states would see rejected tokens": recording,
            "the text may pass RoPE's original length": stretches,
            "a layer that is called as a module has active dropout": runner.decoder.calls_dropout,
        }
        if drafts and (cause := next((cause for cause, holds in against_drafts.items() if holds), None)):
            runner.report.warn(f"decoding without drafts, because {cause}")
            drafts = False
        # With drafts, rows run ahead of each other: a row's end must follow from its own tokens, and change no other's.
        independent = not self._users_code and columns.ends_are_independent
        in_step: list[Sampling] = []
        on_host = self._watched or served.is_users_code(columns.processors)
        if not on_host and (not drafts or (independent and not columns.returns_logits)):
            in_step = rules.as_samplings(columns.processors, columns.stops, columns.ids, self._seeds)
        self._samplings = rules.as_samplings([], (), columns.ids, self._seeds)
        for row, sampling in zip(self._rows, in_step or self._samplings, strict=True):
            sampling = replace(sampling, logprobs=True) if in_step and self._route.logprobs else sampling
            row.generate(sampling, budget, columns.end_of(row.slot) if drafts and in_step else None)
            row.logprobs = self.logprobs[row.slot]
        records = recording.records if recording else NO_RECORDS
        if in_step and columns.returns_logits:
            records = records._replace(logits=columns.logits is not None, scores=columns.scores is not None)
        runner.report.picks["in the step" if in_step else "on the host"] += 1
        runs_ahead = bool(in_step) and not (drafts or columns.criteria or runner.hooked or self._feeds_finished)
        if runs_ahead and self._users_code:  # which is then a streamer, with no cache to look at
            runs_ahead = can_undo_steps(runner, len(self._rows))
        scheduler = Scheduler(
            runner,
            self._texts.store,
            self._rows,
            drafter=self._route.drafter(runner, self._rows) if drafts else None,
            runs_ahead=runs_ahead,
            shares=self._first_turn,
            records=records,
        )
        if runs_ahead and self._users_code:
            self._lookahead = Lookahead(scheduler, len(self._rows), runtime_of(self._request.model).edits)
        return scheduler, not in_step

    def _collect(self, scheduler: Scheduler) -> None:
        """Make a column of each position that every running row has reached."""
        columns = self._columns
        while not columns.done:
            live = [row for row, goes_on in zip(self._rows, columns.going_on, strict=True) if goes_on]
            if any(len(row.tokens) - row.start <= len(columns) for row in live):
                return
            self._take_records()
            with self._lookahead.guarding() if self._lookahead else nullcontext():
                columns.add({row.slot: row.tokens[row.start + len(columns)] for row in live})
            if self._feeds_finished:
                scheduler.rows = self._rows_that_go_on()
            else:
                for row in live if columns.has_users_code else ():  # a criterion may have edited the ids
                    row.tokens[-1] = columns.tokens[-1][row.slot]
                scheduler.rows = [row for row in scheduler.rows if columns.going_on[row.slot]]
            self._notice_change()
            if self._model_changed and self._lookahead:
                self._lookahead.undo()

    def _take_records(self) -> None:
        """Keep what the passes that led to the next column have recorded."""
        scheduler, columns = self._scheduler, self._columns
        if not (scheduler and scheduler.recorded):
            return
        latest = scheduler.recorded[-1][1]
        columns.show(logits=latest.get(("logits", 0)), scores=latest.get(("scores", 0)))
        if self._route.recording:
            self._route.recording.take(scheduler, None if len(columns) else self._request.turn.new.fed)
        scheduler.recorded.clear()

    def _choose(self, rows: list[Row], logits: Tensor) -> bool:
        """Pass one column's logits through the user's processors, and pick."""
        request, columns, texts = self._request, self._columns, self._texts
        if self._watched:
            self._record(len(columns))
        if len(rows) == len(self._rows):
            whole = logits[:, -1].to(columns.ids.device, torch.float32, copy=True)
        else:
            whole = logits.new_zeros(len(self._rows), logits.shape[2], device=columns.ids.device)
            whole[[row.slot for row in rows]] = logits[:, -1].to(whole)
        before, going_on, edits = texts.ledger.columns, columns.going_on, self._weight_edits()
        store = texts.store
        texts.lease.pause()
        if self._watched and request.mirror:
            request.mirror.show()
        self._take_records()
        with self._guarding_draft():
            scores = columns.process(whole)
        picks = self._pick(store, scores)
        if self._route.logprobs:
            chances = scores.float().log_softmax(-1)[range(len(picks)), picks].tolist()
            for found, chance in zip(self.logprobs, chances, strict=True):
                found[len(columns) :] = [*[0.0] * (len(columns) - len(found)), chance]
        with self._guarding_draft():
            columns.add(dict(enumerate(picks)))
        inputs.check_unmoved(before, texts.ledger.columns if request.cache.texts is texts else 0)
        texts.lease.resume(store)
        if self._watched and request.mirror:
            request.mirror.take_edits()
        self._notice_change()
        for row in rows:
            self._give_latest(row)
        changed = self._model_changed or edits != self._weight_edits()
        return not changed and not (self._feeds_finished and columns.going_on != going_on)

    def _guarding_draft(self) -> AbstractContextManager[object]:
        """End the draft before the user's code uses a weight, so that an edit reaches the next token and no earlier."""
        in_draft = self._users_code and self._scheduler and self._scheduler.accepted
        return self._weight_watch if in_draft else nullcontext()

    @cached_property
    def _weight_watch(self) -> WeightWatch:
        assert self._scheduler is not None
        return WeightWatch(self._request.runner.prefixes.weights, partial(_end_draft, self._scheduler, self._texts))

    def _weight_edits(self) -> int:
        """An edit in place needs no new runner, but the rest of a draft was verified without it."""
        return runtime_of(self._request.model).edits() if self._users_code and self._route.draft_tokens else 0

    def _pick(self, store: Store, scores: Tensor) -> list[int]:
        runner = self._request.runner
        if scores.shape != (len(self._rows), runner.layout.vocabulary) or scores.dtype != torch.float32:
            picks = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._columns.sampled else scores.argmax(-1)
            inputs.check_ids(picks, runner.decoder.embedding.outputs)
            return picks.tolist()
        for row, sampling in zip(self._rows, self._samplings, strict=True):
            row.sampling = sampling
        with plain_modes(runner.layout.device):
            read = runner.pick(store, self._rows, scores).picks
        assert read is not None
        return [token for (token,) in read()[0]]

    def _give_latest(self, row: Row) -> None:
        columns = self._columns
        goes_on = not columns.done and (columns.going_on[row.slot] or self._feeds_finished)
        row.tokens.append(columns.tokens[-1][row.slot])
        row.budget = self._request.budget - len(columns) if goes_on else 0

    def _rows_that_go_on(self) -> list[Row]:
        for row in self._rows:
            row.drop_unfed()
            self._give_latest(row)
        return [row for row in self._rows if row.budget]

    def _record(self, count: int) -> None:
        """Note in the ledger that the prompt and the first `count` new columns have been fed."""
        texts = self._texts
        ledger = texts.ledger if texts.ledger.columns >= self._prompt.columns else self._prompt
        new = self._columns.ledger(ledger.columns - self._prompt.columns, count)
        texts.ledger = ledger + (Ledger.of(new.ids, torch.ones_like(new.fed)) if self._feeds_finished else new)

    def _park_finished(self) -> None:
        if not self._feeds_finished or self._columns.done:
            return
        finished = (row for row, goes_on in zip(self._rows, self._columns.going_on, strict=True) if not goes_on)
        if rows := [row for row in finished if row not in self._put_back]:
            restore = self._texts.checkpoint(self._request.budget, rows)
            self._put_back |= dict.fromkeys(rows, restore)

    def _notice_change(self) -> None:
        if self._users_code and not self._model_changed:
            self._model_changed = runtime_of(self._request.model).changed(self._request.runner)

    def _follow_model(self) -> bool:
        """The user's code has changed the model. Returns whether the fast path can go on."""
        request, runtime = self._request, runtime_of(self._request.model)
        self._record(len(self._columns) - 1)
        try:
            check_entry(request.model, calls_forward=False)
            request.runner = runtime.runner(request.model)
        except Obstacle as obstacle:
            check_stock_can_record(self._route.states, obstacle)
            runtime.report.fall_back(str(obstacle))
            return False
        request.cache.bind(request.model, request.runner, len(self._rows))
        self._texts.lease.prepare(max(self._texts.lengths), 0, request.hooks_look)
        self._feeds_finished |= request.runner.hooked and self._columns.pads
        self._model_changed = False
        return True

    def _finish_on_stock_code(self) -> None:
        request, columns, self._feeds_finished = self._request, self._columns, True
        while not columns.done:
            self._park_finished()
            self._texts.follow(self._texts.ledger)
            ids = columns.ids[:, -1:].to(request.runner.layout.device)
            mask = torch.nn.functional.pad(self._texts.ledger.fed.long(), (0, 1), value=1).to(ids.device)
            recording = self._route.recording
            options = {"output_hidden_states": True} if recording else {}
            output = request.model(ids, attention_mask=mask, past_key_values=request.cache, **options)
            if recording:
                recording.take_stocks(output.hidden_states)
            self._choose(self._rows, output.logits)
