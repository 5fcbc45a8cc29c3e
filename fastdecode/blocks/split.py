"""How the ranks put the results of a split projection together."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.native.tape import in_python
from fastdecode.ops.collectives import all_gather, all_reduce
from fastdecode.ops.pointwise import join
from fastdecode.parallel.link import Group


@dataclass(frozen=True)
class Split:
    """Each rank holds some of a matrix's columns, and results are summed; or else some rows, and they are gathered.

    A projection whose rows give this rank's own heads needs neither, and has no `Split`.
    """

    group: Group
    sums: bool


def summed(x: Tensor, group: Group) -> Tensor:
    """The sum of all ranks' x, which it overwrites."""

    def reduce(x: Tensor) -> Tensor:
        all_reduce(x, group.name)
        return x

    return in_python(reduce, [x], x.shape)


def gathered(x: Tensor, group: Group, backend: str) -> Tensor:
    """All ranks' x (batch, T, any), side by side."""
    stacked = in_python(lambda x: all_gather(x, group.name, group.size), [x], (group.size, *x.shape))
    return join([stacked.permute(1, 2, 0, 3)], backend=backend)


def mean_square(x: Tensor, gate: Tensor | None, eps: float) -> Tensor:
    """What an RMSNorm divides by, squared."""
    x = x.float() if gate is None else x.float() * F.silu(gate.float())
    return x.square().mean(-1, keepdim=True) + eps


def renormalised(y: Tensor, squares: Tensor, group: Group) -> Tensor:
    """`y` was normalised by this rank's `mean_square`. The result is normalised by that of all ranks."""
    all_reduce(total := squares.clone(memory_format=torch.contiguous_format), group.name)
    return (y * (squares * group.size / total).sqrt()).to(y.dtype)


def summed_and_renormalised(y: Tensor, squares: Tensor, group: Group) -> Tensor:
    """The sum over the ranks of what `renormalised` gives, with one all-reduce for both."""
    all_reduce(both := torch.cat([y * squares.sqrt(), squares], dim=-1), group.name)
    return both[..., :-1] * (group.size / both[..., -1:]).sqrt()
