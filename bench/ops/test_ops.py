"""Microbenchmarks of each op, on whichever device is there: pytest bench/ops"""

import warnings

import pytest
import torch

from fastdecode.measure.op_list import points
from fastdecode.measure.op_sweep import MISSING, UNTIMED

POINTS = points(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@pytest.mark.parametrize("point", POINTS, ids=lambda point: str(point).replace(", ", "-").replace(" ", "_"))
def test_op(point, sweep, reported):
    ours, *peers = sweep.rows(point)
    reported.extend([ours, *peers])
    assert UNTIMED not in ours, ours[UNTIMED]
    for peer in peers:
        if peer.get(UNTIMED, MISSING) != MISSING:
            warnings.warn(f"{peer['system']} was not timed: {peer[UNTIMED]}", stacklevel=1)
