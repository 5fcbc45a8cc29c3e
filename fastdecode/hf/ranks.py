"""Keeps the ranks of a split model together through a call: the same random numbers, fallbacks and end."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from transformers import MaxTimeCriteria, StoppingCriteria

from fastdecode.blocks.rank_modules import GROUP
from fastdecode.checkpoints.narrowing import refuse_adapters
from fastdecode.errors import Obstacle
from fastdecode.guard.overrides import has_hooks
from fastdecode.hf.runtime import inner_model
from fastdecode.parallel.link import Link, checksum

Function = TypeVar("Function", bound=Callable[..., Any])


def link_of(model: Any) -> Link | None:
    group = getattr(inner_model(model), "__dict__", {}).get(GROUP)
    return group.link if group else None


@contextmanager
def _first_ranks_random_numbers(link: Link) -> Iterator[None]:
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


def _call(
    model: Any, link: Link, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AbstractContextManager[None]:
    refuse_adapters(inner_model(model))
    given = [*enumerate(args), *sorted(kwargs.items())]
    return link.call(name, [(key, value.shape, checksum(value)) for key, value in given if isinstance(value, Tensor)])


def on_all_ranks(function: Function) -> Function:
    """For a function whose first argument is the model, and which all ranks must call alike."""

    @functools.wraps(function)
    def together(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (link := link_of(model)) is None:
            return function(model, *args, **kwargs)
        with _call(model, link, function.__name__, args, kwargs), _first_ranks_random_numbers(link):
            return function(model, *args, **kwargs)

    return cast(Function, together)


def forward_together(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
    return _call(model, vars(model)[GROUP].link, "forward", args, kwargs)


@contextmanager
def falling_back_together(model: Any) -> Iterator[None]:
    """If the block raises `Obstacle` on any rank, it does on all. So it does if their hooks would plan passes apart."""
    if (link := link_of(model)) is None:
        yield
        return
    cause = None
    try:
        yield
    except Obstacle as obstacle:
        cause = str(obstacle)
    hooked = [name for name, module in inner_model(model).named_modules() if has_hooks(module)]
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


def share_the_clock(model: Any, criteria: list[Any]) -> None:
    """`max_time` would end the ranks' texts at different tokens."""
    if link := link_of(model):
        criteria[:] = [_TimeOnAnyRank(each, link) if isinstance(each, MaxTimeCriteria) else each for each in criteria]
