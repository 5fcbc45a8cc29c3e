"""One call of each op, at the sizes of Nemotron-H-8B and Mistral-7B. They serve for checking and for timing."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdecode.ops.attention import attention
from fastdecode.ops.conv import conv
from fastdecode.ops.delta import delta
from fastdecode.ops.experts import experts
from fastdecode.ops.linear import linear
from fastdecode.ops.norm import norm
from fastdecode.ops.route import route
from fastdecode.ops.ssm import ssm
from fastdecode.quantization import affine
from fastdecode.quantization.plain import plain


@dataclass(frozen=True)
class Case:
    call: Callable[[str], Tensor]  # takes a backend
    moved: int  # bytes of weights and state
    state: Sequence[Tensor] = ()
    peer: Callable[[], object] | None = None  # mamba_ssm's or flash-attn's, where installed

    def error(self, backend: str) -> float:
        """The largest relative difference from the reference, in the result or in a state."""
        before = [tensor.clone() for tensor in self.state]
        expected = [tensor.clone().float() for tensor in (self.call("reference"), *self.state)]
        for tensor, content in zip(self.state, before, strict=True):
            tensor.copy_(content)
        pairs = zip((self.call(backend), *self.state), expected, strict=True)
        return max(float(((ours - theirs).norm() / theirs.norm()).nan_to_num(math.inf)) for ours, theirs in pairs)


@dataclass(frozen=True)
class Maker:
    device: torch.device
    dtype: torch.dtype  # of activations; weights and keys are bf16
    shrink: int = 1

    def random(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.device) * scale).to(dtype or self.dtype)

    def weight(self, *shape: int) -> Tensor:
        return self.random(*shape, dtype=torch.bfloat16, scale=shape[-1] ** -0.5)

    def size(self, real: int) -> int:
        return max(1, real // self.shrink)

    def slots(self, rows: int) -> Tensor:
        return torch.randperm(rows, device=self.device).int()

    def peer(self, module: str, function: str, *arguments: Any, **options: Any) -> Callable[[], object] | None:
        if self.device.type != "cuda" or importlib.util.find_spec(module.partition(".")[0]) is None:
            return None
        return partial(getattr(importlib.import_module(module), function), *arguments, **options)


def linear_case(make: Maker, rows: int = 1, packing: str = "plain") -> Case:
    width = make.size(4096)
    store = plain if packing == "plain" else affine.BY_NAME[packing].quantize
    weights = [store(make.weight(make.size(14336), width)) for _ in range(2)]
    x, norm_weight = make.random(rows, 1, width), make.weight(width) + 1
    call = partial(linear, x=x, weights=weights, norm_weight=norm_weight, eps=1e-5, activation="silu", gated=True)
    return Case(lambda backend: call(dtype=make.dtype, backend=backend), sum(weight.nbytes for weight in weights))


def attention_case(make: Maker, tokens: int = 1, page_size: int | None = None) -> Case:
    window, heads, tokens = make.size(4096), make.size(8), make.size(tokens)
    q, k, v = (make.random(1, tokens, *shape) for shape in ((heads, 4, 128), (heads, 128), (heads, 128)))
    caches = [make.random(1, heads, window, 128, dtype=torch.bfloat16) for _ in range(2)]
    lengths = torch.tensor([3 * window + 5], dtype=torch.int32, device=make.device)
    theirs = (cache.transpose(1, 2).contiguous() for cache in caches)
    peer = make.peer("flash_attn", "flash_attn_with_kvcache", q.flatten(2, 3), *theirs, causal=True)
    pages = None
    if page_size:
        count = math.ceil(window / page_size)
        caches = [make.random(count, heads, page_size, 128, dtype=torch.bfloat16) for _ in range(2)]
        pages = torch.randperm(count, dtype=torch.int32, device=make.device)[None]
    call = partial(attention, q=q, k=k, v=v, keys=caches[0], values=caches[1], lengths=lengths, pages=pages)
    return Case(
        lambda backend: call(scale=128**-0.5, window=window, backend=backend), 2 * caches[0].nbytes, caches, peer
    )


def ssm_case(make: Maker, batch: int = 1, tokens: int = 1) -> Case:
    heads, rows = make.size(128), (make.size(batch), make.size(tokens))
    x, dt = make.random(*rows, heads, 64), make.random(*rows, heads, 1)
    B, C = (make.random(*rows, make.size(8), 128) for _ in range(2))
    state, A = make.random(rows[0], heads, 64, 128, dtype=torch.float32), -make.random(heads, 1, 1).float().exp()
    if tokens == 1:
        theirs = (state.clone(), x[:, 0], dt[:, 0].expand(-1, -1, 64), A.expand(-1, 64, 128), B[:, 0], C[:, 0])
        where = ("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
    else:
        theirs = (x, dt[..., 0], A.flatten(), B, C, 128)
        where = ("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    call = partial(
        ssm,
        x=x,
        state=state,
        dt=dt,
        A=A,
        B=B,
        C=C,
        D=None,
        z=None,
        dt_bias=None,
        counts=None,
        slots=make.slots(len(x)),
        a_is_log=False,
        softplus=True,
        dt_min=0.0,
        dt_max=math.inf,
    )
    peer = make.peer(*where, *theirs, dt_softplus=True)
    return Case(lambda backend: call(backend=backend), 2 * (state.nbytes + x.nbytes), [state], peer)


def conv_case(make: Maker) -> Case:
    channels = make.size(10240)
    state, weight = make.random(1, 4, channels, dtype=torch.float32), make.weight(channels, 4)
    x = make.random(1, 1, channels)
    call = partial(conv, x=x, state=state, weight=weight, bias=None, counts=None, slots=make.slots(1), silu=True)
    return Case(lambda backend: call(backend=backend), 2 * state.nbytes + weight.nbytes, [state])


def norm_case(make: Maker) -> Case:
    x, gate = (make.random(1, make.size(64), make.size(8192)) for _ in range(2))
    call = partial(norm, x=x, gate=gate, weight=make.weight(x.shape[2]), eps=1e-5, groups=8)
    return Case(lambda backend: call(backend=backend), 3 * x.nbytes)


def delta_case(make: Maker) -> Case:
    heads = make.size(32)
    state = make.random(1, heads, 128, 128, dtype=torch.float32)
    v, q, k, a, b = (make.random(1, 1, heads, size) for size in (128, 128, 128, 1, 1))
    A_log, dt_bias = make.weight(heads), make.weight(heads)
    call = partial(
        delta, v=v, state=state, q=q, k=k, a=a, b=b, A_log=A_log, dt_bias=dt_bias, counts=None, slots=make.slots(1)
    )
    return Case(lambda backend: call(backend=backend), 2 * state.nbytes, [state])


def route_case(make: Maker) -> Case:
    logits = make.random(1, 1, 128, dtype=torch.float32)
    call = partial(route, logits=logits, bias=None, choices=6, softmax=False, groups=1, kept_groups=1, normalise=True)
    return Case(lambda backend: call(scale=2.5, backend=backend)[1], logits.nbytes)


def experts_case(make: Maker, tokens: int = 1) -> Case:
    width, inner, count = make.size(2688), make.size(1856), 16
    up, down = make.weight(count * inner, width), make.weight(count * width, inner)
    ids = torch.rand(1, tokens, count, device=make.device).topk(6).indices.int()
    x, shares = make.random(1, tokens, width), make.random(*ids.shape, dtype=torch.float32)
    call = partial(experts, x=x, ids=ids, shares=shares, up=plain(up), down=plain(down), count=count)
    moved = (up.nbytes + down.nbytes) * len(ids.unique()) // count
    return Case(lambda backend: call(activation="relu2", gated=False, backend=backend), moved)


CASES: dict[str, Callable[[Maker], Case]] = {
    "linear": linear_case,
    "linear, batch 8": partial(linear_case, rows=8),
    "linear, batch 64": partial(linear_case, rows=64),
    "linear, int8": partial(linear_case, packing="int8"),
    "linear, int4": partial(linear_case, packing="int4"),
    "linear, int4, batch 64": partial(linear_case, rows=64, packing="int4"),
    "attention": attention_case,
    "attention, pages of 16": partial(attention_case, page_size=16),
    "attention, pages of 256": partial(attention_case, page_size=256),
    "attention, prompt": partial(attention_case, tokens=512),
    "attention, prompt, pages of 16": partial(attention_case, tokens=512, page_size=16),
    "ssm": ssm_case,
    "ssm, batch 64": partial(ssm_case, batch=64),
    "ssm, prompt": partial(ssm_case, tokens=256),
    "conv": conv_case,
    "norm": norm_case,
    "delta": delta_case,
    "route": route_case,
    "experts": experts_case,
    "experts, batch 32": partial(experts_case, tokens=32),
}
