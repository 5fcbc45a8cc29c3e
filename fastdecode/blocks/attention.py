"""Grouped-query attention, full or windowed."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Mixer, Pass, State
from fastdecode.blocks.projection import Norm, Projection, add_back, project
from fastdecode.cache.layout import KV, Spec
from fastdecode.ops.attention import append, attention
from fastdecode.ops.pointwise import gate

_NO_NORM = Norm(None, 0.0)


@dataclass(frozen=True)
class Attention(Mixer):
    norm: Norm
    qkv: tuple[Projection, ...]  # their results, joined, are all queries, then all keys, then all values
    out: Projection
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    interleaved: bool = False  # if true, they are grouped by KV head instead: its queries, key and value
    gated: bool = False  # each query is followed by the logits of a gate on its result
    rotation: int | None = 0  # which of the decoder's rotations it uses, if there are any
    cap: float = 0.0
    q_norm: Norm = _NO_NORM
    k_norm: Norm = _NO_NORM  # with the same eps and offset
    last_norm: Norm | None = None

    def states(self) -> dict[str, Spec]:
        spec = KV(self.kv_heads, self.head_dim, self.window)
        return {"keys": spec, "values": spec}

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        mixed = self.mix_and_keep_inputs(project(x, self.qkv, context, norm=self.norm), state, context)
        return add_back(mixed, self.out, self.last_norm, residual, context)

    def split(self, joined: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, group = joined.shape[:2], self.heads // self.kv_heads
        if self.interleaved:
            joined = joined.view(*rows, self.kv_heads, group + 2, self.head_dim)
            return joined[:, :, :, :group], joined[:, :, :, group], joined[:, :, :, group + 1]
        sizes = [self.heads * (1 + self.gated), self.kv_heads, self.kv_heads]
        q, k, v = joined.view(*rows, -1, self.head_dim).split(sizes, 2)
        return q.view(*rows, self.kv_heads, group, -1), k, v

    def _pages(self, context: Pass) -> Tensor | None:
        """A layer with a window keeps one ring buffer for each slot, so a row's slot is its only page."""
        if not self.window:
            return context.pages
        return None if context.slots is None else context.slots[:, None]

    def _rotation(self, context: Pass) -> Tensor | None:
        return context.rotations[self.rotation] if context.rotations and self.rotation is not None else None

    def mix(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        assert context.lengths is not None
        rows, (q, k, v) = projected.shape[:2], self.split(projected)
        mixed = attention(
            q=q[..., : self.head_dim],
            k=k,
            v=v,
            keys=state["keys"],
            values=state["values"],
            lengths=context.lengths,
            pages=self._pages(context),
            counts=context.counts,
            rotation=self._rotation(context),
            key_bias=context.key_bias,
            scale=self.scale,
            window=self.window or 0,
            commit=context.commits,
            cap=self.cap,
            q_norm=self.q_norm.weight,
            k_norm=self.k_norm.weight,
            eps=self.k_norm.eps,
            offset=self.k_norm.offset,
            backend=context.backend,
        )
        if not self.gated:
            return mixed.view(*rows, -1)
        logits = q.view(*rows, self.heads, -1)[..., self.head_dim :]
        return gate(mixed.view(logits.shape), logits, None, context.backend)

    def commit(self, projected: Tensor, state: State, context: Pass) -> None:
        assert context.lengths is not None
        _, k, v = self.split(projected)
        append(
            k=k,
            v=v,
            keys=state["keys"],
            values=state["values"],
            lengths=context.lengths,
            pages=self._pages(context),
            counts=context.counts,
            rotation=self._rotation(context),
            k_norm=self.k_norm.weight,
            eps=self.k_norm.eps,
            offset=self.k_norm.offset,
            backend=context.backend,
        )
