"""The buffers of one batch of texts. A captured step freezes their addresses, so they only ever change in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

import psutil
import torch
from torch import Tensor

from fastdecode.cache.layout import KV, Layout, Spec
from fastdecode.ops.pick import SETTINGS


@dataclass(frozen=True)
class Buffers:
    layers: tuple[dict[str, Tensor], ...]
    lengths: Tensor  # (batch,) tokens that each row holds
    frequencies: Tensor  # (batch, half) for RoPE
    key_bias: Tensor  # (heads, capacity) for ALiBi
    # The rest are the arguments of `ops.pick`.
    tokens: Tensor
    logits: Tensor
    active: Tensor
    min_lengths: Tensor
    marks: Tensor
    settings: Tensor
    uniform: Tensor

    def controls(self) -> list[Tensor]:
        """The small buffers whose shapes don't depend on the capacity."""
        return [getattr(self, field.name) for field in fields(self) if field.name not in ("layers", "key_bias")]

    def first(self, rows: int) -> "Buffers":
        """Views of the first rows."""
        layers = tuple({name: tensor[:rows] for name, tensor in layer.items()} for layer in self.layers)
        names = (field.name for field in fields(self) if field.name not in ("layers", "key_bias"))
        return replace(self, layers=layers, **{name: getattr(self, name)[:rows] for name in names})

    def tensors(self) -> list[Tensor]:
        return [*(tensor for layer in self.layers for tensor in layer.values()), self.key_bias, *self.controls()]


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    process, free = psutil.Process(), psutil.virtual_memory().available
    cap = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1  # `ulimit -v`
    return free if cap < 0 else min(free, cap - process.memory_info().vms)


def fits(layout: Layout, batch: int, capacity: int, share: float = 1.0) -> bool:
    free = free_bytes(layout.device)
    return free is None or layout.nbytes(batch, capacity) <= share * free


class State:
    """A step is captured on `padded`, a bucket of rows. The texts are in its first `batch` rows, `buffers`."""

    def __init__(self, layout: Layout, batch: int, capacity: int) -> None:
        self.layout = layout
        self.batch = self.bucket = batch
        self.capacity = capacity
        self.nbytes = layout.nbytes(batch, capacity)
        self.shown = False  # a user may hold its tensors, so it must never serve another text
        self.has_key_bias = False
        if not fits(layout, batch, capacity):  # a CPU would grant the memory, and kill the process on its first use
            error = MemoryError if layout.device.type == "cpu" else torch.OutOfMemoryError
            raise error(
                f"fastdecode: a cache for {batch} rows of {capacity:,} tokens needs {self.nbytes / 1e9:,.1f} GB of "
                f"memory, and {layout.device} has {(free_bytes(layout.device) or 0) / 1e9:,.1f} GB free"
            )
        with torch.inference_mode(False):
            self.buffers = self.padded = self._allocate()

    def _allocate(self) -> Buffers:
        layout, batch = self.layout, self.batch

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=layout.device)

        def allocate(spec: Spec) -> Tensor:
            new = torch.empty if isinstance(spec, KV) else torch.zeros  # an unfilled slot is never read
            return new(spec.shape(batch, self.capacity), dtype=layout.dtype_of(spec), device=layout.device)

        return Buffers(
            layers=tuple({name: allocate(spec) for name, spec in layer.items()} for layer in layout.layers),
            lengths=zeros(batch, dtype=torch.int32),
            frequencies=zeros(batch, layout.frequencies),
            key_bias=zeros(layout.biased_heads, self.capacity),
            tokens=zeros(batch, 1, dtype=torch.int64),
            logits=zeros(batch, layout.vocabulary),
            active=zeros(batch, dtype=torch.int32),
            min_lengths=zeros(batch, dtype=torch.int32),
            marks=zeros(batch, layout.vocabulary, dtype=torch.uint8),
            settings=zeros(batch, SETTINGS).add_(1),
            uniform=zeros(batch),
        )

    def holds(self, tokens: int) -> bool:
        return tokens <= self.capacity or self.layout.slots_for(tokens) <= self.capacity

    def each(self) -> Iterator[tuple[Spec, Tensor]]:
        for specs, tensors in zip(self.layout.layers, self.buffers.layers, strict=True):
            yield from ((spec, tensors[name]) for name, spec in specs.items())

    def filled(self, tokens: int) -> list[Tensor]:
        """Views of everything that texts of up to `tokens` tokens can have written."""
        return [tensor[:, :, :tokens] if isinstance(spec, KV) else tensor for spec, tensor in self.each()]

    def overwritable(self, tokens: int) -> list[Tensor]:
        """What more text destroys of `tokens` tokens' state: all but the keys and values of full attention."""
        views = zip(self.each(), self.filled(tokens), strict=True)
        return [view for (spec, _), view in views if not isinstance(spec, KV) or spec.window]

    @contextmanager
    def put_back(self, tokens: int, rows: int | None = None) -> Iterator[None]:
        """Undo what up to `tokens` more tokens do to the first `rows` in the block. It saves only their keys' slots."""
        lengths = self.buffers.lengths[:rows]
        places = (lengths[:, None] + torch.arange(tokens, device=lengths.device))[:, None, :, None]
        whole = [lengths, *(tensor[:rows] for spec, tensor in self.each() if not isinstance(spec, KV))]
        rings = [tensor[:rows] for spec, tensor in self.each() if isinstance(spec, KV)]
        slots = [(places % ring.shape[2]).expand(-1, ring.shape[1], -1, ring.shape[3]) for ring in rings]
        saved = [tensor.clone() for tensor in whole]
        overwritten = [ring.gather(2, index) for ring, index in zip(rings, slots, strict=True)]
        try:
            yield
        finally:
            for tensor, content in zip(whole, saved, strict=True):
                tensor.copy_(content)
            for ring, index, content in zip(rings, slots, overwritten, strict=True):
                ring.scatter_(2, index, content)

    def adopt_recurrent(self, other: "State") -> None:
        """Take over the very tensors of `other` that don't grow, so that a user's views of them stay live."""
        for specs, mine, theirs in zip(self.layout.layers, self.padded.layers, other.padded.layers, strict=True):
            mine.update({name: theirs[name] for name, spec in specs.items() if not isinstance(spec, KV)})
        with torch.inference_mode(False):
            self.buffers, self.batch, self.shown = self.padded.first(other.batch), other.batch, True

    def addresses(self) -> list[int]:
        """Those that a user can have moved, with `share_memory_` for one."""
        return [tensor.data_ptr() for layer in self.padded.layers for tensor in layer.values()]

    def resize(self, batch: int) -> None:
        """Use this many rows of the bucket, and leave the others idle."""
        self.padded.active.zero_()
        if batch != self.batch:
            with torch.inference_mode(False):
                self.batch, self.buffers = batch, self.padded.first(batch)

    def reset(self) -> None:
        for tensor in (self.buffers.lengths, *self.filled(0)):
            tensor.zero_()

    def copy_from(self, other: "State", tokens: int, rows: Tensor | None = None) -> None:
        """Take over the texts of `other`, which may be this state, or those of its `rows`."""
        for mine, theirs in zip(self.filled(tokens), other.filled(tokens), strict=True):
            mine.copy_(theirs if rows is None else theirs[rows])
        if rows is not None:
            self.buffers.lengths.copy_(other.buffers.lengths[rows])
            return
        for mine, theirs in zip(self.buffers.controls(), other.buffers.controls(), strict=True):
            mine.copy_(theirs)

    def wipe_unfilled(self, lengths: list[int]) -> None:
        """Zero what earlier texts left beside the shorter rows, before anyone looks."""
        longest = max(lengths)
        for spec, tensor in self.each():
            for row, length in enumerate(lengths):
                if isinstance(spec, KV) and length < longest:
                    tensor[row, :, length:longest] = 0
