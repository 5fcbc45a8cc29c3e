"""What each token of a prompt costs in the delta rule's loop, which no other program can share."""

from collections.abc import Iterator
from unittest import mock

import torch

from fastdecode.kernels import delta
from fastdecode.measure.present import Row
from tests.rehearsal.compiler import compiling, faults
from tests.rehearsal.machine_code import loops
from tests.rehearsal.wrappers import triton_delta

MOST_INSTRUCTIONS = 40  # for each token
MOST_BARRIERS = 0.75
_TOKENS = 300
_TOKENS_A_STEP = {"delta_update": 1, "delta_scan": delta.TENSOR_CORE_CHUNK}


def rows() -> Iterator[Row]:
    """Measure the compiled kernels for Qwen3-Next's heads, in bf16."""
    with torch.device("meta"):
        v, k, a = (torch.empty(2, _TOKENS, *shape, dtype=torch.bfloat16) for shape in [(32, 128), (16, 128), (16, 2)])
        state, weights, indices = torch.empty(5, 32, 128, 128), v.new_empty(32), torch.empty(2, dtype=torch.int32)
    with compiling("sm_90") as launches:
        triton_delta(
            v=v, state=state, q=k, k=k, a=a, b=a, A_log=weights, dt_bias=weights, counts=indices, slots=indices
        )
    serial = launches[-1]
    loop = max(loops(serial), key=lambda loop: loop.instructions)
    instructions, barriers = (count / _TOKENS_A_STEP[serial.kernel] for count in (loop.instructions, loop.barriers))
    checks = (
        (instructions > MOST_INSTRUCTIONS, f"takes {instructions:.0f} instructions a token, over {MOST_INSTRUCTIONS}"),
        (barriers > MOST_BARRIERS, f"takes {barriers:.2f} barriers a token, over {MOST_BARRIERS}"),
        ("MMA" not in loop.text, "doesn't use the tensor cores"),
    )
    found = faults(launches) + [f"{serial.kernel} {message}" for failed, message in checks if failed]
    yield {
        "kernel": serial.kernel,
        "instructions a token": round(instructions, 1),
        "barriers a token": round(barriers, 2),
        "faults": "; ".join(found),
    }


def planted() -> list[str]:
    """The faults found when the prompt is read token by token."""
    with mock.patch.object(delta, "SHORTEST_SCAN", _TOKENS + 1):
        return [str(row["faults"]) for row in rows() if row["faults"]]
