"""`Stack`, which joins the packed matrices of experts into one tall weight, with only one in memory twice."""

import torch
from torch import Tensor

from fastdecode.quantization.weight import Weight


class Stack:
    def __init__(self, first: Weight, experts: int, pieces: int, device: torch.device, interleaved: bool) -> None:
        """Room for `experts`, each of which has `pieces` matrices like `first`, whose rows may interleave."""
        self._interleaved = interleaved
        self._weight = first.format.empty((experts * pieces * first.outputs, first.inputs), device)
        self._orders: dict[int, Tensor | None] = {}  # by expert
        self._pieces, self._added = pieces, 0

    def why_unfit(self, matrix: Weight) -> str | None:
        """What keeps `matrix` from being the next one, or None if nothing does."""
        if matrix.format != self._weight.format:
            return f"is in {matrix.format.name}, and the experts before it in {self._weight.format.name}"
        mine, theirs = matrix.order, self._orders.get(self._added // self._pieces, matrix.order)
        if mine is not theirs and (mine is None or theirs is None or not torch.equal(mine, theirs)):
            return "has another act-order than the matrix that it is joined to"
        return None

    def add(self, matrix: Weight) -> None:
        rows = slice(self._added * matrix.outputs, (self._added + 1) * matrix.outputs)
        if self._interleaved:
            expert, piece = divmod(self._added, self._pieces)
            height = self._pieces * matrix.outputs
            rows = slice(expert * height + piece, (expert + 1) * height, self._pieces)
        for name, tensor in matrix.named_tensors().items():
            if name != "order":
                self._weight[name][rows] = tensor
        self._orders[self._added // self._pieces] = matrix.order
        self._added += 1

    def weight(self) -> Weight:
        whole = self._weight
        if all(order is None for order in self._orders.values()):
            return whole
        own = torch.arange(whole.inputs, dtype=torch.int32, device="cpu")[None]
        orders = torch.cat([own if order is None else order for order in self._orders.values()])
        return whole.format.weight(whole.shape, **whole.named_tensors() | {"order": orders.to(whole.matrix.device)})
