"""The little arithmetic between larger ops that none of them has folded in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import FLOAT32, Check
from fastdecode.ops.registry import runs_natively


def scale(x: Tensor, factor: float, cap: float, backend: str) -> Tensor:
    """y = x·factor, and then cap·tanh(y / cap) unless `cap` is 0. x: (batch, T, width)."""
    if factor == 1 and not cap:
        return x
    if not runs_natively(backend):
        return (x * (factor / cap)).tanh() * cap if cap else x * factor
    Check("scale", x, backend).tensor("x", x, ("batch", "T", "width"), FLOAT32, "contiguous")
    return native.call("scale", native.empty(x.shape), [x], [factor, cap])


def gate(x: Tensor, by: Tensor, residual: Tensor | None, backend: str) -> Tensor:
    """x·sigmoid(by) + residual. x: (batch, T, parts, size). by: the same, or of size 1. The others: (batch, T, all)."""
    if not runs_natively(backend):
        y = (x.float() * by.float().sigmoid()).flatten(2)
        return (y.to(x.dtype) if residual is None else y + residual).contiguous()
    check = Check("gate", x, backend)
    check.tensor("x", x, ("batch", "T", "parts", "size"), FLOAT32)
    batch, tokens, parts, size = x.shape
    check.tensor("the gate", by, (batch, tokens, parts, (size, 1)), FLOAT32)
    check.tensor("residual", residual, (batch, tokens, parts * size), FLOAT32)
    return native.call("gate", native.empty((batch, tokens, parts * size)), [x, by, residual])


def join(pieces: Sequence[Tensor], backend: str) -> Tensor:
    """Each piece is (batch, T, parts, size), with its own last two sizes. The result has a token's all in one row."""
    if not runs_natively(backend):
        return torch.cat([piece.flatten(2) for piece in pieces], dim=2)
    check, rows = Check("join", pieces[0], backend), pieces[0].shape[:2]
    for piece in pieces:
        check.tensor("each piece", piece, (*rows, "parts", "size"), FLOAT32)
    return native.call("join", native.empty((*rows, sum(piece.shape[2:].numel() for piece in pieces))), pieces)
