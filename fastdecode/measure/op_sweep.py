"""Checks and then times an op and its peers at one point of the sweep."""

import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fastdecode.measure import op_peers
from fastdecode.measure.compare import FASTDECODE
from fastdecode.measure.op_authors import Kernel
from fastdecode.measure.op_cases import Case, Maker, difference
from fastdecode.measure.op_list import OPS, PEERS, REFERENCE, Point
from fastdecode.measure.op_public import NotApplicableError
from fastdecode.measure.op_timing import Roofline, cold_seconds, measure_roofline
from fastdecode.measure.present import Row
from fastdecode.native.tape import Tape
from fastdecode.ops.registry import triton_kernels

LIMIT = 0.02  # of the relative difference between two results: a few roundings to bf16
_ENTRY_LIMIT = 0.1  # of one entry's difference, over the largest entry: a few wrong ones vanish in a large tensor
SHARE = "% of roofline"
_PEAK = "peak of"  # the key of the dtype whose arithmetic peak a row is held against
_MOST_SHARE = 150  # a kernel may pass 100%, by beating torch's product or by leaving its writes in a cache
WORK = "work"  # the key of the `Work` of one call, which reports leave out
UNTIMED = "not timed"  # the key of the cause, in a row that has no time
MISSING = "it is not installed"


def cause_of(error: BaseException) -> str:
    if isinstance(error, op_peers.NotInstalledError):
        return MISSING
    lines = str(error).strip().splitlines()
    message = " ... ".join(lines[:1] + lines[1:][-1:])  # Triton's compiler gives the cause last
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}, line {place.lineno})"


def _copied(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _disagreement(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """What is wrong with a peer's result or states, if anything. Most peers of attention write no cache."""
    for index, (given, right) in enumerate(zip(actual, expected, strict=False)):
        what = "its updated state" if index else "its result"
        if given.shape != right.shape:
            return f"{what} has the shape {tuple(given.shape)}, and the reference's has {tuple(right.shape)}"
        if not given.isfinite().all():
            return f"{what} holds nan or inf"
        whole = difference([given], [right])
        entry = float((given.float() - right.float()).abs().max() / right.float().abs().max())
        if whole > LIMIT or entry > _ENTRY_LIMIT:
            return f"{what} differs from the reference's by {whole:.1%}, and in one entry by {entry:.0%} of the largest"
    return None


def without_python(case: Case, backend: str) -> Callable[[], object]:
    """The call to time. Native calls are replayed from a tape, as in decoding. On a GPU the timer uses a graph."""
    if backend != "native":
        return functools.partial(case.call, backend)
    tape = Tape()
    with tape.recording():
        case.call(backend)
    return tape.replay


def implausible(rows: Sequence[Row]) -> bool:
    """Whether a share is so far over 100% that the roofline is too low."""
    return any(row.get(SHARE, 0) > _MOST_SHARE for row in rows)


@dataclass(frozen=True)
class Sweep:
    device: torch.device
    backend: str
    roofline: Roofline
    peers: Sequence[str] = PEERS
    dtype: torch.dtype = torch.bfloat16  # of weights and keys, and on a GPU of activations too
    shrink: int = 1
    timer: Callable[[Callable[[], object], torch.device, int], float] = cold_seconds
    kernels: Sequence[Kernel] = ()

    def rows(self, point: Point) -> list[Row]:
        """A row of results for our kernel and, if its result is correct, one for each peer."""
        try:
            with torch.no_grad():
                systems = self._measure(point)
        except (torch.OutOfMemoryError, MemoryError) as error:
            systems = {FASTDECODE: {UNTIMED: cause_of(error)}}
        for system, row in systems.items():
            if system != FASTDECODE and UNTIMED not in row:
                row["× our time"] = row["µs"] / systems[FASTDECODE]["µs"]
        return [{"op": point.op, **point.sizes, "system": system, **row} for system, row in systems.items()]

    def _measure(self, point: Point) -> dict[str, Row]:
        activations = torch.float32 if self.device.type == "cpu" else self.dtype
        case = point.case(Maker(self.device, activations, self.shrink, stored=self.dtype))
        if self.backend == "triton":  # tuned first, so that the configuration that is timed is the one checked
            with triton_kernels("tuning").enabled():
                case.results(self.backend)
        ours = case.results(self.backend)
        expected = case.results("reference")
        error = difference(ours, expected)
        if error > LIMIT:
            return {FASTDECODE: {UNTIMED: f"its result differs from the reference's by {error:.2g}"}}
        # The peers start from the case's state, so they come before the calls that advance it.
        chosen = {name: peer for name, peer in OPS[point.op].peers.items() if name in self.peers}
        if public := OPS[point.op].public:
            kernels = (kernel for kernel in self.kernels if point.op in kernel.ops)
            chosen |= {kernel.name: functools.partial(public.call, kernel.function) for kernel in kernels}
        peers = {name: row for name, peer in chosen.items() if (row := self._peer(peer, case, expected))}
        own = self._timed(without_python(case, self.backend), case, case.period)
        if REFERENCE in self.peers:
            peers[REFERENCE] = self._timed(functools.partial(case.call, "reference"), case, case.period)
        return {FASTDECODE: own, **peers}

    def _peer(self, peer: op_peers.Peer, case: Case, expected: Sequence[Tensor]) -> Row | None:
        """The peer's row, if it has this case. It gets copies of the tensors, so that it can't spoil another's."""
        try:
            call = peer({name: _copied(value) for name, value in case.arguments.items()})
            cause = _disagreement(call(), op_peers.counterparts(expected, case.arguments))
            return {UNTIMED: cause} if cause else self._timed(call, case, period=1)
        except NotApplicableError:
            return None
        except (Exception, SystemExit) as failure:  # whatever other people's code raises costs only its own row
            return {UNTIMED: cause_of(failure)}

    def _timed(self, call: Callable[[], object], case: Case, period: int) -> Row:
        seconds = self.timer(call, self.device, period)
        work = case.work(self.device)
        row: Row = {WORK: work, "µs": 1e6 * seconds, "GB/s": work.moved / seconds / 1e9, "GFLOP/s": None, _PEAK: None}
        if work.flops:
            row["GFLOP/s"] = work.flops / seconds / 1e9
            row[_PEAK] = "fp32" if work.fp32_flops else "bf16"
        return self._with_share(row)

    def _with_share(self, row: Row) -> Row:
        if UNTIMED in row:
            return row
        share = 100 * self.roofline.least_seconds(row[WORK]) / (row["µs"] / 1e6)
        return row | {"limit": self.roofline.limit(row[WORK]), SHARE: share}

    def settled(self, rows: list[Row]) -> tuple["Sweep", list[Row]]:
        """If a share is implausible, measure the roofline again, and hold the rows against the higher of each rate.

        Other work on the machine can only lower a measured rate.
        """
        if not implausible(rows):
            return self, rows
        higher = map(max, astuple(self.roofline), astuple(measure_roofline(self.device)))
        sweep = replace(self, roofline=Roofline(*higher))
        return sweep, [sweep._with_share(row) for row in rows]
