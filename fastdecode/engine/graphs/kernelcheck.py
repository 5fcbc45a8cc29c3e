"""Compiles the Triton kernels that a pass needs, and compares each with its reference, on the user's card and weights.

The pass runs on scratch state, through one layer of each kind. Within a block, every op and its reference get the very
same inputs, so rounding can't add up with depth or change a choice of experts, and the limit can be tight.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.engine.graphs.scratch import one_layer_of_each_kind, scratch_pass
from fastdecode.engine.graphs.shape import Shape
from fastdecode.engine.report import Report
from fastdecode.ops import indexer, route
from fastdecode.ops.registry import Observer, observing, triton_kernels

_FEWEST_UNFUSED = 17  # rows
_NEAR_TIE = 2**-20  # between two experts' ranks: eight ulps of a score near 1
_MIXED = {"q", "k", "v", "x", "B", "C"}  # the activations that the ops mix with a state


class Mismatch(RuntimeError):
    pass


def error_of(actual: Tensor, expected: Tensor) -> float:
    """The larger of the relative errors of the whole and of the worst element. NaN if `actual` alone holds one."""
    expected = expected.float()
    finite = expected.isfinite()  # fp16 can overflow in any implementation
    expected = expected.where(finite, 0)
    difference = (actual.float() - expected).where(finite, 0)
    errors = (difference.norm(order) / expected.norm(order).clamp(min=1e-20) for order in (2, torch.inf))
    return float(torch.maximum(*errors))


def _route_with_ties_as_in(ids: Tensor, expected_ids: Tensor, arguments: Mapping[str, Any]) -> list[Tensor]:
    """The reference's ids and shares, with near ties between experts, or groups of them, decided as in `ids`.

    A GPU's `exp` and division are approximate, so it may order ranks that are a few ulps apart either way. Each
    expert's rank is moved by that much for each place that it has gained or lost in `ids`: too little for a wrong one.
    """
    logits, bias = arguments["logits"], arguments["bias"]
    experts = torch.arange(logits.shape[2], device=logits.device)
    points = torch.arange(ids.shape[2], 0, -1, device=logits.device)[:, None]

    def standing(chosen: Tensor) -> Tensor:
        return ((chosen[..., None] == experts) * points).sum(2)

    bias = logits.new_zeros(()) if bias is None else bias.float()
    moved = bias + (standing(ids) - standing(expected_ids)) * _NEAR_TIE * (1 + bias.abs().nan_to_num(posinf=0))
    return [*route.reference(replace(route.RouteCall(**arguments), bias=moved))]


def _beside_reference(limit: float) -> Observer:
    def run(op: Callable[..., Any], arguments: dict[str, Any], mutated: Sequence[str]) -> Any:
        if "backend" not in arguments:  # a collective
            return op(**arguments)

        def outcome(arguments: Mapping[str, Any]) -> tuple[Any, list[Tensor]]:
            result = op(**arguments)
            return result, [each for each in tree_leaves([result, *map(arguments.get, mutated)]) if each is not None]

        # A trained model's new keys can be so large that nothing in the state would show beside them.
        for name in arguments.keys() & _MIXED if mutated else ():
            arguments[name].normal_(generator=torch.Generator(arguments[name].device).manual_seed(ord(name)))
        _, expected = outcome(
            arguments
            | {name: arguments[name].clone() for name in mutated if arguments[name] is not None}
            | {"backend": "reference"}
        )
        result, actual = outcome(arguments)
        if op.__name__ == "route":
            expected = _route_with_ties_as_in(actual[0], expected[0], arguments)
        if op.__name__ == "choose_groups":  # rounding may order nearly equal groups either way
            expected = [indexer.choose_reference(indexer.ChooseCall(**arguments), actual[0], margin=limit)]
        for ours, theirs in zip(actual, expected, strict=True):
            error = error_of(ours, theirs) if theirs.is_floating_point() else float(not ours.equal(theirs))
            if ours is arguments.get("scores") and not ours.isneginf().equal(theirs.isneginf()):
                error = 1.0  # a token that should have been cut
            spacing = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0  # an FP8 key may round either way
            if not error <= max(limit, spacing):
                raise Mismatch(f"{op.__name__} on {tuple(ours.shape)} differs from its reference by {error:.0%}")
        return result

    return run


def _check(sample: Decoder, context: Pass, shape: Shape, report: Report) -> None:
    run = scratch_pass(sample, context, shape)
    with report.timing("compiling kernels"):
        triton_kernels("launch").compile_ahead(run)
    exact = sample.dtype == torch.float32 and shape.dtypes.kv is None
    limit = 0.01 if exact else 0.05  # a faulty kernel is off by about 100% somewhere
    with report.timing("checking kernels"), observing(_beside_reference(limit)):
        run()


def check_kernels(decoder: Decoder, context: Pass, shape: Shape, report: Report) -> None:
    """Raise unless each kernel of a pass of this shape gives its reference's results and state.

    If memory is short, a large batch is checked with fewer rows, for as long as those take the same kernels.
    """
    if shape.dtypes.spared:  # the sample's layers have other numbers, so each is checked in both dtypes
        for kv in (shape.dtypes.kv, None):
            check_kernels(decoder, context, replace(shape, dtypes=replace(shape.dtypes, kv=kv, spared=())), report)
        return None
    sample, shape = one_layer_of_each_kind(decoder), shape.bounded()
    while shape.batch > _FEWEST_UNFUSED:
        with suppress(MemoryError, torch.OutOfMemoryError):
            return _check(sample, context, shape, report)
        shape = replace(shape, batch=max(_FEWEST_UNFUSED, shape.batch // 2))
    _check(sample, context, shape, report)
