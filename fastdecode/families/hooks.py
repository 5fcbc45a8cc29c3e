"""Tells hooks that can change what a module computes from those that transformers and accelerate leave behind."""

from typing import Any

from torch import nn


def _harmless(hook: Any) -> bool:
    records_outputs = getattr(hook, "__module__", "").startswith("transformers.utils.output_capturing")
    return records_outputs or getattr(hook, "__name__", "").startswith("make_inputs_require_grad")


def has_hooks(module: nn.Module) -> bool:
    return not all(map(_harmless, (*module._forward_hooks.values(), *module._forward_pre_hooks.values())))


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance's forward was replaced by more than accelerate's move of the inputs to its device."""
    if "forward" not in vars(module):
        return False
    hook = getattr(module, "_hf_hook", None)
    only_moves_inputs = type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", False)
    inner = getattr(module, "_old_forward", None) if only_moves_inputs else module.forward
    return getattr(inner, "__func__", None) is not type(module).forward


def is_intercepted(module: nn.Module) -> bool:
    return has_hooks(module) or has_own_forward(module)
