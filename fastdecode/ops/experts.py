"""A mixture of experts' feed-forward layers, reading only the experts that were chosen."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import FLOAT32, INT32, Check, wide
from fastdecode.ops.linear import ACTIVATIONS, finish
from fastdecode.ops.packing import PACKINGS, check_packing, check_weight, tables_of, unpack
from fastdecode.ops.registry import register, triton_kernels


def reference(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    up: Tensor,
    down: Tensor,
    count: int,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    tables: Sequence[Tensor] = (),
    packing: str = "plain",
) -> Tensor:
    x, ids = wide(x), ids.clamp(0, count - 1)

    def project(x: Tensor, index: int, expert: int) -> Tensor:
        stack = (up, down)[index]
        rows = slice(expert * len(stack) // count, (expert + 1) * len(stack) // count)
        return x @ unpack(stack, packing, tables_of(tables, packing, index), x.shape[-1], rows).to(x.dtype).T

    y = torch.zeros_like(x) if residual is None else residual.to(x.dtype, copy=True)
    # A CPU can look at the choices for free. Elsewhere that would synchronise, so every expert is read.
    for expert in ids.unique().tolist() if x.is_cpu else range(count):
        result = project(finish([project(x, 0, expert)], activation, gated, None), 1, expert)
        chosen = ids == expert
        y += (result * shares.where(chosen, 0).sum(-1, keepdim=True)).where(chosen.any(-1, keepdim=True), 0)
    return y


@register(fake=lambda x, *_, **__: x.new_empty(x.shape, dtype=torch.float32))
def experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    up: Tensor,
    down: Tensor,
    count: int,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    backend: str,
    tables: Sequence[Tensor],
    packing: str = "plain",
    coarse: bool = False,
) -> Tensor:
    """residual + Σ shares[i]·down[ids[i]] @ act(up[ids[i]] @ x), in fp32.

    x, residual and the result: (batch, T, width). ids (clamped) and shares: (batch, T, choices).
    up: (count·inner, width) and down: (count·width, inner), the matrices of all `count` experts one below another.
    If `gated`, an expert has 2·inner rows of `up`: first the ones to activate, then the ones that multiply them.
    `tables`, `packing` and `coarse` are as in `ops.linear`.
    """
    check = Check("experts", x, backend)
    check.tensor("x", x, ("batch", "T", "width"), check.activations, "contiguous")
    check.tensor("ids", ids, (*x.shape[:2], "choices"), INT32, "contiguous")
    check.tensor("shares", shares, ids.shape, FLOAT32, "contiguous")
    check.tensor("residual", residual, x.shape, FLOAT32, "contiguous")
    check.that(activation in ACTIVATIONS, f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    check.that(count > 0, f"count must be positive, got {count}")
    check_packing(check, packing, tables, 2)
    width, inner = x.shape[2], max(1, len(up) // count // (1 + gated))
    up_tables, down_tables = tables_of(tables, packing, 0), tables_of(tables, packing, 1)
    check_weight(check, "up", up, (count * inner * (1 + gated), width), packing, up_tables)
    check_weight(check, "down", down, (count * width, inner), packing, down_tables, (up.dtype,))
    if backend == "native":
        scalars = [count, inner, list(ACTIVATIONS).index(activation), gated, list(PACKINGS).index(packing), coarse]
        tensors = [x, ids, shares, residual, up, *up_tables, down, *down_tables]
        return native.call("experts", native.empty(x.shape), tensors, scalars)
    run = triton_kernels("experts").experts if backend == "triton" else reference
    return run(x, ids, shares, up, down, count, activation, gated, residual, tables, packing)
