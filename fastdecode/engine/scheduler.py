"""The one token loop: plan a pass over the running rows, run it, and settle its results.

A prompt is many unfed tokens, decoding is one, and speculation is one and a draft. A draft token is accepted only
where it equals the token that the model picks, so a draft changes how soon the text comes and never the text.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, Records
from fastdecode.cache.store import Store
from fastdecode.engine.drafters import Drafter
from fastdecode.engine.graphs.capturer import Step
from fastdecode.engine.row import UNKNOWN, Row
from fastdecode.engine.runner import Found, Plan, Result, Runner
from fastdecode.engine.sharing import Sharing
from fastdecode.ops.modes import plain_modes

# Tokens in a prefill's chunk, over all rows: enough to reach the device's arithmetic peak. They bound the activations.
CHUNK_TOKENS = {"cpu": 256, "cuda": 8192}
MIN_CHUNK_COLUMNS = 16  # each chunk reads and writes its rows' whole recurrent state

# Picks on the host. It gets the rows and their logits (rows, columns, vocabulary), and appends a token to each row that
# goes on. It returns False if the rest of a draft must not be used.
Choose = Callable[[list[Row], Tensor], bool]


class Scheduler:
    """Owns the running rows, and alone advances them. A row leaves when it has nothing more to feed or generate.

    runs_ahead: queue the next step before reading this one's tokens. A row must then end by its own settings alone.
    shares: read equal prompts once, and use the runner's prefix cache.
    longest_step: up to this many unfed tokens go through a captured step, and more through a prefill.
    records: what each pass adds to `recorded`. It excludes drafts.
    """

    def __init__(
        self,
        runner: Runner,
        store: Store,
        rows: Sequence[Row] = (),
        *,
        drafter: Drafter | None = None,
        runs_ahead: bool = False,
        shares: bool = False,
        longest_step: int = 1,
        records: Records = NO_RECORDS,
    ) -> None:
        self.runner, self.store = runner, store
        self.rows: list[Row] = []
        self.records, self.recorded = records, list[tuple[Plan, Found]]()  # whoever reads that list empties it
        shares = shares and not runner.hooked and not records.of_prompts
        self.sharing = Sharing(runner, store, runner.prefixes if shares else None)
        self.chunk_tokens = CHUNK_TOKENS.get(runner.layout.device.type, CHUNK_TOKENS["cpu"])
        self._drafter, self._longest_step = drafter, longest_step
        self._runs_ahead = runner.can_run_ahead and runner.team.all("begins to decode", runs_ahead)
        self.queued: tuple[Plan, Result] | None = None  # a step that was started ahead
        self.before_queueing: Callable[[], None] | None = None  # its work runs on the device just before such a step
        # While the tokens of a draft are being accepted: the step that verified it, and each row's count so far.
        self.accepted: tuple[Step, dict[Row, int]] | None = None
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self.store.reserve(len(row.tokens), row.budget)
        self.runner.seed_dropout(row)
        self._reread_if_stretched(row)
        self.sharing.admit(row)
        self.rows.append(row)

    def step(self, choose: Choose | None = None) -> list[Row]:
        """Run one pass, and return its rows. Without `choose`, tokens are picked on the device."""
        with plain_modes(self.runner.layout.device):
            if self.queued:
                (plan, result), self.queued = self.queued, None
            else:
                plan = self.plan(picks=choose is None)
                plan = plan if self.records is NO_RECORDS else replace(plan, records=self.records)
                result = self.runner.run(self.store, plan)
            if result.step and self._may_run_ahead(plan):
                if self.before_queueing:
                    self.before_queueing()
                self.queued = (plan, self.runner.run_loaded(self.store, plan, result.step))
        if result.recorded:
            self.recorded.append((plan, result.recorded))
        running = set(self.rows)  # a step that was queued ahead also holds the rows that have ended since
        if plan.kind == "prefill":
            self._settle_prefill(plan, result.values)
        else:
            self._settle(plan, result, choose, running)
        return [row for row in plan.rows if row in running]

    def stop_running_ahead(self) -> None:
        """A queued step is still settled, and the one after it is planned and loaded afresh."""
        if self.queued:
            plan, result = self.queued
            self.queued = (plan, replace(result, step=None))

    def drop_queued(self) -> None:
        """Forget any queued step, and queue no more. The caller undoes what it did to recurrent state."""
        self.queued = None
        self._runs_ahead = False

    def feed(self) -> Tensor:
        """Feed the rows' tokens and pick nothing. Returns their wanted logits, which a later step may overwrite."""
        found: list[Tensor] = []

        def keep_logits(rows: list[Row], logits: Tensor) -> bool:
            found.append(logits)
            return True

        while not found:
            self.step(keep_logits)
        return found[0]

    def plan(self, picks: bool) -> Plan:
        rows = list(self.rows)
        if any(row.has_prompt and not (row.fed and 1 < row.unfed <= self._longest_step) for row in rows):
            for row in (row for row in rows if row.hidden is None and (row.wanted is not None or not row.unfed)):
                shape = (1 if row.wanted is None else len(row.wanted), self.runner.decoder.width)
                row.hidden = torch.zeros(shape, dtype=torch.float32, device=self.runner.layout.device)
            if not any(row.unfed for row in rows):
                return Plan("head", rows, picks=picks)
            if self.runner.hooked:
                return Plan("prefill", rows, [row.tokens[row.fed :] for row in rows])
            return self.plan_prefill({row: count for row in rows if (count := self.sharing.to_read(row))})
        drafts = self._drafter.propose(rows) if self._drafter else [[]] * len(rows)
        if not picks:  # the rows advance together, so the shortest draft ends the run
            shortest = min(map(len, drafts))
            drafts = [draft[:shortest] for draft in drafts]
        tokens = [row.tokens[row.fed :] + draft for row, draft in zip(rows, drafts, strict=True)]
        needed = max(row.fed + len(each) for row, each in zip(rows, tokens, strict=True))
        if not self.store.holds(needed):
            self.store.reserve(needed, max(row.budget for row in rows))
        return Plan("step", rows, tokens, picks)

    def plan_prefill(self, unread: dict[Row, int]) -> Plan:
        """A chunk with little padding, from as many as possible of the rows that have most to read."""
        rows = sorted(unread, key=unread.__getitem__, reverse=True)
        chunk, longest = self.chunk_tokens, unread[rows[0]]
        for size in range(min(len(rows), max(1, chunk // min(longest, MIN_CHUNK_COLUMNS))), 0, -1):
            width = min(longest, chunk // size)
            counts = [min(width, unread[row]) for row in rows[:size]]
            if size * width - sum(counts) <= (chunk + 2 * sum(counts)) // 16:  # a further pass costs about chunk / 16
                break
        tokens = [row.tokens[row.fed : row.fed + count] for row, count in zip(rows, counts, strict=False)]
        return Plan("prefill", rows[:size], tokens)

    def _may_run_ahead(self, plan: Plan) -> bool:
        """Whether the step after this one, whose tokens are not read yet, is sure to be the same plan."""
        if not (self._runs_ahead and plan.picks and plan.rows == self.rows and not self._drafter):
            return False
        goes_on = plan.width == 1 and all(row.budget > 1 and not row.ends for row in plan.rows)
        stretches = self.runner.decoder.stretches(max(row.fed for row in plan.rows) + 2)
        return goes_on and not stretches and self.has_room_ahead(plan.rows)

    def has_room_ahead(self, rows: list[Row]) -> bool:
        return self.store.holds(max(row.fed for row in rows) + 2)

    def retire(self, row: Row) -> None:
        """The row has ended, and has left `rows`. Here it keeps its slot, which belongs to the caller."""

    def _settle_prefill(self, plan: Plan, hidden: Tensor) -> None:
        for row, tokens, found in zip(plan.rows, plan.tokens, hidden, strict=True):
            if row.wanted is not None and row.hidden is not None:
                columns = row.wanted - row.fed
                within = ((columns >= 0) & (columns < len(tokens))).nonzero()[:, 0]
                row.hidden[within] = found[columns[within]]
            elif tokens and len(tokens) == row.unfed:
                row.hidden = found[len(tokens) - 1 : len(tokens)].clone()
            row.fed += len(tokens)
            self.sharing.note_read(row)

    def _settle(self, plan: Plan, result: Result, choose: Choose | None, running: set[Row]) -> None:
        """Accept tokens, commit those of a draft, and retire the rows that have ended."""
        rows, verifies, whole = plan.rows, plan.width > 1, True
        counts = [row.unfed if row in running else 0 for row in rows]
        for row, count in zip(rows, counts, strict=True):
            row.embeddings = row.wanted = row.hidden = row.columns = None
            row.fed += 0 if verifies else count
        if result.picks:
            picked, logprobs = result.picks()
            for index, (row, picks) in enumerate(zip(rows, picked, strict=True)):
                if row in running:
                    row.append(picks[first := max(0, counts[index] - 1)])
                    while verifies and self._follows_draft(row, plan.tokens[index], counts[index]):
                        row.append(picks[counts[index]])
                        counts[index] += 1
                    row.logprobs += logprobs[index][first : max(1, counts[index])] if logprobs else ()
            if verifies and result.step:
                self.accepted = (result.step, dict(zip(rows, counts, strict=True)))
        elif choose and verifies and result.step:
            for column in range(1, plan.width + 1):
                counts = [column] * len(rows)
                self.accepted = (result.step, dict.fromkeys(rows, column))
                whole = choose(rows, result.values[:, column - 1 : column])
                follows = (self._follows_draft(*each, column) for each in zip(rows, plan.tokens, strict=True))
                if not (whole and self.accepted and all(follows)):
                    break
        elif choose:
            choose(rows, result.values)
        if verifies:
            self.end_draft(weights_may_have_moved=not whole)
            if self._drafter:
                self.runner.report.note_drafts(sum(map(len, plan.tokens)) - len(rows), sum(counts) - len(rows))
        if ended := [row for row in rows if row in running and not (row.budget and row.unfed)]:
            self.rows = [row for row in self.rows if row.budget and row.unfed]
        for row in ended:
            self.retire(row)
        for row in rows if self.runner.decoder.positions_switch else ():
            if row in running and row.budget:
                self._reread_if_stretched(row)

    def end_draft(self, weights_may_have_moved: bool = True) -> None:
        """Commit the tokens that have been accepted so far, if any are waiting, and drop the rest of the draft."""
        if self.accepted is None:
            return
        step, counts = self.accepted
        self.accepted = None
        with plain_modes(self.runner.layout.device):
            self.runner.commit(self.store, step, list(counts.values()), weights_may_have_moved)
        for row, count in counts.items():
            row.fed += count

    @staticmethod
    def _follows_draft(row: Row, tokens: list[int], accepted: int) -> bool:
        return row.budget > 0 and tokens[accepted : accepted + 1] == row.tokens[-1:]

    def _reread_if_stretched(self, row: Row) -> None:
        """LongRoPE gives a text other frequencies once it passes a length, and stock code then reads it again."""
        decoder = self.runner.decoder
        passes = row.fed and decoder.stretches(len(row.tokens)) and not decoder.stretches(row.fed)
        if not (passes and decoder.positions_switch):
            return
        if UNKNOWN in row.tokens[: row.fed]:
            raise ValueError(
                "fastdecode: the text has passed LongRoPE's original length, and can't be read again, since the "
                "cache doesn't know its ids. Pass the whole text as input_ids."
            )
        self.store.clear(row.slot)
        row.fed, row.reread = 0, True
