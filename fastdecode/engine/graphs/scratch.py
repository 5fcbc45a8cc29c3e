"""Builds the pass that `kernelcheck.py` runs: noise, through one layer of each kind, on scratch state."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass, Records
from fastdecode.blocks.called import Shaped
from fastdecode.blocks.decoder import Decoder, Layer, mapped, walk
from fastdecode.blocks.latent import SHORTEST_EXPANDED, LatentAttention
from fastdecode.blocks.projection import Dropout, Foreign, Plain
from fastdecode.blocks.recurrence import Recurrence
from fastdecode.blocks.sparse_attention import SparseAttention
from fastdecode.cache.layout import SMALLEST_BUCKET, Layout
from fastdecode.cache.paged import PagedStore, Sizes
from fastdecode.cache.store import Store
from fastdecode.engine.batch import Batch
from fastdecode.engine.graphs.shape import Shape
from fastdecode.engine.packing import as_packed
from fastdecode.engine.row import Row, Sampling
from fastdecode.ops.delta import SHORTEST_SCAN
from fastdecode.ops.pick import mask_words
from fastdecode.ops.pointwise import add, copy
from fastdecode.ops.replay import LOGGED, RING
from fastdecode.parallel.link import Group

_MOST_KV_BYTES = 64 << 20


class _StandIn(torch.nn.Module):
    """Takes the place of a foreign module, so that the check runs none of the user's code."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.outputs or x.shape[2]  # an activation tells no size
        return torch.arange(x.shape[:2].numel() * outputs, device=x.device).sin().view(*x.shape[:2], -1)

    def step(self, x: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return x, state


def one_layer_of_each_kind(decoder: Decoder) -> Decoder:
    """A decoder that launches the same kernels with fewer layers, and calls no user's module and no other rank."""

    def describe(part: object) -> object:
        if isinstance(part, Tensor):  # kernels are compiled anew for a pointer that isn't aligned
            return (part.shape, part.stride(), part.dtype, part.data_ptr() % 16)
        return part if isinstance(part, bool | int | float | str) else type(part)

    def kind(layer: Layer) -> tuple[object, ...]:
        seen: dict[int, int] = {}  # which of a layer's weights share an order matters, and not what the order is
        layer = mapped(layer, Plain, lambda part: replace(part, order=seen.setdefault(part.order, len(seen))))
        layer = mapped(layer, Dropout, lambda part: replace(part, site=0))
        return tuple(map(describe, walk(replace(layer, input_columns=None, scale=float(layer.scale == 1)))))

    def without_module(part: Foreign | Recurrence) -> Foreign | Recurrence:
        part = replace(part, forms=()) if isinstance(part, Shaped) else part
        part = replace(part, chunk=None) if isinstance(part, Recurrence) else part
        return replace(part, module=_StandIn(getattr(part, "outputs", 0)))

    kinds = {kind(layer): layer for layer in decoder.layers}
    sample = mapped(replace(decoder, layers=tuple(kinds.values())), (Foreign, Recurrence), without_module)
    sample = mapped(sample, Group, lambda group: replace(group, name=""))  # the check involves no other rank
    sample = mapped(sample, SparseAttention, lambda block: replace(block, spares_indexer=False))
    if (inputs := sample.layer_inputs) and isinstance(inputs.table, Foreign):
        table = replace(inputs.table, module=_StandIn(inputs.projection.outputs))
        sample = replace(sample, layer_inputs=replace(inputs, table=table))
    if isinstance(sample.embedding, Foreign):
        return replace(sample, embedding=replace(sample.embedding, module=_StandIn(sample.width)))
    return sample


def _scratch_store(layout: Layout, slots: int, capacity: int, page_size: int) -> Store:
    if not page_size:
        return Store(layout, slots, capacity)
    each = max(2, capacity // page_size)
    store = PagedStore(layout, Sizes(slots, slots * each, page_size, each * page_size))
    for page, slot in itertools.product(range(each), range(slots)):  # so that no row's pages lie together
        store.extend(slot, (page + 1) * page_size)
    return store


def _with_each_way_to_attend(decoder: Decoder, shape: Shape) -> list[Decoder]:
    """The decoder, and if a pass of this kind may expand latents, a copy that does. The first never does."""

    def expanding(tokens: int) -> Decoder:
        return mapped(decoder, LatentAttention, lambda block: replace(block, shortest_expanded=tokens))

    is_long = shape.tokens >= SHORTEST_SCAN and 2 * shape.batch * shape.tokens > SHORTEST_EXPANDED
    if shape.verifies or not is_long or not any(isinstance(part, LatentAttention) for part in decoder.parts()):
        return [decoder]
    return [expanding(shape.tokens + 1), expanding(shape.tokens)]


def scratch_pass(decoder: Decoder, context: Pass, shape: Shape) -> Callable[[], None]:
    """A pass on noise, with rows of all lengths and with padding. The user's random numbers stay untouched."""
    layout, batch, tokens = decoder.layout().with_dtypes(shape.dtypes), shape.batch, shape.tokens
    position_bytes = max(1, layout.nbytes(batch, 2) - layout.nbytes(batch, 1))
    capacity = min(shape.capacity, max(SMALLEST_BUCKET, _MOST_KV_BYTES // position_bytes))
    store = _scratch_store(layout if tokens else replace(layout, layers=()), batch, capacity, shape.page_size)
    generator = torch.Generator(layout.device).manual_seed(0)
    logs = store.open_logs(layout) if shape.replays else None
    for layer in store.layers:
        for name, tensor in layer.items():  # each output sums a whole row of SSM state, so that is kept small
            noise = tensor.half() if tensor.itemsize == 1 else tensor  # torch draws no FP8
            tensor.copy_(noise.normal_(std=0.1 if name == "ssm" else 1.0, generator=generator))
    if logs:  # of every length, beginning with a full one
        logs.cursors.copy_(torch.tensor([[7 * slot % RING, LOGGED - slot % (LOGGED + 1)] for slot in range(batch)]))
        for index in layout.logs():
            store.layers[index]["log_scales"].uniform_(-0.1, 0, generator=generator)
    lengths = [(capacity + 37) * (batch - row) // batch for row in range(batch)]
    rows = [Row(batch - 1 - row, [0] * length, length) for row, length in enumerate(lengths)]
    for row in rows:
        seen, stops = range(0, layout.vocabulary, 3), tuple(range(0, min(700, layout.vocabulary), 7))
        row.sampling = Sampling(0.8, 40, 0.9, 0.01, 1.3, seen[:1000], stops, row.slot % 2, seed=row.slot)
        row.dropout_seed = row.slot + 1
        row.adapter = decoder.choices.names[-1 - row.slot % len(decoder.choices.names)] if decoder.choices else None
    buffers = Batch(
        store, batch, 1, shape.logprobs, records=Records(scores=shape.scores), cursors=logs.cursors if logs else None
    )
    buffers.load_for_pick(decoder, store, rows)
    buffers.draw(fed=0)
    buffers.logits.normal_(generator=generator)
    counts = [tokens - row % (tokens + 1) for row in range(batch)]
    context = replace(buffers.placed(context, decoder.key_bias(capacity)), counts=buffers.counts.new_tensor(counts))
    size = (1, sum(counts)) if shape.packed else (batch, tokens)
    feeding = replace(context, spans=tuple(map(range, counts)))
    feeding = as_packed(feeding, counts) if shape.packed else feeding
    ids = torch.randint(decoder.embedding.outputs, size, generator=generator, device=layout.device)
    ends = buffers.logits.new_empty(batch, shape.logits, decoder.width).normal_(generator=generator)
    incoming = ends.new_empty(size[0], 0 if decoder.begins else size[1], decoder.layer_width)
    incoming.normal_(generator=generator)

    drafting = Batch(store, batch, tokens) if decoder.draft and shape.verifies else buffers
    drafting.ahead.fill_(1)
    words = (batch, mask_words(layout.vocabulary))
    masks = [None, buffers.counts.new_empty(words).random_(generator=generator)] if shape.late else [None]

    def run() -> None:
        pending: list[Tensor] = []
        if decoder.draft and shape.verifies:
            single = replace(context, counts=buffers.counts)
            logits, _ = decoder.draft_logits(ids[:, :1], None, store.layers, single)
            drafting.pick_draft(1, logits, context.backend)
        if tokens:
            hidden = decoder.embed(ids, context) if decoder.begins else incoming
            for each in _with_each_way_to_attend(decoder, shape):
                each.run(hidden, store.layers, decoder.with_ids(ids, feeding), pending if shape.verifies else None)
            decoder.advance(context, tokens, shape.verifies)
        for result in (decoder.logits(ends, context) if decoder.ends else ends, *pending):
            copy(torch.zeros_like(result), result, context.backend)
        for added in (ends, ends[0, 0], ends.to(decoder.dtype), ends[0, 0].to(decoder.dtype)):
            add(ends, added, context.backend)
        if shape.verifies:
            decoder.commit(pending, store.layers, context)
        if logs:
            logs.note_step(range(batch), context.backend)
            store.settle()
        for sampled, allowed in itertools.product((False, True), masks) if decoder.ends else ():
            buffers.active.fill_(1)
            buffers.pick(buffers.logits, context.backend, sampled, shape.late, allowed)

    return run
