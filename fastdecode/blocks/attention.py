"""Grouped-query attention, full or windowed."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.projection import Norm, Projection, project
from fastdecode.cache.layout import KV, Spec
from fastdecode.ops.attention import attention


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: tuple[Projection, ...]  # their results, joined, are all queries, then all keys, then all values
    out: Projection
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    interleaved: bool = False  # instead, each KV head's queries, key and value lie together

    def states(self) -> dict[str, Spec]:
        spec = KV(self.kv_heads, self.head_dim, self.window)
        return {"keys": spec, "values": spec}

    def __call__(self, x: Tensor, residual: Tensor, state: dict[str, Tensor], now: Pass) -> Tensor:
        assert now.lengths is not None
        group = self.heads // self.kv_heads
        joined = project(x, self.qkv, now, norm=self.norm)
        if self.interleaved:
            joined = joined.view(*x.shape[:2], self.kv_heads, group + 2, self.head_dim)
            q, k, v = joined[:, :, :, :group], joined[:, :, :, group], joined[:, :, :, group + 1]
        else:
            q, k, v = joined.view(*x.shape[:2], -1, self.head_dim).split([self.heads, self.kv_heads, self.kv_heads], 2)
            q = q.view(*x.shape[:2], self.kv_heads, group, self.head_dim)
        cache = (state["keys"], state["values"], now.lengths, now.counts)
        mixed = attention(q, k, v, *cache, now.rotation, now.key_bias, self.scale, self.window or 0, now.backend)
        return project(mixed.view(*x.shape[:2], -1), [self.out], now, residual=residual)
