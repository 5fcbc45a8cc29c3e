"""Grouped-query attention, full or windowed."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.base import Mixer, Pass, State, by_segment
from fastdecode.blocks.projection import NO_NORM, Norm, Projection, add_back, project
from fastdecode.cache.layout import KV, Spec
from fastdecode.native.tape import in_python
from fastdecode.ops.attention import append, attention, prepared
from fastdecode.ops.pointwise import gate, join, multiply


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
    q_norm: Norm = NO_NORM  # of one head, inside the op
    k_norm: Norm = NO_NORM  # with the same eps and offset
    last_norm: Norm | None = None
    # Norms of all queries, keys and values that run before the op, each in a launch of its own.
    outer_norms: tuple[Norm | None, Norm | None, Norm | None] = (None, None, None)
    head_gates: bool = False  # after the values comes one logit for each head, of a gate on its result
    values_are_keys: bool = False  # before their norms, so the projections give no values
    sinks: Tensor | None = None
    # Later layers may attend to an earlier layer's keys and values, which they find in `Pass.lent` under a name. A ring
    # overwrites keys that they still need, so only the last of them writes the cache.
    lends: str = ""
    borrows: str = ""
    writes: bool = True
    only_cached: bool = False  # it has only queries, for the cached keys of another layer, whose state it is given

    def mixers(self) -> tuple[Mixer, ...]:
        return () if self.borrows or self.only_cached else (self,)

    def states(self) -> dict[str, Spec]:
        spec = KV(self.kv_heads, self.head_dim, self.window)
        return {"keys": spec, "values": spec}

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        mix = partial(by_segment, self.mix) if self.borrows or self.only_cached else self.mix_and_keep_inputs
        mixed = mix(project(x, self.qkv, context, norm=self.norm), state, context)
        return add_back(mixed, self.out, self.last_norm, residual, context)

    def _by_kv_head(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:2], self.kv_heads, -1, self.head_dim)

    def _queries(self, projected: Tensor, context: Pass) -> tuple[Tensor, Tensor | None]:
        """(batch, T, kv_heads, group, head_dim), and the logits (batch, T, heads, any) of the gates."""
        if self.interleaved:
            return self._by_kv_head(projected)[:, :, :, :-2], None
        by_head, logits = (*projected.shape[:2], self.heads, -1), None
        q = projected[:, :, : self.heads * self.head_dim * (1 + self.gated)].view(by_head)
        if self.gated:
            q, logits = q.chunk(2, dim=3)
        if self.head_gates:
            logits = projected[:, :, -self.heads :, None]
        if (norm := self.outer_norms[0]) or context.query_gains is not None:
            flat = join([q], backend=context.backend) if self.gated else q.flatten(2)
            flat = norm(flat, context) if norm else flat
            q = flat if context.query_gains is None else multiply(flat, context.query_gains, context.backend)
        return q.view(*projected.shape[:2], self.kv_heads, -1, self.head_dim), logits

    def _keys_and_values(self, projected: Tensor, context: Pass) -> tuple[Tensor, Tensor]:
        if self.interleaved:
            return self._by_kv_head(projected)[:, :, :, -2], self._by_kv_head(projected)[:, :, :, -1]
        first, width = self.heads * self.head_dim * (1 + self.gated), self.kv_heads * self.head_dim
        k = projected[:, :, first : first + width]
        v = k if self.values_are_keys else projected[:, :, first + width : first + 2 * width]
        (_, k_norm, v_norm), by_head = self.outer_norms, (*projected.shape[:2], self.kv_heads, -1)
        return (k_norm(k, context) if k_norm else k).view(by_head), (v_norm(v, context) if v_norm else v).view(by_head)

    def _pages(self, context: Pass) -> Tensor | None:
        """The layer's page table. With a window, each slot has one ring buffer, which is its row's only page."""
        if not self.window:
            return context.pages
        return None if context.slots is None else context.slots[:, None]

    def _rotation(self, context: Pass) -> Tensor | None:
        return context.rotations[self.rotation] if context.rotations and self.rotation is not None else None

    def _rows(self, context: Pass) -> dict[str, Any]:
        """The arguments with which an op finds each row's tokens, their rotation and the row's pages."""
        return {
            "lengths": context.lengths,
            "pages": self._pages(context),
            "counts": context.counts,
            "starts": context.starts,
            "longest": context.longest,
            "rotation": self._rotation(context),
            "backend": context.backend,
        }

    def _compared(self, q: Tensor, k: Tensor, k_norm: Norm, context: Pass) -> Tensor:
        """What a map is computed from: (batch, T, any) in fp32, with each KV head's queries and then its key."""

        def prepare(q: Tensor, k: Tensor, rotation: Tensor | None = None) -> Tensor:
            queries = prepared(q, self.q_norm.weight, self.q_norm.eps, self.q_norm.offset, rotation)
            keys = prepared(k, k_norm.weight, k_norm.eps, k_norm.offset, rotation)
            return torch.cat([queries, keys[:, :, :, None]], dim=3).flatten(2).float()

        rotation = self._rotation(context)
        shape = (*q.shape[:2], (self.heads + self.kv_heads) * self.head_dim)
        return in_python(prepare, [q, k] if rotation is None else [q, k, rotation], shape)

    def mix(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        q, logits = self._queries(projected, context)
        if self.borrows:
            k, v, state, k_norm = context.lent[self.borrows]
        elif self.only_cached:
            k, v, k_norm = q[:, :, :, 0], q[:, :, :, 0], NO_NORM
        else:
            (k, v), k_norm = self._keys_and_values(projected, context), self.k_norm
        if self.lends:
            context.lent[self.lends] = (k, v, state, k_norm)
        if "attentions" in context.probes:
            context.probes["attentions"] = self._compared(q, k, k_norm, context)
        return self._gated(self._attend(q, k, v, k_norm, self.window or 0, state, context), logits, context)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, k_norm: Norm, window: int, state: State, context: Pass
    ) -> Tensor:
        norm = self.q_norm if k_norm.weight is None else k_norm
        return attention(
            q=q,
            k=k,
            v=v,
            keys=state["keys"],
            values=state["values"],
            key_bias=context.key_bias,
            scale=self.scale,
            window=window,
            commit=self.writes and (context.commits or not self.overwrites),
            cap=self.cap,
            q_norm=self.q_norm.weight,
            k_norm=k_norm.weight,
            eps=norm.eps,
            offset=norm.offset,
            sinks=self.sinks,
            only_cached=self.only_cached,
            **self._rows(context),
        )

    def _gated(self, mixed: Tensor, logits: Tensor | None, context: Pass) -> Tensor:
        if logits is None:
            return mixed.view(*mixed.shape[:2], -1)
        return gate(mixed.view(*logits.shape[:3], -1), logits, None, context.backend)

    @property
    def overwrites(self) -> bool:
        return bool(self.window)

    def without_queries(self) -> "Attention":
        """All that `only_append` needs, if the queries have a projection of their own."""
        return replace(self, qkv=self.qkv[1:], heads=0)

    def only_append(self, x: Tensor, state: State, context: Pass) -> None:
        """Give the cache the keys and values of `x`, without attending."""
        projected = project(x, self.qkv, context, norm=self.norm)
        for segment in context.segments:
            self.commit(segment.take(projected), state, segment.context)
        if not context.segments:
            self.commit(projected, state, context)

    def commit(self, projected: Tensor, state: State, context: Pass) -> None:
        k, v = self._keys_and_values(projected, context)
        self._append(k, v, state, context)

    def _append(self, k: Tensor, v: Tensor, state: State, context: Pass) -> None:
        append(
            k=k,
            v=v,
            keys=state["keys"],
            values=state["values"],
            k_norm=self.k_norm.weight,
            eps=self.k_norm.eps,
            offset=self.k_norm.offset,
            **self._rows(context),
        )
