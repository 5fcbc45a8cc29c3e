"""The check of an op's weights against what their formats require."""

from operator import attrgetter

from torch import Tensor, UntypedStorage

from fastdecode.ops.checks import Check
from fastdecode.quantization.stacks import Separate, holder, layout_of
from fastdecode.quantization.weight import Weight

_KIND = attrgetter("shape", "dtype", "device", "layout")


def check_weight(
    check: Check,
    *,
    name: str,
    weight: Weight,
    outputs: int | None,
    inputs: int | None,
    like: Weight | None = None,
    orders: int = 1,
) -> None:
    """A size of None stands for any positive one. `like` is a weight that the same launch reads.

    `orders` is the number of rows that the weight's order must have, if it has any.
    """
    expected = (weight.outputs if outputs is None else outputs, weight.inputs if inputs is None else inputs)
    if weight.shape != expected or min(expected) < 1:
        shape = f"({outputs or 'out'}, {inputs or 'in'})"
        raise ValueError(f"{check.op}: {name} must have shape {shape}, got {weight.shape}")
    if reason := weight.format.why_unfit(weight.shape):
        raise ValueError(f"{check.op}: {name} can't be in {weight.format.name}: {reason}")
    for (part, spec), tensor in zip(weight.format.specs(weight.shape).items(), weight.tensors, strict=True):
        sizes = ((0, orders) if orders else 0, weight.inputs) if part == "order" else spec.shape
        check.tensor(f"the {part} of {name}" if weight.packed else name, tensor, sizes, spec.dtypes, "contiguous")
    if like is not None:
        check_alike(check, name=name, weight=weight, like=like)


def check_stack(check: Check, *, name: str, stack: Weight, count: int, outputs: int, inputs: int) -> None:
    """Check a stack of `count` matrices, each (outputs, inputs), in any layout of quantization/stacks.py."""
    if layout_of(stack) == "tall":
        return check_weight(check, name=name, weight=stack, outputs=count * outputs, inputs=inputs, orders=count)
    shape = (count * outputs, inputs)
    check.that(stack.shape == shape, f"{name} must have shape {shape}, got {stack.shape}")
    if not isinstance(stack.format, Separate):
        return check.tensor(name, stack.matrix, (count, inputs, outputs), layout="contiguous")
    check.that(stack.format.count == count, f"{name} must hold {count} experts, got {stack.format.count}")
    first = holder(stack)
    check_weight(check, name=name, weight=first, outputs=outputs, inputs=inputs, orders=0)
    for index, part in enumerate(first.tensors):  # a layer has hundreds, so they are compared without a Python loop
        parts = stack.tensors[index :: len(first.tensors)]
        alike = len(set(map(_KIND, parts))) == 1 and all(map(Tensor.is_contiguous, parts))
        check.that(alike, f"the experts of {name} must be contiguous, and alike in shape, dtype and device")
        held = not part.numel() or all(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, parts)))
        check.that(held, f"each expert of {name} must hold data, but a storage has been freed")


def check_alike(check: Check, *, name: str, weight: Weight, like: Weight) -> None:
    """Check that one launch can read both."""
    if not weight.is_like(like):
        raise TypeError(f"{check.op}: {name} must be {_storage(like)}, got {_storage(weight)}")


def _storage(weight: Weight) -> str:
    return weight.format.name if weight.packed else str(weight.matrix.dtype)
