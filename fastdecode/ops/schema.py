"""Defines an op in torch's dispatcher, through which it is called while torch traces.

The dispatcher passes arguments by position, and knows only tensors, scalars and lists of them. It can't carry a
`Weight`, so a parameter `up` of that type travels as three: `up` (the tensors), `up_formats` and `up_shapes`.
`triton_op` would not do: it copies mutated state, widens floats to fp64, and can't be compiled on a CPU.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from fastdecode.quantization.stacks import format_named
from fastdecode.quantization.weight import Weight

Run = Callable[[dict[str, Any]], Any]  # takes all of an op's arguments by name
WEIGHTS = (Weight, Sequence[Weight])

_namespace = torch.library.Library("fastdecode", "DEF")


def define(function: Callable[..., object], run: Run, fake: Callable[..., object], mutates: Sequence[str]) -> Run:
    """Define `fastdecode::<name>` with the parameters of `function`, and return what calls it. Dynamo traces that."""
    name = function.__name__
    signature = inspect.signature(function)
    annotations = {each.name: each.annotation for each in signature.parameters.values()}
    weights = tuple(key for key, annotation in annotations.items() if annotation in WEIGHTS)
    single = tuple(key for key in weights if annotations[key] is Weight)
    carried = {key: Sequence[Tensor] if key in weights else annotation for key, annotation in annotations.items()}
    for key in weights:
        carried |= {f"{key}_formats": str, f"{key}_shapes": Sequence[int]}
    order = tuple(carried)
    wanted = tuple(inspect.signature(fake).parameters)

    def prototype() -> None:
        """Has the signature that the dispatcher sees."""

    def unpack(arguments: Sequence[Any]) -> dict[str, Any]:
        named = dict(zip(order, arguments, strict=True))
        for key in weights:
            rebuilt = list(_rebuild(named[key], named.pop(f"{key}_formats"), named.pop(f"{key}_shapes")))
            named[key] = rebuilt[0] if key in single else rebuilt
        return named

    def allocate(*arguments: object) -> object:
        named = unpack(arguments)
        return fake(*[named[key] for key in wanted])

    def dispatch(named: dict[str, Any]) -> object:
        flat = dict(named)
        for key in weights:
            listed = [named[key]] if key in single else named[key]
            flat[key] = [tensor for weight in listed for tensor in weight.tensors]
            flat[f"{key}_formats"] = " ".join([weight.format.name for weight in listed])
            flat[f"{key}_shapes"] = [size for weight in listed for size in weight.shape]
        return op(*[flat[key] for key in order])

    parameters = [Parameter(key, Parameter.POSITIONAL_OR_KEYWORD, annotation=carried[key]) for key in order]
    prototype.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    _namespace.define(name + torch.library.infer_schema(prototype, mutates_args=mutates))
    _namespace.impl(name, lambda *arguments: run(unpack(arguments)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdecode::{name}", allocate, lib=_namespace)
    op = getattr(torch.ops.fastdecode, name).default
    return dispatch


def _rebuild(tensors: Sequence[Tensor], formats: str, sizes: Sequence[int]) -> Iterator[Weight]:
    remaining = iter(tensors)
    for name, shape in zip(formats.split(), zip(sizes[::2], sizes[1::2], strict=True), strict=True):
        if (form := format_named(name)) is None:
            raise ValueError(f"the format {name!r} is not listed in fastdecode/quantization/formats.py")
        yield Weight(format=form, shape=shape, tensors=tuple(itertools.islice(remaining, len(form.specs(shape)))))
