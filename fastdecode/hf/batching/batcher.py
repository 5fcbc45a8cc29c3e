"""Requests become rows, and the rows' tokens become transformers' outputs. One thread at a time may use it."""

import itertools
import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from fastdecode.cache.layout import Layout, graph_bucket
from fastdecode.cache.paged import PagedStore
from fastdecode.engine.drafters import Drafter
from fastdecode.engine.grammar import TOO_SLOW
from fastdecode.engine.graphs.capture import RECORDING
from fastdecode.engine.graphs.pools import import_trees
from fastdecode.engine.graphs.shape import Shape
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.row import NO_SLOT, Prompt, Row
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.engine.scoring import rank_chunk
from fastdecode.errors import CANT_SAMPLE
from fastdecode.families.choices import has_inactive_adapters
from fastdecode.hf.batching import fp8, settings, sizes
from fastdecode.hf.batching.config import dtypes_of
from fastdecode.hf.batching.processors import HostRules
from fastdecode.hf.batching.request import Request
from fastdecode.hf.drafts import Drafts
from fastdecode.hf.runtime import Use, runtime_of
from fastdecode.ops.modes import plain_modes
from fastdecode.ops.pick import NO_TOKEN

_MOST_SNAPSHOTS = 16  # of the places where prompts part, if the user has set no prefix cache
_OVERFLOW = (
    "fastdecode: the logits hold nan or inf, or rule out every token. The recurrent state may have overflowed float16: "
    "leave mamba_ssm_cache_dtype at auto."
)


class Batcher:
    """`longest` and `requests` describe the workload, where that is known. The store is allocated on first use."""

    def __init__(
        self, model: Any, config: Any, longest: int | None, requests: int | None, drafts: Drafts | None = None
    ) -> None:
        self.drafts = drafts  # `follow_model` notices a change
        self._model, self._config, self._workload = model, config, (longest, requests)
        self.dtypes = dtypes_of(config)
        self.owns_model = False  # nothing edits the model between requests, so none waits for a check of that
        self._chooses = False  # each row has its own adapter. That costs time, so it begins when a request names one.
        self._runner = self._current_runner(may_be_edited=True)
        if self._runner.capturer.compiles:
            import_trees()  # on the user's thread, before the manager's can
        self._layout = self._choose_layout()
        self.sizes = self._choose_sizes()
        self._own_prefixes: Prefixes | None = None
        self._scheduler: Scheduler | None = None
        self._requests: dict[Row, Request] = {}
        self._rows: dict[str, Row] = {}
        self._dropped: list[GenerationOutput] = []  # of the requests that have lost their adapter
        self._has_users_code = False  # in any request since the batch was last empty

    def _current_runner(self, may_be_edited: bool) -> Runner:
        runtime = runtime_of(self._model)
        runner = runtime.runner_for(self._model, Use.BATCH, on_all_ranks=False)
        if self._chooses:
            runner, self._adapters = runtime.choosing(self._model, may_be_edited)
        drafting = self.drafts and self.drafts.runner(self._model, runner, {})
        self.usable_drafts: Drafts | None = self.drafts if drafting else None
        return drafting or runner

    def _new_drafter(self) -> Drafter | None:
        budget = self._workload[0] or self.sizes.capacity
        return self.usable_drafts.drafter(self._runner, budget, timed=True) if self.usable_drafts else None

    def _choose_layout(self) -> Layout:
        spared = fp8.unfit_layers(self._runner) if self.dtypes.kv else ()
        return self._runner.layout.with_dtypes(replace(self.dtypes, spared=spared))

    def _begin_to_choose(self) -> None:
        self._chooses = True
        self.follow_model(may_be_edited=False)

    def _check_adapter(self, name: Any) -> None:
        """Raise unless a row can have this adapter, and get ready for one that has."""
        if name is None and not self._chooses:
            return
        adapters = self._adapters if self._chooses else runtime_of(self._model).choosing(self._model, True)[1]
        if cause := adapters.refusal(name):
            raise ValueError(cause)
        if not self._chooses:
            self._begin_to_choose()

    def _choose_sizes(self) -> Any:
        (longest, requests), limit = self._workload, runtime_of(self._model).options.max_length
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or 0
        longest = min(longest or limit, limit) if limit else longest
        own = sizes.choose(self._layout, self._config, context, longest, requests)
        least = partial(self._runner.consensus.least, "sizes its cache")
        return replace(own, slots=least(own.slots), pages=least(own.pages), capacity=least(own.capacity))

    def _prefixes(self) -> Prefixes | None:
        runner = self._runner
        if not self._config.allow_block_sharing:
            return None
        if runner.prefixes.budget:
            return runner.prefixes
        if self._own_prefixes is None:
            budget = runner.consensus.least("sizes its snapshots", sizes.allowance(runner.layout, self._config) // 16)
            self._own_prefixes = Prefixes(budget, _MOST_SNAPSHOTS)
            self._own_prefixes.follow(runner.prefixes.weights)
        return self._own_prefixes

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            scheduler = Scheduler(
                self._runner, PagedStore(self._layout, self.sizes), prefixes=self._prefixes(), runs_ahead=True
            )
            scheduler.drafter = self._new_drafter()
            scheduler.chunk_tokens = min(scheduler.chunk_tokens, sizes.chunk_tokens(self._config) or sys.maxsize)
            self._scheduler = scheduler
            for row in self._requests:
                self._scheduler.add(row)
        return self._scheduler

    def __len__(self) -> int:
        return len(self._requests) + len(self._dropped)

    def warm_up(self) -> None:
        """Allocate the store, and tune and capture the steps of each bucket, so that no request waits for one."""
        if has_inactive_adapters(self._model):
            self._begin_to_choose()
        runner, store = self._runner, self.scheduler.store
        buckets = {graph_bucket(rows) for rows in range(1, store.slots + 1)} if runner.capturer.compiles else ()
        logprobs = bool(self._config.return_logprobs)
        self.scheduler.stop_running_ahead()  # a capture's self-check overwrites its batch
        with plain_modes(runner.layout.device):
            for rows in sorted(buckets):  # all come first, because tuning drops the captured steps
                runner.tune(store, min(rows, store.slots), logprobs)
            for rows in sorted(buckets):
                size = min(rows, store.slots)
                longest = drafter.longest(size) if (drafter := self.scheduler.drafter) else 0
                runner.capture_steps(store, size, longest, logprobs)
            for rows in {1, min(4, store.slots)}:
                runner.capture_prefills(store, rows)
            for rows in range(1, store.slots + 1):  # the head, for the prompts that end in one pass
                runner.capturer.checked(Shape(rows))
            runner.late_pick_backend(logprobs)

    def follow_model(self, may_be_edited: bool) -> None:
        """Notice new weights or code. Raises `Obstacle` if the model can't be served any more.

        A small edit of a weight can't be detected. So where one is allowed, no new request copies any earlier state.
        """
        may_be_edited |= not (self._requests or self.owns_model)
        old, old_drafts = self._runner, self.usable_drafts
        runner = self._current_runner(may_be_edited)
        self._runner = runner
        if self._chooses:
            self._drop_rows_without_adapter()
        if may_be_edited or runner is not old:
            self._own_prefixes = None
            may_be_edited = True
        if runner.layout != old.layout:
            self.release_memory()
            self._layout = self._choose_layout()
            self.sizes = self._choose_sizes()
        elif scheduler := self._scheduler:
            prefixes = self._prefixes()
            if may_be_edited or (scheduler.sharing and not scheduler.sharing.is_current(prefixes)):
                scheduler.follow(runner, prefixes)
            if runner is not old or self.usable_drafts != old_drafts:
                scheduler.drafter = self._new_drafter()

    def _drop_rows_without_adapter(self) -> None:
        for row, request in list(self._requests.items()):
            if cause := self._adapters.refusal(row.adapter):
                self.cancel(request.id)
                self._dropped.append(request.failure(cause, row))

    def wait_for_device(self) -> None:
        if self._runner.layout.device.type == "cuda":
            with RECORDING:
                for part in self._runner.layout.by_device():
                    torch.cuda.synchronize(part.device)

    def release_memory(self) -> int:
        """Free the store, and return its size. The requests read their texts again."""
        scheduler, self._scheduler, self._own_prefixes = self._scheduler, None, None
        if scheduler is None:
            return 0
        scheduler.abandon()
        return scheduler.store.nbytes

    def add(self, request: Request) -> GenerationOutput | None:
        """Queue a request. Returns its last output if it is already over."""
        try:
            if request.id in self._rows:
                raise ValueError(f"fastdecode: a request with the id {request.id!r} is still running")
            row = self._row_for(request)
        except Exception as error:  # whatever is wrong with one request, the others go on
            return request.failure(error)
        if not (row.budget or row.prompt.on_read):
            return request.output(row, RequestStatus.FINISHED)
        assert request.rules is not None
        self._has_users_code = request.rules.has_users_code or (self._has_users_code and bool(self._requests))
        self.scheduler.add(row)
        self._requests[row], self._rows[request.id] = request, row
        return None

    def _row_for(self, request: Request) -> Row:
        self._check_adapter(request.own.get("adapter"))
        prompt = request.prompt = settings.read_prompt(request.prompt, self._runner.decoder.embedding.outputs)
        chosen, room = settings.merge(request.config, request.own), self.sizes.capacity - len(prompt)
        if room < 1:
            raise ValueError(f"fastdecode: the prompt has {len(prompt):,} tokens, and {self._limit()}")
        by_length = max(0, request.config.max_length - len(prompt)) if request.config.max_length else None
        budget = chosen.get("max_new_tokens", by_length)
        request.cut_short = budget is None or budget > room
        chosen["min_new_tokens"] = chosen.get("min_new_tokens", max(0, (request.config.min_length or 0) - len(prompt)))
        seed = f"{chosen.get('seed', request.seed)}/{request.sample}"
        sampling = settings.sampling(chosen, prompt, seed, bool(self._config.return_logprobs))
        budget = room if budget is None else min(budget, room)
        row = Row(NO_SLOT, list(prompt), budget=budget, sampling=sampling, dropout_seed=sampling.seed % (1 << 31))
        row.adapter = request.own.get("adapter")
        settings.check_range(sampling.logit_bias, self._runner.layout.vocabulary)
        if (count := chosen.get("prompt_logprobs")) is not None:
            row.prompt = Prompt(on_read=partial(self._rank_prompt, request, row, count))
        request.rules = HostRules(self._model, chosen, row, request.shared)
        return row

    def _rank_prompt(self, request: Request, row: Row, count: int, start: int, hidden: Tensor) -> None:
        request.prompt_logprobs[start:] = rank_chunk(self._runner, row, start, hidden, count)

    def _limit(self) -> str:
        return (
            f"a request can have {self.sizes.capacity:,} in all. That limit follows from the free memory or "
            "num_blocks, the model's context, and patch's max_length."
        )

    def cancel(self, request_id: str) -> None:
        if row := self._rows.pop(request_id, None):
            del self._requests[row]
            if self._scheduler:
                self._scheduler.remove(row)

    def fail_all(self, cause: object) -> list[GenerationOutput]:
        """Fail every request, and drop the store, which may be in any condition."""
        outputs = self._dropped + [request.failure(cause, row) for row, request in self._requests.items()]
        self.release_memory()
        self._requests, self._rows, self._dropped = {}, {}, []
        return outputs

    def step(self) -> list[GenerationOutput]:
        """Run one pass, and return the outputs that it gives."""
        if dropped := self._dropped:
            self._dropped = []
            return dropped
        if self._has_users_code and self.scheduler.sharing:
            self.scheduler.sharing.distrust_weights()
        began = time.perf_counter()
        rows = self.scheduler.step()
        now = time.perf_counter()
        outputs = []
        for row in rows:
            request = self._requests[row]
            request.began = began if request.began < 0 else request.began
            new = len(row.tokens) - row.start - request.reported
            request.reported += new
            if new and request.timestamps is not None:
                request.timestamps += [now] * (new - (row.tokens[-1] == NO_TOKEN))
            if row.slot == NO_SLOT:
                del self._requests[row], self._rows[request.id]
                outputs.append(self._last_output(request, row))
            elif new and request.streaming:
                outputs.append(request.output(row, RequestStatus.DECODING))
        return outputs + self._drop_slow_grammars(rows)

    def _drop_slow_grammars(self, moved: list[Row]) -> list[GenerationOutput]:
        """All rows wait for each one's mask, so fail a request whose grammar keeps taking too long."""
        running = {row: request for row in moved if (request := self._requests.get(row))}
        slow = {row: own.is_slow for row, each in running.items() if each.rules and (own := each.rules.constraint)}
        on_any_rank = self._runner.consensus.most("times its grammars", [*slow.values()]) if slow else []
        outputs = []
        for row in itertools.compress(slow, on_any_rank):
            self.cancel(running[row].id)
            outputs.append(running[row].failure(TOO_SLOW, row))
        return outputs

    def _last_output(self, request: Request, row: Row) -> GenerationOutput:
        assert request.rules is not None
        cause = request.rules.constraint and request.rules.constraint.error
        if error := request.rules.error:
            cause = f"fastdecode: a logits processor or stopping criterion failed: {type(error).__name__}: {error}"
        if cause:  # the last token may not have passed the processors or the grammar
            return request.failure(cause, replace(row, tokens=[*row.tokens[:-1], NO_TOKEN]))
        if row.tokens[-1] == NO_TOKEN:
            return request.failure(_OVERFLOW if self._layout.dtypes.may_overflow else CANT_SAMPLE, row)
        if request.cut_short and row.tokens[-1] not in row.sampling.stops and not request.rules.has_ended:
            return request.failure(f"fastdecode: the text has run out of room: {self._limit()}", row)
        return request.output(row, RequestStatus.FINISHED)
