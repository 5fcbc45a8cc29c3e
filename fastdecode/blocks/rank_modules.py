"""The modules of a split model that communicate, so that its ordinary forward gives the whole model's results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdecode.blocks.split import Split, mean_square, renormalised
from fastdecode.ops.collectives import all_gather, all_reduce
from fastdecode.parallel.link import Group

GROUP = "fastdecode_group"  # the attribute of a split model, and of each of its modules that has a mixin


class _Communicates(torch.autograd.Function):
    """Gradients would need collectives of their own, and without them be wrong in silence."""

    @staticmethod
    def forward(context: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError("fastdecode: a model that load has split among ranks gives no gradients")


def _summed(x: Tensor, group: Group) -> Tensor:
    def reduce(x: Tensor) -> Tensor:
        all_reduce(total := x.to(torch.float32, copy=True, memory_format=torch.contiguous_format), group.name)
        return total.to(x.dtype)

    return _Communicates.apply(reduce, x)


class SplitLinear(nn.Module):
    """It is no `nn.Linear`, so that PEFT refuses it: an adapter's result would lack the other ranks' parts."""

    def __init__(self, linear: Any, split: Split) -> None:
        super().__init__()
        self.weight, self.bias, self.split = linear.weight, linear.bias, split
        self.in_features = self.weight.shape[1]
        self.out_features = self.weight.shape[0] * (1 if split.sums else split.group.size)

    def forward(self, x: Tensor) -> Tensor:
        group = self.split.group
        if self.split.sums:
            y = _summed(F.linear(x, self.weight), group)
            return y if self.bias is None else y + self.bias

        def gather(y: Tensor) -> Tensor:
            return torch.cat(all_gather(y.contiguous(), group.name, group.size).unbind(), dim=-1)

        return _Communicates.apply(gather, F.linear(x, self.weight, self.bias))

    def extra_repr(self) -> str:
        how = "summed" if self.split.sums else "gathered"
        return f"{tuple(self.weight.shape)}, {how} over {self.split.group.size} ranks"


class Mixin:
    """Put before a stock class by `mixed_in`."""

    fastdecode_group: Group


class SplitEmbedding(Mixin):
    """It holds a part of the vocabulary."""

    def forward(self: Any, ids: Tensor) -> Tensor:
        rows, group = len(self.weight), self.fastdecode_group
        if ids.numel() and not 0 <= ids.min() <= ids.max() < rows * group.size:
            raise IndexError(f"a token id is out of range for a vocabulary of {rows * group.size} tokens")
        own = ids - group.rank * rows
        held = (own >= 0) & (own < rows)
        return _summed(super().forward(own * held) * held[..., None], group)  # type: ignore[misc]


class SplitExperts(Mixin):
    """It holds a part of each expert."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _summed(super().forward(*args, **kwargs), self.fastdecode_group)  # type: ignore[misc]


class SplitNorm(Mixin):
    """Mamba2's gated norm, if its one group spans all ranks."""

    def forward(self: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
        squares = mean_square(x, None if getattr(self, "norm_before_gate", False) else gate, self.variance_epsilon)
        y = super().forward(x, gate)  # type: ignore[misc]
        return _Communicates.apply(functools.partial(renormalised, group=self.fastdecode_group), y, squares)


@functools.cache
def mixed_in(mixin: type[Mixin], stock: type) -> type:
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})
