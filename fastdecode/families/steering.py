"""The one forward hook that the captured step applies by itself."""

from typing import Any

from torch import Tensor, nn

from fastdecode.ops.gradients import refusing_backward

_NO_GRADIENT = "steer copies its vector, so no gradient reaches it. Pass vector.detach(), or train it with a hook."


class AddVector:
    """Adds `vector` to a decoder layer's output. Pickles of steered models name this class."""

    loses_gradient = False  # `vector` is a copy of a tensor that requires one

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        steered = (hidden + self.vector.to(hidden.device)).to(hidden.dtype)
        if self.loses_gradient and steered.requires_grad:
            steered = refusing_backward(steered, [steered], _NO_GRADIENT)
        return (steered, *output[1:]) if isinstance(output, tuple) else steered


def vectors(layer: nn.Module) -> list[Tensor]:
    return [hook.vector for hook in layer._forward_hooks.values() if type(hook) is AddVector]
