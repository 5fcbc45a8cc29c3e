"""Rounds a matrix one column at a time, and lets the columns still to come make up for each one's error.

This is the method of GPTQ (Frantar et al., 2022). It lowers the error of the matrix's outputs, not of its values, so it
needs the *moments* of the inputs: the sums of x·xᵀ over some tokens. They are kept only within blocks of adjacent
columns, so time and memory grow with the size of the matrix and not with the square of its width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.quantization.weight import PACKED_COLUMNS, padded

_LARGEST_BLOCK = 768
_DAMPING = 0.05  # of the mean square input. It keeps the result from fitting only the tokens that were seen.
_COLUMNS_AT_ONCE = 16


def _in_blocks(rows: Tensor, blocks: int, size: int) -> Tensor:
    """(blocks, size, rows), with zeros past the width."""
    return F.pad(rows, (0, blocks * size - rows.shape[1])).T.unflatten(0, (blocks, size))


def moments_of(inputs: Tensor) -> Tensor:
    """The moments (blocks, size, size) of (tokens, width) inputs, with each token scaled to unit length first."""
    blocks = -(-inputs.shape[1] // _LARGEST_BLOCK)
    size = PACKED_COLUMNS * -(-padded(inputs.shape[1]) // (blocks * PACKED_COLUMNS))
    columns = _in_blocks(F.normalize(inputs.float().nan_to_num(0, 0, 0), dim=1), blocks, size)
    return columns @ columns.mT


class Feedback:
    def __init__(self, moments: Tensor) -> None:
        squares = moments.diagonal(dim1=1, dim2=2)
        damped = moments + torch.diag_embed(torch.full_like(squares, _DAMPING * float(squares.mean()) or 1))
        squares = damped.diagonal(dim1=1, dim2=2)
        self.importance = squares.flatten()  # of each column
        # Rounding starts at the end of this order, so the most important columns have the most others to absorb errors.
        self._order = squares.argsort(dim=1, stable=True)[:, :, None]
        factor = torch.linalg.cholesky(damped.take_along_dim(self._order, 1).take_along_dim(self._order.mT, 2))
        # [b, i, j], for j > i: how much of column j's error column i takes on.
        self._shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()

    def round(self, values: Tensor, *, scale: Tensor, offset: Tensor, largest_code: int) -> Tensor:
        """The codes of (rows, groups, columns) values, whose scales and offsets are (rows, groups, 1)."""
        blocks, size, _ = self._order.shape
        places = (self._order[:, :, 0] + size * torch.arange(blocks, device=values.device)[:, None]).flatten()
        exact = _in_blocks((values - offset).flatten(1), blocks, size).flatten(0, 1).contiguous()[places]
        exact = exact.unflatten(0, (blocks, size))
        groups = (places // values.shape[2]).clamp(max=values.shape[1] - 1)
        steps = scale[:, :, 0].T.contiguous()[groups].view_as(exact)
        codes, errors = torch.empty_like(exact), torch.empty_like(exact)
        for end in range(size, 0, -_COLUMNS_AT_ONCE):
            first = end - _COLUMNS_AT_ONCE
            aims = exact[:, first:end].baddbmm(self._shares[:, first:end, end:], errors[:, end:])
            for i in reversed(range(first, end)):
                aim = aims[:, i - first] + (self._shares[:, i : i + 1, i + 1 : end] @ errors[:, i + 1 : end])[:, 0]
                codes[:, i] = aim.div_(steps[:, i]).nan_to_num_(0).round_().clamp_(0, largest_code)
                errors[:, i] = exact[:, i].addcmul(codes[:, i], steps[:, i], value=-1)
        in_order = codes.flatten(0, 1).to(torch.uint8)[places.argsort()]
        return in_order[: values[0].numel()].T.reshape(values.shape)
