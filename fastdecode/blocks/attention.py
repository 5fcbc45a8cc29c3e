"""Grouped-query attention, full or windowed."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import LayerState, Mixer, Pass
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
    interleaved: bool = False  # instead, each KV head's queries, key and value lie together
    gated: bool = False  # each query is followed by the logits of a gate on its result
    rotation: int | None = 0  # which of the decoder's rotations it uses, if there are any
    cap: float = 0.0
    q_norm: Norm = _NO_NORM
    k_norm: Norm = _NO_NORM  # with the same eps and offset
    last_norm: Norm | None = None

    def states(self) -> dict[str, Spec]:
        spec = KV(self.kv_heads, self.head_dim, self.window)
        return {"keys": spec, "values": spec}

    def __call__(self, x: Tensor, residual: Tensor | None, state: LayerState, now: Pass) -> Tensor:
        mixed = self.mix_or_try(project(x, self.qkv, now, norm=self.norm), state, now)
        return add_back(mixed, self.out, self.last_norm, residual, now)

    def _split(self, joined: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, group = joined.shape[:2], self.heads // self.kv_heads
        if self.interleaved:
            joined = joined.view(*rows, self.kv_heads, group + 2, self.head_dim)
            return joined[:, :, :, :group], joined[:, :, :, group], joined[:, :, :, group + 1]
        sizes = [self.heads * (1 + self.gated), self.kv_heads, self.kv_heads]
        q, k, v = joined.view(*rows, -1, self.head_dim).split(sizes, 2)
        return q.view(*rows, self.kv_heads, group, -1), k, v

    def _cache(self, state: LayerState, now: Pass) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        assert now.lengths is not None
        rotation = now.rotations[self.rotation] if now.rotations and self.rotation is not None else None
        return state["keys"], state["values"], now.lengths, now.counts, rotation

    def mix(self, projected: Tensor, state: LayerState, now: Pass) -> Tensor:
        rows, (q, k, v) = projected.shape[:2], self._split(projected)
        mixed = attention(
            *(q[..., : self.head_dim], k, v, *self._cache(state, now)),
            *(now.key_bias, self.scale, self.window or 0, now.backend, now.commits, self.cap),
            *(self.q_norm.weight, self.k_norm.weight, self.k_norm.eps, self.k_norm.offset),
        )
        if not self.gated:
            return mixed.view(*rows, -1)
        logits = q.view(*rows, self.heads, -1)[..., self.head_dim :]
        return gate(mixed.view(logits.shape), logits, None, now.backend)

    def commit(self, projected: Tensor, state: LayerState, now: Pass) -> None:
        (_, k, v), norm = self._split(projected), self.k_norm
        append(k, v, *self._cache(state, now), norm.weight, norm.eps, norm.offset, now.backend)
