"""Sets torch's modes for a pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch


def plain_modes(device: torch.device) -> AbstractContextManager[None]:
    """The same modes whatever the caller's are, so that they change no result and cause no recompilation."""
    if device.type == "cpu" and not (torch.is_grad_enabled() or torch.is_inference_mode_enabled()):
        return _switched(device) if torch.is_autocast_enabled("cpu") else nullcontext()  # it is asked for each token
    return _switched(device)


@contextmanager
def _switched(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
