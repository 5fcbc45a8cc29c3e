"""A whole model, as a list of blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.base import Block, Pass
from fastdecode.blocks.positions import Alibi, Rotary
from fastdecode.blocks.projection import Norm, Plain, Projection, project
from fastdecode.cache.layout import Layout, Spec
from fastdecode.cache.state import Buffers
from fastdecode.errors import Unsupported
from fastdecode.native.tape import in_python
from fastdecode.ops.advance import advance
from fastdecode.ops.embed import embed
from fastdecode.ops.pointwise import scale
from fastdecode.ops.rope import rope


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]
    parallel: int = 1  # this many blocks, from the first, read the layer's input

    def states(self) -> dict[str, Spec]:
        named = [item for block in self.blocks for mixer in block.mixers() for item in mixer.states().items()]
        if len(dict(named)) < len(named):
            raise Unsupported(f"fastdecode needs a layer's states to differ in name, got {[name for name, _ in named]}")
        return dict(named)


@dataclass(frozen=True)
class Decoder:
    embedding: Projection
    layers: tuple[Layer, ...]
    norm: Norm
    head: Projection
    width: int
    dtype: torch.dtype
    device: torch.device
    positions: Rotary | Alibi | None = None
    other_positions: tuple[Rotary, ...] = ()  # for the layers that name them; their frequencies are fixed
    input_scale: float = 1.0  # unlike the embedding's own scale, it applies to `inputs_embeds` too
    logit_cap: float = 0.0
    unused: tuple[torch.nn.Module, ...] = field(default=(), compare=False)  # stock code never calls these either

    def layout(self) -> Layout:
        return Layout(
            layers=tuple(layer.states() for layer in self.layers),
            vocabulary=self.head.outputs,
            frequencies=len(self.positions.base) if isinstance(self.positions, Rotary) else 0,
            biased_heads=self.positions.heads if isinstance(self.positions, Alibi) else 0,
            dtype=self.dtype,
            device=self.device,
        )

    def stretches(self, tokens: int) -> bool:
        """Whether a text of this length is past the limit from which its RoPE's frequencies depend on the length."""
        limit = self.positions.limit if isinstance(self.positions, Rotary) else None
        return limit is not None and tokens > limit

    def on(self, backend: str) -> Pass:
        """A CPU computes in fp32 at no cost. Triton's interpreter keeps the model's dtype, as a GPU would."""
        wide = self.device.type == "cpu" and backend != "triton"
        return Pass(backend, torch.float32 if wide else self.dtype, self.dtype)

    def embed(self, ids: Tensor, now: Pass) -> Tensor:
        table = self.embedding

        def look_up(ids: Tensor) -> Tensor:
            assert not isinstance(table, Plain)
            return table.module(ids.clamp(0, table.outputs - 1)).float().contiguous()

        if isinstance(table, Plain):
            rows = embed(ids=ids, weight=table.weight, backend=now.backend)
        else:
            rows = in_python(look_up, [ids], (*ids.shape, self.width))
        return scale(rows, table.scale, 0.0, now.backend)

    def _begin(
        self,
        now: Pass,
        buffers: Buffers,
        counts: Tensor,
        tokens: int,
        first: Tensor | None,
        pending: list[Tensor] | None,
    ) -> Pass:
        lengths = buffers.lengths
        tables = [(buffers.frequencies, self.positions.scale)] if isinstance(self.positions, Rotary) else []
        tables += [(rotary.base.expand(len(lengths), -1), rotary.scale) for rotary in self.other_positions]
        rotations = tuple(rope(lengths, frequencies, tokens, factor, now.backend) for frequencies, factor in tables)
        key_bias = buffers.key_bias if isinstance(self.positions, Alibi) else None
        return Pass(now.backend, now.dtype, now.model_dtype, lengths, counts, rotations, key_bias, first, pending)

    def run(
        self, hidden: Tensor, buffers: Buffers, counts: Tensor, now: Pass, pending: list[Tensor] | None = None
    ) -> Tensor:
        """Take the first counts[row] tokens of `hidden` (batch, T, width) into the state, through every layer.

        With `pending` the state stays as it is, and the list gains what `commit` needs.
        """
        hidden = scale(hidden, self.input_scale, 0.0, now.backend)
        now = self._begin(now, buffers, counts, hidden.shape[1], hidden, pending)
        for layer, state in zip(self.layers, buffers.layers, strict=True):
            given = hidden
            for index, block in enumerate(layer.blocks):
                hidden = block(given if index < layer.parallel else hidden, hidden, state, now)
        if pending is None:
            advance(buffers.lengths, counts, now.backend)
        return hidden

    def commit(self, pending: Sequence[Tensor], buffers: Buffers, counts: Tensor, now: Pass) -> None:
        """Take the first counts[row] tokens of a trial into the state, without the layers' large weights."""
        now = self._begin(now, buffers, counts, pending[0].shape[1] if pending else 1, None, None)
        layers = zip(self.layers, buffers.layers, strict=True)
        mixers = [(mixer, state) for layer, state in layers for block in layer.blocks for mixer in block.mixers()]
        for (mixer, state), projected in zip(mixers, pending, strict=True):
            mixer.commit(projected, state, now)
        advance(buffers.lengths, counts, now.backend)

    def logits(self, hidden: Tensor, now: Pass) -> Tensor:
        logits = project(hidden, [self.head], now, norm=self.norm, dtype=torch.float32)
        return scale(logits, 1.0, self.logit_cap, now.backend)

    def parts(self) -> Iterator[object]:
        """Every block, projection and norm, and every value that they hold."""
        return walk(self)

    def weights(self) -> list[Tensor]:
        return [part for part in self.parts() if isinstance(part, Tensor)]

    def foreign_modules(self) -> list[torch.nn.Module]:
        return [part for part in self.parts() if isinstance(part, torch.nn.Module)]

    def signature(self, addresses: bool) -> tuple[object, ...]:
        """Equal for two decoders that compile to the same code; with `addresses`, that also read the same memory."""

        def describe(part: object) -> object:
            if isinstance(part, Tensor):
                return (part.shape, part.stride(), part.dtype, part.device, part.data_ptr() if addresses else None)
            return id(part) if isinstance(part, torch.nn.Module) else type(part) if is_dataclass(part) else part

        return tuple(map(describe, self.parts()))


def walk(value: object) -> Iterator[object]:
    """`value`, and everything in its tuples and dataclasses."""
    if isinstance(value, tuple):
        for item in value:
            yield from walk(item)
        return
    yield value
    if is_dataclass(value):
        for each in fields(value):
            if each.compare:
                yield from walk(getattr(value, each.name))


def mapped(value: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of `value` in which every instance of `kind` has been converted."""
    if isinstance(value, kind):
        return convert(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: mapped(getattr(value, each.name), kind, convert) for each in fields(value)})
    return tuple(mapped(item, kind, convert) for item in value) if isinstance(value, tuple) else value
