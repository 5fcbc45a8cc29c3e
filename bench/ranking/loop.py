"""What a case is, and the one loop that times cases in turn with the machine's ceilings."""

import gc
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from common import CPU
from tqdm import tqdm

from fastdecode.measure.op_public import NotApplicableError
from fastdecode.measure.op_sweep import SHARE, UNTIMED, cause_of
from fastdecode.measure.op_timing import Roofline, measure_roofline
from fastdecode.measure.present import Row
from fastdecode.measure.timing import alternate
from fastdecode.measure.work import Work
from ranking import models


class Trial(NamedTuple):
    seconds: Callable[[], float]
    work: Work
    tokens: int = 0  # that are read or written in those seconds


class Subject(ExitStack):
    """A patched model, and what its cases share. Leaving it stops their servers and deletes their files."""

    def __init__(self, shape: str, dtype: str) -> None:
        super().__init__()
        self._build = partial(models.build, shape, dtype)
        self._made: dict[tuple[object, ...], Any] = {}
        self.callback(self._made.clear)

    def once(self, make: Callable[..., Any], *arguments: object) -> Any:
        """`make(*arguments)`, which is called the first time and kept until the subject is left."""
        key = (make, *arguments)
        if key not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]

    @property
    def model(self) -> Any:
        return self.once(self._build)


@dataclass(frozen=True)
class Case:
    interface: str
    feature: str
    size: str
    prepare: Callable[[Subject], Trial]
    shape: str = ""  # an op has no model
    dtype: str = "bf16"

    def names(self) -> Row:
        return {name: getattr(self, name) for name in ("interface", "feature", "size", "shape", "dtype")}

    def matches(self, word: str) -> bool:
        """Whether a name has this word or phrase in it. Commas separate alternatives."""
        choices = "|".join(re.escape(choice.strip()) for choice in word.split(","))
        return any(re.search(rf"(?<!\w)({choices})(?!\w)", name, re.IGNORECASE) for name in self.names().values())


@dataclass
class Result:
    case: Case
    work: Work = field(default_factory=Work)
    tokens: int = 0
    seconds: Sequence[float] = ()  # in each round
    rooflines: Sequence[Roofline] = ()
    cause: str | None = None  # why it has no seconds
    failed: bool = False  # for another cause than a package that isn't installed

    def row(self) -> Row:
        """Medians. A share is taken within each round, so that a drift in the machine's speed doesn't change it."""
        if self.cause:
            return self.case.names() | {UNTIMED: self.cause}
        seconds = statistics.median(self.seconds)
        rounds = zip(self.rooflines, self.seconds, strict=True)
        return self.case.names() | {
            SHARE: statistics.median(100 * roofline.least_seconds(self.work) / each for roofline, each in rounds),
            "limit": statistics.mode(roofline.limit(self.work) for roofline in self.rooflines),
            "ms": 1e3 * seconds,
            "tokens/s": self.tokens / seconds or None,
            "GB/s": self.work.moved / seconds / 1e9,
            "GFLOP/s": self.work.flops / seconds / 1e9 or None,
        }


def _run_together(subject: Subject, cases: Sequence[Case], rounds: int) -> list[Result]:
    results: list[Result] = []
    sides: dict[int | str, Callable[[], Any]] = {"roofline": partial(measure_roofline, CPU)}
    for case in cases:
        try:
            trial = case.prepare(subject)
            trial.seconds()  # a first call is slow
        except NotApplicableError:
            continue
        except Exception as error:  # it costs only its own row
            results.append(Result(case, cause=cause_of(error), failed=not isinstance(error, ModuleNotFoundError)))
            continue
        sides[len(results)] = trial.seconds
        results.append(Result(case, trial.work, trial.tokens))
    found = alternate(sides, rounds)
    for index, result in enumerate(results):
        result.seconds = found.get(index, ())
        result.rooflines = found["roofline"]
    return results


def run(cases: Sequence[Case], rounds: int) -> Iterator[Result]:
    """The cases of one model take turns, and that model is freed before the next is built."""
    for key in tqdm(dict.fromkeys((case.shape, case.dtype) for case in cases), unit="model", leave=False, disable=None):
        with Subject(*key) as subject:
            results = _run_together(subject, [case for case in cases if (case.shape, case.dtype) == key], rounds)
        gc.collect()
        yield from results


def by_names(cases: Sequence[Case], rounds: int) -> dict[tuple[str, str], Result]:
    """One model's results by feature and size, for a script that needs them all."""
    results = list(run(cases, rounds))
    for result in results:
        if result.cause:
            raise SystemExit(f"{result.case.shape}, {result.case.feature}: {result.cause}")
    return {(result.case.feature, result.case.size): result for result in results}
