"""Reads a mixture of experts."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Source
from fastdecode.blocks.moe import Moe, Router
from fastdecode.blocks.split import Split
from fastdecode.errors import Obstacle
from fastdecode.families.parts.common import activation, norm
from fastdecode.families.parts.weights import matrix, projection
from fastdecode.parallel.modules import SplitExperts


def moe(before: Any, module: Any, router: Any, **routing: Any) -> Moe:
    """`module` holds the router, and the experts with their weights in stacks. `routing` are the fields of `Router`."""
    experts = module.experts
    if hasattr(experts, "base_layer"):
        raise Obstacle("an adapter wraps the experts' stacked weights")
    gated = hasattr(experts, "gate_up_proj")
    up, down = matrix(experts.gate_up_proj if gated else experts.up_proj), matrix(experts.down_proj)
    if not up.weight.is_like(down.weight):
        raise Obstacle("the two weights of the experts differ in dtype or in quantisation")
    if isinstance(experts, SplitExperts):
        down = replace(down, split=Split(experts.fastdecode_group, sums=True))
    logits = projection(router) if hasattr(router, "out_features") else matrix(router.weight)
    return Moe(
        norm=norm(before),
        router=Router(logits, **routing),
        up=up,
        down=down,
        activation=activation(experts.act_fn),
        gated=gated,
        source=Source(module),
    )
