"""Projections, with the norm before them and the bias, activation, gating and residual after them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops import norm as norm_op
from fastdecode.ops.checks import Check, as_activation, empty_rows, packed, wide
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend, register, triton_kernels
from fastdecode.ops.weights import check_weight
from fastdecode.quantization.plain import plain
from fastdecode.quantization.weight import Weight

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


def _project(x: Tensor, weight: Weight) -> Tensor:
    if not weight.packed and weight.matrix.dtype == x.dtype:
        return F.linear(x, weight.matrix)
    step = max(1, _WIDENED_AT_ONCE // weight.inputs)
    parts = (weight.dequantize(slice(at, at + step)) for at in range(0, weight.outputs, step))
    return torch.cat([F.linear(x, part.to(x.dtype)) for part in parts], dim=-1)


def reference(
    *,
    x: Tensor,
    weights: Sequence[Weight],
    dtype: torch.dtype,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    groups: int = 1,
    center: bool = False,
    factor: float = 1.0,
    offset: float = 0.0,
    biases: Sequence[Tensor | None] = (),
    scales: Sequence[float] | None = None,
    activation: str = "none",
    gated: bool = False,
    gains: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    x = wide(x)
    if norm_weight is not None:
        x = norm_op.reference(
            x=x, weight=norm_weight, bias=norm_bias, eps=eps, groups=groups, center=center, factor=factor, offset=offset
        )
    parts = [_project(x, weight) for weight in weights]
    if biases:
        parts = [part if bias is None else part + bias for part, bias in zip(parts, biases, strict=True)]
    if scales:
        parts = [part * scale for part, scale in zip(parts, scales, strict=True)]
    return finish(parts, activation=activation, gated=gated, gains=gains, residual=residual).to(dtype)


def finish(
    parts: Sequence[Tensor],
    *,
    activation: str,
    gated: bool,
    gains: Tensor | None = None,
    residual: Tensor | None = None,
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


def _result_shape(x: Tensor, *, weights: Sequence[Weight], gated: bool) -> tuple[int, ...]:
    return (*x.shape[:2], sum(weight.outputs for weight in weights) // (1 + gated))


def _fake(x: Tensor, weights: Sequence[Weight], gated: bool, dtype: torch.dtype, aligned: bool, backend: str) -> Tensor:
    return empty_rows(x, _result_shape(x, weights=weights, gated=gated), dtype, aligned and backend == "triton")


@register(fake=_fake)
def linear(
    *,
    x: Tensor,
    weights: Sequence[Weight],
    dtype: torch.dtype,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    groups: int = 1,
    center: bool = False,
    factor: float = 1.0,
    offset: float = 0.0,
    biases: Sequence[Tensor | None] = (),
    scales: Sequence[float] | None = None,
    activation: str = "none",
    gated: bool = False,
    gains: Tensor | None = None,
    residual: Tensor | None = None,
    coarse: bool = False,
    aligned: bool = False,
    backend: str,
) -> Tensor:
    """act(y)·gains + residual, where y joins the parts (norm(x) @ weights[i].T + biases[i])·scales[i].

    If `gated`, the first half of y is activated, and multiplied by the second.
    x: (batch, T, in). weights: one to four of (out_i, in), of one packing and dtype, read in place. If their columns
    have an order, it must be the same one: a kernel reads only the first weight's.
    biases: none, or one for each weight: None, (out_i,), or (batch, T, out_i), which is how an adapter comes in.
    The norm is `ops.norm`'s, and is skipped without `norm_weight`. gains: (out,). residual and the result:
    (batch, T, out), the result in `dtype`. Sums are fp32; a kernel may first round the normalised x to the weights'
    dtype, or a packed weight to the model's. With `coarse`, it may round x to 8-bit integers for 4-bit integer
    weights, or both x and a packed weight to bf16. The result is contiguous, except that with `aligned` Triton's
    may have gaps between its rows (see `checks.empty_rows`).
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
    for index, weight in enumerate(weights):
        outputs = weights[0].outputs if gated and index else None
        check_weight(check, name=f"weights[{index}]", weight=weight, outputs=outputs, inputs=width, like=weights[0])
        if biases and (bias := biases[index]) is not None:
            each = (batch, tokens) if bias.dim() == 3 else ()
            check.tensor(f"biases[{index}]", bias, (*each, weight.outputs), layout="contiguous")
    ordered = [weight.order is not None for weight in weights]
    check.that(all(ordered) or not any(ordered), "either all weights have an order or none has")
    halves = gated and count == 1 and weights[0].outputs % 2 == 0
    check.that(
        not gated or count == 2 or halves, f"a gated projection needs 2 weights, or 1 with an even size, got {count}"
    )
    norm_op.check_norm(check, width=width, weight=norm_weight, bias=norm_bias, groups=groups)
    result_shape = _result_shape(x, weights=weights, gated=gated)
    check.tensor("gains", gains, result_shape[2:])
    check.tensor("residual", residual, result_shape, check.activations, "contiguous")
    check.that(not aligned or residual is None, "a result with a residual can't be aligned")
    if backend != "native":
        run = partial(triton_kernels("linear").linear, aligned=aligned) if backend == "triton" else reference
        return run(
            x=x,
            weights=weights,
            dtype=dtype,
            norm_weight=norm_weight,
            norm_bias=norm_bias,
            eps=eps,
            groups=groups,
            center=center,
            factor=factor,
            offset=offset,
            biases=biases,
            scales=scales,
            activation=activation,
            gated=gated,
            gains=gains,
            residual=residual,
        )

    # csrc/linear.cpp reads both lists in this order. It takes the halves of a single gated weight as two weights.
    tensors = [x.view(-1, width), norm_weight, norm_bias, residual, gains]
    flat_biases = [None if bias is None else bias.view(-1, bias.shape[-1]) for bias in biases] or [None] * count
    if halves:
        flat_biases = [None, None] if flat_biases[0] is None else list(flat_biases[0].chunk(2, dim=1))
    for index, bias in enumerate(flat_biases):
        tensors += [bias, *weights[index % count].tensors]
    scalars = [eps, groups, center, factor, offset]
    scalars += [list(ACTIVATIONS).index(activation), 2 if halves else gated, weights[0].format.packing_number, coarse]
    scalars += list(scales or [1.0] * count) * (1 + halves)
    return native.call("linear", native.empty(result_shape), tensors, scalars=scalars)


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

    matrices = listed(weights)
    for index, matrix in enumerate(matrices):
        check.tensor(f"weights[{index}]", matrix, ("out", x.shape[-1]))
    flat = rows(x)
    y = linear(
        x=flat,
        weights=[plain(matrix) for matrix in matrices],
        dtype=flat.dtype,
        norm_weight=packed(norm_weight),
        eps=eps,
        biases=listed(biases),
        activation=activation,
        gated=gated,
        residual=None if residual is None else rows(residual),
        backend=backend,
    )
    return y.view(*x.shape[:-1], -1).to(x.dtype)
