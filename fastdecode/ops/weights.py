"""The check of an op's weights against what their formats require."""

from fastdecode.ops.checks import Check
from fastdecode.quantization.weight import Weight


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
    if like is not None and not weight.is_like(like):
        raise TypeError(f"{check.op}: {name} must be {_storage(like)}, got {_storage(weight)}")


def _storage(weight: Weight) -> str:
    return weight.format.name if weight.packed else str(weight.matrix.dtype)
