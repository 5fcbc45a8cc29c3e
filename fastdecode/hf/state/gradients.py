"""Makes a backward raise where a forward on our cache has no true gradient, so that none is lost in silence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdecode.hf.state.texts import Texts
from fastdecode.ops.gradients import refusing_backward

_CAUSE = (
    "a forward with a fastdecode.Cache has no gradient. Use a DynamicCache or no cache to get one, or run that forward "
    "under torch.no_grad()."
)


def sources(model: Any, given: Tensor, texts: Texts | None, calls_hooks: bool) -> list[Tensor]:
    """The tensors that stock's forward would pass a gradient to. An empty one stands for those that can't be listed."""
    if not torch.is_grad_enabled():
        return []
    found = [tensor for tensor in (given, *model.parameters()) if tensor.requires_grad]
    found += in_cache(texts)
    if calls_hooks:
        found.append(torch.empty(0, requires_grad=True))
    return found


def in_cache(texts: Texts | None) -> list[Tensor]:
    """Those of the sources that only the cache leads to: earlier forwards, and values that the user put into it."""
    if texts is None or not torch.is_grad_enabled():
        return []
    found = [torch.empty(0, requires_grad=True)] if texts.lacks_gradient else []
    if store := texts.lease.private:
        found += [tensor for _, tensor in store.each() if tensor.requires_grad]
    return found


def refuse_backward(output: Any, sources: Sequence[Tensor]) -> None:
    """Tie every result in `output` to `sources`, so that even a backward for only some of those meets the refusal."""
    for name, value in refusing_backward(dict(output), sources, _CAUSE).items():
        output[name] = value
