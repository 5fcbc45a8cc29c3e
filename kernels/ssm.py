"""The selective state-space recurrence: chooses between the update and the chunked scan, and sizes their tiles."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastdecode.kernels import tuning
from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, register_budget, strides
from fastdecode.kernels.launch import launch
from fastdecode.kernels.ssm_scan import ssm_scan, ssm_scores, ssm_steps
from fastdecode.kernels.ssm_update import ssm_update

_LARGEST_SCANNED = 256  # a longer state leaves the scan no registers


class Tiling(NamedTuple):
    """How `ssm_update` is launched."""

    channels: int
    warps: int


class _Call(NamedTuple):
    x: Tensor
    state: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    counts: Tensor | None
    slots: Tensor | None
    a_is_log: bool
    softplus: bool
    limits: tuple[float, float]
    commit: bool

    @property
    def per_head(self) -> bool:
        """Mamba2's case: one Δ and one A for a whole head."""
        shared_bias = self.dt_bias is None or self.dt_bias.shape[1] == 1
        return self.dt.shape[3] == 1 and self.A.shape[1:] == (1, 1) and shared_bias


def _update(call: _Call, tiling: Tiling) -> Tensor:
    x, state, dt, A, B, C, D, z, dt_bias, counts, slots = call[:11]
    batch, tokens, heads, head_dim = x.shape
    out = x.new_empty(x.shape)
    launch(ssm_update, (batch * heads * blocks(head_dim, tiling.channels),))(
        *(out, x, state, dt, A, B, C, D, z, dt_bias, counts, slots),
        *(strides(x, 3), strides(dt, 4), strides(A, 3), strides(B, 3), strides(C, 3)),
        *(strides(D, 2), strides(z, 3), strides(dt_bias, 2), call.limits, tokens, state.shape[0]),
        *(heads, head_dim, state.shape[3], B.shape[2], call.a_is_log, call.softplus, call.per_head, tokens == 1),
        *(call.commit, tiling.channels, padded(state.shape[3])),
        num_warps=tiling.warps,
        **register_budget(80 if call.per_head and tokens == 1 else 255),
    )
    return out


def _scan(call: _Call) -> Tensor:
    x, state, dt, A, B, C, D, z, dt_bias, counts, slots = call[:11]
    batch, tokens, heads, head_dim = x.shape
    block_size = padded(state.shape[3], least=SMALLEST_DOT)
    dtypes = {x.dtype, B.dtype, C.dtype}
    chunk = 64 if dtypes == {torch.bfloat16} and block_size <= 128 else SMALLEST_DOT  # longer ones spill registers
    operand = tl.bfloat16 if dtypes == {torch.bfloat16} else tl.float32
    # The state can exceed fp16's range, and TF32 has fp16's digits with fp32's range.
    precision = "tf32" if dtypes == {torch.float16} and not torch.version.hip else "ieee"

    steps = x.new_empty((batch, heads, blocks(tokens, chunk), 2, chunk), dtype=torch.float32)
    launch(ssm_steps, (math.prod(steps.shape[:3]),))(
        *(steps, dt, A, dt_bias, counts, strides(dt, 3), strides(A, 1), strides(dt_bias, 1), call.limits, tokens),
        *(heads, call.a_is_log, call.softplus, chunk),
        num_warps=1,
    )
    scores = x.new_empty((batch, B.shape[2], blocks(tokens, chunk), chunk, chunk), dtype=torch.float32)
    launch(ssm_scores, (math.prod(scores.shape[:3]),))(
        *(scores, B, C, counts, strides(B, 3), strides(C, 3), tokens),
        *(state.shape[3], B.shape[2], operand, precision, chunk, block_size),
    )
    channels = padded(head_dim, SMALLEST_DOT, min(chunk, 32))
    out = x.new_empty(x.shape)
    launch(ssm_scan, (batch * heads * blocks(head_dim, channels),))(
        *(out, x, state, steps, scores, B, C, D, z, counts, slots),
        *(strides(x, 3), strides(B, 3), strides(C, 3), strides(D, 2), strides(z, 3), tokens, state.shape[0]),
        *(heads, head_dim, state.shape[3], B.shape[2], operand, precision, chunk, channels, block_size),
        num_warps=8 if chunk == 64 else 4,
        num_stages=2,
    )
    return out


def _trial(call: _Call) -> tuning.Trial[Tiling]:
    """As many of the rows as fit in the scratch memory, all of them active, on noise."""
    row_shape = call.state.shape[1:]
    rows = min(call.x.shape[0], max(1, tuning.SCRATCH_BYTES // (math.prod(row_shape) * call.state.element_size())))

    def like(tensor: Tensor) -> Tensor:
        return tuning.noise((rows, *tensor.shape[1:]), tensor.dtype, tensor.device)

    indices = torch.arange(rows, dtype=torch.int32, device=call.x.device)
    scratch = call._replace(
        x=like(call.x),
        state=like(call.state),
        dt=like(call.dt).abs_(),
        B=like(call.B),
        C=like(call.C),
        z=None if call.z is None else like(call.z),
        counts=None if call.counts is None else torch.ones_like(indices),
        slots=None if call.slots is None else indices,
    )
    return tuning.Trial(lambda tiling: _update(scratch, tiling), (call.x.dtype, call.state.dtype), [scratch.state])


def _choose(call: _Call) -> Tiling:
    batch, tokens, _, head_dim = call.x.shape
    size = padded(call.state.shape[3])

    def tiling(elements: int) -> Tiling:
        """Sixteen elements a thread, which in fp32 is four 16-byte loads in flight."""
        channels = padded(head_dim, most=max(1, elements // size))
        return Tiling(channels, padded(channels * size // 512, most=8))

    if tokens > 1:
        return tiling(2048)
    key = ("ssm", padded(batch), tuple(call.state.shape[1:]), call.x.dtype, call.state.dtype, call.per_head)
    return tuning.choose(key, (tiling(2048), tiling(512)), call.x.device, lambda: _trial(call))


def ssm(
    x: Tensor,
    state: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    counts: Tensor | None,
    slots: Tensor | None,
    a_is_log: bool,
    softplus: bool,
    dt_min: float,
    dt_max: float,
    commit: bool = True,
) -> Tensor:
    """See `fastdecode.ops.ssm.ssm`. One launch, or three for a chunked scan."""
    limits = (float(dt_min), float(dt_max))
    call = _Call(x, state, dt, A, B, C, D, z, dt_bias, counts, slots, a_is_log, softplus, limits, commit)
    with torch.cuda.device_of(x):
        if commit and x.shape[1] > 1 and call.per_head and state.shape[3] <= _LARGEST_SCANNED:
            return _scan(call)
        return _update(call, _choose(call))
