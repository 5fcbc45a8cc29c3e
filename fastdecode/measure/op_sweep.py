"""Checks and then times an op and its peers at one point of the sweep."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.measure import op_peers
from fastdecode.measure.compare import FASTDECODE
from fastdecode.measure.op_cases import Case, Maker, difference
from fastdecode.measure.op_list import OPS, PEERS, REFERENCE, Point
from fastdecode.measure.op_timing import Roofline, cold_seconds
from fastdecode.measure.present import Row
from fastdecode.native.tape import Tape
from fastdecode.ops.registry import triton_kernels

LIMIT = 0.02  # of the relative difference between two results: a few roundings to bf16
UNTIMED = "not timed"  # the key of the cause, in a row that has no time
MISSING = "it is not installed"


def _cause(error: Exception) -> str:
    if isinstance(error, op_peers.NotInstalledError):
        return MISSING
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@dataclass(frozen=True)
class Sweep:
    device: torch.device
    backend: str
    roofline: Roofline
    peers: Sequence[str] = PEERS
    dtype: torch.dtype = torch.bfloat16  # of weights and keys, and on a GPU of activations too
    shrink: int = 1
    timer: Callable[[Callable[[], object], torch.device], float] = cold_seconds

    def rows(self, point: Point) -> list[Row]:
        """A row of results for our kernel and, if its result is correct, one for each peer."""
        try:
            with torch.no_grad():
                systems = self._measure(point)
        except (torch.OutOfMemoryError, MemoryError) as error:
            systems = {FASTDECODE: {UNTIMED: _cause(error)}}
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
        error = difference(ours, case.results("reference"))
        if error > LIMIT:
            return {FASTDECODE: {UNTIMED: f"its result differs from the reference's by {error:.2g}"}}
        # The peers start from the case's state, so they come before the calls that advance it.
        chosen = {name: peer for name, peer in OPS[point.op].peers.items() if name in self.peers}
        peers = {name: self._peer(peer, case, ours) for name, peer in chosen.items()}
        own = self._timed(self._without_python(case), case)
        if REFERENCE in self.peers:
            peers[REFERENCE] = self._timed(functools.partial(case.call, "reference"), case)
        return {FASTDECODE: own, **peers}

    def _without_python(self, case: Case) -> Callable[[], object]:
        """The call to time. Native calls are replayed from a tape, as in decoding. On a GPU the timer uses a graph."""
        if self.backend != "native":
            return functools.partial(case.call, self.backend)
        tape = Tape()
        with tape.recording():
            case.call(self.backend)
        return tape.replay

    def _peer(self, peer: op_peers.Peer, case: Case, ours: Sequence[Tensor]) -> Row:
        try:
            call = peer(case.arguments)
            error = difference(call(), op_peers.counterparts(ours, case.arguments))
            if error > LIMIT:
                return {UNTIMED: f"its result differs from ours by {error:.2g}"}
            return self._timed(call, case)
        except Exception as failure:  # another library may raise anything, and that costs only its own row
            return {UNTIMED: _cause(failure)}

    def _timed(self, call: Callable[[], object], case: Case) -> Row:
        seconds = self.timer(call, self.device)
        return {
            "µs": 1e6 * seconds,
            "GB/s": case.moved / seconds / 1e9,
            "GFLOP/s": case.flops / seconds / 1e9 if case.flops else None,
            "limit": self.roofline.limit(case.moved, case.flops),
            "% of roofline": 100 * self.roofline.least_seconds(case.moved, case.flops) / seconds,
        }
