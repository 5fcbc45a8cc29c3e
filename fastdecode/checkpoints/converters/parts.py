"""`Parts`, which hands a converter the tensors of one matrix, and checks each as it is taken."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from fastdecode.checkpoints.converters.scheme import Rule, Scheme
from fastdecode.errors import BadPart
from fastdecode.quantization.weight import Shape

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)


def count(size: int, step: int) -> int:
    """How many steps cover `size`. A step of 0 covers all of it."""
    return -(-size // step) if step else 1


def _either(choices: Collection[object]) -> str:
    return " or ".join(dict.fromkeys(map(str, choices)))


class Parts:
    def __init__(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> None:
        self._left = dict(tensors)
        self.shape, self.scheme = shape, scheme
        self.outputs, self.inputs = shape

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def peek(self, name: str) -> Tensor:
        if name not in self._left:
            raise BadPart(name, "is missing")
        return self._left[name]

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        tensor = self.peek(name)
        if tensor.dtype not in dtypes:
            raise BadPart(name, f"is {tensor.dtype}, expected {_either(dtypes)}")
        if list(tensor.shape) not in (expected := [list(shape) for shape in shapes]):
            problem = f"has the shape {list(tensor.shape)}, expected {_either(expected)}"
            raise BadPart(name, f"{problem} for a weight of {self.outputs} outputs and {self.inputs} inputs")
        if tensor.dtype in FLOATS and not tensor.isfinite().all():
            raise BadPart(name, "holds nan or inf")
        return self._left.pop(name).detach()

    def rules(self, kind: str, codes: str) -> list[Rule]:
        """The scheme's rules of the `kind` that the tensor `codes` turned out to be."""
        if not (found := [rule for rule in self.scheme.rules if rule.kind == kind]):
            raise BadPart(codes, f"is stored as {kind}, which the checkpoint's quantisation settings don't mention")
        return found

    def take_fitting(
        self, name: str, dtypes: Collection[torch.dtype], shapes: Sequence[tuple[Rule, Sequence[int]]]
    ) -> tuple[Tensor, list[Rule]]:
        """Take a tensor that must have one of `shapes`. Returns it, and the rules whose shape it has."""
        tensor = self.take(name, dtypes, *(shape for _, shape in shapes))
        return tensor, [rule for rule, shape in shapes if list(shape) == list(tensor.shape)]

    def take_scales(self, name: str, rules: Sequence[Rule]) -> tuple[Tensor, list[Rule]]:
        """Scales as (tiles down, tiles across), however their writer shaped them, and the rules that they fit."""
        shapes: list[tuple[Rule, Sequence[int]]] = []
        for rule in rules:
            down, across = self.tiles(rule)
            forms = [(down, across), (down, 1, across, 1), *[(down,)] * (across == 1), *[()] * (down * across == 1)]
            shapes += [(rule, form) for form in forms]
        scales, fitting = self.take_fitting(name, FLOATS, shapes)
        return scales.reshape(self.tiles(fitting[0])), fitting

    def tiles(self, rule: Rule) -> tuple[int, int]:
        return count(self.outputs, rule.rows), count(self.inputs, rule.columns)

    def check_all_taken(self) -> None:
        for name in self._left:
            raise BadPart(name, "has no meaning in the format of this weight")
