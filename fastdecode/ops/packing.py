"""How a weight of shape (rows, width) can lie in memory: a matrix, and the tables that give it its meaning.

plain    The values, in a float dtype. No tables.
int8     uint8 (rows, padded), with the width padded to a multiple of 64. Table: fp16 (rows, groups, 2), a scale and
         an offset for each 64 columns. A value is code·scale + offset.
int4     The same with two codes in a byte, the first in the low bits, and groups of 32 columns.
table4   bitsandbytes' nf4 and fp4. uint8 (rows, width / 2), the first code in the high bits; the width is a multiple
         of 64. Tables: fp32 scales, one for each block of the flattened weight, and the 16 values of the codes.
nested4  The same with uint8 scales. Further tables: one fp32 scale for each 256 blocks, the 256 values of the scales'
         codes, and a scalar that is added to every scale.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.ops.checks import FLOAT32, FLOATS, Check

# The number of tables, in the order of `Packing` in csrc/weight.h.
PACKINGS = {"plain": 0, "int8": 1, "int4": 1, "table4": 2, "nested4": 5}
GROUP_COLUMNS = {"int8": 64, "int4": 32}
PACKED_COLUMNS = 64
NESTED_BLOCKS = 256
_UINT8 = (torch.uint8,)


def padded_width(width: int) -> int:
    return -(-width // PACKED_COLUMNS) * PACKED_COLUMNS


def tables_of(tables: Sequence[Tensor], packing: str, index: int) -> Sequence[Tensor]:
    """An op takes the tables of all its weights in one list. These are the ones of weight `index`."""
    count = PACKINGS[packing]
    return tables[index * count : (index + 1) * count]


def check_packing(check: Check, packing: str, tables: Sequence[Tensor], weights: int) -> None:
    check.that(packing in PACKINGS, f"packing must be one of {list(PACKINGS)}, got {packing!r}")
    expected = weights * PACKINGS[packing]
    check.that(len(tables) == expected, f"expected {expected} tables, got {len(tables)}")


def check_weight(
    check: Check,
    name: str,
    weight: Tensor,
    shape: tuple[int | str, int],
    packing: str,
    tables: Sequence[Tensor],
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    rows, width = shape
    if packing == "plain":
        return check.tensor(name, weight, shape, dtypes, "contiguous")
    padded = padded_width(width)
    check.tensor(name, weight, (rows, padded if packing == "int8" else padded // 2), _UINT8, "contiguous")
    if packing in GROUP_COLUMNS:
        pairs = (len(weight), padded // GROUP_COLUMNS[packing], 2)
        return check.tensor(f"the scales of {name}", tables[0], pairs, (torch.float16,), "contiguous")
    check.that(width == padded, f"the width of {name} must be a multiple of {PACKED_COLUMNS}, got {width}")
    check.tensor(f"the scales of {name}", tables[0], ("blocks",), FLOAT32 if packing == "table4" else _UINT8)
    block, left = divmod(len(weight) * width, len(tables[0]))
    whole = not left and block >= 32 and block.bit_count() == 1
    check.that(whole, f"the blocks of {name} must be a power of two from 32 up, got {len(tables[0])} scales")
    shapes = [(16,), (-(-len(tables[0]) // NESTED_BLOCKS),), (256,), (1,)]
    for index, (table, expected) in enumerate(zip(tables[1:], shapes, strict=False), 1):
        check.tensor(f"table {index} of {name}", table, expected, FLOAT32)


def _take(matrix: Tensor, rows: Tensor | slice) -> Tensor:
    return matrix[rows] if isinstance(rows, slice) else F.embedding(rows, matrix)


def unpack(weight: Tensor, packing: str, tables: Sequence[Tensor], width: int, rows: Tensor | slice) -> Tensor:
    """The values in some `rows` of a weight: as they are if it is plain, else in fp32."""
    codes = _take(weight, rows)
    if packing == "plain":
        return codes
    if packing != "int8":
        halves = [codes & 15, codes >> 4]
        codes = torch.stack(halves if packing == "int4" else halves[::-1], dim=-1).flatten(-2)
    if packing in GROUP_COLUMNS:
        scales, offsets = _take(tables[0].flatten(1), rows).unflatten(-1, (-1, 2)).float().split(1, dim=-1)
        return (codes.unflatten(-1, (-1, GROUP_COLUMNS[packing])) * scales + offsets).flatten(-2)[..., :width]
    first = torch.arange(len(weight), device=weight.device)[rows][..., None] * width
    blocks = (first + torch.arange(0, width, 32, device=weight.device)) // (len(weight) * width // len(tables[0]))
    scales = tables[0][blocks]
    if packing == "nested4":
        scales = tables[3][scales.long()] * tables[2][blocks // NESTED_BLOCKS] + tables[4]
    return (tables[1][codes.long()].unflatten(-1, (-1, 32)) * scales[..., None]).flatten(-2)
