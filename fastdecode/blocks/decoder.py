"""A whole model, as a list of blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import Block, Pass
from fastdecode.blocks.positions import Alibi, Rotary
from fastdecode.blocks.projection import Norm, Plain, Projection, project
from fastdecode.cache.layout import Layout
from fastdecode.cache.state import Buffers
from fastdecode.native.tape import in_python
from fastdecode.ops.advance import advance
from fastdecode.ops.embed import embed
from fastdecode.ops.rope import rope


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]
    parallel: bool = False  # every block reads the layer's input


@dataclass(frozen=True)
class Decoder:
    embedding: Projection
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
    positions: Rotary | Alibi | None = None

    @property
    def width(self) -> int:
        return self.norm.weight.shape[0]

    def layout(self) -> Layout:
        return Layout(
            layers=tuple({k: v for block in layer.blocks for k, v in block.states().items()} for layer in self.layers),
            vocabulary=self.head.outputs,
            frequencies=len(self.positions.base) if isinstance(self.positions, Rotary) else 0,
            biased_heads=self.positions.heads if isinstance(self.positions, Alibi) else 0,
            dtype=self.embedding.weight.dtype if isinstance(self.embedding, Plain) else self.embedding.dtype,
            device=self.norm.weight.device,
        )

    def embed(self, ids: Tensor, now: Pass) -> Tensor:
        table = self.embedding
        if isinstance(table, Plain):
            return embed(ids, table.weight, now.backend)

        def look_up(ids: Tensor) -> Tensor:
            return table.module(ids.clamp(0, table.outputs - 1)).float().contiguous()

        return in_python(look_up, [ids], (*ids.shape, self.width))

    def run(self, hidden: Tensor, buffers: Buffers, counts: Tensor, now: Pass) -> Tensor:
        """Take the first counts[row] tokens of `hidden` (batch, T, width) into the state, through every layer."""
        rotation = None
        if isinstance(self.positions, Rotary):
            rotation = rope(buffers.lengths, buffers.frequencies, hidden.shape[1], self.positions.scale, now.backend)
        key_bias = buffers.key_bias if isinstance(self.positions, Alibi) else None
        now = Pass(now.backend, now.dtype, buffers.lengths, counts, rotation, key_bias)
        for layer, state in zip(self.layers, buffers.layers, strict=True):
            given = hidden
            for block in layer.blocks:
                hidden = block(given if layer.parallel else hidden, hidden, state, now)
        advance(buffers.lengths, counts, now.backend)
        return hidden

    def logits(self, hidden: Tensor, now: Pass) -> Tensor:
        return project(hidden, [self.head], now, norm=self.norm, dtype=torch.float32)

    def weights(self) -> list[Tensor]:
        return [leaf for leaf in _leaves(self) if isinstance(leaf, Tensor)]

    def foreign_modules(self) -> list[torch.nn.Module]:
        return [leaf for leaf in _leaves(self) if isinstance(leaf, torch.nn.Module)]

    def signature(self, addresses: bool) -> tuple[object, ...]:
        """Equal for two decoders that compile to the same code; with `addresses`, that also read the same memory."""

        def describe(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.data_ptr() if addresses else None)
            return id(leaf) if isinstance(leaf, torch.nn.Module) else leaf

        return tuple(map(describe, _leaves(self)))


def _leaves(value: object) -> Iterator[object]:
    if is_dataclass(value):
        yield type(value)
        for field in fields(value):
            if field.compare:
                yield from _leaves(getattr(value, field.name))
    elif isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
