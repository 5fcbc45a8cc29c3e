"""Chooses the length of drafts, from their chances and their cost.

Costs are in plain steps. Continuous batching measures them. `generate` estimates them from the model's sizes, since a
step's width changes its rounding, and a seeded call has to repeat.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from fastdecode.engine.row import Row
from fastdecode.engine.runner import WIDTHS, Runner, padded_width

MOST_TOKENS = 128  # in a verifying step. A larger one is bound by arithmetic, and its logits take much memory.
_ALLOWANCE = 0.004  # of each step may be lost on trials, which alone show whether drafts have become better or cheaper
_ADVANCE = 100  # steps, whose allowance is given at the start
_MOST_CREDIT = 4.0
_SAMPLES = 3  # fresh times that a plain step needs
_KEPT = 16  # of the latest times, the least counts. A busy host only ever adds to one.
_MARGIN = 1.04  # drafts must promise this much, since both their chances and their cost are uncertain
_FRESH = 128  # steps, after which a time is measured again


class _Machine(NamedTuple):
    """What the estimates go by. They err on the high side."""

    once: float  # what any verifying step adds, in plain steps
    product: float  # the time of one multiply-add, in bytes that could be read instead
    state: float  # the share of its state's time that each further token of a row adds
    launches: float  # the least that a drafter's own step costs, in plain steps


_MACHINES = {"cpu": _Machine(0.05, 0.35, 1.0, 0.02), "cuda": _Machine(0.25, 0.01, 0.5, 0.03)}


class Pace:
    """`drafting` is the drafter's own work for one token, as a share of the model's. `budget` is a row's, if known."""

    def __init__(self, runner: Runner, drafting: float = 0.0, budget: int = _ADVANCE, timed: bool = False) -> None:
        self._runner = runner
        self._machine = _MACHINES.get(runner.layout.device.type, _MACHINES["cpu"])
        self._drafting = drafting and drafting + self._machine.launches
        self._timed = timed and not runner.consensus  # ranks must choose alike
        self._credit = _ALLOWANCE * min(budget, _ADVANCE)
        self._steps = 0
        self._case = (1, 0)  # of the latest choice: the number of rows, and their mean length, both rounded up
        self._times: dict[tuple[int, int, int], deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._estimates: dict[tuple[int, int, int], float] = {}

    def longest(self, size: int) -> int:
        """The most that a step of this many rows, idle ones included, may verify for each."""
        return max((width - 1 for width in WIDTHS if size * width <= MOST_TOKENS), default=0)

    def choose(self, rows: Sequence[Row], size: int, chances: Sequence[Sequence[float]]) -> int:
        """The length that promises the most tokens for its cost, which may be 0. `chances` are those of `Drafter`."""
        context = sum(row.fed for row in rows) // len(rows)
        self._case = (size, 256 << (context // 256).bit_length())
        longest = max(map(len, chances))
        if not longest or (self._timed and len(self._fresh(0)) < _SAMPLES):
            return 0
        tokens = [1.0] * (longest + 1)  # that a row can expect, by the length of its draft
        for each in chances:
            survival, expected = 1.0, 0.0
            for at in range(longest):
                survival *= each[at] if at < len(each) else 0.0
                expected += survival / len(chances)
                tokens[at + 1] += expected
        lengths = sorted({0, *(min(width - 1, longest) for width in WIDTHS)})
        if self._timed and not self._measured():
            lengths = [0]
        best = max(lengths, key=lambda length: tokens[length] / self.cost(length) if length else _MARGIN)
        unknown = (self._timed and len(self._fresh(1)) < _SAMPLES and tokens[1] > 1.1) or self._drafting
        return best or int(bool(unknown) and self._credit > 0)

    def note(self, length: int, accepted: float) -> None:
        """A step has verified drafts of up to `length` tokens, of which a row has accepted this many on average."""
        self._steps += 1
        self._credit = min(_MOST_CREDIT, self._credit + _ALLOWANCE + 1 + accepted - self.cost(length))

    def note_time(self, length: int, seconds: float) -> None:
        if self._timed:
            self._times[(*self._case, padded_width(length + 1) - 1)].append((self._steps, seconds))

    def cost(self, length: int) -> float:
        """Of a step with drafts of this length, for the rows of the latest choice."""
        length = padded_width(length + 1) - 1
        if not length:
            return 1.0
        if self._timed and (measured := self._measured()) and (plain := self._fresh(0)):
            nearest = min(measured, key=lambda known: abs(known - length))
            return 1 + max(0.0, min(self._fresh(nearest)) / min(plain) - 1) * length / nearest
        if (key := (*self._case, length)) not in self._estimates:
            self._estimates[key] = self._estimate(*key)
        return self._estimates[key]

    def _measured(self) -> list[int]:
        """The lengths that have a fresh time."""
        return [width - 1 for width in WIDTHS if self._fresh(width - 1)]

    def _fresh(self, length: int) -> list[float]:
        return [seconds for step, seconds in self._times.get((*self._case, length), ()) if step > self._steps - _FRESH]

    def _estimate(self, rows: int, context: int, length: int) -> float:
        machine, traffic = self._machine, self._runner.traffic
        state = rows * self._runner.layout.state_bytes(context)
        arithmetic = rows * traffic.products * machine.product
        more_experts = traffic.nbytes(rows * (length + 1)) - traffic.nbytes(rows)
        added = more_experts + length * (arithmetic + machine.state * state)
        return 1 + machine.once + length * self._drafting + added / (max(traffic.nbytes(rows), arithmetic) + state)
