"""Turns what the passes recorded for rows into stock's padded outputs: hidden states, SSM states and Δ."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, STATE, Records
from fastdecode.blocks.decoder import Decoder, Layer, walk
from fastdecode.blocks.recurrence import Recurrence
from fastdecode.blocks.tap import Tap
from fastdecode.cache.layout import Recurrent
from fastdecode.engine.recorded import Found
from fastdecode.engine.runner import Plan, Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.errors import Obstacle
from fastdecode.guard.overrides import has_hooks
from fastdecode.hf.state.probes import Probes
from fastdecode.hooks.hidden_states import Entry

STATES = "output_ssm_states"
_WITHIN = ("conv", "select", "widen", "inner_norms")  # the fields of mixers that `mix` calls


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range | set) else [value]


def _layers(decoder: Decoder, wanted: Any) -> tuple[int, ...]:
    count = len(decoder.layers)
    found = [index for index, layer in enumerate(decoder.layers) if layer.recorded()]
    listed = found if wanted is True else _listed(wanted)
    known = all(type(each) is int and (each in found or each + count in found) for each in listed)
    if not (listed and known):
        raise ValueError(
            f"fastdecode: {STATES} takes True or layers that have an SSM state, which here are "
            f"{', '.join(map(str, found)) or 'none'}; got {wanted!r}"
        )
    return tuple(sorted({each % count for each in listed}))


def _positions(wanted: Any) -> range | frozenset[int]:
    is_slice = isinstance(wanted, slice | range)
    bounds = (wanted.start, wanted.stop, wanted.step) if is_slice else ()
    numbers = [each for each in bounds if each is not None] if is_slice else _listed(wanted)
    if all(type(each) is int and each >= 0 for each in numbers) and 0 not in bounds[2:]:
        positions = range(sys.maxsize)[slice(*bounds)] if is_slice else frozenset(numbers)
        if positions:
            return positions
    raise ValueError(
        f"fastdecode: the positions of {STATES} are a list, range or slice of integers, which count from 0 at a row's "
        f"first token and aren't negative; got {wanted!r}"
    )


def _shapes(layer: Layer) -> dict[str, tuple[int, ...]]:
    states = layer.states()
    return {name: cast(Recurrent, states[name]).size for name in layer.recorded()}


def _heads(decoder: Decoder, layers: Sequence[int], wanted: Any) -> tuple[int, ...]:
    if decoder.group():
        raise ValueError(f"fastdecode: {STATES} can't choose heads in a model whose heads are split among ranks")
    count = min((*shape, 0)[0] for layer in layers for shape in _shapes(decoder.layers[layer]).values())
    listed = _listed(wanted)
    if not listed or not all(type(each) is int and 0 <= each < count for each in listed):
        raise ValueError(
            f"fastdecode: the heads of {STATES} are a list of indices into the first dimension of each state, which "
            f"here has size {count}; got {wanted!r}"
        )
    return tuple(listed)


def _check_no_hooks_within(decoder: Decoder, layers: Sequence[int]) -> None:
    """Raise for a hook between the two projections of a mixer, where the prompt comes in parts."""
    for layer in layers:
        mixers = (mixer for mixer in decoder.layers[layer].mixers() if mixer.recorded())
        for part in walk(tuple(getattr(mixer, name, None) for mixer in mixers for name in _WITHIN)):
            if isinstance(part, Tap) or (isinstance(part, torch.nn.Module) and any(map(has_hooks, part.modules()))):
                raise ValueError(
                    f"fastdecode: {STATES} can't choose positions in layer {layer}, which has a hook inside its mixer. "
                    "Remove the hook, or record another layer."
                )


def _states(decoder: Decoder, wanted: Any) -> Records:
    """What `output_ssm_states=wanted` asks for."""
    if wanted is None or wanted is False:
        return NO_RECORDS
    choice = wanted if isinstance(wanted, Mapping) else {"layers": wanted}
    if not choice.keys() <= {"layers", "positions", "heads"}:
        raise ValueError(f"fastdecode: a dict for {STATES} takes layers, positions and heads; got {wanted!r}")
    layers = _layers(decoder, choice.get("layers", True))
    positions = None if choice.get("positions") is None else _positions(choice["positions"])
    if positions is not None and decoder.hooked:
        _check_no_hooks_within(decoder, layers)
    heads = None if choice.get("heads") is None else _heads(decoder, layers, choice["heads"])
    return Records(states=layers, positions=positions, heads=heads)


def check_stock_can_record(states: Any, obstacle: Obstacle) -> None:
    if states is not None and states is not False:
        raise ValueError(f"fastdecode: {STATES} needs the fast path, which can't serve this call because {obstacle}")


def logprobs_from_scores(output: Any, eos: Any) -> Tensor:
    tokens = output.sequences[:, -len(output.scores) :]
    found = [scores.float().log_softmax(-1).gather(1, tokens[:, [at]]) for at, scores in enumerate(output.scores)]
    ends = torch.isin(tokens, torch.as_tensor([] if eos is None else eos, device=tokens.device)).long()
    return torch.cat(found, dim=1).where(ends.cumsum(1) == ends, 0)


class Recording:
    """One call's records. They come in groups of columns: the prompt, and then each token that is fed."""

    def __init__(self, entries: tuple[Entry, ...], states: Records, decoder: Decoder) -> None:
        self.records = states._replace(points=tuple(sorted({entry[0] for entry in entries if entry})))
        self._layers = {index: decoder.layers[index] for index in states.states}
        self._device = decoder.device
        self._chosen: list[dict[int, dict[tuple[str, int], Tensor]]] = []  # if positions are: by row and position
        self._entries = [entry and (self.records.points.index(entry[0]), entry[1]) for entry in entries]
        self._width = decoder.width
        self._last_point = 2 * len(decoder.layers) + 1
        self.probes: Probes | None = None
        self._hidden_states: list[tuple[Tensor | None, ...]] = []
        self._groups: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._padding: list[torch.Size] = []  # of a first group without a token, of which no state is recorded

    @staticmethod
    def of(runner: Runner, entries: tuple[Entry, ...], states: Any) -> "Recording | None":
        """`states` is the value of `output_ssm_states`."""
        records = _states(runner.decoder, states)
        return Recording(entries, records, runner.decoder) if entries or records.states else None

    def take(self, scheduler: Scheduler, real: Tensor | None) -> None:
        """Add a group. `real` (batch, columns) places each row's latest tokens; None is one full column."""
        passes, scheduler.recorded = scheduler.recorded, []
        if self.probes:
            self.probes.take(passes, real)
        if self.records.positions is not None:
            self._chosen = self._chosen or [{} for _ in cast(Tensor, real)]  # the first group is the prompt
            passes = [(plan, self._take_chosen(plan, found)) for plan, found in passes]
        if real is not None and not real.any():
            self._padding.append(real.shape)
        whole = real is None or bool(real.all())
        counts = [1] * sum(len(plan.rows) for plan, _ in passes[-1:]) if real is None else real.sum(1).tolist()
        group = {}
        for key in passes[0][1] if passes else ():
            plan, found = passes[0]
            in_order = [(row.slot, len(tokens)) for row, tokens in zip(plan.rows, plan.tokens, strict=True)]
            if whole and len(passes) == 1 and in_order == list(enumerate(counts)):
                group[key] = cast(Tensor, found[key])  # equal counts aren't packed
                continue
            pieces = defaultdict(list)
            for plan, found in passes:
                for row, tokens, values in zip(plan.rows, plan.tokens, found[key], strict=True):
                    pieces[row.slot].append(values[: len(tokens)])
            mask = torch.ones(len(pieces), 1, dtype=torch.bool, device="cpu") if real is None else real
            group[key] = values.new_zeros(*mask.shape, *values.shape[1:])
            for slot, parts in pieces.items():
                fed = torch.cat(parts)
                group[key][slot, mask[slot]] = fed[len(fed) - int(mask[slot].sum()) :]
        if self._entries:
            self._hidden_states.append(self._as_stock(group.pop(("points", 0), None)))
        for key, values in group.items():
            self._groups[key].append(values)

    def _take_chosen(self, plan: Plan, found: Found) -> Found:
        """Keep the states at chosen positions, which don't come in columns, and return the rest."""
        states = {key: values for key, values in found.items() if key[0] not in ("points", "positions")}
        for index, positions in enumerate(found.get(("positions", 0), ())):
            for at, position in enumerate(positions.tolist()):
                self._chosen[plan.rows[index].slot][position] = {key: each[index][at] for key, each in states.items()}
        return {key: values for key, values in found.items() if key[0] == "points"}

    def _joined(self, key: tuple[str, int], shape: tuple[int, ...]) -> Tensor:
        """One record as (batch, tokens, *shape), with only the chosen heads."""
        shape = shape if self.records.heads is None else (len(self.records.heads), *shape[1:])
        if self.records.positions is None:
            padding = [torch.zeros(*each, *shape, dtype=torch.float32, device=self._device) for each in self._padding]
            return torch.cat([*padding, *self._groups.pop(key, ())], dim=1)
        rows = [[own[position].pop(key) for position in sorted(own)] for own in self._chosen]
        joined = torch.zeros(len(rows), max(map(len, rows)), *shape, dtype=torch.float32, device=self._device)
        for row, values in enumerate(rows):
            for at, each in enumerate(values):
                joined[row, at] = each
        return joined

    def _add_states(self, output: Any) -> None:
        states: dict[int, Any] = {}
        dt = {}
        for index, layer in self._layers.items():
            shapes = _shapes(layer)
            named = {name: self._joined((STATE + name, index), shape) for name, shape in shapes.items()}
            is_users = [isinstance(mixer, Recurrence) for mixer in layer.mixers() if mixer.recorded()]
            states[index] = named if any(is_users) else named["ssm"]
            if not all(is_users):
                axes = next(mixer.step_size_axes for mixer in layer.mixers() if "ssm" in mixer.states())
                if axes:
                    dt[index] = self._joined(("dt", index), shapes["ssm"][:axes])
        output["ssm_states"] = states
        output["dt"] = dt
        if self.records.positions is not None:
            most = max(map(len, self._chosen))
            positions = [sorted(own) + [-1] * (most - len(own)) for own in self._chosen]
            output["ssm_positions"] = torch.tensor(positions, dtype=torch.int64, device=self._device)

    def _as_stock(self, points: Tensor | None) -> tuple[Tensor | None, ...]:
        """`points` is (batch, columns, points, width)."""
        dtypes = {entry[1] for entry in self._entries if entry}
        by_dtype = {}
        if points is not None:
            # Always a copy: the step's own tensor also has the batch's idle rows, which hold earlier calls' tokens.
            for dtype in dtypes:
                copied = points.movedim(2, 0).to(dtype, copy=True, memory_format=torch.contiguous_format)
                by_dtype[dtype] = list(copied.unbind())
                if self.records.points[-1] == self._last_point:  # it is repeated for each residual stream
                    by_dtype[dtype][-1] = copied[-1, :, :, : self._width].contiguous()
        return tuple(entry and by_dtype[entry[1]][entry[0]] for entry in self._entries)

    def take_stocks(self, hidden_states: tuple[Tensor, ...]) -> None:
        """Add a group that stock code computed."""
        self._hidden_states.append(
            tuple(entry and each for entry, each in zip(self._entries, hidden_states, strict=True))
        )

    def add_to(self, output: Any, by_step: bool) -> None:
        """Without `by_step` there is one group, as in `forward`."""
        if self.probes:
            self.probes.add_to(output, by_step)
        if self._entries:
            output["hidden_states"] = tuple(self._hidden_states) if by_step else self._hidden_states[0]
        if self.records.states:
            self._add_states(output)


def with_probes(recording: Recording | None, runner: Runner, asked: dict[str, Any]) -> Recording | None:
    """The recording, or a new one, with the attention maps and router logits that were asked for."""
    if not asked or not (probes := Probes(runner.decoder, asked)).keys:
        return recording
    recording = recording or Recording((), NO_RECORDS, runner.decoder)
    recording.records = recording.records._replace(probes=probes.keys)
    recording.probes = probes
    return recording
