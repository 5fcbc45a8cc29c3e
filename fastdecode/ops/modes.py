"""Sets torch's modes for a pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes


def plain_modes(device: torch.device) -> AbstractContextManager[None]:
    """Turn off gradients, inference mode and autocast, and make `device` current.

    The caller's modes then change no result and cause no recompilation.
    """
    differs = torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()
    if differs or (device.type == "cuda" and device.index != torch.cuda.current_device()):
        return _switched(device)
    return nullcontext()  # the usual case must be cheap, since this runs for each token


@contextmanager
def _switched(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield


def without_python_modes() -> AbstractContextManager[object]:
    """Suspend this thread's function and dispatch modes, such as a default device. Each would cause a recompilation."""
    if not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()):
        return nullcontext()
    stack = ExitStack()
    for _ in range(torch._C._len_torch_function_stack()):
        stack.enter_context(_pop_mode_temporarily())
    stack.enter_context(_disable_current_modes())
    return stack
