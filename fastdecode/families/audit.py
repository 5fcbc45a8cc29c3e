"""Makes sure that a decoder leaves out nothing that the model would run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fastdecode.blocks.decoder import Decoder
from fastdecode.errors import Obstacle, UnknownParameter
from fastdecode.families.hooks import has_hooks, has_own_forward
from fastdecode.families.parts.weights import readable
from fastdecode.ops.checks import FLOATS
from fastdecode.quantization.tensor import PackedTensor


def _bypassed(module: nn.Module, name: str, called: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for child_name, child in module.named_children():
        if child not in called and (type(child) is nn.Linear or readable(child) is None):
            yield name + child_name, child
            yield from _bypassed(child, f"{name}{child_name}.", called)


def audit(model: Any, decoder: Decoder, package: str) -> None:
    """The reader is trusted with torch's classes, transformers', and those whose module starts with `package`."""
    devices = {parameter.device for parameter in model.parameters()}
    if torch.device("meta") in devices:
        raise Obstacle("some weights are offloaded, or on the meta device")
    if len(devices) > 1:
        raise Obstacle(f"the model is split over several devices ({', '.join(sorted(map(str, devices)))})")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Obstacle("a global forward hook is registered")
    if getattr(model.config, "is_causal", True) is False:
        raise Obstacle("config.is_causal is False")

    weights = decoder.weights()
    if odd := next((weight.dtype for weight in weights if weight.dtype not in (*FLOATS, torch.uint8)), None):
        raise Obstacle(f"some weights are {odd}, and the kernels take float32, bfloat16 and float16")
    read = {weight.data_ptr() for weight in weights}
    for name, module in _bypassed(model, "", {*decoder.foreign_modules(), *decoder.unused}):
        if has_hooks(module):
            raise Obstacle(f"{name} has a forward hook, which the captured step would bypass")
        if has_own_forward(module):
            raise Obstacle(f"{name} has its forward replaced, by a hook or a patch")
        if not type(module).forward.__module__.startswith(("transformers.", "torch.nn.", package)):
            raise Obstacle(f"{name} is a {type(module).__name__}, whose forward is not from transformers")
        for key, parameter in module.named_parameters(recurse=False):
            stored = parameter.codes if isinstance(parameter, PackedTensor) else parameter
            if stored.numel() and stored.data_ptr() not in read:
                raise UnknownParameter(f"{name}.{key} is a parameter that fastdecode doesn't know")
