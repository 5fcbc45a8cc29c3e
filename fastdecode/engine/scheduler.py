"""The one token loop: plan a pass over the running rows, run it, and apply its results to them.

A prompt is many unfed tokens, decoding is one, and speculation is one and a draft. A draft token is accepted only
where it equals the token that the model picks, so a draft changes how soon the text comes and never the text.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, Records
from fastdecode.cache.paged import PagedStore
from fastdecode.cache.store import Store
from fastdecode.engine.chunks import fair_shares
from fastdecode.engine.drafters import Drafter
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.recorded import Found
from fastdecode.engine.row import NO_SLOT, PLAIN, UNKNOWN, Row
from fastdecode.engine.runner import Plan, Result, Runner
from fastdecode.engine.sharing import Copy, Sharing
from fastdecode.engine.waiting import Waiting
from fastdecode.ops.modes import plain_modes
from fastdecode.ops.pick import NO_TOKEN

# Tokens in a prefill, over all rows: enough to reach the device's arithmetic peak. They bound the activations.
CHUNK_TOKENS = {"cpu": 256, "cuda": 8192}
_SOON = 8  # steps


@dataclass
class Verified:
    """Drafts that a step has run. Row i has accepted counts[i] tokens so far, which aren't in its state yet."""

    plan: Plan
    result: Result
    counts: list[int]
    tokens: list[list[int]]  # what each row has run

    def goes_on(self, index: int) -> bool:
        """Whether the row's latest token is the next one of its draft."""
        row, count = self.plan.rows[index], self.counts[index]
        return row.budget > 0 and self.tokens[index][count : count + 1] == row.tokens[-1:]


class Scheduler:
    """Admits, feeds, rewinds, evicts and ends rows. A row leaves when it has nothing more to feed or generate.

    In a `Store`, rows come with their slots, and none decodes until all prompts are read. In a `PagedStore` they wait
    for a slot and pages, decode beside the others' prompts, and are evicted if the pages run out.

    prefixes: with these snapshots, a beginning that is known or that several prompts share is read once.
    runs_ahead: queue the next step before reading this one's tokens, where the device allows it.
    longest_step: up to this many unfed tokens go through a captured step, and more through a prefill.
    records: what each pass adds to `recorded` and `latest`. It excludes drafts.
    """

    def __init__(
        self,
        runner: Runner,
        store: Store,
        rows: Sequence[Row] = (),
        *,
        prefixes: Prefixes | None = None,
        drafter: Drafter | None = None,
        runs_ahead: bool = False,
        longest_step: int = 1,
        records: Records = NO_RECORDS,
    ) -> None:
        self.runner = runner
        self.store = store
        self.rows: list[Row] = []
        self.chunk_tokens = CHUNK_TOKENS.get(runner.layout.device.type, CHUNK_TOKENS["cpu"])
        if isinstance(store, PagedStore):  # the decoding rows' tokens count too, and must leave room for prompts
            self.chunk_tokens = max(self.chunk_tokens, 2 * store.slots)
        self.recorded: list[tuple[Plan, Found]] = []  # whoever reads this list empties it
        self.latest: dict[str, Tensor] = {}  # the "logits" and "scores" of the latest pick, if they are recorded
        self.queued: tuple[Plan, Result] | None = None  # a step that was started ahead
        self.before_queueing: Callable[[], None] | None = None  # its work runs on the device just before such a step
        self.verified: Verified | None = None
        self._waiting = Waiting(store) if isinstance(store, PagedStore) else None
        self.drafter = drafter  # it may be replaced between steps
        self._longest_step = longest_step
        self._records = records
        runs_ahead &= records.positions is None  # a queued step doesn't know its rows' positions
        self._runs_ahead = runner.can_run_ahead and runner.consensus.all("begins to decode", runs_ahead)
        self._turns: dict[Row, None] = {}  # the running rows, beginning with the one whose last chunk is longest ago
        self._stretched: set[Row] = set()  # those that are known to be past LongRoPE's original length
        self._owes_step = False
        self._soon_after_draft = 0  # for this many more steps
        self.sharing: Sharing | None = None
        if prefixes is not None and (prefixes.budget or len(rows) != 1) and not records.of_prompts:
            self.sharing = Sharing.of(runner, store, prefixes)
        for row in rows:
            self.add(row)

    # Rows come and go.

    def add(self, row: Row) -> None:
        """In a paged store, the row must fit when it is alone."""
        if self._waiting:
            self._waiting.add(row)
            return
        self.store.reserve(len(row.tokens), row.budget)
        self.runner.seed_dropout(row)
        self._admit(row)

    def remove(self, row: Row) -> None:
        """Take out a row, whether it is waiting or running."""
        if self._waiting and row.slot == NO_SLOT:
            self._waiting.remove(row)
        else:
            self.rows.remove(row)
            self._release(row)

    def evict(self, row: Row) -> None:
        """Free the row's slot and pages. It is first in line, and reads its text again when its turn comes."""
        assert self._waiting
        self.remove(row)
        self._waiting.add(row, first=True)

    def abandon(self) -> None:
        """The store is being dropped, so the running rows lose their state. Another scheduler can take them."""
        for row in self.rows:
            row.slot, row.fed, row.hidden = NO_SLOT, 0, None

    def follow(self, runner: Runner, prefixes: Prefixes | None) -> None:
        """The weights may have changed. Rows keep the state that they have, and no other row may copy from them."""
        self.stop_running_ahead()  # the queued step may be a capture of the old weights
        for row in [row for row in reversed(self.rows) if not row.fed]:
            self.evict(row)
        self.runner = runner
        self.sharing = None if prefixes is None else Sharing.of(runner, self.store, prefixes)

    def make_room(self) -> None:
        """In a paged store, give the running rows pages for their tokens, and admit the waiting rows that fit."""
        if not (waiting := self._waiting):
            return
        for row in list(self.rows):
            self._reread_if_stretched(row)
            while row.slot != NO_SLOT and not waiting.store.extend(row.slot, len(row.tokens)):
                self.evict(self.rows[-1])
        while first := waiting.next_to_fit(len(self.rows)):
            waiting.remove(first)
            first.slot = waiting.free_slots.pop()
            waiting.store.clear(first.slot)
            waiting.store.extend(first.slot, len(first.tokens))
            self._admit(first)
            waiting.remember(first)

    def _admit(self, row: Row) -> None:
        self.rows.append(row)
        self._turns[row] = None
        self._reread_if_stretched(row)
        self._share(row)

    def _share(self, row: Row) -> None:
        if self.sharing:
            self._note_copies(self.sharing.admit(row, self._waiting.upcoming if self._waiting else None))

    def _note_copies(self, copies: Iterable[Copy]) -> None:
        for row, length, hidden in copies:
            row.fed = length
            row.hidden = hidden

    def _release(self, row: Row) -> None:
        self._turns.pop(row, None)
        self._stretched.discard(row)
        if self.drafter:
            self.drafter.forget(row)
        if self.sharing:
            for follower in self.sharing.leave(row):
                self._share(follower)
        if self._waiting:
            self._waiting.store.release(row.slot)
            self._waiting.free_slots.append(row.slot)
            row.slot, row.fed, row.hidden = NO_SLOT, 0, None

    def _retire(self, ended: Sequence[Row]) -> None:
        for row in ended:
            if self.queued and row in self.queued[0].rows and not _has_stopped(row):
                row.fed += 1  # the device can't know of the row's stop rule, and is feeding it once more
            if self.sharing:
                self.sharing.note_end(row)
            self.remove(row)

    def _reread_if_stretched(self, row: Row) -> None:
        """LongRoPE gives a text other frequencies once it passes a length, and stock code then reads it again."""
        decoder = self.runner.decoder
        if not decoder.has_longrope or row in self._stretched or not decoder.exceeds_rope(len(row.tokens)):
            return
        self._stretched.add(row)
        if not row.fed or row.prompt.length or decoder.exceeds_rope(row.fed):
            return
        if UNKNOWN in row.tokens[: row.fed]:
            raise ValueError(
                "fastdecode: the text has passed LongRoPE's original length, and can't be read again, since the "
                "cache doesn't know its ids. Pass the whole text as input_ids."
            )
        self.store.clear(row.slot)
        row.fed = 0

    # Tokens are picked on the device.

    def step(self) -> list[Row]:
        """Run one pass, give each row that has been read to its end its next tokens, and return the rows that moved."""
        with plain_modes(self.runner.layout.device):
            if not self.queued:
                self.make_room()
            moved = [] if self._ready() else self._pass(picks=True)[0]
            if ready := self._ready():
                logits = self._head(ready)
                self._append_picks(ready, self.runner.pick(self.store, ready, logits[:, 0], self._records))
            self._retire([row for row in self.rows if not (row.budget or (row.unfed and row.fed < row.start))])
        return list(dict.fromkeys([*moved, *ready]))

    def finish(self) -> None:
        while self.rows:
            self.step()

    def stop_running_ahead(self) -> None:
        """A queued step is still applied, and the one after it is planned and loaded afresh."""
        if self.queued:
            plan, result = self.queued
            self.queued = (plan, replace(result, step=None))

    def drop_queued(self) -> None:
        """Forget any queued step, and queue no more. The caller undoes what it did to recurrent state."""
        self.queued = None
        self._runs_ahead = False

    # Tokens are picked by the caller, for all rows at once.

    def feed(self) -> Tensor:
        """Feed the rows' tokens, and return the logits (rows, 1, vocabulary) after them. A step may overwrite those."""
        if verified := self.verified:
            verified.counts = [count + 1 for count in verified.counts]
            return verified.result.logits[:, verified.counts[0] - 1, None]
        with plain_modes(self.runner.layout.device):
            while any(row.unfed for row in self.rows) or all(row.hidden is None for row in self.rows):
                if (logits := self._pass(picks=False)[1]) is not None:
                    return logits[:, :1]
            return self._head(self.rows)

    def go_on(self, tokens: Mapping[Row, int], budget: int, replaces: bool = False) -> None:
        """These rows go on with these tokens, even if they had left, and the others end.

        With `replaces`, each token takes the place of the one that `step` has just picked.
        """
        ended = [row for row in self.rows if row not in tokens]
        for row in ended:
            row.budget = 0
        for row, token in tokens.items():
            row.tokens[len(row.tokens) - replaces :] = [token]
            row.budget = budget
        if self.verified and not all(map(self.verified.goes_on, range(len(self.verified.counts)))):
            self.end_draft(weights_may_have_moved=False)
        self._retire(ended)
        self.rows = list(tokens)
        self._turns = dict.fromkeys(tokens)

    def end_draft(self, weights_may_have_moved: bool = True) -> None:
        """Commit the tokens that have been accepted so far, if any are waiting, and drop the rest of the draft."""
        verified, self.verified = self.verified, None
        if verified is None:
            return
        plan, counts = verified.plan, verified.counts
        if not verified.result.committed:
            with plain_modes(self.runner.layout.device):
                self.runner.commit(self.store, verified.result, counts, weights_may_have_moved)
        for row, count in zip(plan.rows, counts, strict=True):
            row.fed += count
        if self.drafter:
            drafted = [len(tokens) - 1 for tokens in plan.tokens]
            accepted = [count - 1 for count in counts]
            self.drafter.note(drafted, accepted)
            self.runner.report.drafted_tokens += sum(drafted)
            self.runner.report.accepted_tokens += sum(accepted)

    # Passes.

    def _pass(self, picks: bool) -> tuple[list[Row], Tensor | None]:
        """Run a pass, and return its rows that are still running. A step also gives its logits."""
        began, captures = time.perf_counter(), self.runner.report.captures
        if self.queued:
            (plan, result), self.queued = self.queued, None
        else:
            plan = self._plan(picks)
            result = _finished(self.runner.run(self.store, plan))
        if result.step and self._may_run_ahead(plan):
            if self.before_queueing:
                self.before_queueing()
            self.queued = (plan, self.runner.run_loaded(self.store, plan, result.step))
        if result.recorded:
            self.recorded.append((plan, result.recorded))
        if plan.kind == "prefill":
            self._apply_prefill(plan, result)
            return plan.rows, None
        self._apply_step(plan, result)
        if self.queued:  # its late pick needed these tokens
            self.queued = (plan, _finished(self.queued[1]))
        if self.drafter and captures == self.runner.report.captures:
            self.drafter.pace.note_time(max(0, plan.width - 1), time.perf_counter() - began)
        return [row for row in plan.rows if row in self._turns], result.logits

    def _plan(self, picks: bool) -> Plan:
        for row in self.rows if self.runner.decoder.has_longrope else ():
            self._reread_if_stretched(row)
        decoding = [row for row in self.rows if not self._needs_prefill(row)]
        if len(decoding) == len(self.rows):
            return self._plan_step(decoding, picks)
        if self.runner.hooked:
            return self._plan_prefill({row: row.unfed for row in self.rows})
        beside = dict.fromkeys(decoding if self._waiting else (), 1)
        unread = {row: count for row in self._turns if row not in beside and (count := self._to_read(row))}
        room = self.chunk_tokens - len(beside)
        shares = unread if len(unread) == 1 and sum(unread.values()) <= room else fair_shares(unread, room)
        if beside and self.runner.captured_prefill(self.store, self._plan_prefill(shares)):
            # Replaying two graphs is quicker than launching one pass's kernels, so prompts and decoding take turns.
            self._owes_step = not self._owes_step
            return self._plan_prefill(shares) if self._owes_step else self._plan_step(decoding, picks)
        return self._plan_prefill(shares | beside)

    def _needs_prefill(self, row: Row) -> bool:
        if row.hidden is not None or (self.sharing and self.sharing.is_reading(row)):
            return True
        return row.unfed > (self._longest_step if row.fed and not row.needs_hidden_states else 0)

    def _to_read(self, row: Row) -> int:
        """How many of the row's tokens the next prefill may feed."""
        decoder = self.runner.decoder
        count = self.sharing.to_read(row) if self.sharing else row.unfed
        if decoder.has_longrope or not decoder.exceeds_rope(len(row.tokens)):
            return count
        # Dynamic RoPE gave each generated token past its limit other frequencies, so those are read again singly.
        return min(count, max(1, row.start - row.fed))

    def _plan_prefill(self, counts: Mapping[Row, int]) -> Plan:
        tokens = [row.tokens[row.fed : row.fed + count] for row, count in counts.items()]
        return Plan("prefill", list(counts), tokens, records=self._records)

    def _plan_step(self, rows: list[Row], picks: bool) -> Plan:
        drafts = self._drafts(rows)
        if not picks:  # the rows advance together, so the shortest draft ends the run
            shortest = min(map(len, drafts))
            drafts = [draft[:shortest] for draft in drafts]
        tokens = [row.tokens[row.fed :] + draft for row, draft in zip(rows, drafts, strict=True)]
        needed = max(row.fed + len(each) for row, each in zip(rows, tokens, strict=True))
        if not self.store.holds(needed):
            self.store.reserve(needed, max(row.budget for row in rows))
        self._soon_after_draft = _SOON if any(drafts) else max(0, self._soon_after_draft - 1)
        writes_state = self.before_queueing is not None
        return Plan("step", rows, tokens, picks, self._records, writes_state, self._soon_after_draft > 0)

    def _size(self, rows: list[Row]) -> int:
        return self.runner.padded_rows(self.store, len(rows))

    def _drafts(self, rows: list[Row]) -> list[list[int]]:
        """Each row's draft, if it has pages for one and stays within RoPE's original length."""
        if not self.drafter:
            return [[]] * len(rows)

        def fits(row: Row, length: int) -> bool:
            has_room = not self._waiting or self._waiting.store.extend(row.slot, length)
            return has_room and not self.runner.decoder.exceeds_rope(length)

        drafts = zip(rows, self.drafter.propose(rows, self._size(rows)), strict=True)
        return [draft if draft and fits(row, len(row.tokens) + len(draft)) else [] for row, draft in drafts]

    def _may_run_ahead(self, plan: Plan) -> bool:
        """Whether the step after this one, whose tokens are not read yet, can be the same plan."""
        if not (self._runs_ahead and plan.picks and plan.width == 1 and plan.rows == self.rows):
            return False
        if self.drafter and any(self.drafter.lengths(self.rows, self._size(self.rows))):
            return False
        longest = max(row.fed for row in plan.rows) + 2
        if any(row.budget <= 1 for row in plan.rows) or self.runner.decoder.exceeds_rope(longest):
            return False
        if not (waiting := self._waiting):
            return self.store.holds(longest)
        if waiting.next_to_fit(len(self.rows)):
            return False
        return all(waiting.store.extend(row.slot, row.fed + 2) for row in plan.rows)

    def _apply_prefill(self, plan: Plan, result: Result) -> None:
        for row, hidden in zip(plan.rows, result.hidden, strict=True):
            if row.prompt.on_read:
                row.prompt.on_read(row.fed, hidden)
            row.fed += len(hidden)
            if not row.unfed:
                row.prompt = PLAIN
                row.hidden = hidden[-1:].clone() if len(hidden) else row.hidden
            self._turns[row] = self._turns.pop(row)
            if self.sharing:
                self._note_copies(self.sharing.note_read(row))

    def _apply_step(self, plan: Plan, result: Result) -> None:
        # A step that was queued ahead also holds the rows that have left since.
        counts = [row.unfed if row in self._turns else 0 for row in plan.rows]
        for row, count in zip(plan.rows, counts, strict=True):
            row.prompt = PLAIN
            row.fed += count if plan.width <= 1 else 0
        if plan.width > 1:
            self.verified = Verified(plan, result, counts, result.tokens())
        elif self.drafter:
            self.drafter.note([0], [0])
        if plan.picks:
            self._append_picks(plan.rows, result)
            self.end_draft(weights_may_have_moved=False)

    # Picks.

    def _ready(self) -> list[Row]:
        """The rows that a prefill has read to their end, and that now get their next token."""
        ready = [row for row in self.rows if row.hidden is not None and row.budget]
        return ready if ready and (self._waiting or not any(row.unfed for row in self.rows)) else []

    def _head(self, rows: Sequence[Row]) -> Tensor:
        """The logits (rows, 1, vocabulary) of the rows' `hidden`. A row that fed nothing gets those of zeros."""
        runner = self.runner
        blank = torch.zeros(1, runner.decoder.width, dtype=torch.float32, device=runner.layout.device)
        hidden = torch.stack([blank if row.hidden is None else row.hidden for row in rows])
        for row in rows:
            row.hidden = None
        return runner.logits(hidden, rows)

    def _append_picks(self, rows: list[Row], result: Result) -> None:
        """Append each row's pick, and then more of them for as long as they equal its draft."""
        picked, logprobs = result.read()
        self.latest = result.outputs
        ranked = result.ranked()
        verified = self.verified
        for at, row in enumerate(rows):
            if row not in self._turns or not row.budget:
                continue
            column = verified.counts[at] - 1 if verified else 0
            while True:
                row.logprobs += logprobs[at][column : column + 1]
                if (index := at * len(picked[at]) + column) in ranked:
                    row.ranked.append(ranked[index])
                self._append(row, picked[at][column])
                if not (verified and verified.goes_on(at)):
                    break
                column += 1
                verified.counts[at] += 1

    @staticmethod
    def _append(row: Row, token: int) -> None:
        row.tokens.append(token)
        row.budget -= 1
        if _has_stopped(row) or (row.ends and row.ends(row.tokens)):
            row.budget = 0


def _finished(result: Result) -> Result:
    return result.finish(result) if result.finish else result


def _has_stopped(row: Row) -> bool:
    """Whether its latest token makes the row idle on the device."""
    return row.tokens[-1] in row.sampling.stops or row.tokens[-1] == NO_TOKEN
