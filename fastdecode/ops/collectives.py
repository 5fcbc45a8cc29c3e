"""Collectives among the ranks that share a model. torch.distributed runs them, through NCCL or gloo."""

from torch import Tensor

from fastdecode.ops.registry import register
from fastdecode.parallel.link import link_named


@register(mutates=("x",))
def all_reduce(x: Tensor, group: str) -> None:
    """Replace a contiguous x by its sum over the ranks. With no `group` it stays as it is."""
    if group:
        link_named(group).all_reduce(x)


@register(fake=lambda x, size: x.new_empty((size, *x.shape)))
def all_gather(x: Tensor, group: str, size: int) -> Tensor:
    """Each rank's contiguous x, stacked. With no `group`, this rank's stands for all `size` of them."""
    whole = x.new_empty((size, *x.shape))
    if not group:
        return whole.copy_(x)
    link_named(group).all_gather(whole, x)
    return whole
