"""The last steps of every converter: padding, one row of scales for each output, and act-order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.checkpoints.converters.parts import INDICES, Parts, count
from fastdecode.checkpoints.converters.scheme import Rule
from fastdecode.errors import BadPart
from fastdecode.quantization.grouped import grouped, with_zeros
from fastdecode.quantization.weight import Weight, nibbles, padded

_ROWS_AT_ONCE = 128  # reordering unpacks only this many


def fields(words: Tensor, bits: int) -> Tensor:
    """The uint8 fields of the int32 words along the last axis, lowest bits first."""
    bytes_ = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return nibbles(bytes_) if bits == 4 else bytes_


def widened(matrix: Tensor, columns: int) -> Tensor:
    return (F.pad(matrix, (0, columns - matrix.shape[1])) if matrix.shape[1] < columns else matrix).contiguous()


def padded_codes(codes: Tensor, inputs: int, bits: int) -> Tensor:
    codes = widened(codes[:, : count(inputs * bits, 8)], padded(inputs) * bits // 8)
    if inputs * bits % 8:
        codes = codes.clone()
        codes[:, inputs // 2] &= 15
    return codes


def by_output(tiles: Tensor, rule: Rule, outputs: int) -> Tensor:
    """Repeat the rows of (tiles down, tiles across), to give (outputs, tiles across)."""
    return tiles if rule.rows == 1 else tiles[torch.arange(outputs, device=tiles.device) // (rule.rows or outputs)]


def take_order(parts: Parts, name: str, rules: list[Rule]) -> Tensor | None:
    """The inputs sorted by their group, which the tensor `name` gives. None if that is their own order."""
    required = all(rule.reordered for rule in rules)
    if name not in parts and not required:
        return None
    groups, order = parts.take(name, INDICES, (parts.inputs,)).sort(stable=True)
    if not required and (groups == -1).all():  # compressed-tensors' mark for one that was never set
        return None
    inputs, size = torch.arange(parts.inputs, device=order.device), rules[0].columns or parts.inputs
    if not torch.equal(groups.long(), inputs // size):
        raise BadPart(name, f"doesn't put {size} inputs into each group")
    return None if torch.equal(order, inputs) else order


def _reordered(codes: Tensor, order: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes[:, order]
    result = codes.new_empty(len(codes), count(len(order), 2))
    for source, target in zip(codes.split(_ROWS_AT_ONCE), result.split(_ROWS_AT_ONCE), strict=True):
        moved = widened(nibbles(source).index_select(1, order), 2 * result.shape[1])
        torch.bitwise_or(moved[:, 0::2], moved[:, 1::2] << 4, out=target)
    return result


def integer_weight(
    parts: Parts, rule: Rule, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | int, order: Tensor | None = None
) -> Weight:
    """Build a weight from uint8 `codes` in the inputs' own order, with a scale and a zero for each tile of `rule`."""
    format_ = grouped(f"zero{bits}", rule.columns)
    codes = codes if order is None else _reordered(codes, order, bits)
    return format_.weight(
        parts.shape,
        codes=padded_codes(codes, parts.inputs, bits),
        scales=widened(by_output(with_zeros(scales, zeros), rule, parts.outputs), format_.groups(parts.inputs)),
        order=codes.new_empty(0, parts.inputs, dtype=torch.int32) if order is None else order[None].int(),
    )
