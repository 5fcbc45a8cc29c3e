"""Depthwise causal convolution on top of the inputs that came before."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INDICES, INT32, Check, as_activation, packed, valid_tokens, wide
from fastdecode.ops.public import public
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
    check: Check,
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    backend: str,
    counts: Tensor | None = None,
) -> Tensor:
    """`conv` in the layout of the causal-conv1d package: time last."""
    known = activation in (None, "silu", "swish")
    check.that(known, f"activation must be None, 'silu' or 'swish', got {activation!r}")
    backend = choose_backend(backend, x.device)
    rows = as_activation(x.transpose(1, 2), backend)
    y = conv(rows, state.transpose(1, 2), packed(weight), packed(bias), counts, activation is not None, backend)
    return y.transpose(1, 2).to(x.dtype)


def _rolled(state: Tensor, first: Tensor) -> Tensor:
    """A copy of `state` (batch, channels, kept) in which each row starts at first[row], and wraps around."""
    kept = state.shape[2]
    return state.take_along_dim((first[:, None, None] + torch.arange(kept, device=state.device)) % kept, dim=2)


@public(mutates=("conv_state",))
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Advance a causal convolution, with the arguments of causal-conv1d's function of this name.

    x and the result: (batch, channels) or (batch, channels, T). weight: (channels, taps). bias: (channels,).
    conv_state: (batch, channels, kept), oldest first, kept ≥ taps - 1, mutated.
    cache_seqlens: (batch,), the tokens that each row has seen; the caller advances it. It makes `conv_state` a ring,
        in which token p lives at p % kept.
    conv_state_indices: (batch,), each row's own slot in `conv_state`, which may then have any number of them. A slot
        out of range skips the row and gives zeros.
    """
    check = Check("causal_conv1d_update", x)
    steps = x[:, :, None] if x.dim() == 2 else x
    check.tensor("x", steps, ("batch", "channels", "T"), layout="any")
    batch, channels, tokens = steps.shape
    slots = conv_state_indices
    check.tensor("conv_state", conv_state, (batch if slots is None else "slots", channels, "kept"), layout="any")
    check.tensor("weight", weight, (channels, "taps"), layout="any")
    kept, needed = conv_state.shape[2], weight.shape[1] - 1
    check.that(kept >= needed, f"for this weight, conv_state must keep at least {needed} inputs, got {kept}")
    check.tensor("cache_seqlens", cache_seqlens, (batch,), INDICES, "any")
    check.slots("conv_state_indices", slots, batch, len(conv_state))

    state, counts = conv_state, None
    if slots is not None:
        placed = (slots >= 0) & (slots < len(conv_state))
        slots, counts = slots.where(placed, 0).long(), placed.int().contiguous() * tokens
        state = state[slots]
    if cache_seqlens is not None:
        oldest = cache_seqlens.long() % kept
        state = _rolled(state, oldest)
    y = _channels_first(check, steps, state, weight, bias, activation, backend, counts)
    if cache_seqlens is not None:
        state = _rolled(state, -oldest - (tokens if counts is None else counts))
    if slots is not None:
        # A skipped row repeats the write of a placed one, since leaving it out would synchronise a GPU.
        rows = torch.arange(batch, device=x.device).where(placed, placed.int().argmax())
        conv_state[slots[rows]] = state[rows]
    elif state is not conv_state:
        conv_state.copy_(state)
    return y[:, :, 0] if x.dim() == 2 else y


@public(mutates=("final_states_out",))
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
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
    check.tensor("final_states_out", final_states_out, (batch, channels, taps - 1), layout="any")
    state = x.new_zeros(batch, taps, channels).transpose(1, 2)
    if initial_states is not None:
        state[:, :, 1:] = initial_states
    y = _channels_first(check, x, state, weight, bias, activation, backend)
    if not return_final_states:
        return y
    return y, state[:, :, 1:] if final_states_out is None else final_states_out.copy_(state[:, :, 1:])
