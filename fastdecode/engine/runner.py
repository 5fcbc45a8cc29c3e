"""Runs the passes that the scheduler plans, and picks tokens. It changes no row."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, Pass, Records
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.frame import Frame
from fastdecode.blocks.traffic import Traffic
from fastdecode.cache.layout import graph_bucket, step_bucket
from fastdecode.cache.paged import PagedStore
from fastdecode.cache.pool import Pool
from fastdecode.cache.store import Store
from fastdecode.engine import packing, steps
from fastdecode.engine.batch import Batch, Picks, on_host, padded, placed
from fastdecode.engine.graphs.capturer import CapturedStep, Capturer, Kind
from fastdecode.engine.graphs.compiled import Programs
from fastdecode.engine.graphs.shape import MOST_TOKENS, Shape
from fastdecode.engine.late_pick import pick_late
from fastdecode.engine.options import Options
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.ranking import Ranked
from fastdecode.engine.recorded import Found, gather
from fastdecode.engine.report import Report
from fastdecode.engine.row import Row
from fastdecode.native.tape import Tape

# A chunk of more tokens keeps a GPU busy for longer than the host needs to launch its kernels.
PREFILL_TOKENS = {"cuda": (64, 128, 256, 512, 1024, 2048)}
QUEUES_STEPS = ("cuda",)  # on these devices the host can queue a step while the one before it runs
# From this many rows on, a plain step is faster with logs of recent inputs than if it writes the state.
FEWEST_REPLAYED = {"native": 4, "triton": 8}
WIDTHS = (2, 4, 8, 16)  # tokens a row in the verifying steps, each of which is captured once
_NO_LOGITS = torch.empty(0, device="cpu")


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


class Runner:
    """A decoder at fixed addresses, with its idle stores and captured steps. Call it under `plain_modes`.

    With `hooked`, a pass calls hooks of the user's. It isn't compiled, and takes the whole batch and prompt at once.
    """

    def __init__(self, decoder: Decoder, options: Options, report: Report, programs: Programs) -> None:
        self.decoder, self.layout, self.report, self.hooked = decoder, decoder.layout(), report, decoder.hooked
        wanted = self.layout.device.type == "cuda" if options.compile is None else options.compile
        # The self-check has to repeat a step, and compiled code draws other random numbers than a module does.
        compiles = wanted and not (self.hooked or decoder.calls_dropout)
        self.capturer = Capturer(decoder, options.backend, compiles, report, programs)
        self.consensus = self.capturer.consensus
        self._has_logs = bool(self.layout.logs())
        self._is_split = bool(self.consensus)
        self.pool = Pool(self.layout, options.max_length, pads_batches=self.capturer.compiles)
        self.prefixes = Prefixes(options.prefix_cache_bytes)
        self.variant: object = None  # tells its snapshots from those of another runner with the same `prefixes`
        # The ops' Python is several times faster in one go than between kernels, which empty the CPU's caches. But
        # Ctrl-C has to wait for a tape to end, and in a large model the Python doesn't matter.
        small = sum(weight.nbytes for weight in decoder.weights()) <= 1 << 32
        self._tapes_prefills = small and not (self.capturer.has_foreign_modules or self.hooked or decoder.stages)

    @property
    def can_run_ahead(self) -> bool:
        return self.layout.device.type in QUEUES_STEPS

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic(replace(self.decoder, draft=None))

    def seed_dropout(self, row: Row) -> None:
        """Give the row new masks, from torch's generator, so that `torch.manual_seed` repeats them."""
        if self.decoder.drops:
            row.dropout_seed = int(torch.randint(1 << 31, (), device="cpu"))

    def run(self, store: Store, plan: Plan) -> Result:
        if self.hooked:  # a hook may look at the cache, when it is too late to do this
            store.wipe_unfilled([row.fed for row in plan.rows])
        slots = [row.slot for row in plan.rows]
        replays = plan.kind == "step" and self._replays(store, len(slots), plan)
        if not replays:
            store.settle(slots)
        if plan.kind == "prefill":
            return self._prefill(store, plan)
        self._agree(store, plan)
        logprobs = plan.rows[0].sampling.logprobs
        step = self.step(store, len(slots), plan.width, plan.sampled, logprobs, plan.records, replays)
        step.batch.load(self.decoder, store, plan.rows, plan.tokens)
        if step.batch.frame:
            _begin(step.batch.frame, plan)
        return self.run_loaded(store, plan, step)

    def _replays(self, store: Store, rows: int, plan: Plan | None = None) -> bool:
        """Whether a step logs its inputs. Drafts need that, and then the plain steps between them go on with it."""
        if not self._has_logs:
            return False
        if plan and plan.width > 1:
            return True
        if self.hooked or store.private or (plan and (plan.records.states or plan.writes_state)):
            return False
        if plan and plan.follows_draft:
            return True
        return self.padded_rows(store, rows) >= FEWEST_REPLAYED.get(self.capturer.context.backend, math.inf)

    def _note_logged(self, store: Store, batch: Batch) -> None:
        if store.logs and batch.cursors is not None:
            store.logs.note_step(batch.held_slots, self.capturer.context.backend)

    def _agree(self, store: Store, plan: Plan) -> None:
        if self._is_split:
            rows = [(row.slot, row.fed) for row in plan.rows]
            self.capturer.agree(store, f"runs a {plan.kind}", details=(rows, plan.tokens, plan.records.states))

    def run_loaded(self, store: Store, plan: Plan, step: CapturedStep) -> Result:
        """Run the step on what its batch holds, which after a plain step is the tokens that it picked."""
        batch = step.batch
        batch.load_pages(store)
        if plan.sampled:
            batch.draw(fed=1)
        self._note_logged(store, batch)
        tokens: Callable[[], list[list[int]]] = plan.tokens.copy
        store.updating = True
        if step.draft:
            step.draft()
            tokens = partial(_cut_like, plan.tokens, cache(batch.read_tokens_later()))
        batch.mark_drafts()
        step.run()
        store.updating = False
        batch.note_step()
        rows = len(plan.rows)
        finished = self.consensus.finished() if self._is_split else None
        recorded: Found = {}
        if plan.records.of_prompts:
            found = {key: value for each in (*batch.earlier, batch) for key, value in each.recorded.items()}
            recorded = self._recorded(store, plan, found)
        if not plan.picks:
            if finished:
                finished()
            return Result(logits=batch.logits[:rows], tokens=tokens, step=step, recorded=recorded)
        result = Result(logits=batch.logits, tokens=tokens, step=step, recorded=recorded)

        def finish(result: Result) -> Result:
            result = self._finish_pick(batch, plan.rows, plan.sampled, plan.records, finished, result)
            if not plan.commits_at_once:
                return result
            batch.accept()
            self._commit(store, batch, step.captures[-1])
            return replace(result, committed=True)

        return replace(result, finish=finish) if batch.has_late_rows else finish(result)

    def _finish_pick(
        self,
        batch: Batch,
        rows: Sequence[Row],
        sampled: bool,
        records: Records,
        finished: Callable[[], None] | None,
        result: Result,
    ) -> Result:
        """Pick for the rows that pick late, and start copying all the picks to the host."""
        ranked: Callable[[], dict[int, Ranked]] = dict
        if batch.has_late_rows:
            backend = self.late_pick_backend(batch.logprobs is not None, records.scores)
            fed = zip(rows, result.tokens(), strict=True) if batch.width > 1 else ()
            drafts = {row: tokens[row.unfed :] for row, tokens in fed}
            ranked = pick_late(batch, rows, drafts, backend, sampled)
        batch.end_overflowed_rows()
        read = partial(_after, finished, batch.read_later()) if finished else batch.read_later()
        outputs = _outputs(batch, len(rows), records)
        return replace(result, read=read, ranked=ranked, finish=None, outputs=outputs)

    def late_pick_backend(self, logprobs: bool, scores: bool = False) -> str:
        """The backend, once the late pick's kernels have passed their check."""
        return self.capturer.checked(Shape(2, logprobs=logprobs, scores=scores, late=True)).backend

    def _recorded(self, store: Store, plan: Plan, found: dict[tuple[str, int], Tensor], packed: bool = False) -> Found:
        if not plan.records.of_prompts:
            return {}
        return gather(self.decoder, store, plan.rows, list(map(len, plan.tokens)), plan.records, found, packed)

    def commit(self, store: Store, verified: Result, counts: list[int], weights_may_have_moved: bool) -> None:
        """Keep the first counts[i] tokens of row i, out of those that a verifying step has run."""
        step = verified.step
        assert step is not None
        step.batch.counts[: len(counts)] = on_host(counts)
        self._commit(store, step.batch, (step.functions if weights_may_have_moved else step.captures)[-1])

    def _commit(self, store: Store, batch: Batch, function: Callable[[], None]) -> None:
        self._note_logged(store, batch)
        store.updating = True
        self.consensus.awaited(function)()
        store.updating = False
        if store.private:  # the user may hold views of it
            store.settle()

    def logits(self, hidden: Tensor, rows: Sequence[Row] = ()) -> Tensor:
        """Run the head on the last layer's output (rows, columns, width). It needs `rows` if they choose adapters."""
        context = self.capturer.checked(Shape(len(hidden), logits=hidden.shape[1]))
        if self._is_split:
            self.consensus.most("runs the head", [], details=hidden.shape)
        if self.decoder.choices:
            adapters = on_host([self.decoder.choice(row.adapter) for row in rows], torch.int64)
            context = replace(context, adapters=adapters.to(self.layout.device))
        return self.decoder.logits(hidden, context)

    def pick(self, store: Store, rows: Sequence[Row], logits: Tensor, records: Records = NO_RECORDS) -> Result:
        """Pick each row's next token from `logits` (rows, vocabulary)."""
        kind = self._kind(store, len(rows))._replace(logprobs=rows[0].sampling.logprobs, records=records.captured)
        batch = self.capturer.batch(store, kind)
        batch.load_for_pick(self.decoder, store, rows)
        batch.logits[: len(rows), 0] = logits
        if sampled := any(row.sampling.temperature > 0 for row in rows):
            batch.draw(fed=0)
        shape = Shape(batch.size, logprobs=kind.logprobs, scores=records.scores)
        batch.pick(batch.logits, self.capturer.checked(shape).backend, sampled)
        return self._finish_pick(batch, rows, sampled, records, None, Result(logits=batch.logits))

    def step(
        self,
        store: Store,
        rows: int,
        width: int,
        sampled: bool,
        logprobs: bool = False,
        records: Records = NO_RECORDS,
        replays: bool | None = None,
    ) -> CapturedStep:
        """The captured step for at least this many rows and tokens."""
        width = padded_width(width)
        drafting = [steps.draft] if self.decoder.draft else []
        functions = [steps.decode] if width == 1 else [*drafting, steps.verify, steps.commit]
        kind = self._kind(store, rows, True if width > 1 else replays)
        kind = kind._replace(width=width, sampled=sampled, logprobs=logprobs, records=records.captured)
        return self.capturer.step(store, kind, functions)

    def _kind(self, store: Store, rows: int, replays: bool | None = None) -> Kind:
        replays = self._replays(store, rows) if replays is None else replays and self._has_logs
        if replays:
            store.open_logs(self.layout)
        return Kind(self.padded_rows(store, rows), replays=replays)

    def capture_steps(self, store: Store, rows: int, longest: int, logprobs: bool = False) -> None:
        """Capture the greedy and sampled steps for this many rows, with drafts of up to `longest` tokens."""
        for sampled in (False, True):
            for width in sorted({padded_width(length + 1) for length in range(longest + 1)}):
                for between_drafts in (None, True) if longest else (None,):
                    self.step(store, rows, width, sampled, logprobs, replays=between_drafts)

    def capture_prefills(self, store: Store, rows: int) -> None:
        """Capture short chunks for this many rows. A prefill uses these if it can, and never waits for a capture."""
        if rows > 1:  # any other prefill of several prompts is packed, and shouldn't wait for its kernels either
            for tokens in range(2, min(store.capacity, MOST_TOKENS) + 1):
                shape = _on(store, Shape(rows, tokens, packed=True))
                self.capturer.checked(shape)
        if self.capturer.compiles and not self.capturer.has_foreign_modules:
            longest = store.capacity if store.layout.capacity_for(store.capacity + 1) > store.capacity else math.inf
            for width in (tokens // rows for tokens in PREFILL_TOKENS.get(self.layout.device.type, ())):
                if 1 < width < 2 * longest:
                    self.capturer.step(store, Kind(rows, width, prefills=True), (steps.prefill,))

    def tune(self, store: Store, rows: int, logprobs: bool = False) -> None:
        """Tune the plain step for this many rows. The store's captured steps are dropped if any choice changes."""
        self.capturer.tune(store, self._kind(store, rows)._replace(logprobs=logprobs), steps.decode)

    def padded_rows(self, store: Store, rows: int) -> int:
        """How many rows a step for this many has. A tape is quick to record, and a graph's idle rows cost little."""
        if not self.capturer.compiles:
            return store.slots if self.hooked else min(store.slots, step_bucket(rows))
        return min(store.slots, graph_bucket(rows)) if isinstance(store, PagedStore) else store.slots

    def captured_prefill(self, store: Store, plan: Plan) -> CapturedStep | None:
        """The smallest of the captured prefills that can run this plan."""
        if not self.capturer.compiles:
            return None
        step = None
        if all(row.prompt.embeddings is None for row in plan.rows) and not plan.records.of_prompts:
            step = self.capturer.smallest_prefill(store, len(plan.rows), plan.width)
        return step if self.consensus.all("looks for a captured prefill", step is not None) else None

    def _prefill(self, store: Store, plan: Plan) -> Result:
        counts = list(map(len, plan.tokens))
        if self._is_split and self.captured_prefill(store, plan):
            self._agree(store, plan)  # which may drop the captures
        if step := self.captured_prefill(store, plan):
            assert step.batch.hidden is not None
            step.batch.load(self.decoder, store, plan.rows, plan.tokens)
            store.updating = True
            self.consensus.awaited(step.run)()
            store.updating = False
            return Result(_by_row(step.batch.hidden, counts, packed=False))
        packed = not (self.hooked or plan.records.probes) and len(set(counts)) > 1
        context = self._packed_context(store, plan) if packed else self._padded_context(store, plan)
        ids = on_host([list(chain(*plan.tokens))], torch.int64) if packed else padded(plan.tokens, plan.width)
        ids = ids.clamp(min=0).to(self.layout.device)
        hidden = self._embed(plan, ids, context, packed)
        context = self.decoder.with_ids(ids, context)
        tape = Tape()
        found: dict[tuple[str, int], Tensor] = {}
        tapes = self._tapes_prefills and context.backend == "native" and not plan.records.states
        store.updating = True
        with tape.recording() if tapes else nullcontext():
            hidden = self.decoder.run(hidden, store.layers, context, found=found)
        tape.replay()
        store.updating = False
        return Result(_by_row(hidden, counts, packed), recorded=self._recorded(store, plan, found, packed))

    def _checked(self, store: Store, plan: Plan, shapes: Iterable[Shape]) -> Pass:
        """Check the kernels for these shapes on this store. Ranks agree afterwards, so none waits in a collective."""
        for shape in shapes:
            self.capturer.checked(_on(store, shape))
        self._agree(store, plan)
        return replace(self.capturer.context, key_bias=self.capturer.key_bias(store), records=plan.records)

    def _padded_context(self, store: Store, plan: Plan) -> Pass:
        context = self._checked(store, plan, [Shape(len(plan.rows), plan.width)])
        context = replace(context, frame=_begin(Frame(), plan) if self.hooked else None)
        return placed(context, self.decoder, store, plan.rows, list(map(len, plan.tokens)), len(plan.rows))

    def _packed_context(self, store: Store, plan: Plan) -> Pass:
        counts = list(map(len, plan.tokens))
        # Triton's kernels for single tokens are compiled and tuned for the steps' sizes, so idle rows fill those up.
        sizes = partial(self.padded_rows, store) if self.capturer.context.backend == "triton" else int
        prompts = counts[: packing.count_prompts(counts)]
        shapes = [Shape(1, sum(counts)), Shape(len(prompts), max(prompts), packed=len(set(prompts)) > 1)]
        if len(prompts) < len(counts):
            shapes.append(Shape(sizes(len(counts) - len(prompts)), 1))
        return packing.packed(self._checked(store, plan, shapes), self.decoder, store, plan.rows, counts, sizes)

    def _embed(self, plan: Plan, ids: Tensor, context: Pass, packed: bool) -> Tensor:
        """The first layer's input, from the rows' ids or from the embeddings that they were given."""
        given = [row.prompt.embeddings for row in plan.rows]
        # Where in its chunk each row's given embeddings begin.
        starts = [row.unfed - (0 if own is None else len(own)) for row, own in zip(plan.rows, given, strict=True)]
        if any(start > 0 for start in starts):
            hidden = self.decoder.embed(ids, context)
        else:
            hidden = torch.zeros(*ids.shape, self.decoder.width, dtype=torch.float32, device=ids.device)
        for own, start, chunk in zip(given, starts, _by_row(hidden, list(map(len, plan.tokens)), packed), strict=True):
            if own is not None and start < len(chunk):
                chunk[max(0, start) :] = own[max(0, -start) : len(chunk) - start]
        return hidden


def padded_width(tokens: int) -> int:
    return next(width for width in (1, *WIDTHS) if width >= tokens)


def _on(store: Store, shape: Shape) -> Shape:
    return replace(shape, capacity=store.capacity, page_size=store.page_size, dtypes=store.layout.dtypes)


def _by_row(hidden: Tensor, counts: list[int], packed: bool) -> Sequence[Tensor]:
    """Views of each row's real tokens."""
    return hidden[0].split(counts) if packed else [own[:count] for own, count in zip(hidden, counts, strict=False)]


def _cut_like(planned: list[list[int]], read: Callable[[], list[list[int]]]) -> list[list[int]]:
    return [tokens[: len(own)] for tokens, own in zip(read(), planned, strict=True)]


def _after(finished: Callable[[], None], read: Callable[[], Picks]) -> Picks:
    finished()
    return read()


def _outputs(batch: Batch, rows: int, records: Records) -> dict[str, Tensor]:
    """Copies of the logits and the scores of the latest pick, where they are wanted."""
    wanted = {"logits": batch.logits if records.logits else None, "scores": batch.scores}
    return {name: each.view(batch.size, -1)[:rows].clone() for name, each in wanted.items() if each is not None}


def _begin(frame: Frame, plan: Plan) -> Frame:
    given, columns = [row.prompt.columns for row in plan.rows], None
    if all(given):
        ids, masks = zip(*filter(None, given), strict=True)
        columns = torch.stack(ids), torch.stack(masks)
    frame.begin([row.fed for row in plan.rows], list(map(len, plan.tokens)), columns)
    return frame
