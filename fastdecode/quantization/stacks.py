"""The ways in which one matrix of each expert can lie in memory. The kernels read them all in place.

Such a stack is a `Weight` whose logical shape has the matrices one below another. In any format of formats.py they
also lie like that. The formats here describe the other two ways, and only `ops.experts` takes them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.plain import PLAIN, plain
from fastdecode.quantization.weight import Format, Shape, TensorSpec, Weight

LAYOUTS = ("tall", "separate", "inputs-major")  # `Layout` in csrc/experts.cpp has them in this order


@dataclass(frozen=True)
class _OfExperts(Format):
    def why_unfit(self, shape: Shape) -> str | None:
        return "only the experts op reads that"


@dataclass(frozen=True)
class InputsMajor(_OfExperts):
    """Plain values as (experts, inputs, outputs), which is how gpt-oss holds them."""

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        return {"values": PLAIN.specs(shape)["values"]._replace(shape=("experts", shape[1], "outputs"))}


@dataclass(frozen=True)
class Separate(_OfExperts):
    """Each of `count` experts has tensors of its own, in the format `each`. They are listed expert by expert."""

    each: Format
    count: int

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        return _specs_of_all(self.each, self.count, shape)


INPUTS_MAJOR = InputsMajor(name="inputs-major", title=PLAIN.title, packing=PLAIN.packing)


@functools.cache
def _specs_of_all(each: Format, count: int, shape: Shape) -> dict[str, TensorSpec]:
    specs = each.specs((shape[0] // count, shape[1]))
    return {f"{expert}.{name}": spec for expert in range(count) for name, spec in specs.items()}


def format_named(name: str) -> Format | None:
    """Any format, by its name. That of separate experts is like "128*int8"."""
    count, _, last = name.rpartition("*")
    if count.isdigit() and int(count) and (each := FORMATS.get(last)) and not each.looks_up_codes:
        return Separate(name=name, title=each.title, packing=each.packing, each=each, count=int(count))
    return INPUTS_MAJOR if name == INPUTS_MAJOR.name else FORMATS.get(name)


def inputs_major(values: Tensor) -> Weight:
    """An (experts, inputs, outputs) tensor as a stack, without a copy."""
    count, inputs, outputs = values.shape
    return INPUTS_MAJOR.weight((count * outputs, inputs), values=values)


def separate(weights: Sequence[Weight]) -> Weight:
    """Weights of one format and shape as a stack, without a copy."""
    first = weights[0]
    form = format_named(f"{len(weights)}*{first.format.name}")
    if form is None or any((each.format, each.shape) != (first.format, first.shape) for each in weights):
        raise ValueError("separate experts need one shape and one format, which has no table of levels")
    tensors = tuple(tensor for each in weights for tensor in each.tensors)
    return Weight(format=form, shape=(len(weights) * first.outputs, first.inputs), tensors=tensors)


def layout_of(stack: Weight) -> str:
    """One of LAYOUTS."""
    if isinstance(stack.format, Separate):
        return "separate"
    return "inputs-major" if isinstance(stack.format, InputsMajor) else "tall"


def holder(stack: Weight, expert: int = 0) -> Weight:
    """A view that contains an expert's matrix, in a format of formats.py: all of a tall stack, or else that matrix."""
    form = stack.format
    if isinstance(form, Separate):
        each = len(stack.tensors) // form.count
        tensors = stack.tensors[expert * each : (expert + 1) * each]
        return Weight(format=form.each, shape=(stack.outputs // form.count, stack.inputs), tensors=tensors)
    return plain(stack.matrix[expert].T) if isinstance(form, InputsMajor) else stack


def values_of(stack: Weight, expert: int, count: int) -> Tensor:
    """One of `count` experts' (outputs, inputs), as `Weight.dequantize` gives them."""
    size = stack.outputs // count
    first = expert * size if layout_of(stack) == "tall" else 0
    return holder(stack, expert).dequantize(slice(first, first + size))
