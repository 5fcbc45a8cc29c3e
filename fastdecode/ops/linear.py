"""Projections, with the norm before them and the bias, activation, gating and residual after them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops import norm
from fastdecode.ops.checks import Check, as_activation, contiguous, empty_rows, wide
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend, register, takes, triton_kernels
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


@dataclass(kw_only=True)
class LinearCall:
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

    x: Tensor
    weights: Sequence[Weight]
    dtype: torch.dtype
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 0.0
    groups: int = 1
    center: bool = False
    factor: float = 1.0
    offset: float = 0.0
    biases: Sequence[Tensor | None] = ()
    scales: Sequence[float] | None = None
    activation: str = "none"
    gated: bool = False
    gains: Tensor | None = None
    residual: Tensor | None = None
    coarse: bool = False
    aligned: bool = False
    backend: str

    @property
    def halves(self) -> bool:
        """Whether one weight holds both the gate and what it multiplies."""
        return self.gated and len(self.weights) == 1

    def norm_of(self, x: Tensor) -> norm.NormCall:
        """The norm before the projections, as a call of its own on `x`."""
        return norm.NormCall(
            x=x,
            eps=self.eps,
            weight=self.norm_weight,
            bias=self.norm_bias,
            groups=self.groups,
            center=self.center,
            factor=self.factor,
            offset=self.offset,
            backend=self.backend,
        )


def _project(x: Tensor, weight: Weight) -> Tensor:
    if not weight.packed and weight.matrix.dtype == x.dtype:
        return F.linear(x, weight.matrix)
    step = max(1, _WIDENED_AT_ONCE // weight.inputs)
    parts = (weight.dequantize(slice(at, at + step)) for at in range(0, weight.outputs, step))
    return torch.cat([F.linear(x, part.to(x.dtype)) for part in parts], dim=-1)


def reference(call: LinearCall) -> Tensor:
    x = wide(call.x)
    if call.norm_weight is not None:
        x = norm.reference(call.norm_of(x))
    parts = [_project(x, weight) for weight in call.weights]
    if call.biases:
        parts = [part if bias is None else part + bias for part, bias in zip(parts, call.biases, strict=True)]
    if call.scales:
        parts = [part * scale for part, scale in zip(parts, call.scales, strict=True)]
    y = finish(parts, activation=call.activation, gated=call.gated, gains=call.gains, residual=call.residual)
    return y.to(call.dtype)


def finish(
    parts: Sequence[Tensor],
    *,
    activation: str,
    gated: bool,
    gains: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Join the projections, and apply the activation, gating, gains and residual, in plain torch."""
    act = ACTIVATIONS[activation]
    y = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=-1)
    if gated:
        first, second = y.chunk(2, dim=-1)
        y = act(first) * second
    else:
        y = act(y)
    y = y if gains is None else y * gains
    return y if residual is None else y + residual


def _result_shape(x: Tensor, weights: Sequence[Weight], gated: bool) -> tuple[int, ...]:
    return (*x.shape[:2], sum(weight.outputs for weight in weights) // (1 + gated))


def _fake(x: Tensor, weights: Sequence[Weight], gated: bool, dtype: torch.dtype, aligned: bool, backend: str) -> Tensor:
    return empty_rows(x, _result_shape(x, weights, gated), dtype, aligned and backend == "triton")


def _check(call: LinearCall) -> tuple[int, ...]:
    """Return the shape of the result."""
    check = Check("linear", call.x, call.backend)
    check.tensor("x", call.x, ("batch", "T", "in"), check.activations, "even rows")
    batch, tokens, width = call.x.shape
    count = len(call.weights)
    check.that(1 <= count <= MAX_WEIGHTS, f"expected 1 to {MAX_WEIGHTS} weights, got {count}")
    check.that(
        len(call.biases) in (0, count), f"expected 0 or {count} biases for these weights, got {len(call.biases)}"
    )
    check.that(not call.scales or len(call.scales) == count, f"expected {count} scales, got {len(call.scales or [])}")
    check.one_of("activation", call.activation, ACTIVATIONS)
    check.one_of("the result", call.dtype, check.activations)
    check.that(call.norm_bias is None or call.norm_weight is not None, "a norm's bias needs its weight")
    first = call.weights[0]
    for index, weight in enumerate(call.weights):
        check.weight(f"weights[{index}]", weight, outputs=first.outputs if call.gated and index else None, inputs=width)
        if index:
            check.alike(f"weights[{index}]", weight, like=first)
            check.that((weight.order is None) == (first.order is None), "either all weights have an order or none has")
        if call.biases and (bias := call.biases[index]) is not None:
            each = (batch, tokens) if bias.dim() == 3 else ()
            check.tensor(f"biases[{index}]", bias, (*each, weight.outputs), layout="contiguous")
    if call.gated:
        paired = count == 2 or (count == 1 and first.outputs % 2 == 0)
        check.that(paired, f"a gated projection needs 2 weights, or 1 with an even size, got {count}")
    check.norm(width, call.norm_weight, call.norm_bias, call.groups)
    shape = _result_shape(call.x, call.weights, call.gated)
    check.tensor("gains", call.gains, shape[2:])
    check.tensor("residual", call.residual, shape, check.activations, "contiguous")
    check.that(not call.aligned or call.residual is None, "a result with a residual can't be aligned")
    return shape


def _run_native(call: LinearCall, shape: tuple[int, ...]) -> Tensor:
    """csrc/linear.cpp reads both lists in this order. It takes the halves of a single gated weight as two weights."""
    count = len(call.weights)
    tensors = [call.x.view(-1, call.x.shape[2]), call.norm_weight, call.norm_bias, call.residual, call.gains]
    biases = [None if bias is None else bias.view(-1, bias.shape[-1]) for bias in call.biases] or [None] * count
    if call.halves:
        biases = [None, None] if biases[0] is None else list(biases[0].chunk(2, dim=1))
    for index, bias in enumerate(biases):
        tensors += [bias, *call.weights[index % count].tensors]
    scalars = [call.eps, call.groups, call.center, call.factor, call.offset, list(ACTIVATIONS).index(call.activation)]
    scalars += [2 if call.halves else call.gated, call.weights[0].format.packing_number, call.coarse]
    scalars += list(call.scales or [1.0] * count) * (1 + call.halves)
    return native.call("linear", native.empty(shape), tensors, scalars)


@register(fake=_fake)
@takes(LinearCall)
def linear(call: LinearCall) -> Tensor:
    shape = _check(call)
    if call.backend == "native":
        return _run_native(call, shape)
    return triton_kernels("linear").linear(call) if call.backend == "triton" else reference(call)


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
    check.tensor("norm_weight", norm_weight, x.shape[-1:], layout="any")
    check.that(eps >= 0, f"eps must not be negative, got {eps}")

    def rows(tensor: Tensor) -> Tensor:
        return as_activation(tensor.reshape(1, -1, tensor.shape[-1]), backend).contiguous()

    def listed(tensors: Any) -> list[Any]:  # `public` has made a list of a single tensor
        return [contiguous(tensor) for tensor in tensors or []]

    matrices = listed(weights)
    for index, matrix in enumerate(matrices):
        check.tensor(f"weights[{index}]", matrix, ("out", x.shape[-1]))
    flat = rows(x)
    stored = [plain(matrix) for matrix in matrices]
    check.tensor("residual", residual, (*x.shape[:-1], _result_shape(flat, stored, gated)[2]), layout="any")
    y = linear(
        x=flat,
        weights=stored,
        dtype=flat.dtype,
        norm_weight=contiguous(norm_weight),
        eps=eps,
        biases=listed(biases),
        activation=activation,
        gated=gated,
        residual=None if residual is None else rows(residual),
        backend=backend,
    )
    return y.view(*x.shape[:-1], -1).to(x.dtype)
