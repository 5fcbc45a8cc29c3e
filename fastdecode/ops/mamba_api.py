"""`ops.ssm` under the names and arguments of the mamba_ssm package."""

import math

import torch
from torch import Tensor

from fastdecode.ops.checks import Check, MaybeTensor, as_activation
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend
from fastdecode.ops.sequences import Rows, end_to_end, from_either
from fastdecode.ops.slots import as_slots, read_slots, slots_of_copy, write_slots
from fastdecode.ops.ssm import ssm


def _collapse(tensor: MaybeTensor, dims: int) -> MaybeTensor:
    """Give size 1 to any of the last `dims` axes whose stride is 0. The kernels recognise Mamba2 by those sizes."""
    if tensor is None:
        return tensor
    for dim in range(-dims, 0):
        if tensor.stride(dim) == 0:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _with_axis(tensor: MaybeTensor, rank: int, dim: int) -> MaybeTensor:
    """Insert the axis that mamba_ssm lets a caller leave out, if the tensor has only `rank` dimensions."""
    return tensor.unsqueeze(dim) if tensor is not None and tensor.dim() == rank else tensor


@public(mutates=("state",))
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    *,
    pad_slot_id: int = -1,
    backend: str = "auto",
) -> Tensor:
    """Advance `state` in place by one token, and return the output.

    state: (batch, heads, head_dim, size). x, dt, z and the result: (batch, heads, head_dim).
    A: (heads, head_dim, size). B, C: (batch, groups, size). D, dt_bias: (heads, head_dim).
    The heads and groups axes may be left out, as Mamba1 does.
    state_batch_indices: (batch,), each row's own slot in `state`, which may then have any number of them. A slot that
        is out of range or equals `pad_slot_id` skips the row and gives zeros.
    """
    check = Check("selective_state_update", state)
    backend = choose_backend(backend, state.device)
    given = x
    state, x, dt, z = _with_axis(state, 3, 1), _with_axis(x, 2, 1), _with_axis(dt, 2, 1), _with_axis(z, 2, 1)
    A, D, dt_bias = _with_axis(A, 2, 0), _with_axis(D, 1, 0), _with_axis(dt_bias, 1, 0)
    B, C = _with_axis(B, 2, 1), _with_axis(C, 2, 1)
    check.tensor("state", state, ("batch", "heads", "head_dim", "size"), layout="any")
    slot_count, heads, head_dim, size = state.shape
    check.tensor("x", x, (slot_count if state_batch_indices is None else "batch", heads, head_dim), layout="any")
    check.tensor("dt", dt, x.shape, layout="any")
    check.tensor("z", z, x.shape, layout="any")
    check.tensor("A", A, (heads, head_dim, size), layout="any")
    check.tensor("B", B, (x.shape[0], "groups", size), layout="any")
    check.tensor("C", C, B.shape, layout="any")
    check.tensor("D", D, (heads, head_dim), layout="any")
    check.tensor("dt_bias", dt_bias, (heads, head_dim), layout="any")
    slots = as_slots(
        check, "state_batch_indices", state_batch_indices, batch=len(x), state=state, pad_slot_id=pad_slot_id
    )

    def token(tensor: Tensor) -> Tensor:
        return as_activation(tensor[:, None], backend)

    in_place = state.is_contiguous()  # which the kernels need; otherwise they run on a copy of the rows' states
    working = state if in_place else read_slots(state, slots).contiguous()
    y = ssm(
        x=token(x),
        state=working,
        dt=_collapse(dt[:, None], 1),
        A=_collapse(A, 2),
        B=token(B),
        C=token(C),
        D=_collapse(D, 1),
        z=None if z is None else token(z),
        dt_bias=_collapse(dt_bias, 1),
        slots=slots if in_place else slots_of_copy(slots, state),
        softplus=dt_softplus,
        backend=backend,
    )
    if not in_place:
        write_slots(state, slots, working)
    return y.view(given.shape).to(given.dtype)


@public()
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
    *,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, ...]:
    """Mamba2's scan over a sequence. The kernels choose their own chunks: `chunk_size` changes nothing.

    x, z and the result: (batch, T, heads, head_dim). dt: (batch, T, heads). A, dt_bias: (heads,).
    B, C: (batch, T, groups, size). D: (heads,) or (heads, head_dim).
    initial_states (left alone) and the final states (fp32, or `state_dtype`): (batch, heads, head_dim, size).
    seq_idx: (batch, T). A new sequence begins, with a state of zeros, where it changes. A row's initial state goes to
        its first sequence if that has the number 0, and its final state is that of its last sequence.
    cu_seqlens: (sequences + 1,), the bounds of the sequences in a batch of 1. With it, `initial_states` may have a
        state for each sequence, and `return_varlen_states` adds each one's final state as the last result.
    """
    check = Check("mamba_chunk_scan_combined", x)
    backend = choose_backend(backend, x.device)
    check.that(cu_seqlens is not None or not return_varlen_states, "return_varlen_states needs cu_seqlens")
    check.that(chunk_size > 0, f"chunk_size must be positive, got {chunk_size}")
    check.tensor("x", x, ("batch", "T", "heads", "head_dim"), layout="any")
    batch, tokens, heads, head_dim = x.shape
    check.tensor("dt", dt, (batch, tokens, heads), layout="any")
    check.tensor("A", A, (heads,), layout="any")
    check.tensor("B", B, (batch, tokens, "groups", "size"), layout="any")
    check.tensor("C", C, B.shape, layout="any")
    check.tensor("z", z, x.shape, layout="any")
    check.tensor("dt_bias", dt_bias, (heads,), layout="any")
    sequences = from_either(check, seq_idx, cu_seqlens, x)
    state = x.new_zeros((len(sequences) if sequences else batch, heads, head_dim, B.shape[3]), dtype=torch.float32)
    given = batch if cu_seqlens is None else (batch, len(state))
    check.tensor("initial_states", initial_states, (given, *state.shape[1:]), layout="any")
    firsts, lasts = sequences.outermost(tokens) if sequences else (slice(None), slice(None))
    if initial_states is not None and cu_seqlens is not None and len(initial_states) == len(state) > 1:
        state.copy_(initial_states)
    elif initial_states is not None:
        kept = initial_states if seq_idx is None else initial_states.where(seq_idx[:, :1, None, None] == 0, 0)
        state[firsts] = kept.float()

    def laid_out(tensor: Tensor) -> Tensor:
        return as_activation(end_to_end(tensor) if sequences else tensor, backend)

    dt_min, dt_max = dt_limit
    check.that(dt_min <= dt_max, f"dt_limit must be (least, most), got {tuple(dt_limit)}")
    y = ssm(
        x=laid_out(x),
        state=state,
        dt=(end_to_end(dt) if sequences else dt)[..., None],
        A=A[:, None, None],
        B=laid_out(B),
        C=laid_out(C),
        D=_with_axis(D, 1, 1),
        z=None if z is None else laid_out(z),
        dt_bias=_with_axis(dt_bias, 1, 1),
        softplus=dt_softplus,
        dt_min=dt_min,
        dt_max=dt_max,
        backend=backend,
        **(sequences.rows() if sequences else Rows()),
    )
    y = y.view(x.shape).to(x.dtype)
    wanted = [state[lasts]] if return_final_states else []
    wanted += [state] if return_varlen_states else []
    return (y, *(each.to(state_dtype or each.dtype) for each in wanted)) if wanted else y
