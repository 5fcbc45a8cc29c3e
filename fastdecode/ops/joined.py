"""Pairs of ops that a GPU runs as one launch in a small batch, where a launch takes longer than its work.

A CPU has nothing to gain from that, so these have no native backend.
"""

import torch
from torch import Tensor

from fastdecode.ops import conv, linear, norm
from fastdecode.ops.checks import INT32, Check, wide
from fastdecode.ops.registry import register, triton_kernels
from fastdecode.quantization.weight import Weight

MOST_ROUTED_TOKENS = 16


def _check_input(op: str, x: Tensor, norm_weight: Tensor, backend: str) -> Check:
    check = Check(op, x, backend)
    check.that(backend != "native", "it has no native backend")
    check.tensor("x", x, ("batch", "T", "in"), layout="even rows")
    check.tensor("the norm's weight", norm_weight, x.shape[2:])
    return check


@register(fake=lambda x, weight, dtype: x.new_empty((1, 1, weight.outputs), dtype=dtype), mutates=("state",))
def linear_conv(
    *,
    x: Tensor,
    weight: Weight,
    dtype: torch.dtype,
    norm_weight: Tensor,
    eps: float,
    state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    first: int,
    counts: Tensor | None,
    slots: Tensor | None,
    backend: str,
) -> Tensor:
    """`ops.linear` of one token after an RMSNorm, with its results from column `first` on put through `ops.conv`.

    x: (1, 1, in). conv_weight: (channels, taps). state: (slots, taps, channels), contiguous and mutated. The
    convolution ends in SiLU, and the results outside its channels are returned as they are.
    """
    check = _check_input("linear_conv", x, norm_weight, backend)
    check.tensor("x", x, (1, 1, "in"))
    check.weight("weight", weight, outputs=None, inputs=x.shape[2])
    check.tensor("the convolution's weight", conv_weight, ("channels", "taps"), layout="contiguous")
    channels, taps = conv_weight.shape
    check.that(0 <= first <= weight.outputs - channels, f"{channels} channels from {first} on are not in the result")
    check.tensor("state", state, (1 if slots is None else "slots", taps, channels), layout="contiguous")
    check.tensor("the convolution's bias", conv_bias, (channels,))
    check.tensor("counts", counts, (1,), INT32)
    check.tensor("slots", slots, (1,), INT32)
    project = linear.LinearCall(x=x, weights=[weight], dtype=dtype, norm_weight=norm_weight, eps=eps, backend=backend)
    if backend == "triton":
        window = triton_kernels("linear_window").Window(state, conv_weight, conv_bias, counts, slots, first)
        return triton_kernels("linear").linear(project, window)
    y = linear.reference(project)
    inputs = y[:, :, first : first + channels]
    convolve = conv.ConvCall(
        x=inputs,
        state=state,
        weight=conv_weight,
        bias=conv_bias,
        counts=counts,
        slots=slots,
        silu=True,
        backend=backend,
    )
    inputs.copy_(conv.reference(convolve))
    return y


def _empty_routed(x: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:2], len(weight)), dtype=torch.float32)


@register(fake=_empty_routed)
def norm_and_logits(
    *, x: Tensor, norm_weight: Tensor, eps: float, offset: float, weight: Tensor, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    """The RMSNorm of x in `dtype`, for the experts, and the router's fp32 logits of it, before that rounding.

    x: (batch, T, in), of up to MOST_ROUTED_TOKENS tokens. The norm's scale is norm_weight + offset.
    weight: (experts, in).
    """
    check = _check_input("norm_and_logits", x, norm_weight, backend)
    tokens = x.shape[:2].numel()
    check.that(tokens <= MOST_ROUTED_TOKENS, f"expected at most {MOST_ROUTED_TOKENS} tokens, got {tokens}")
    check.tensor("weight", weight, ("experts", x.shape[2]), layout="contiguous")
    if backend == "triton":
        normed, logits = _empty_routed(x, weight, dtype)
        project = triton_kernels("linear_narrow").project_narrow
        project(out=logits, x=x.view(tokens, -1), weight=weight, norm=(normed, norm_weight, eps, offset))
        return normed, logits
    normed = norm.reference(norm.NormCall(x=wide(x), eps=eps, weight=norm_weight, offset=offset, backend=backend))
    return normed.to(dtype), (normed @ weight.to(normed.dtype).T).float()
