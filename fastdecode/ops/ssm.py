"""The selective state-space recurrence of Mamba and Mamba2, for one token or many."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check, wide
from fastdecode.ops.registry import like_first, register, triton_kernels
from fastdecode.ops.slots import read_slots, tokens_to_run, write_slots


def reference(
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
    inputs = wide(x)
    valid = tokens_to_run(x, state, counts, slots)
    current = wide(read_slots(state, slots))
    A = -wide(A).exp() if a_is_log else wide(A)
    dt = wide(dt) if dt_bias is None else wide(dt) + dt_bias
    dt = (F.softplus(dt) if softplus else dt).clamp(dt_min, dt_max)
    B, C = (wide(tensor).repeat_interleave(x.shape[2] // B.shape[2], dim=2) for tensor in (B, C))
    steps = []
    for t in range(x.shape[1]):
        step = dt[:, t, :, :, None]
        updated = current * (step * A).exp() + step * inputs[:, t, :, :, None] * B[:, t, :, None]
        current = updated.where(valid[:, t, None, None, None], current)
        steps.append((current * C[:, t, :, None]).sum(-1))
    if commit:
        write_slots(state, slots, current, changed=valid[:, 0])
    y = torch.stack(steps, dim=1)
    if D is not None:
        y = y + D * inputs
    if z is not None:
        y = y * F.silu(wide(z))
    return y.where(valid[:, :, None, None], 0).to(x.dtype).contiguous()


@register(fake=like_first, mutates=("state",))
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
    backend: str,
    commit: bool = True,
) -> Tensor:
    """For each token: state = state·exp(Δ·A) + Δ·x⊗B, and y = (state·C + D·x)·silu(z).

    Δ = clamp(softplus(dt + dt_bias), dt_min, dt_max). With `a_is_log`, A stands for -exp(A).
    x, z and the result: (batch, T, heads, head_dim). B, C: (batch, T, groups, size).
    state: (batch, heads, head_dim, size), mutated if `commit`.
    slots: (batch,). Row i uses state[slots[i]], of any number of slots. One out of range skips the row: it gives zeros.
    dt: (batch, T, heads, head_dim). A: (heads, head_dim, size). D, dt_bias: (heads, head_dim). In these four, any
        strides do, and head_dim and size may be 1. That is Mamba2's case, which needs one exponential a head.
    counts: (batch,) real tokens, which come first in their row. Padding changes nothing and gives zeros.
    """
    check = Check("ssm", x, backend)
    check.tensor("x", x, ("batch", "T", "heads", "head_dim"), check.activations)
    batch, tokens, heads, head_dim = x.shape
    check.tensor("state", state, (batch if slots is None else "slots", heads, head_dim, "size"), layout="contiguous")
    size = state.shape[3]
    check.tensor("dt", dt, (batch, tokens, heads, (head_dim, 1)), layout="any")
    check.tensor("A", A, (heads, (head_dim, 1), (size, 1)), layout="any")
    check.tensor("B", B, (batch, tokens, "groups", size), check.activations)
    check.tensor("C", C, B.shape, check.activations)
    check.that(heads % B.shape[2] == 0, f"the {B.shape[2]} groups of B and C must divide the {heads} heads")
    check.tensor("D", D, (heads, (head_dim, 1)), layout="any")
    check.tensor("z", z, x.shape, check.activations)
    check.tensor("dt_bias", dt_bias, (heads, (head_dim, 1)), layout="any")
    check.tensor("counts", counts, (batch,), INT32)
    check.tensor("slots", slots, (batch,), INT32)
    if backend == "native":
        tensors = [x, state, dt, A, B, C, D, z, dt_bias, counts, slots]
        return native.call("ssm", native.empty(x.shape), tensors, scalars=[a_is_log, softplus, dt_min, dt_max, commit])
    run = triton_kernels("ssm").ssm if backend == "triton" else reference
    return run(
        x=x,
        state=state,
        dt=dt,
        A=A,
        B=B,
        C=C,
        D=D,
        z=z,
        dt_bias=dt_bias,
        counts=counts,
        slots=slots,
        a_is_log=a_is_log,
        softplus=softplus,
        dt_min=dt_min,
        dt_max=dt_max,
        commit=commit,
    )
