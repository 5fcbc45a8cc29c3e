"""Projections, with the norm before them and the bias, activation, gating and residual after them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops import norm as norm_op
from fastdecode.ops.checks import Check, as_activation, packed, wide
from fastdecode.ops.registry import choose_backend, register, triton_kernels

# The order is that of `Activation` in csrc/functions.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
MAX_WEIGHTS = 3
_WIDENED_AT_ONCE = 1 << 22  # elements of a half-precision weight that the reference widens at a time


def _project(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == x.dtype:
        return F.linear(x, weight)
    rows = max(1, _WIDENED_AT_ONCE // weight.shape[1])
    return torch.cat([F.linear(x, part.to(x.dtype)) for part in weight.split(rows)], dim=-1)


def reference(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    groups: int,
    center: bool,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    x = wide(x)
    if norm_weight is not None:
        x = norm_op.reference(x, None, norm_weight, norm_bias, eps, groups, center)
    parts = [_project(x, weight) for weight in weights]
    if biases:
        parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
    return finish(parts, activation, gated, residual).to(dtype)


def finish(parts: Sequence[Tensor], activation: str, gated: bool, residual: Tensor | None) -> Tensor:
    """What follows the projections, in plain torch."""
    act = ACTIVATIONS[activation]
    y = act(parts[0]) * parts[1] if gated else act(torch.cat(list(parts), dim=-1))
    return y if residual is None else y + residual


def _result_shape(x: Tensor, weights: Sequence[Tensor], gated: bool) -> tuple[int, ...]:
    return (*x.shape[:2], weights[0].shape[0] if gated else sum(weight.shape[0] for weight in weights))


def _fake(x: Tensor, weights: Sequence[Tensor], *rest: object) -> Tensor:
    *_, gated, _, dtype, _ = rest
    assert isinstance(dtype, torch.dtype)
    return x.new_empty(_result_shape(x, weights, bool(gated)), dtype=dtype)


@register(fake=_fake)
def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    groups: int,
    center: bool,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """With y_i = norm(x) @ weights[i].T + biases[i]: act(concat(y)) + residual, or act(y_0)·y_1 + residual if `gated`.

    x: (batch, T, in). weights: one to three of (out_i, in), read in place. biases: none, or one for each weight.
    The norm is `ops.norm`'s, and is skipped without `norm_weight`. residual and the result: (batch, T, out), the
    result in `dtype`. Sums are fp32; a kernel may first round the normalised x to the weights' dtype.
    """
    check = Check("linear", x, backend)
    check.tensor("x", x, ("batch", "T", "in"), check.activations, "contiguous")
    width = x.shape[2]
    check.that(1 <= len(weights) <= MAX_WEIGHTS, f"expected 1 to {MAX_WEIGHTS} weights, got {len(weights)}")
    check.that(len(biases) in (0, len(weights)), f"expected 0 or {len(weights)} biases, got {len(biases)}")
    check.that(not gated or len(weights) == 2, f"gating needs 2 weights, got {len(weights)}")
    check.that(activation in ACTIVATIONS, f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    check.that(dtype in check.activations, f"the result must be one of {check.activations}, got {dtype}")
    check.that(norm_bias is None or norm_weight is not None, "a norm's bias needs its weight")
    check.tensor("weight 0", weights[0], ("out", width), layout="contiguous")
    for index, weight in enumerate(weights[1:], 1):
        shape = (weights[0].shape[0] if gated else "out", width)
        check.tensor(f"weight {index}", weight, shape, (weights[0].dtype,), "contiguous")
    for index, bias in enumerate(biases):
        check.tensor(f"bias {index}", bias, weights[index].shape[:1], (weights[0].dtype,))
    norm_op.check_norm(check, width, norm_weight, norm_bias, groups)
    result_shape = _result_shape(x, weights, gated)
    check.tensor("residual", residual, result_shape, check.activations, "contiguous")
    if backend == "native":
        absent = [None] * MAX_WEIGHTS
        matrices = [*weights, *absent][:MAX_WEIGHTS] + [*biases, *absent][:MAX_WEIGHTS]
        scalars = [eps, groups, center, list(ACTIVATIONS).index(activation), gated]
        tensors = [x, norm_weight, norm_bias, residual, *matrices]
        return native.call("linear", native.empty(result_shape), tensors, scalars)
    run = triton_kernels("linear").linear if backend == "triton" else reference
    return run(x, weights, biases, norm_weight, norm_bias, eps, groups, center, activation, gated, residual, dtype)


@torch.no_grad()
def fused_linear(
    x: Tensor,
    weights: Tensor | Sequence[Tensor],
    biases: Tensor | Sequence[Tensor] | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "none",
    gated: bool = False,
    residual: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """RMSNorm, up to three projections, an activation and a residual, in one pass over the weights.

    x: (..., in). weights: each (out_i, in). The projections are concatenated, or with `gated` combined as
    act(first)·second. residual and the result: (..., out).
    """
    check = Check("fused_linear", x)
    backend = choose_backend(backend, x.device)
    check.tensor("x", x, ("rows",) * (x.dim() - 1) + ("in",), layout="any")
    check.tensor("residual", residual, (*x.shape[:-1], "out"), layout="any")

    def rows(tensor: Tensor) -> Tensor:
        return as_activation(tensor.reshape(1, -1, tensor.shape[-1]), backend).contiguous()

    def listed(tensors: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
        return [packed(tensor) for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors or [])]

    flat = rows(x)
    added = None if residual is None else rows(residual)
    norm = (packed(norm_weight), None, eps, 1, False)
    y = linear(flat, listed(weights), listed(biases), *norm, activation, gated, added, flat.dtype, backend)
    return y.view(*x.shape[:-1], -1).to(x.dtype)
