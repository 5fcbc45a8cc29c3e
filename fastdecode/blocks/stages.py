"""Cuts a decoder whose weights lie on several devices into stages: one for each run of layers on a device."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.decoder import Decoder, Layer, walk
from fastdecode.blocks.layer_inputs import GatedInput
from fastdecode.blocks.projection import NoNorm
from fastdecode.blocks.shared_block import SharedBlock
from fastdecode.errors import Obstacle


def device_of(part: object, name: str) -> torch.device | None:
    """Where the weights of a layer, a norm or a projection are. None if it has none."""
    held = (each.parameters() if isinstance(each, torch.nn.Module) else [each] for each in walk(part))
    devices = {each.device for each in itertools.chain(*held) if isinstance(each, Tensor)}
    if len(devices) > 1:
        raise Obstacle(f"{name} has weights on several devices ({', '.join(sorted(map(str, devices)))})")
    return next(iter(devices), None)


def places(decoder: Decoder) -> list[torch.device]:
    """The devices of the embedding, of each layer, of the last norm and of the head."""
    layers = {f"layer {index}": layer for index, layer in enumerate(decoder.layers)}
    ends = {"the last norm": decoder.last or decoder.norm, "the head": decoder.head}
    found = [device_of(decoder.embedding, "the embedding") or decoder.device]
    for name, part in (layers | ends).items():
        found.append(device_of(part, name) or found[-1])
    return found


def _check_inputs(layers: tuple[Layer, ...], begins: bool) -> None:
    """Raise if a stage's layers need more from an earlier stage than the hidden state."""
    parts = list(walk(layers))
    if not begins and any(isinstance(part, SharedBlock | GatedInput) for part in parts):
        raise Obstacle("a layer reads the embedding, which is on another device")
    attention = [part for part in parts if isinstance(part, Attention)]
    if {part.borrows for part in attention} - {"", *(part.lends for part in attention)}:
        raise Obstacle("a layer reads another layer's keys, which are on another device")


def staged(decoder: Decoder, devices: Sequence[torch.device]) -> Decoder:
    """The decoder in stages for these `places`. Its own device is the head's, where tokens are picked."""
    if len(set(devices)) == 1:
        return decoder
    count = len(decoder.layers)
    if decoder.last is None and devices[-2] != devices[-1]:  # a tied head lies beside the embedding
        decoder = replace(decoder, last=decoder.norm, norm=NoNorm())
    stages = []
    for device, run in itertools.groupby(range(len(devices)), devices.__getitem__):
        held = list(run)
        first, end = (min(count, max(0, place - 1)) for place in (held[0], held[-1] + 1))
        begins, layers = held[0] == 0, decoder.layers[first:end]
        _check_inputs(layers, begins)
        stage = replace(
            decoder,
            layers=layers,
            first=first,
            device=device,
            begins=begins,
            ends=held[-1] == count + 2,
            input_scale=decoder.input_scale if begins else 1.0,
            layer_inputs=decoder.layer_inputs if begins else None,
            last=decoder.last if count + 1 in held else None,
            other_positions=tuple(replace(each, base=each.base.to(device)) for each in decoder.other_positions),
        )
        stages.append(stage)
    return replace(decoder, device=devices[-1], stages=tuple(stages))
