"""Other libraries' kernels, set up to do the work of a case.

Each function takes a case's arguments, copies them into the peer's own layout, and returns the call to time. That call
gives the result in our layout, and for a recurrence each row's new state too. The copies are not timed.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.measure.op_cases import Arguments

Call = Callable[[], Sequence[Tensor]]
Peer = Callable[[Arguments], Call]


class NotInstalledError(ImportError):
    """A peer's package is absent, as opposed to broken."""


def _imported(module: str, function: str) -> Any:
    package = module.partition(".")[0]
    if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
        raise NotInstalledError(package)
    return getattr(importlib.import_module(module), function)


def _in_order(arguments: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as (batch, heads, positions, head_dim). Query t sees `window` keys, from key t on."""
    length, pages = int(arguments["lengths"][0]), arguments["pages"]

    def history(cache: Tensor, new: Tensor) -> Tensor:
        ring = cache if pages is None else cache[pages].transpose(1, 2).flatten(2, 3)
        places = torch.arange(length - arguments["window"] + 1, length, device=ring.device) % ring.shape[2]
        return torch.cat([ring[:, :, places], new.transpose(1, 2).to(ring.dtype)], dim=2)

    keys, values = history(arguments["keys"], arguments["k"]), history(arguments["values"], arguments["v"])
    return arguments["q"].flatten(2, 3).transpose(1, 2).to(keys.dtype).contiguous(), keys, values


def sdpa(arguments: Arguments) -> Call:
    """torch's SDPA, with each group's heads folded into the query axis. `enable_gqa` may get a much slower kernel."""
    q, keys, values = _in_order(arguments)
    batch, tokens, kv_heads, group, _ = arguments["q"].shape
    q, mask = q.unflatten(1, (kv_heads, group)).flatten(2, 3), None
    if tokens > 1:
        visible = torch.ones(tokens, keys.shape[2], dtype=torch.bool, device=q.device).triu()
        mask = visible.tril(arguments["window"] - 1).repeat(group, 1)

    def call() -> list[Tensor]:
        out = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask, scale=arguments["scale"])
        return [out.view(batch, kv_heads, group, tokens, -1).permute(0, 3, 1, 2, 4)]

    return call


def flex(arguments: Arguments) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, keys, values = _in_order(arguments)
    window, heads = arguments["window"], arguments["q"].shape[2:4]

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query) & (key < query + window)

    mask = create_block_mask(visible, None, None, q.shape[2], keys.shape[2], q.device) if q.shape[2] > 1 else None
    torch.compiler.reset()  # a sweep has more shapes than torch compiles for one function
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def call() -> list[Tensor]:
        out: Any = attend(q, keys, values, block_mask=mask, scale=arguments["scale"], enable_gqa=True)
        return [out.transpose(1, 2).unflatten(2, heads)]

    return call


def flash_attn(arguments: Arguments) -> Call:
    attend = _imported("flash_attn", "flash_attn_with_kvcache")
    q, keys, values = (tensor.transpose(1, 2).contiguous() for tensor in _in_order(arguments))
    heads = arguments["q"].shape[2:4]
    options = {"softmax_scale": arguments["scale"], "causal": True}
    if q.shape[1] > 1:  # a single query sees every key, and needs no window
        options["window_size"] = (arguments["window"] - 1, 0)
    return lambda: [attend(q, keys, values, **options).unflatten(2, heads)]


def mamba_update(arguments: Arguments) -> Call:
    update = _imported("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
    state = arguments["state"][arguments["slots"]]
    named = {name: arguments[name][:, 0] for name in ("x", "dt", "B", "C")}
    # Strides of 0 tell mamba_ssm that a head needs only one exponential.
    named["dt"] = named["dt"].expand_as(named["x"])
    named["A"] = arguments["A"].expand(state.shape[1:])
    named |= {name: arguments[name].expand(state.shape[1:3]) for name in ("D", "dt_bias")}
    return lambda: [update(state, **named, dt_softplus=True)[:, None], state]


def mamba_scan(arguments: Arguments) -> Call:
    scan = _imported("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    named = {name: arguments[name] for name in ("x", "B", "C")}
    named |= {name: arguments[name].flatten() for name in ("A", "D", "dt_bias")}
    named |= {"dt": arguments["dt"][..., 0], "initial_states": arguments["state"][arguments["slots"]]}
    return lambda: scan(**named, chunk_size=128, dt_softplus=True, return_final_states=True)


def fla_delta(arguments: Arguments) -> Call:
    """flash-linear-attention's gated delta rule. It gets precomputed gates, and a copy of q and k for each head."""
    form = "fused_recurrent" if arguments["v"].shape[1] == 1 else "chunk"
    rule = _imported("fla.ops.gated_delta_rule", f"{form}_gated_delta_rule")
    named = {name: arguments[name].repeat_interleave(arguments["a"].shape[3], dim=2) for name in ("q", "k")}
    steps = F.softplus(arguments["a"].flatten(2).float() + arguments["dt_bias"])
    named |= {"g": -arguments["A_log"].float().exp() * steps, "beta": arguments["b"].flatten(2).sigmoid()}
    named |= {"v": arguments["v"], "initial_state": arguments["state"][arguments["slots"]]}
    return lambda: rule(**named, output_final_state=True, use_qk_l2norm_in_kernel=True)


def counterparts(results: Sequence[Tensor], arguments: Arguments) -> list[Tensor]:
    """What a peer's call should give, from a case's results. The peers of attention write to no cache."""
    return [results[0], results[1][arguments["slots"]]] if "state" in arguments else [results[0]]
