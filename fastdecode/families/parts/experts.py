"""Reads a mixture of experts."""

from dataclasses import replace
from typing import Any

from torch import nn

from fastdecode.blocks.base import Block, Source
from fastdecode.blocks.moe import Moe, Router
from fastdecode.blocks.projection import Plain
from fastdecode.blocks.rank_modules import SplitExperts
from fastdecode.blocks.split import Split
from fastdecode.errors import Obstacle
from fastdecode.families.parts import stacks
from fastdecode.families.parts.common import activation, gated_mlp, norm
from fastdecode.families.parts.weights import matrix, projection
from fastdecode.quantization.stacks import holder


def _stacks(experts: Any) -> tuple[Plain, Plain, str]:
    """All experts' first and second matrices, and their activation."""
    if isinstance(experts, nn.ModuleList):
        up, down = (stacks.separate([getattr(each, name) for each in experts]) for name in ("up_proj", "down_proj"))
        if len(kinds := {activation(each.act_fn) for each in experts}) > 1:
            raise Obstacle("the experts differ in their activation")
        return up, down, kinds.pop()
    if getattr(experts, "is_transposed", False):  # gpt-oss, which has a gate of its own
        return stacks.transposed(experts.gate_up_proj), stacks.transposed(experts.down_proj), "none"
    up = experts.gate_up_proj if hasattr(experts, "gate_up_proj") else experts.up_proj
    return matrix(up), matrix(experts.down_proj), activation(experts.act_fn)


def moe(before: Any, module: Any, router: Any, **routing: Any) -> Moe:
    """`module` holds the `experts`. `routing` are the fields of `Router`."""
    experts = module.experts
    if hasattr(experts, "base_layer"):
        raise Obstacle("an adapter wraps the experts' stacked weights")
    up, down, kind = _stacks(experts)
    if not holder(up.weight).is_like(holder(down.weight)):
        raise Obstacle("the two weights of the experts differ in dtype or in quantisation")
    if isinstance(experts, SplitExperts):
        down = replace(down, split=Split(experts.fastdecode_group, sums=True))
    is_linear = hasattr(router, "out_features")
    return Moe(
        norm=norm(before),
        router=Router(
            projection(router) if is_linear else matrix(router.weight, getattr(router, "bias", None)), **routing
        ),
        up=up,
        down=down,
        activation=kind,
        gated=hasattr(experts, "gate_up_proj"),
        source=Source(module),
    )


def mlp_or_experts(before: Any, module: Any) -> Block:
    """A gated MLP, or experts that a softmax chooses, with any shared expert and its gate."""
    if not hasattr(module, "experts"):
        return gated_mlp(before, module)
    router = module.gate
    block = moe(
        before, module, router, choices=router.top_k, softmax=True, normalise=getattr(router, "norm_topk_prob", True)
    )
    if hasattr(module, "shared_expert"):
        block = replace(block, shared=gated_mlp(before, module.shared_expert))
    return (
        replace(block, shared_gate=projection(module.shared_expert_gate))
        if hasattr(module, "shared_expert_gate")
        else block
    )
