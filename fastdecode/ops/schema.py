"""Translates between an op's arguments by name and what torch's dispatcher carries.

The dispatcher passes arguments by position, and knows only tensors, scalars and lists of them. It can't carry a
`Weight`, so a parameter `up` of that type travels as three: `up` (the tensors), `up_formats` and `up_shapes`.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor

from fastdecode.quantization.stacks import format_named
from fastdecode.quantization.weight import Weight


class Schema:
    """An op whose parameters are all keyword-only may take a `Weight` or a `Sequence[Weight]`, and any default."""

    def __init__(self, function: Callable[..., object]) -> None:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        self.keyword_only = all(each.kind is Parameter.KEYWORD_ONLY for each in parameters)
        self.parameters = tuple(signature.parameters)
        self.defaults = {each.name: each.default for each in parameters if each.default is not Parameter.empty}
        self._single = tuple(each.name for each in parameters if each.annotation is Weight)
        self._weights = self._single + tuple(each.name for each in parameters if each.annotation == Sequence[Weight])
        if self.keyword_only:
            signature = signature.replace(parameters=[flat for each in parameters for flat in self._carriers(each)])
        self._carried = tuple(signature.parameters)

        def prototype() -> None:
            """Has the op's name, and the signature that the dispatcher sees."""

        prototype.__name__ = function.__name__
        prototype.__signature__ = signature  # type: ignore[attr-defined]
        self.prototype = prototype

    def _carriers(self, parameter: Parameter) -> list[Parameter]:
        name = parameter.name
        types = {name: parameter.annotation}
        if name in self._weights:
            types = {name: Sequence[Tensor], f"{name}_formats": str, f"{name}_shapes": Sequence[int]}
        return [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for each, kind in types.items()]

    def to_dispatcher(self, named: dict[str, Any]) -> dict[str, Any]:
        """The keywords to call torch's op with. torch.compile traces this."""
        carried = {**self.defaults, **named}
        for name in self._weights:
            weights = [named[name]] if name in self._single else named[name]
            carried[name] = [tensor for weight in weights for tensor in weight.tensors]
            carried[f"{name}_formats"] = " ".join([weight.format.name for weight in weights])
            carried[f"{name}_shapes"] = [size for weight in weights for size in weight.shape]
        return carried

    def from_dispatcher(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """All of the op's arguments by name. The dispatcher leaves out the last ones if they have their defaults."""
        named = dict(zip(self._carried, arguments, strict=False)) | keywords
        for name, default in self.defaults.items():
            named.setdefault(name, default)
        for name in self._weights:
            weights = _rebuild(named[name], formats=named.pop(f"{name}_formats"), sizes=named.pop(f"{name}_shapes"))
            named[name] = weights[0] if name in self._single else weights
        return named


def _rebuild(tensors: Sequence[Tensor], *, formats: str, sizes: Sequence[int]) -> list[Weight]:
    remaining, weights = iter(tensors), []
    for name, shape in zip(formats.split(), zip(sizes[::2], sizes[1::2], strict=True), strict=True):
        if (form := format_named(name)) is None:
            raise ValueError(f"the format {name!r} is not listed in fastdecode/quantization/formats.py")
        own = tuple(itertools.islice(remaining, len(form.specs(shape))))
        weights.append(Weight(format=form, shape=shape, tensors=own))
    return weights
