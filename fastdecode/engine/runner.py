"""Runs the decoder on rows. The step, from embedding to next token, is a fixed list of ops on fixed buffers."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, Pass, Records
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.frame import Frame
from fastdecode.cache.layout import graph_bucket, step_bucket
from fastdecode.cache.paged import PagedStore
from fastdecode.cache.pool import Pool
from fastdecode.cache.store import Layers, Store
from fastdecode.engine.batch import Batch, Picks, copy_page_table, locate, on_host, padded
from fastdecode.engine.drafters import width_for
from fastdecode.engine.graphs.capturer import Capturer, Kind, Step
from fastdecode.engine.graphs.compiled import Programs
from fastdecode.engine.graphs.kernelcheck import Shape
from fastdecode.engine.options import Options
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.report import Report
from fastdecode.engine.row import Row
from fastdecode.native.tape import Tape
from fastdecode.ops.pointwise import copy

# A chunk of more tokens keeps a GPU busy for longer than the host needs to launch its kernels.
PREFILL_TOKENS = {"cuda": (64, 128, 256, 512, 1024, 2048)}
QUEUES_STEPS = ("cuda",)  # on these devices the host can queue a step while the one before it runs

Found = dict[tuple[str, int], Tensor]


def _run(
    decoder: Decoder, layers: Layers, batch: Batch, context: Pass, pending: list[Tensor] | None, found: Found | None
) -> Tensor:
    hidden = decoder.embed(batch.tokens, context) if decoder.begins else batch.incoming
    assert hidden is not None
    return decoder.run(hidden, layers, context, pending, found)


def _finish(decoder: Decoder, batch: Batch, hidden: Tensor, context: Pass, sampled: bool) -> None:
    """Fill `batch.logits` and pick. A prefill, and a stage before the last, fill `batch.hidden` instead."""
    if batch.hidden is not None:
        return copy(batch.hidden, hidden, context.backend)
    batch.pick(decoder.logits(hidden, context), context.backend, sampled)


def decode(decoder: Decoder, layers: Layers, batch: Batch, context: Pass, sampled: bool) -> None:
    """Feed each row's token, fill `batch.logits` and `batch.recorded`, and pick the next tokens."""
    found: Found = {}
    hidden = _run(decoder, layers, batch, context, pending=None, found=found)
    for key, value in found.items():
        if key not in batch.recorded:
            batch.recorded[key] = value.new_empty(value.shape)
        copy(batch.recorded[key], value, context.backend)
    _finish(decoder, batch, hidden, context, sampled)


def prefill(decoder: Decoder, layers: Layers, batch: Batch, context: Pass, sampled: bool) -> None:
    """Feed a chunk of each row's prompt, and fill `batch.hidden`."""
    _finish(decoder, batch, _run(decoder, layers, batch, context, pending=None, found=None), context, sampled)


def verify(decoder: Decoder, layers: Layers, batch: Batch, context: Pass, sampled: bool) -> None:
    """Pick a successor for every token of the drafts, and change no state. The first call must be eager.

    Recurrent state can't be cropped, and a copy of it for each token would cost more than a draft saves. So this keeps
    each mixer's inputs, and `commit` runs the mixers again on the accepted ones, without the large weights.
    """
    pending: list[Tensor] = []
    _finish(decoder, batch, _run(decoder, layers, batch, context, pending, found=None), context, sampled)
    if not batch.pending:
        batch.pending.extend(inputs.new_empty_strided(inputs.shape, inputs.stride()) for inputs in pending)
    for kept, found in zip(batch.pending, pending, strict=True):
        copy(kept, found, context.backend)


def commit(decoder: Decoder, layers: Layers, batch: Batch, context: Pass, sampled: bool) -> None:
    """Feed the first `batch.counts` tokens of the drafts that `verify` has run."""
    decoder.commit(batch.pending, layers, context)


@dataclass(frozen=True)
class Plan:
    """One pass. A "prefill" feeds chunks of prompts, the "head" gives their logits, and a "step" does both."""

    kind: str
    rows: list[Row]
    tokens: list[list[int]] = field(default_factory=list)  # to feed to each row: its unfed tokens, then any draft
    picks: bool = False  # the next tokens are picked on the device
    records: Records = NO_RECORDS

    @property
    def width(self) -> int:
        return max(map(len, self.tokens), default=0)

    @property
    def sampled(self) -> bool:
        return self.picks and any(row.sampling.temperature > 0 for row in self.rows)


@dataclass(frozen=True)
class Result:
    values: Tensor  # (rows, columns, any): a prefill's hidden states, or logits. The next pass may overwrite them.
    picks: Callable[[], Picks] | None = None  # waits for the device
    step: Step | None = None
    # Copies of what `Plan.records` asks for, each (rows, T, ...). The keys are ("logits", 0), ("scores", 0),
    # ("points", 0), ("dt", layer) and ("ssm", layer).
    recorded: Found = field(default_factory=dict)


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
        self.team = self.capturer.team
        self.pool = Pool(self.layout, options.max_length, pads_batches=self.capturer.compiles)
        self.prefixes = Prefixes(self.layout, options.prefix_cache_bytes)
        # The ops' Python is several times faster in one go than between kernels, which empty the CPU's caches. But
        # Ctrl-C has to wait for a tape to end, and in a large model the Python doesn't matter.
        small = sum(weight.nbytes for weight in decoder.weights()) <= 1 << 32
        self._tapes_prefills = small and not (self.capturer.has_foreign_modules or self.hooked or decoder.stages)

    @property
    def can_run_ahead(self) -> bool:
        return self.layout.device.type in QUEUES_STEPS

    def seed_dropout(self, row: Row) -> None:
        """Give the row new masks, from torch's generator, so that `torch.manual_seed` repeats them."""
        if self.decoder.drops:
            row.dropout_seed = int(torch.randint(1 << 31, (), device="cpu"))

    def run(self, store: Store, plan: Plan) -> Result:
        if self.hooked:  # a hook may look at the cache, when it is too late to do this
            store.wipe_unfilled([row.fed for row in plan.rows])
        if self.team:
            self._agree(store, plan)
        if plan.kind == "prefill":
            return self._prefill(store, plan)
        if plan.kind == "head":
            hidden = torch.stack([row.hidden for row in plan.rows if row.hidden is not None])
            logits = self.decoder.logits(hidden, self.capturer.checked(Shape(len(hidden), logits=hidden.shape[1])))
            return self.pick(store, plan.rows, logits[:, -1], plan.records) if plan.picks else Result(logits)
        step = self.step(store, len(plan.rows), plan.width, plan.sampled, plan.rows[0].sampling.logprobs, plan.records)
        step.batch.load(self.decoder, store, plan.rows, plan.tokens)
        if step.batch.frame:
            _begin(step.batch.frame, plan)
        return self.run_loaded(store, plan, step)

    def _agree(self, store: Store, plan: Plan) -> None:
        """Kernels compile first, so that no rank keeps another waiting in a collective."""
        if plan.kind == "prefill":
            self.capturer.checked(_prefill_shape(store, plan))
        if plan.kind == "head":
            self.capturer.checked(
                Shape(len(plan.rows), logits=max(len(row.hidden) for row in plan.rows if row.hidden is not None))
            )
        rows = [(row.slot, row.fed) for row in plan.rows]
        self.capturer.agree(store, f"runs a {plan.kind}", details=(rows, plan.tokens, plan.records.states))

    def run_loaded(self, store: Store, plan: Plan, step: Step) -> Result:
        """Run the step on what its batch holds, which after a plain step is the tokens that it picked."""
        batch = step.batch
        batch.load_pages(store)
        if plan.sampled:
            batch.draw(fed=1)
        store.updating = True
        step.captures[0]()
        store.updating = False
        batch.note_step()
        finished = self.team.finished()
        recorded: Found = {}
        if plan.records != NO_RECORDS:
            found = {key: value for each in (*batch.earlier, batch) for key, value in each.recorded.items()}
            recorded = self._recorded(store, plan, found)
        if plan.picks:
            read = partial(_after, finished, batch.read_later()) if self.team else batch.read_later()
            return Result(batch.logits, read, step, recorded | _outputs(batch, len(plan.rows), plan.records))
        finished()
        return Result(batch.logits[: len(plan.rows)], None, step, recorded)

    def _recorded(self, store: Store, plan: Plan, found: Found) -> Found:
        rows, recorded = len(plan.rows), {}
        if points := plan.records.points:
            gathered = [found["point", point].to(self.layout.device) for point in points]
            recorded["points", 0] = torch.stack(gathered).movedim(0, 2)[:rows]
        for layer in plan.records.states:
            recorded["dt", layer] = self.decoder.step_sizes(layer, found["dt", layer][:rows])
            latest = (store.layers[layer]["ssm"][row.slot, None] for row in plan.rows)
            recorded["ssm", layer] = found["ssm", layer] if plan.width > 1 else torch.stack(list(latest))
        return recorded

    def commit(self, store: Store, step: Step, counts: list[int], weights_may_have_moved: bool) -> None:
        """Feed the first counts[i] tokens of row i, out of those that a verifying step has run."""
        step.batch.counts[: len(counts)] = on_host(counts)
        store.updating = True
        self.team.awaited((step.functions if weights_may_have_moved else step.captures)[1])()
        store.updating = False

    def pick(self, store: Store, rows: Sequence[Row], logits: Tensor, records: Records = NO_RECORDS) -> Result:
        """Pick each row's next token from `logits` (rows, vocabulary)."""
        kind = Kind(self._size(store, len(rows)), logprobs=rows[0].sampling.logprobs, records=records.captured)
        batch = self.capturer.batch(store, kind)
        batch.load_for_pick(self.decoder, store, rows)
        batch.logits[: len(rows), 0] = logits
        if sampled := any(row.sampling.temperature > 0 for row in rows):
            batch.draw(fed=0)
        shape = Shape(batch.size, logprobs=kind.logprobs, scores=records.scores)
        batch.pick(batch.logits, self.capturer.checked(shape).backend, sampled)
        return Result(batch.logits, batch.read_later(), recorded=_outputs(batch, len(rows), records))

    def step(
        self, store: Store, rows: int, width: int, sampled: bool, logprobs: bool = False, records: Records = NO_RECORDS
    ) -> Step:
        """The captured step for at least this many rows and tokens."""
        functions, width = ((decode,), 1) if width <= 1 else ((verify, commit), width_for(width))
        kind = Kind(self._size(store, rows), width, sampled, logprobs, records=records.captured)
        return self.capturer.step(store, kind, functions)

    def capture_prefills(self, store: Store, rows: int) -> None:
        """Capture short chunks for this many rows. A prefill uses these if it can, and never waits for a capture."""
        if self.capturer.compiles and not self.capturer.has_foreign_modules:
            longest = store.capacity if store.layout.capacity_for(store.capacity + 1) > store.capacity else math.inf
            for width in (tokens // rows for tokens in PREFILL_TOKENS.get(self.layout.device.type, ())):
                if 1 < width < 2 * longest:
                    self.capturer.step(store, Kind(rows, width, prefills=True), (prefill,))

    def tune(self, store: Store, rows: int, logprobs: bool = False) -> None:
        """Tune the plain step for this many rows. The store's captured steps are dropped if any choice changes."""
        self.capturer.tune(store, Kind(self._size(store, rows), logprobs=logprobs), decode)

    def _size(self, store: Store, rows: int) -> int:
        """A tape is quick to record, so it follows the batch closely. In a graph, an idle row costs little."""
        if not self.capturer.compiles:
            return store.slots if self.hooked else min(store.slots, step_bucket(rows))
        return min(store.slots, graph_bucket(rows)) if isinstance(store, PagedStore) else store.slots

    def _prefill(self, store: Store, plan: Plan) -> Result:
        rows, width, device = plan.rows, plan.width, self.layout.device
        from_ids = all(row.embeddings is None for row in rows)
        step = (
            self.capturer.smallest_prefill(store, len(rows), width)
            if from_ids and not plan.records.of_prompts
            else None
        )
        if self.team.all("looks for a captured prefill", step is not None) and step:
            assert step.batch.hidden is not None
            step.batch.load(self.decoder, store, rows, plan.tokens)
            store.updating = True
            self.team.awaited(step.captures[0])()
            store.updating = False
            return Result(step.batch.hidden[: len(rows)])
        places = locate(self.decoder, rows, list(map(len, plan.tokens)), len(rows))
        moved: dict[str, Any] = {name: values.to(device) for name, values in places.items()}
        pages = moved["slots"].new_zeros(len(rows), store.table_width)
        moved["pages"] = copy_page_table(pages, store, [row.slot for row in rows])
        context = self.capturer.checked(_prefill_shape(store, plan))
        frame = _begin(Frame(), plan) if self.hooked else None
        context = replace(context, key_bias=self.capturer.key_bias(store), records=plan.records, frame=frame, **moved)
        # Where in this chunk each row's given embeddings begin.
        starts = [row.unfed - (0 if row.embeddings is None else len(row.embeddings)) for row in rows]
        if any(start > 0 for start in starts):
            hidden = self.decoder.embed(padded(plan.tokens, width).clamp(min=0).to(device), context)
        else:
            hidden = torch.zeros(len(rows), width, self.decoder.width, dtype=torch.float32, device=device)
        for index, (row, tokens, start) in enumerate(zip(rows, plan.tokens, starts, strict=True)):
            if row.embeddings is not None and start < len(tokens):
                hidden[index, max(0, start) : len(tokens)] = row.embeddings[max(0, -start) : len(tokens) - start]
        tape, store.updating = Tape(), True
        found: Found = {}
        tapes = self._tapes_prefills and context.backend == "native" and not plan.records.states
        with tape.recording() if tapes else nullcontext():
            result = self.decoder.run(hidden, store.layers, context, found=found)
        tape.replay()
        store.updating = False
        return Result(result, recorded=self._recorded(store, plan, found))


def _prefill_shape(store: Store, plan: Plan) -> Shape:
    return Shape(len(plan.rows), plan.width, capacity=store.capacity, page_size=store.page_size)


def _after(finished: Callable[[], None], read: Callable[[], Picks]) -> Picks:
    finished()
    return read()


def _outputs(batch: Batch, rows: int, records: Records) -> Found:
    """Copies of the logits and the scores of the latest pick, where they are wanted."""
    wanted = {"logits": batch.logits if records.logits else None, "scores": batch.scores}
    return {(name, 0): each.view(batch.size, 1, -1)[:rows].clone() for name, each in wanted.items() if each is not None}


def _begin(frame: Frame, plan: Plan) -> Frame:
    given, columns = [row.columns for row in plan.rows], None
    if all(given):
        ids, masks = zip(*filter(None, given), strict=True)
        columns = torch.stack(ids), torch.stack(masks)
    frame.begin([row.fed for row in plan.rows], list(map(len, plan.tokens)), columns)
    return frame
