"""Reads one rank's part of the files in stored_weights.py."""

import math
from typing import Any

import torch
from torch import Tensor

from fastdecode.checkpoints.converters.scheme import Scheme
from fastdecode.checkpoints.cuts import Cut
from fastdecode.checkpoints.files import Files
from fastdecode.checkpoints.parameters import Checkpoint
from fastdecode.hf.stored_weights import FastdecodeConfig, join, outline, split
from fastdecode.quantization.tensor import PackedTensor
from fastdecode.quantization.weight import joined


class SavedCheckpoint(Checkpoint):
    def __init__(self, model: Any, files: Files, config: FastdecodeConfig) -> None:
        state, self._packed = model.state_dict(), {}
        for packing, names in config.formats.items():
            for name in names:
                if name not in state:
                    raise ValueError(f"fastdecode: config.json lists {name}, which is no matrix of this model")
                self._packed[name] = outline(state[name], packing, reordered=name in config.reordered)
        parts = {key: like for name, weight in self._packed.items() for key, like in split(name, weight).items()}
        for key, like in parts.items():
            if key not in files.entries:
                raise files.error(key, "is missing")
            if (files.entries[key].shape, files.dtype(key)) != (like.shape, like.dtype):
                raise files.error(key, f"should be {like.dtype} of shape {list(like.shape)}, as config.json has it")
        super().__init__(model, files.without(parts.keys() - self._packed.keys()), Scheme("plain", ()))
        self.files = files

    def grain(self, name: str) -> int:
        return self._packed[name].as_weight().format.grain if name in self._packed else 1

    def parameter(self, name: str, device: torch.device, cut: Cut | None = None) -> Tensor:
        if (like := self._packed.get(name)) is None:
            return super().parameter(name, device, cut)
        weight = join(name, {key: self.files.mapped(key) for key in split(name, like)}, like).as_weight()
        if cut is None:
            weight = weight.map(torch.clone)
        elif cut.dim == like.dim() - 1:
            if weight.order is not None:
                raise self.files.error(name, "has an act-order, whose groups of columns can't be split among ranks")
            weight = weight.format.columns(weight, cut.spans[0])
        else:
            firsts = range(0, math.prod(like.shape[:-1]), like.shape[-2])  # of each matrix in a stack
            weight = joined(
                [weight.rows(range(at + span.start, at + span.stop)) for at in firsts for span in cut.spans]
            )
        weight = weight.format.regrouped(weight, cut.grain) if cut and cut.grain else weight
        shape = cut.shape(like.shape) if cut else tuple(like.shape)
        return PackedTensor.holding(weight.map(lambda tensor: tensor.to(device)), shape, like.dtype)
