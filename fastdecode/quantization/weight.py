"""`Weight`, a matrix as it is stored, and `Format`, which says what its tensors are and what they mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The ways in which the kernels can read a matrix: `load_tile` in kernels/packing.py goes by these names, and `Packing`
# in csrc/weight.h has them in this order. Several formats may share one.
PACKINGS = ("plain", "int8", "int4", "table4", "nested4", "zero4", "zero8", "fp8", "fp4", "int4_64")
PACKED_COLUMNS = 64  # the kernels read packed rows in multiples of this many codes

Shape = tuple[int, int]  # outputs and inputs
Rows = Tensor | slice


class TensorSpec(NamedTuple):
    """What a format requires of one of its tensors, which must also be contiguous."""

    shape: tuple[int | str, ...]  # a name stands for any size
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Format:
    """One way to store a matrix. A subclass gives `specs` and `dequantize`, and is listed in formats.py."""

    name: str
    title: str  # what `explain` calls it
    packing: str  # one of PACKINGS

    looks_up_codes: ClassVar[bool] = False  # whether a kernel loads each code's value from a table

    @property
    def packing_number(self) -> int:
        """The packing's value in the C++ enum `Packing`."""
        return PACKINGS.index(self.packing)

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        """The tensors by name, in the order in which the kernels take them. The first has a row for each output."""
        raise NotImplementedError

    def why_unfit(self, shape: Shape) -> str | None:
        """What keeps a matrix of this shape from being stored in this format, or None if nothing does."""
        return None

    def dequantize(self, weight: "Weight", rows: Rows) -> Tensor:
        """The values in some rows of `weight`, computed in plain torch."""
        raise NotImplementedError

    @property
    def grain(self) -> int:
        """The step between the columns at which a weight can be cut by `columns`."""
        raise NotImplementedError

    def columns(self, weight: "Weight", span: range) -> "Weight":
        """A copy of some columns of `weight`, which has no order. It reads no others, and changes no value."""
        raise NotImplementedError

    def regrouped(self, weight: "Weight", columns: int) -> "Weight":
        """The same values, in the format that `columns` gives to a part of this width."""
        return weight

    def triton_scalars(self) -> tuple[int, ...]:
        """The numbers that the Triton kernels need besides the tensors."""
        return ()

    def weight(self, shape: Shape, **tensors: Tensor) -> "Weight":
        """A weight in this format, from its tensors by name."""
        names = list(self.specs(shape))
        if tensors.keys() != set(names):
            raise ValueError(f"a weight in {self.name} needs the tensors {names}, got {list(tensors)}")
        return Weight(format=self, shape=shape, tensors=tuple(tensors[name] for name in names))

    def empty(self, shape: Shape, device: torch.device | str = "cpu") -> "Weight":
        """A weight in this format whose tensors have not been written."""
        specs = self.specs(shape).values()
        sized = (([0 if isinstance(size, str) else size for size in shape], dtypes) for shape, dtypes in specs)
        tensors = tuple(torch.empty(sizes, dtype=dtypes[0], device=device) for sizes, dtypes in sized)
        return Weight(format=self, shape=shape, tensors=tensors)


@dataclass(frozen=True)
class Weight:
    """A matrix of a logical `shape`, held in the tensors that its format names: `weight["scales"]` is one of them.

    The tensors are kept as a tuple in the format's order, since `blocks.decoder.walk` finds tensors in tuples.
    """

    format: Format
    shape: Shape
    tensors: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        names = list(self.format.specs(self.shape))
        if len(self.tensors) != len(names) or not all(isinstance(each, Tensor) for each in self.tensors):
            kinds = [type(each).__name__ for each in self.tensors]
            raise ValueError(f"a weight in {self.format.name} needs the tensors {names}, got {kinds}")

    def __getitem__(self, name: str) -> Tensor:
        return self.named_tensors()[name]

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """What the format requires of each tensor. It is cached, since every op call checks it."""
        return self.format.specs(self.shape)

    def named_tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.format.specs(self.shape), self.tensors, strict=True))

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        return self.shape[1]

    @property
    def matrix(self) -> Tensor:
        """The values of a plain weight, or the codes of a packed one."""
        return self.tensors[0]

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """The tensors that give the codes their meaning."""
        return self.tensors[1:]

    @property
    def packed(self) -> bool:
        return self.format.packing != "plain"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def is_like(self, other: "Weight") -> bool:
        """Whether one launch of a kernel can read both."""
        mine, theirs = self.format, other.format
        same_groups = mine.looks_up_codes or mine.name == theirs.name  # a table's block is passed for each weight
        return mine.packing == theirs.packing and same_groups and self.matrix.dtype == other.matrix.dtype

    @property
    def order(self) -> Tensor | None:
        """(matrices, inputs): the input that each stored column belongs to, unless the columns are in that order."""
        order = self.named_tensors().get("order") if self.packed else None
        return order if order is not None and order.shape[0] else None

    def dequantize(self, rows: Rows = slice(None)) -> Tensor:
        """The values in `rows`, a slice or a tensor of indices: in fp32 if the weight is packed, else as they are."""
        return self.format.dequantize(self, rows)

    def rows(self, span: range) -> "Weight":
        """A view of some rows. Any order stays as it is."""
        named = self.named_tensors().items()
        tensors = tuple(each if name == "order" else each[span.start : span.stop] for name, each in named)
        return replace(self, shape=(len(span), self.inputs), tensors=tensors)

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Weight":
        """The same weight, with each of its tensors converted."""
        return replace(self, tensors=tuple(convert(tensor) for tensor in self.tensors))


def joined(weights: Sequence[Weight]) -> Weight:
    """A copy of weights in one format and order, one below another."""
    first = weights[0]
    tensors = (
        each.clone() if name == "order" else torch.cat([weight[name] for weight in weights])
        for name, each in first.named_tensors().items()
    )
    return replace(first, shape=(sum(weight.outputs for weight in weights), first.inputs), tensors=tuple(tensors))


def take_columns(table: Tensor, span: range, each: int) -> Tensor:
    """Copy the entries for `span` from a table with one entry for `each` columns, and pad them like packed rows."""
    kept = table[:, span.start // each : -(-span.stop // each)]
    result = table.new_zeros(len(table), -(-padded(len(span)) // each), *table.shape[2:])
    result[:, : kept.shape[1]] = kept
    return result


def padded(inputs: int) -> int:
    return -(-inputs // PACKED_COLUMNS) * PACKED_COLUMNS


def nibbles(codes: Tensor) -> Tensor:
    """Each byte's two codes, the low one first."""
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def take_rows(matrix: Tensor, rows: Rows) -> Tensor:
    return matrix[rows] if isinstance(rows, slice) else F.embedding(rows, matrix)
