"""Keeps a packed head or embedding out of an adapter's file.

PEFT saves every `state_dict` entry under an adapted head or embedding, in case it was resized or trained. A packed one
can be neither, and safetensors can't write it. So in a `state_dict` that entry's name starts with "packed.".
"""

from typing import Any

from fastdecode.quantization.tensor import PackedTensor

_ASIDE = "packed."


def _names(model: Any) -> list[str]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    adapted = [end for end in ends if hasattr(end, "base_layer") and isinstance(end.base_layer.weight, PackedTensor)]
    return [f"{name}.base_layer.weight" for name, each in model.named_modules() if each in adapted] if adapted else []


def set_aside(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `state_dict` hook that adds the prefix. Pickles name this function: keep its name and its module."""
    for name in _names(model):
        state[prefix + _ASIDE + name] = state.pop(prefix + name)


def put_back(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` hook that removes the prefix. Pickles name this function: keep its name and its module."""
    for key in [key for key in state if key.startswith(prefix + _ASIDE)]:
        state[prefix + key.removeprefix(prefix + _ASIDE)] = state.pop(key)


def install(model: Any) -> None:
    if set_aside not in model._state_dict_hooks.values():
        model._register_state_dict_hook(set_aside)  # the public method marks the function, which a pickle doesn't keep
        model.register_load_state_dict_pre_hook(put_back)
