"""The gated delta rule of Gated DeltaNet, for one token or many."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import FLOAT32, INT32, Check, wide
from fastdecode.ops.registry import like_first, register, triton_kernels
from fastdecode.ops.slots import read_slots, tokens_to_run, write_slots

SHORTEST_SCAN = 17  # tokens a row from which the Triton backend works on chunks


def reference(
    v: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    counts: Tensor | None,
    slots: Tensor | None,
    commit: bool = True,
    most_rate: float = 1.0,
) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        return (wide(x) * (wide(x).square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(a.shape[3], dim=2)

    valid, current = tokens_to_run(v, state, counts, slots), read_slots(state, slots)
    queries, keys = unit(q)[..., None] * q.shape[3] ** -0.5, unit(k)[..., None]
    decays = (-wide(A_log).exp() * F.softplus(wide(a).flatten(2) + dt_bias)).exp()
    rates = wide(b).flatten(2).sigmoid() * most_rate
    steps = []
    for t in range(v.shape[1]):
        faded = current * decays[:, t, :, None, None]
        change = (v[:, t] - (faded * keys[:, t]).sum(2)) * rates[:, t, :, None]
        current = (faded + keys[:, t] * change[:, :, None]).where(valid[:, t, None, None, None], current)
        steps.append((current * queries[:, t]).sum(2))
    if commit:
        write_slots(state, slots, current, changed=valid[:, 0])
    return torch.stack(steps, dim=1).where(valid[:, :, None, None], 0).to(v.dtype).contiguous()


@register(fake=like_first, mutates=("state",))
def delta(
    v: Tensor,
    state: Tensor,
    q: Tensor,
    k: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    counts: Tensor | None,
    slots: Tensor | None,
    backend: str,
    commit: bool = True,
    most_rate: float = 1.0,
) -> Tensor:
    """For each token: state *= exp(-exp(A_log)·softplus(a + dt_bias)), then state += k ⊗ (v - k·state)·rate.

    The rate is most_rate·sigmoid(b). The result is q·state / √key_dim. q and k are scaled to unit length first.
    v and the result: (batch, T, heads, value_dim). q, k: (batch, T, key_heads, key_dim).
    a, b: (batch, T, key_heads, heads / key_heads). A_log, dt_bias: (heads,).
    state: fp32 (batch, heads, key_dim, value_dim), mutated if `commit`.
    slots: (batch,). Row i uses state[slots[i]], of any number of slots. One out of range skips the row: it gives zeros.
    counts: (batch,) real tokens, which come first in their row. Padding changes nothing and gives zeros.
    """
    check = Check("delta", v, backend)
    check.tensor("v", v, ("batch", "T", "heads", "value_dim"), check.activations)
    batch, tokens, heads, value_dim = v.shape
    check.tensor("q", q, (batch, tokens, "key_heads", "key_dim"), check.activations)
    check.tensor("k", k, q.shape, check.activations)
    key_heads, key_dim = q.shape[2:]
    check.that(heads % key_heads == 0, f"the {key_heads} key heads must divide the {heads} heads")
    slot_count = batch if slots is None else "slots"
    check.tensor("state", state, (slot_count, heads, key_dim, value_dim), FLOAT32, "contiguous")
    for name, tensor in (("a", a), ("b", b)):
        check.tensor(name, tensor, (batch, tokens, key_heads, heads // key_heads), check.activations)
    check.tensor("A_log", A_log, (heads,))
    check.tensor("dt_bias", dt_bias, (heads,))
    check.tensor("counts", counts, (batch,), INT32)
    check.tensor("slots", slots, (batch,), INT32)
    if backend == "native":
        tensors = [v, state, q, k, a, b, A_log, dt_bias, counts, slots]
        return native.call("delta", native.empty(v.shape), tensors, scalars=[commit, most_rate])
    run = triton_kernels("delta").delta if backend == "triton" else reference
    return run(
        v=v,
        state=state,
        q=q,
        k=k,
        a=a,
        b=b,
        A_log=A_log,
        dt_bias=dt_bias,
        counts=counts,
        slots=slots,
        commit=commit,
        most_rate=most_rate,
    )
