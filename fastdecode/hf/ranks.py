"""Keeps the ranks of a split model together through a call: the same random numbers, fallbacks and end."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import MaxTimeCriteria, StoppingCriteria

from fastdecode.blocks.rank_modules import GROUP
from fastdecode.checkpoints.narrowing import refuse_adapters
from fastdecode.errors import Obstacle
from fastdecode.guard.overrides import has_hooks
from fastdecode.parallel.link import Link, crc_of


@contextmanager
def first_ranks_random_numbers(link: Link) -> Iterator[None]:
    """The other ranks borrow the state of rank 0's generators, and get their own back."""
    generators = [torch.default_generator]
    if link.device.type == "cuda":
        generators.append(torch.cuda.default_generators[link.device.index])
    own = [generator.get_state() for generator in generators]
    first = link.gather("shares its random numbers", [state.numpy() for state in own])[0]
    for generator, state in zip(generators, first, strict=True):
        generator.set_state(torch.from_numpy(state))
    try:
        yield
    finally:
        for generator, state in zip(generators, own, strict=True) if link.rank else ():
            generator.set_state(state)


def agreeing(model: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    """Raise unless all ranks make the call of this name, with the same tensors."""
    refuse_adapters(model)
    given = [*enumerate(args), *sorted(kwargs.items())]
    tensors = [(key, value.shape, crc_of(value)) for key, value in given if isinstance(value, Tensor)]
    return vars(model)[GROUP].link.call(name, tensors)


@contextmanager
def falling_back_together(model: Any, link: Link) -> Iterator[None]:
    """If the block raises `Obstacle` on any rank, it does on all. So it does if their hooks would plan passes apart."""
    cause = None
    try:
        yield
    except Obstacle as obstacle:
        cause = str(obstacle)
    hooked = [name for name, module in model.named_modules() if has_hooks(module)]
    causes, hooks = zip(*link.gather("checks the call", (cause, hooked)), strict=True)
    if cause:
        raise Obstacle(cause)
    for rank, theirs in enumerate(causes):
        if theirs:
            raise Obstacle(f"on rank {rank}, {theirs}")
    if any(each != hooked for each in hooks):
        raise Obstacle("the ranks have forward hooks on different modules")


class _TimeOnAnyRank(StoppingCriteria):
    def __init__(self, criterion: Any, link: Link) -> None:
        self._criterion, self._link = criterion, link

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        ended = self._criterion(input_ids, scores, **kwargs)
        return ended.fill_(max(self._link.agree("checks max_time", numbers=[int(ended.any())])[0]))


def share_the_clock(link: Link, criteria: list[Any]) -> None:
    """Make `max_time` end the ranks' texts at the same token."""
    criteria[:] = [_TimeOnAnyRank(each, link) if isinstance(each, MaxTimeCriteria) else each for each in criteria]
