"""Nemotron-H-8B's recurrence: what the update moves between threads, and whether the scan hides its loads."""

from collections.abc import Iterator
from unittest import mock

import torch

from fastdecode.kernels import ssm
from fastdecode.measure.present import Row
from tests.rehearsal.compiler import Launch, compiling, faults
from tests.rehearsal.machine_code import loops, waits_for_every_copy
from tests.rehearsal.wrappers import triton_ssm

MOST_BARRIERS = 2
MOST_SHARED_BYTES = 64


def _launch(tokens: int) -> Launch:
    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    x, B, each_head = empty(1, tokens, 128, 64), empty(1, tokens, 8, 128), empty(128, 1)
    rows, state = x.new_empty(1, dtype=torch.int32), x.new_empty(1, 128, 64, 128, dtype=torch.float32)
    inputs = dict(x=x, z=x, B=B, C=B, dt=empty(1, tokens, 128, 1), A=empty(128, 1, 1), D=each_head, dt_bias=each_head)
    with compiling("sm_90") as launches:
        triton_ssm(**inputs, state=state, counts=rows, slots=rows, a_is_log=True, softplus=True, dt_min=0, dt_max=1)
    return launches[-1]


def _update() -> Row:
    launch = _launch(tokens=1)
    barriers, found = launch.ptx.count("bar.sync"), faults([launch])
    if barriers > MOST_BARRIERS or launch.shared > MOST_SHARED_BYTES:
        found.append("the state goes through shared memory")
    return {"kernel": launch.kernel, "barriers": barriers, "shared bytes": launch.shared, "faults": "; ".join(found)}


def _scan() -> Row:
    launch = _launch(tokens=300)
    found = faults([launch])
    if any(waits_for_every_copy(loop, launch) for loop in loops(launch)):
        found.append("the scan waits for the loads that it has just issued")
    return {"kernel": launch.kernel, "registers": launch.registers, "faults": "; ".join(found)}


def rows() -> Iterator[Row]:
    yield _update()
    yield _scan()


def planted() -> list[str]:
    """The faults found with no cap on the scan's registers, so that only one program fits a multiprocessor."""
    with mock.patch.object(ssm, "register_budget", lambda registers: {}):
        return [fault for fault in [str(_scan()["faults"])] if fault]
