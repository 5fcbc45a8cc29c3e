"""Continuous batching: rows wait for a slot and pages, join the batch, and are evicted when the pages run out."""

from collections import deque

from fastdecode.cache.paged import PagedStore
from fastdecode.engine.neighbours import Neighbours, Text
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.row import Row
from fastdecode.engine.runner import Plan, Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.engine.sharing import Sharing

_REMEMBERED = 64  # prompts that were read lately: the next is likely to begin like one of them


class ContinuousScheduler(Scheduler):
    """First come, first served. A prompt's last token is fed by the step, beside the rows that are decoding.

    A row must fit the store alone. `prefixes` keeps the snapshots, and None shares nothing.
    """

    store: PagedStore

    def __init__(self, runner: Runner, store: PagedStore, prefixes: Prefixes | None, chunk_tokens: int | None) -> None:
        super().__init__(runner, store, runs_ahead=True)
        self.sharing = Sharing(runner, store, prefixes, held_back=1)
        self.chunk_tokens = min(self.chunk_tokens, chunk_tokens or self.chunk_tokens)
        self.waiting: deque[Row] = deque()
        self._free_slots = list(reversed(range(store.slots)))
        self._prompts: dict[Row, Text] = {}  # of the waiting rows
        self._recent: deque[Text] = deque()
        self._upcoming = Neighbours()  # both of those
        self._prefilled = 0  # tokens since the last step

    def add(self, row: Row) -> None:
        self._prompts[row] = tuple(row.tokens)
        self._upcoming.add(self._prompts[row])
        self.waiting.append(row)

    def remove(self, row: Row) -> None:
        """Take out a row, whether it is waiting or running."""
        if row.slot < 0:
            self.waiting.remove(row)
            if row in self._prompts:
                self._upcoming.remove(self._prompts.pop(row))
            return
        self.rows.remove(row)
        self._release(row)

    def retire(self, row: Row) -> None:
        if self.sharing.keeps_texts:
            self.sharing.snapshot(row)
        self._release(row)

    def evict(self, row: Row) -> None:
        """Free the row's slot and pages. It is first in line, and reads its text again when its turn comes."""
        self.remove(row)
        self.waiting.appendleft(row)

    def follow(self, runner: Runner, prefixes: Prefixes | None) -> None:
        """The weights may have changed. Rows keep the state that they have, and no other row may copy from them."""
        self.stop_running_ahead()  # the queued step may be a capture of the old weights
        for row in [row for row in reversed(self.rows) if not row.fed]:
            self.evict(row)
        self.runner, self.sharing = runner, Sharing(runner, self.store, prefixes, held_back=1)

    def _release(self, row: Row) -> None:
        for follower in self.sharing.leave(row):
            self.sharing.admit(follower, self._upcoming)
        self.store.release(row.slot)
        self._free_slots.append(row.slot)
        row.slot, row.fed = -1, 0

    def _can_admit(self) -> bool:
        """Some pages stay free for the running rows, so that a new row isn't evicted at once."""
        if not (self.waiting and self._free_slots):
            return False
        spare = min(len(self.rows), self.store.sizes.pages // 8) * self.store.pages_for(1)
        return self.store.pages_for(len(self.waiting[0].tokens)) + spare <= self.store.free_pages

    def _admit(self, row: Row) -> None:
        row.slot = self._free_slots.pop()
        self.store.clear(row.slot)
        self.store.extend(row.slot, len(row.tokens))
        if prompt := self._prompts.pop(row, None):
            self._upcoming.remove(prompt)
        self.sharing.admit(row, self._upcoming)
        self.rows.append(row)
        if prompt:
            self._recent.append(prompt)
            self._upcoming.add(prompt)
            if len(self._recent) > _REMEMBERED:
                self._upcoming.remove(self._recent.popleft())

    def plan(self, picks: bool) -> Plan:
        """Prefills and steps take turns: a step comes after each chunk's worth of prompt tokens."""
        for row in list(self.rows):
            while row.slot >= 0 and not self.store.extend(row.slot, len(row.tokens)):
                self.evict(self.rows[-1])
        while self._can_admit():
            self._admit(self.waiting.popleft())
        unread = {row: count for row in self.rows if row.unfed > 1 and (count := self._to_read(row))}
        decoding = [row for row in self.rows if row.unfed == 1]
        if unread and (self._prefilled < self.chunk_tokens or not decoding):
            oldest = next(iter(unread.values()))  # it sets the width, so that longer prompts can't hold it up
            plan = self.plan_prefill({row: min(count, oldest) for row, count in unread.items()})
            self._prefilled += max(sum(map(len, plan.tokens)), self.chunk_tokens // 4)
            return plan
        self._prefilled = 0
        return Plan("step", decoding, [row.tokens[-1:] for row in decoding], picks)

    def _to_read(self, row: Row) -> int:
        """Dynamic RoPE gave each generated token past its limit other frequencies, so those are read again singly."""
        decoder, count = self.runner.decoder, self.sharing.to_read(row)
        if decoder.positions_switch or not decoder.stretches(len(row.tokens)):
            return count
        return min(count, max(1, row.start - row.fed))

    def has_room_ahead(self, rows: list[Row]) -> bool:
        return not self._can_admit() and all(self.store.extend(row.slot, row.fed + 2) for row in rows)
