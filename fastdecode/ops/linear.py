"""Projections, with the norm before them and the bias, activation, gating and residual after them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops import norm as norm_op
from fastdecode.ops.checks import FLOATS, Check, as_activation, packed, wide
from fastdecode.ops.packing import PACKINGS, check_packing, check_weight, tables_of, unpack
from fastdecode.ops.public import public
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
MAX_WEIGHTS = 4
_WIDENED_AT_ONCE = 1 << 22  # elements of a weight that the reference widens at a time


def _project(x: Tensor, weight: Tensor, packing: str, tables: Sequence[Tensor]) -> Tensor:
    if weight.dtype == x.dtype:
        return F.linear(x, weight)
    width = x.shape[-1]
    step = max(1, _WIDENED_AT_ONCE // width)
    parts = (unpack(weight, packing, tables, width, slice(at, at + step)) for at in range(0, len(weight), step))
    return torch.cat([F.linear(x, part.to(x.dtype)) for part in parts], dim=-1)


def reference(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    groups: int,
    center: bool,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    dtype: torch.dtype,
    tables: Sequence[Tensor] = (),
    packing: str = "plain",
    factor: float = 1.0,
    offset: float = 0.0,
    scales: Sequence[float] | None = None,
    gains: Tensor | None = None,
) -> Tensor:
    x = wide(x)
    if norm_weight is not None:
        x = norm_op.reference(x, None, norm_weight, norm_bias, eps, groups, center, factor, offset)
    parts = [_project(x, weight, packing, tables_of(tables, packing, index)) for index, weight in enumerate(weights)]
    if biases:
        parts = [part if bias is None else part + bias for part, bias in zip(parts, biases, strict=True)]
    if scales:
        parts = [part * scale for part, scale in zip(parts, scales, strict=True)]
    return finish(parts, activation, gated, residual, gains).to(dtype)


def finish(
    parts: Sequence[Tensor], activation: str, gated: bool, residual: Tensor | None, gains: Tensor | None = None
) -> Tensor:
    """What follows the projections, in plain torch."""
    act, y = ACTIVATIONS[activation], parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=-1)
    if gated:
        first, second = y.chunk(2, dim=-1)
        y = act(first) * second
    else:
        y = act(y)
    y = y if gains is None else y * gains
    return y if residual is None else y + residual


def _result_shape(x: Tensor, weights: Sequence[Tensor], gated: bool) -> tuple[int, ...]:
    return (*x.shape[:2], sum(weight.shape[0] for weight in weights) // (1 + gated))


def _fake(x: Tensor, weights: Sequence[Tensor], *rest: Any) -> Tensor:
    gated, _, dtype = rest[7:10]
    return x.new_empty(_result_shape(x, weights, gated), dtype=dtype)


@register(fake=_fake)
def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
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
    tables: Sequence[Tensor],
    packing: str = "plain",
    factor: float = 1.0,
    offset: float = 0.0,
    scales: Sequence[float] | None = None,
    gains: Tensor | None = None,
    coarse: bool = False,
) -> Tensor:
    """act(y)·gains + residual, where y joins the parts (norm(x) @ weights[i].T + biases[i])·scales[i].

    If `gated`, the first half of y is activated, and multiplied by the second.
    x: (batch, T, in). weights: one to four of (out_i, in), read in place, as `packing` and `tables` describe them.
    biases: none, or one for each weight: None, (out_i,), or (batch, T, out_i), which is how an adapter comes in.
    The norm is `ops.norm`'s, and is skipped without `norm_weight`. gains: (out,). residual and the result:
    (batch, T, out), the result in `dtype`. Sums are fp32; a kernel may first round the normalised x to the weights'
    dtype, or a packed weight to the model's. With `coarse`, it may round x to 8-bit integers for int4 weights.
    """
    check = Check("linear", x, backend)
    check.tensor("x", x, ("batch", "T", "in"), check.activations, "even rows")
    batch, tokens, width = x.shape
    count = len(weights)
    check.that(1 <= count <= MAX_WEIGHTS, f"expected 1 to {MAX_WEIGHTS} weights, got {count}")
    check.that(len(biases) in (0, count), f"expected 0 or {count} biases for these weights, got {len(biases)}")
    check.that(not scales or len(scales) == count, f"expected {count} scales, got {len(scales or [])}")
    check.that(activation in ACTIVATIONS, f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    check.that(dtype in check.activations, f"the result must be one of {check.activations}, got {dtype}")
    check.that(norm_bias is None or norm_weight is not None, "a norm's bias needs its weight")
    check_packing(check, packing, tables, count)
    for index, weight in enumerate(weights):
        shape = (weights[0].shape[0] if gated and index else "out", width)
        dtypes = (weights[0].dtype,) if index else FLOATS
        check_weight(check, f"weights[{index}]", weight, shape, packing, tables_of(tables, packing, index), dtypes)
        if biases and (bias := biases[index]) is not None:
            each = (batch, tokens) if bias.dim() == 3 else ()
            check.tensor(f"biases[{index}]", bias, (*each, len(weight)), layout="contiguous")
    halves = gated and count == 1 and len(weights[0]) % 2 == 0
    check.that(
        not gated or count == 2 or halves, f"a gated projection needs 2 weights, or 1 with an even size, got {count}"
    )
    norm_op.check_norm(check, width, norm_weight, norm_bias, groups)
    result_shape = _result_shape(x, weights, gated)
    check.tensor("gains", gains, result_shape[2:])
    check.tensor("residual", residual, result_shape, check.activations, "contiguous")
    if backend != "native":
        run = triton_kernels("linear").linear if backend == "triton" else reference
        first = (x, weights, biases, norm_weight, norm_bias, eps, groups, center, activation, gated, residual, dtype)
        return run(*first, tables, packing, factor, offset, scales, gains)

    tensors = [x.view(-1, width), norm_weight, norm_bias, residual, gains]
    rows = [None if bias is None else bias.view(-1, bias.shape[-1]) for bias in biases] or [None] * count
    if halves:
        rows = [None, None] if rows[0] is None else list(rows[0].chunk(2, dim=1))
    for index, bias in enumerate(rows):
        tensors += [bias, weights[index % count], *tables_of(tables, packing, index % count)]
    form = [list(ACTIVATIONS).index(activation), gated + halves, list(PACKINGS).index(packing), coarse]
    scalars = [eps, groups, center, factor, offset, *form, *list(scales or [1.0] * count) * (1 + halves)]
    return native.call("linear", native.empty(result_shape), tensors, scalars)


@public()
def fused_linear(
    x: Tensor,
    weights: Tensor | Sequence[Tensor],
    biases: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "none",
    gated: bool = False,
    residual: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """RMSNorm, up to four projections, an activation and a residual, in one pass over the weights.

    x: (..., in). weights: each (out_i, in). The projections are concatenated, or with `gated` combined as
    act(first)·second. residual and the result: (..., out).
    """
    check = Check("fused_linear", x)
    backend = choose_backend(backend, x.device)
    check.tensor("x", x, ("rows",) * (x.dim() - 1) + ("in",), layout="any")
    check.tensor("residual", residual, (*x.shape[:-1], "out"), layout="any")
    check.tensor("norm_weight", norm_weight, x.shape[-1:], layout="any")
    check.that(eps >= 0, f"eps must not be negative, got {eps}")

    def rows(tensor: Tensor) -> Tensor:
        return as_activation(tensor.reshape(1, -1, tensor.shape[-1]), backend).contiguous()

    def listed(tensors: Any) -> list[Any]:  # `public` has made a list of a single tensor
        return [packed(tensor) for tensor in tensors or []]

    flat = rows(x)
    added = None if residual is None else rows(residual)
    norm = (packed(norm_weight), None, eps, 1, False)
    y = linear(flat, listed(weights), listed(biases), *norm, activation, gated, added, flat.dtype, backend, [])
    return y.view(*x.shape[:-1], -1).to(x.dtype)
