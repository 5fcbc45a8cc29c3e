"""The base classes of blocks, and `Pass`, the context in which they run."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdecode.blocks.frame import Frame
from fastdecode.cache.layout import LOG_PARTS, Spec
from fastdecode.ops.pointwise import join

State = dict[str, Tensor]
STATE = "state "  # comes before a state's name among what a pass records, since a user may choose any name
# The fields of a `Pass` that describe its rows.
PLACEMENT = (
    "lengths",
    "counts",
    "slots",
    "pages",
    "frequencies",
    "shifts",
    "dropout_seeds",
    "adapters",
    "steering",
    "cursors",
)
# The fields that have an entry for each token in a packed pass.
TOKENWISE = ("positions", "frequencies", "shifts", "dropout_seeds", "adapters", "adapter_masks", "steering")


class Records(NamedTuple):
    """What a pass gives besides its tokens."""

    logits: bool = False
    scores: bool = False  # the logits after the row's sampling settings
    # Places in the residual stream: 0 is the embedding, 2i + 1 and 2i + 2 are layer i's input and output, and the one
    # after those is the last norm's output.
    points: tuple[int, ...] = ()
    states: tuple[int, ...] = ()  # the layers whose recurrent states and Δ are kept
    positions: range | frozenset[int] | None = None  # in each row's text, after which they are kept. None is all.
    heads: tuple[int, ...] | None = None  # which are kept, along the first dimension of each. None is all.
    probes: tuple[tuple[str, int], ...] = ()  # "attentions" or "router_logits", with a layer: see `Pass.probes`

    @property
    def captured(self) -> "Records":
        """The part that changes a step. Every step leaves its logits."""
        return self._replace(logits=False, positions=None, heads=None)

    @property
    def of_prompts(self) -> bool:
        return bool(self.points or self.states or self.probes)

    def wanted(self, span: range) -> list[int]:
        """The indices into these positions of those whose states are kept."""
        return [at for at, position in enumerate(span) if self.positions is None or position in self.positions]

    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        """A copy of the chosen heads of values[indices]."""
        if self.heads is None:
            return values.index_select(0, indices)
        return values[indices[:, None], torch.tensor(self.heads, device=values.device)]


NO_RECORDS = Records()


@dataclass(frozen=True)
class Source:
    """The module that a block or a norm was read from, where users put their hooks.

    The block's normed input and its result are the module's own times these scales.
    """

    module: torch.nn.Module
    input_scale: float = 1.0
    output_scale: float = 1.0


@dataclass(frozen=True)
class Pass:
    """One pass through the model: of (batch, T) tokens, or with `starts` of (1, total) packed ones.

    In a packed pass, the fields in `TOKENWISE` have `total` in place of `batch`. If it has `segments`, a mixer runs
    once for each, with that segment's own `Pass`.
    """

    backend: str
    dtype: torch.dtype  # of the activations inside a block. The residual stream between blocks is always fp32.
    model_dtype: torch.dtype  # of the inputs that stock code would pass to a module
    lengths: Tensor | None = None  # (batch,) tokens that came before
    counts: Tensor | None = None  # (batch,) real tokens, which come first in their row
    starts: Tensor | None = None  # (batch,) where each row's tokens begin, if they are packed
    longest: int = 0  # the largest count, if they are packed
    positions: Tensor | None = None  # (total,) each packed token's position in its text
    spans: tuple[range, ...] = ()  # each row's positions in its text. A captured pass can't know them, and has none.
    rotations: tuple[Tensor, ...] = ()
    key_bias: Tensor | None = None
    embedded: Tensor | None = None  # the first layer's input
    ids: Tensor | None = None  # (batch, T) the tokens, if the decoder `reads_ids`
    # (slots, 2) With these, Mamba2 and the delta rule log their inputs. Without them their logs must be empty.
    cursors: Tensor | None = None
    # If this is a list, the pass verifies drafts, and each mixer that has a `Mixer.commit` appends its inputs for that.
    pending: list[Tensor] | None = None
    slots: Tensor | None = None  # (batch,) indices into recurrent state and windowed caches. -1 skips a row.
    pages: Tensor | None = None  # (batch, any) the page table of the layers without a window
    frequencies: Tensor | None = None  # (batch, half) RoPE's, from which the decoder computes `rotations`
    shifts: Tensor | None = None  # (batch,) how far RoPE's positions are ahead of `lengths`, as after an image
    dropout_seeds: Tensor | None = None  # (batch,)
    adapters: Tensor | None = None  # (batch,) indices into `Decoder.choices`, from which it computes `adapter_masks`
    adapter_masks: Tensor | None = None  # (batch, 1, rank): 1 in the columns of each row's own adapters, and else 0
    steering: Tensor | None = None  # (batch,) indices into the steering vectors, where each row has its own
    query_gains: Tensor | None = None  # (batch, T, 1)
    layer_input: Tensor | None = None  # (batch, T, any), if the layer has an input of its own
    lent: dict[str, Any] = field(default_factory=dict)  # see `Attention.lends`
    records: Records = NO_RECORDS
    notes: State | None = None  # in a layer of `records.states`, its mixers write "dt", and their states, here
    probes: dict[str, Any] = field(default_factory=dict)  # a block fills in (batch, T, any) if its name is a key
    frame: Frame | None = None  # without one, no tap calls its hooks
    normed: State | None = None  # the results of this layer's hooked norms
    segments: tuple["Segment", ...] = ()

    @property
    def coarse(self) -> bool:
        """Whether kernels may round activations to about 8 bits, as a bf16 model does anyway."""
        return self.model_dtype == torch.bfloat16

    @property
    def commits(self) -> bool:
        return self.pending is None

    def to(self, device: torch.device) -> "Pass":
        held = {name: getattr(self, name) for name in (*PLACEMENT, "key_bias", "starts", "positions", "ids")}
        moved = {name: each.to(device) for name, each in held.items() if each is not None}
        return replace(self, segments=tuple(segment.to(device) for segment in self.segments), **moved)

    def part(self, x: Tensor, start: int, end: int) -> tuple[tuple[slice, slice | Tensor], "Pass"]:
        """The index into `x` of each row's tokens from `start` to `end`, and a pass of those for a recurrent mixer."""
        assert self.counts is not None and self.lengths is not None
        spans = tuple(span[start:end] for span in self.spans)
        part = replace(
            self, lengths=self.lengths + start, counts=(self.counts - start).clamp(0, end - start), spans=spans
        )
        if self.starts is None:
            return (slice(None), slice(start, end)), part
        firsts = accumulate(map(len, self.spans), initial=start)
        tokens = [first + at for first, span in zip(firsts, spans, strict=False) for at in range(len(span))]
        index = torch.tensor(tokens, device=x.device)
        own = {name: each[index] for name in TOKENWISE if (each := getattr(self, name)) is not None}
        starts = self.starts.new_tensor([*accumulate(map(len, spans[:-1]), initial=0)])
        return (slice(None), index), replace(part, starts=starts, longest=end - start, **own)

    def note_dt(self, dt: Tensor) -> None:
        """Keep a copy of `dt` (batch, T, any) for `Mixer.step_sizes`, if this layer's states are recorded."""
        if self.notes is not None:
            self.notes["dt"] = join([dt[:, :, None]], backend=self.backend)


@dataclass(frozen=True)
class Segment:
    """Neighbouring rows of a packed pass, which a mixer gets together: the prompts, or the rows with a single token."""

    context: Pass
    tokens: slice  # among the packed ones
    shape: tuple[int, int]  # (1, total) if they stay packed. Otherwise rows, with any idle ones, and T.

    def to(self, device: torch.device) -> "Segment":
        return replace(self, context=self.context.to(device))

    @property
    def size(self) -> int:
        return self.tokens.stop - self.tokens.start

    def take(self, packed: Tensor) -> Tensor:
        """The segment's part of (1, total, width). It is a view, unless there are idle rows, which no tape has."""
        own = packed[0, self.tokens]
        if self.size < self.shape[0]:  # the tokens keep their stride, for alignment
            filled = own.new_empty_strided((self.shape[0], own.shape[1]), own.stride()).zero_()
            filled[: self.size] = own
            own = filled
        return own.unflatten(0, self.shape)


def by_segment(mix: Callable[[Tensor, State, Pass], Tensor], projected: Tensor, state: State, context: Pass) -> Tensor:
    """mix(projected, state, context), once for each segment if the pass has any."""
    if not (segments := context.segments):
        return mix(projected, state, context)
    parts = [mix(each.take(projected), state, each.context).flatten(0, 1)[: each.size] for each in segments]
    if context.backend != "native":
        return torch.cat(parts)[None]
    # A tape records this op, where torch's would interrupt it.
    return join([part[None, None] for part in parts], context.backend).view(*projected.shape[:2], -1)


def logged(state: State, context: Pass) -> dict[str, Any]:
    """The arguments of `ops.replay` that say where a layer's state and log are."""
    rows = {name: getattr(context, name) for name in ("cursors", "slots", "counts", "backend")}
    return {"state": state["ssm"], **{name: state[name] for name in LOG_PARTS}, **rows}


@dataclass(frozen=True)
class Block:
    source: Source | None = field(default=None, compare=False, kw_only=True)

    def mixers(self) -> tuple["Mixer", ...]:
        """The parts of this block that keep state, in the order in which they run."""
        return ()

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        """Return residual + f(x), both (batch, T, width), and update `state` in place.

        It may only call ops and take views, since a tape records nothing else.
        """
        raise NotImplementedError


class Mixer(Block):
    """A block that keeps state between tokens. All that touches the state is in `mix`, after the first projection."""

    def mixers(self) -> tuple["Mixer", ...]:
        return (self,)

    def states(self) -> dict[str, Spec]:
        raise NotImplementedError

    def mix(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        raise NotImplementedError

    def mix_and_keep_inputs(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        if context.pending is not None and self.overwrites:
            context.pending.append(projected)
        if context.notes is None or projected.shape[1] == 1 or not self.recorded():
            return by_segment(self.mix, projected, state, context)
        noted: dict[str, list[Tensor]] = defaultdict(list)
        mixed = by_segment(partial(self._mix_in_parts, noted), projected, state, context)
        context.notes.update({name: torch.cat(values) for name, values in noted.items()})
        return mixed

    def recorded(self) -> tuple[str, ...]:
        """The names of the states that a user can have recorded."""
        return ("ssm",) if "ssm" in self.states() else ()

    def _mix_in_parts(self, noted: dict[str, list[Tensor]], projected: Tensor, state: State, context: Pass) -> Tensor:
        """Mix from one wanted position to the next, and add the states there to `noted`, row after row.

        This can't be captured, so only prompts use it.
        """
        assert context.slots is not None
        records = context.records
        wanting = defaultdict(list)  # the rows that want their state after so many tokens
        for row, span in enumerate(context.spans):
            for at in records.wanted(span):
                wanting[at + 1].append(row)
        result = None
        by_row: list[list[tuple[str, Tensor]]] = [[] for _ in context.spans]
        for start, end in pairwise(sorted({0, *wanting, context.longest or projected.shape[1]})):
            notes: State = {}
            index, part = context.part(projected, start, end)
            mixed = self.mix(projected[index].contiguous(), state, replace(part, notes=notes, normed=None))
            result = mixed.new_empty(*projected.shape[:2], mixed.shape[2]) if result is None else result
            result[index] = mixed
            if end not in wanting:
                continue
            rows = torch.tensor(wanting[end], device=projected.device)
            kept = {}
            if "dt" in notes:
                firsts = rows * (end - start) if part.starts is None else part.starts[rows]
                kept["dt"] = records.take(self.step_sizes(notes["dt"].flatten(0, 1)), firsts + (end - start - 1))
            kept |= {STATE + name: records.take(state[name], context.slots[rows]) for name in self.recorded()}
            for name, values in kept.items():
                for row, own in zip(wanting[end], values.split(1), strict=True):
                    by_row[row].append((name, own))
        for name, own in chain(*by_row):
            noted[name].append(own)
        assert result is not None
        return result

    @property
    def step_size_axes(self) -> int:
        """How many of the state's first axes Δ has."""
        return 1

    def step_sizes(self, dt: Tensor) -> Tensor:
        """The Δ that the recurrence uses, from what it passed to `Pass.note_dt`."""
        raise NotImplementedError

    @property
    def overwrites(self) -> bool:
        """Whether a new token replaces some of its state, so that a draft can't be taken back by a cursor."""
        return True

    def commit(self, projected: Tensor, state: State, context: Pass) -> None:
        """Give that state the first `context.counts` tokens that a verifying pass has run."""
        self.mix(projected, state, context)
