"""A mixture of experts' feed-forward layers, reading only the experts that were chosen."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import FLOAT32, INT32, Check, wide
from fastdecode.ops.linear import ACTIVATIONS, finish
from fastdecode.ops.registry import register, triton_kernels
from fastdecode.ops.weights import check_alike, check_stack
from fastdecode.quantization.stacks import LAYOUTS, holder, layout_of, values_of
from fastdecode.quantization.weight import Weight


def reference(
    *,
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    up: Weight,
    down: Weight,
    count: int,
    activation: str,
    gated: bool,
    residual: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float = 0.0,
    alpha: float = 1.0,
) -> Tensor:
    x, ids = wide(x), ids.clamp(0, count - 1)

    def project(x: Tensor, *, stack: Weight, expert: int) -> Tensor:
        return x @ values_of(stack, expert, count).to(x.dtype).T

    y = torch.zeros_like(x) if residual is None else residual.to(x.dtype, copy=True)
    # A CPU can look at the choices for free. Elsewhere that would synchronise, so every expert is read.
    for expert in ids.unique().tolist() if x.is_cpu else range(count):
        hidden = project(x, stack=up, expert=expert)
        if limit:
            pairs = hidden if up_bias is None else hidden + up_bias[expert]
            gate = pairs[..., 0::2].clamp(max=limit)
            hidden = gate * (gate * alpha).sigmoid() * (pairs[..., 1::2].clamp(-limit, limit) + 1)
        else:
            hidden = finish([hidden], activation=activation, gated=gated)
        result = project(hidden, stack=down, expert=expert)
        result = result if down_bias is None else result + down_bias[expert]
        chosen = ids == expert
        y += (result * shares.where(chosen, 0).sum(-1, keepdim=True)).where(chosen.any(-1, keepdim=True), 0)
    return y


@register(fake=lambda x: x.new_empty(x.shape, dtype=torch.float32))
def experts(
    *,
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    up: Weight,
    down: Weight,
    count: int,
    activation: str,
    gated: bool,
    residual: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float = 0.0,
    alpha: float = 1.0,
    coarse: bool = False,
    backend: str,
) -> Tensor:
    """residual + Σ shares[i]·down[ids[i]] @ act(up[ids[i]] @ x), in fp32.

    x, residual and the result: (batch, T, width). ids (clamped) and shares: (batch, T, choices).
    up: (count·inner, width) and down: (count·width, inner), the matrices of all `count` experts one below another.
    They may lie in any layout of quantization/stacks.py, but an `up` that is inputs-major needs a limit.
    If `gated`, an expert has 2·inner rows of `up`: first the ones to activate, then the ones that multiply them.
    Each expert has its own row of a weight's order. `coarse` is as in `ops.linear`.

    A `limit` gives gpt-oss's gating in place of `activation`. The rows of `up` are in turn a gate g and a value u,
    and give g·sigmoid(alpha·g)·(u + 1), with g clamped from above and u from both sides. Only then may there be an
    up_bias: (count, 2·inner). down_bias: (count, width).
    """
    check = Check("experts", x, backend)
    check.tensor("x", x, ("batch", "T", "width"), check.activations, "contiguous")
    check.tensor("ids", ids, (*x.shape[:2], "choices"), INT32, "contiguous")
    check.tensor("shares", shares, ids.shape, FLOAT32, "contiguous")
    check.tensor("residual", residual, x.shape, FLOAT32, "contiguous")
    check.that(activation in ACTIVATIONS, f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    check.that(count > 0, f"count must be positive, got {count}")
    width, inner = x.shape[2], max(1, up.outputs // count // (1 + gated))
    check_stack(check, name="up", stack=up, count=count, outputs=inner * (1 + gated), inputs=width)
    check_stack(check, name="down", stack=down, count=count, outputs=width, inputs=inner)
    check_alike(check, name="down", weight=holder(down), like=holder(up))
    check.that(layout_of(up) != "inputs-major" or limit > 0, "an up that is inputs-major needs a limit")
    check.that(limit >= 0 and (gated or not limit), f"a limit must be positive and needs gated experts, got {limit}")
    check.that(up_bias is None or limit > 0, "up_bias needs a limit")
    check.tensor("up_bias", up_bias, (count, 2 * inner), layout="contiguous")
    check.tensor("down_bias", down_bias, (count, width), layout="contiguous")
    if backend == "native":
        tensors = [x, ids, shares, residual, up_bias, down_bias, *up.tensors, *down.tensors]
        scalars = [count, inner, list(ACTIVATIONS).index(activation), gated, up.format.packing_number, coarse]
        layouts = [LAYOUTS.index(layout_of(stack)) for stack in (up, down)]
        return native.call("experts", native.empty(x.shape), tensors, scalars=[*scalars, limit, alpha, *layouts])
    run = triton_kernels("experts").experts if backend == "triton" else reference
    return run(
        x=x,
        ids=ids,
        shares=shares,
        up=up,
        down=down,
        count=count,
        activation=activation,
        gated=gated,
        residual=residual,
        up_bias=up_bias,
        down_bias=down_bias,
        limit=limit,
        alpha=alpha,
    )
