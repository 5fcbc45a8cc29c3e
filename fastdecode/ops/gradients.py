"""Makes a backward through a result with no true gradient raise an error, so that no gradient is silently lost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cause: str, outputs: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        context.cause = cause
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(f"fastdecode: {context.cause}")


def refusing_backward(results: Any, sources: Sequence[Tensor], cause: str) -> Any:
    """`results` with each float tensor in it tied to `sources`, so that a backward for any of those raises."""
    leaves, structure = tree_flatten(results)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    tied = _Refusal.apply(cause, [leaves[at] for at in places], *sources)
    for at, tensor in zip(places, tied, strict=True):
        leaves[at] = tensor
    return tree_unflatten(leaves, structure)
