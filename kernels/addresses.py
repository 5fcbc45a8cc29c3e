"""The table of pointers through which a kernel finds experts that each have tensors of their own."""

import weakref
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.quantization.stacks import Separate
from fastdecode.quantization.weight import Weight

# Tables are cached for as long as the first expert's storage lives, since a CUDA graph can neither copy one from the
# host nor keep one alive. The eager pass before a capture builds the table. An expert that has moved changes the key.
_tables: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], "Table"]] = weakref.WeakKeyDictionary()


class Table(NamedTuple):
    addresses: Tensor | None = None  # (experts, the tensors of each), int64. None for a stack in one piece.
    alignment: int = 16  # in bytes, common to all the addresses, and at most 16

    def arguments(self) -> dict[str, object]:
        """The kernel arguments that pass this table."""
        columns = 0 if self.addresses is None else self.addresses.shape[1]
        return {"addresses": self.addresses, "ADDRESSES": columns, "ALIGNMENT": self.alignment}


def table_of(stack: Weight) -> Table:
    """The table of the addresses that the stack's tensors have now."""
    if not isinstance(stack.format, Separate):
        return Table()
    addresses = tuple(map(Tensor.data_ptr, stack.tensors))
    known = _tables.setdefault(stack.matrix.untyped_storage(), {})
    if addresses not in known:
        table = torch.tensor(addresses, dtype=torch.int64, device=stack.matrix.device).view(stack.format.count, -1)
        known.setdefault(addresses, Table(table, min(address & -address or 16 for address in (*addresses, 16))))
    return known[addresses]


@triton.jit
def pointer_at(entry: tl.tensor, like: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """An entry of a table, as a pointer of the same type as `like`."""
    return tl.multiple_of(tl.load(entry).to(like.dtype), ALIGNMENT)


@triton.jit
def expert_tables(row: tl.tensor, like: tl.tuple, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """The `tables` of `packing.load_tile` from an expert's `row` of the addresses, for both halves of its matrix."""
    scales = pointer_at(row + 1, like[0][0], ALIGNMENT)
    if len(like) == 1:
        tables = ((scales, scales),)
    else:
        outer = pointer_at(row + 2, like[1][0], ALIGNMENT)
        tables = ((scales, scales), (outer, outer))  # type: ignore[assignment]
    return tables
