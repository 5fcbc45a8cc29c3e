"""Records the attention maps and router logits of chosen layers, in stock's layout."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.called import CalledRouter
from fastdecode.blocks.decoder import Decoder, mapped, walk
from fastdecode.blocks.latent import LatentAttention
from fastdecode.blocks.moe import Router
from fastdecode.blocks.sparse_attention import SparseAttention
from fastdecode.engine.recorded import Found
from fastdecode.engine.runner import Plan
from fastdecode.engine.scheduler import Scheduler
from fastdecode.errors import Obstacle
from fastdecode.guard.origin import defining_class
from fastdecode.hf.state.attention_maps import attention_map

# The names of stock's outputs. Each is asked for with "output_" before its name.
_KINDS = {"attentions": (Attention, "attention"), "router_logits": (Router, "a router")}
ARGUMENTS = tuple(f"output_{name}" for name in _KINDS)


def asked_for(kwargs: Mapping[str, Any], config: Any = None) -> dict[str, Any]:
    """The selection of layers for each output that a call wants. The model's `config` has the defaults."""
    given = {name: kwargs.get(f"output_{name}") for name in _KINDS}
    given = {name: getattr(config, f"output_{name}", None) if each is None else each for name, each in given.items()}
    return {name: each for name, each in given.items() if each is not None and each is not False}


def check_unsplit(asked: Mapping[str, Any], is_split: bool) -> None:
    if asked and is_split:
        raise Obstacle(f"output_{min(asked)} was passed, and the model is split among ranks")


def _parts(decoder: Decoder, name: str) -> dict[int, Any]:
    """The attention block or the router of each layer that has one."""
    kind, what = _KINDS[name]
    layers = mapped(decoder.layers, LatentAttention, LatentAttention.as_one_kv_head)
    found = [(at, part) for at, layer in enumerate(layers) for part in walk(layer) if isinstance(part, kind)]
    if len(dict(found)) < len(found):
        raise Obstacle(f"output_{name} was passed, and a layer has {what} twice")
    if any(isinstance(part, SparseAttention) for _, part in found):
        raise Obstacle(f"output_{name} was passed, and this model's attention is sparse")
    if kind is Router:
        called = (inner for module in decoder.foreign_modules() for inner in module.modules())
        if any(isinstance(part, CalledRouter) for _, part in found) or any(hasattr(each, "experts") for each in called):
            raise Obstacle(f"output_{name} was passed, and a router or its experts are hooked or replaced")
        if any(getattr(part, "norm", None) for _, part in found):
            raise Obstacle(f"output_{name} was passed, and this model's own are not logits")
    return dict(found)


def _chosen(name: str, wanted: Any, found: Sequence[int], layers: int) -> list[int]:
    if wanted is True:
        return list(found)
    listed = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    listed = list(listed) if isinstance(listed, list | tuple | range | set) else [listed]
    if not all(type(each) is int and (each in found or each + layers in found) for each in listed):
        raise ValueError(
            f"fastdecode: output_{name} takes True or a list of layers that have {_KINDS[name][1]}, which here are "
            f"{', '.join(map(str, found)) or 'none'}; got {wanted!r}"
        )
    return sorted({each % layers for each in listed})


class Probes:
    """One call's maps and logits, in groups of columns as in `Recording`. Call `begin` before a group's passes."""

    def __init__(self, decoder: Decoder, asked: Mapping[str, Any]) -> None:
        self._decoder = decoder
        self._parts = {name: _parts(decoder, name) for name in asked}
        layers = len(decoder.layers)
        self.keys = tuple(
            (name, at) for name in asked for at in _chosen(name, asked[name], [*self._parts[name]], layers)
        )
        self.has_maps = any(name == "attentions" for name, _ in self.keys)
        self._groups: dict[str, list[tuple[Tensor | None, ...]]] = defaultdict(list)
        self._cached: dict[int, Tensor] = {}

    def cannot_go_on(self, obstacle: Obstacle) -> ValueError:
        return ValueError(f"fastdecode: output_{self.keys[0][0]} can't be recorded any further, because {obstacle}")

    def _follow(self, decoder: Decoder) -> None:
        """The user's code has changed the model between two tokens."""
        try:
            parts = {name: _parts(decoder, name) for name in self._parts}
            if any(parts[name].keys() != self._parts[name].keys() for name in parts):
                raise Obstacle("the model's layers have changed")
        except Obstacle as obstacle:
            raise self.cannot_go_on(obstacle) from None
        self._decoder = decoder
        self._parts = parts

    def begin(self, scheduler: Scheduler, fed: Tensor) -> None:
        """Keep the cached keys. `fed` (batch, columns) is what the state will hold after the group's passes."""
        if scheduler.runner.decoder is not self._decoder:
            self._follow(scheduler.runner.decoder)
        self._fed = fed
        blocks = self._parts.get("attentions", {})
        for at in (at for name, at in self.keys if name == "attentions"):
            lenders = (other for other, each in blocks.items() if each.lends and each.lends == blocks[at].borrows)
            state = scheduler.store.layers[next(lenders, at)]
            keys = state["keys"][: len(fed)]
            if keys.shape[3] < blocks[at].head_dim:  # they are latents
                keys = torch.cat([state[name][: len(fed), :, : fed.shape[1]] for name in ("keys", "values")], dim=3)
            self._cached[at] = keys.clone() if blocks[at].window else keys  # the passes overwrite a ring's

    def take(self, passes: Sequence[tuple[Plan, Found]], real: Tensor | None) -> None:
        """Add a group, from what is then removed from the passes' records. `real` is as in `Recording.take`."""
        self._real = self._fed[:, -1:] if real is None else real
        found = {key: self._output(key, self._by_row(passes, key)) for key in self.keys}
        for name, parts in self._parts.items():
            if parts:
                self._groups[name].append(tuple(found.get((name, at)) for at in parts))

    def _by_row(self, passes: Sequence[tuple[Plan, Found]], key: tuple[str, int]) -> list[Tensor]:
        pieces: list[list[Tensor]] = [[] for _ in self._fed]
        for plan, found in passes:
            for row, tokens, values in zip(plan.rows, plan.tokens, found.pop(key), strict=True):
                pieces[row.slot].append(values[: len(tokens)])
        return [torch.cat(each) if each else torch.empty(0) for each in pieces]

    def _output(self, key: tuple[str, int], noted: list[Tensor]) -> Tensor:
        name, at = key
        part = self._parts[name][at]
        real = self._real
        if name == "attentions":
            return attention_map(self._decoder, part, self._cached.pop(at), noted, self._fed, real)
        logits = torch.zeros(*real.shape, part.count, dtype=torch.float32, device=self._decoder.device)
        for slot, count in enumerate(real.sum(1).tolist()):
            if count:
                logits[slot, real[slot]] = noted[slot][-count:].to(logits)
        return logits.flatten(0, 1)

    def add_to(self, output: Any, by_step: bool) -> None:
        for name, groups in self._groups.items():
            output[name] = tuple(groups) if by_step else groups[0]

    def with_experts_fields(self, model: Any, output: Any) -> Any:
        """`forward`'s output in the class that has router logits. With those of all layers, it gets stock's loss."""
        if (logits := output.get("router_logits")) is None:
            return output
        loss = getattr(sys.modules[defining_class(model).__module__], "load_balancing_loss_func", None)
        fields = {name: value for name, value in output.items() if name in MoeCausalLMOutputWithPast.__annotations__}
        if loss and all(each is not None for each in logits):
            router = next(iter(self._parts["router_logits"].values()))
            fields["aux_loss"] = loss(logits, router.count, router.choices, self._real.long().to(logits[0].device))
        result = MoeCausalLMOutputWithPast(**fields)
        for name in (name for name in output if name not in fields):
            result[name] = output[name]
        return result
