"""Depthwise causal convolution on top of the inputs that came before."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check, as_activation, packed, valid_tokens, wide
from fastdecode.ops.registry import choose_backend, like_first, register, triton_kernels


def reference(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    silu: bool,
    commit: bool = True,
    before: Tensor | None = None,
    after: Tensor | None = None,
) -> Tensor:
    tokens, kept, taps = x.shape[1], state.shape[1], weight.shape[1]
    valid = valid_tokens(counts, x)
    history = torch.cat([wide(state), wide(x) if before is None else wide(x) * before], dim=1)
    first = kept - taps + 1
    y = torch.stack([history[:, first + tap : first + tap + tokens] * weight[:, tap] for tap in range(taps)]).sum(0)
    if bias is not None:
        y = y + bias
    latest = valid.sum(1, keepdim=True) + torch.arange(kept, device=x.device)
    if commit:
        state.copy_(history.take_along_dim(latest[:, :, None], dim=1))
    y = F.silu(y) if silu else y
    return (y if after is None else y * after).where(valid[:, :, None], 0).to(x.dtype).contiguous()


@register(fake=like_first, mutates=("state",))
def conv(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    silu: bool,
    backend: str,
    commit: bool = True,
    before: Tensor | None = None,
    after: Tensor | None = None,
) -> Tensor:
    """Convolve each channel over time, and leave the latest inputs in `state`.

    x and the result: (batch, T, channels). weight: (channels, taps), the last tap on the current token.
    state: (batch, kept, channels) in any strides, oldest first, kept ≥ taps - 1, mutated if `commit`.
    before, after: like x. They multiply the input and the result, which makes it LFM2's gated short convolution.
    counts: (batch,) real tokens, which come first in their row. Padding changes nothing and gives zeros.
    """
    check = Check("conv", x, backend)
    check.tensor("x", x, ("batch", "T", "channels"), check.activations)
    batch, _, channels = x.shape
    check.tensor("weight", weight, (channels, "taps"), layout="contiguous")
    check.tensor("state", state, (batch, "kept", channels), layout="distinct")
    needed = weight.shape[1] - 1
    check.that(state.shape[1] >= needed, f"the state must keep at least {needed} inputs, got {state.shape[1]}")
    check.tensor("bias", bias, (channels,))
    check.tensor("counts", counts, (batch,), INT32)
    check.tensor("before", before, x.shape, check.activations)
    check.tensor("after", after, x.shape, check.activations)
    if backend == "native":
        return native.call(
            "conv", native.empty(x.shape), [x, state, weight, bias, counts, before, after], [silu, commit]
        )
    run = triton_kernels("conv").conv if backend == "triton" else reference
    return run(x, state, weight, bias, counts, silu, commit, before, after)


def _channels_first(
    check: Check, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, backend: str
) -> Tensor:
    """`conv` in the layout of the causal-conv1d package: time last."""
    known = activation in (None, "silu", "swish")
    check.that(known, f"activation must be None, 'silu' or 'swish', got {activation!r}")
    backend = choose_backend(backend, x.device)
    rows = as_activation(x.transpose(1, 2), backend)
    y = conv(rows, state.transpose(1, 2), packed(weight), packed(bias), None, activation is not None, backend)
    return y.transpose(1, 2).to(x.dtype)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Advance a causal convolution, with the arguments of causal-conv1d's function of this name.

    x and the result: (batch, channels) or (batch, channels, T). weight: (channels, taps). bias: (channels,).
    conv_state: (batch, channels, kept), oldest first, kept ≥ taps - 1, mutated.
    """
    check = Check("causal_conv1d_update", x)
    steps = x[:, :, None] if x.dim() == 2 else x
    check.tensor("x", steps, ("batch", "channels", "T"), layout="any")
    check.tensor("conv_state", conv_state, (*steps.shape[:2], "kept"), layout="distinct")
    y = _channels_first(check, steps, conv_state, weight, bias, activation, backend)
    return y[:, :, 0] if x.dim() == 2 else y


@torch.no_grad()
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """A causal convolution over a sequence, with the arguments of causal-conv1d's function of this name.

    x and the result: (batch, channels, T). weight: (channels, taps). bias: (channels,).
    initial_states (left alone) and the final states: (batch, channels, taps - 1).
    """
    check = Check("causal_conv1d_fn", x)
    check.that(seq_idx is None, "packed sequences (seq_idx) are not supported")
    check.tensor("x", x, ("batch", "channels", "T"), layout="any")
    batch, channels, _ = x.shape
    check.tensor("weight", weight, (channels, "taps"), layout="any")
    taps = weight.shape[1]
    check.tensor("initial_states", initial_states, (batch, channels, taps - 1), layout="any")
    check.tensor("final_states_out", final_states_out, (batch, channels, taps - 1), layout="distinct")
    state = x.new_zeros(batch, taps, channels).transpose(1, 2)
    if initial_states is not None:
        state[:, :, 1:] = initial_states
    y = _channels_first(check, x, state, weight, bias, activation, backend)
    if not return_final_states:
        return y
    return y, state[:, :, 1:] if final_states_out is None else final_states_out.copy_(state[:, :, 1:])
