"""Decides, on the user's card, whether a model's steps use dependent launch. See `kernels.launch.dependent`."""

import logging
import os
from collections.abc import Callable
from functools import partial

import torch

from fastdecode.engine import selfcheck
from fastdecode.engine.capture import Capture
from fastdecode.engine.report import Launches, Report
from fastdecode.ops.registry import triton_kernels

SWITCH = "FASTDECODE_DEPENDENT_LAUNCH"
_COMPARISONS = 3  # of `selfcheck.CALLS` calls each
_TIMINGS = 5
_MARGIN = 0.99  # plain launches keep their place against a gain that is only noise

_logger = logging.getLogger(__name__)


def why_unavailable(backend: str, device: torch.device, traced: bool) -> str | None:
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if traced:
        return "the step calls modules"
    on_nvidia = backend == "triton" and device.type == "cuda" and not torch.version.hip
    if not on_nvidia or torch.cuda.get_device_capability(device) < (9, 0):
        return "dependent launch needs our kernels on an NVIDIA GPU of sm_90 or later"
    return None


def _dependently(function: Callable[[], object]) -> None:
    """The switch belongs to a thread, so it is set by whichever one records the step."""
    with triton_kernels("launch").dependent():
        function()


def _same_bits(first: selfcheck.Outcome, second: selfcheck.Outcome) -> bool:
    return all(torch.equal(first[name].view(torch.uint8), second[name].view(torch.uint8)) for name in first)


class _Either(Capture):
    """A step captured both ways. If a later step rules dependent launch out, this one gives it up too."""

    def __init__(self, plain: Capture, dependent: Capture, report: Report) -> None:
        self._plain, self._dependent, self._report = plain, dependent, report
        self.method, self.replayed = dependent.method, dependent.replayed

    def __call__(self) -> None:
        chosen = self._dependent if self._report.launches and self._report.launches.dependent else self._plain
        chosen()
        self.compiled, self.replayed = chosen.compiled, chosen.replayed


def choose(
    *,
    plain: Capture,
    function: Callable[[], object],
    capture: Callable[[Callable[[], object]], Capture],
    outcome: Callable[[list[Capture]], selfcheck.Outcome],
    seconds: Callable[[Capture], float],
    device: torch.device,
    report: Report,
) -> Capture:
    """What should run in place of `plain`, the checked result of `capture(function)`.

    A model's first step is compared and timed, and that decides. Each later step is only compared.
    """
    expected = outcome([plain])
    try:
        variant = partial(_dependently, function)
        triton_kernels("launch").compile_ahead(variant)
        dependent = capture(variant)
        equal = all(_same_bits(outcome([dependent]), expected) for _ in range(_COMPARISONS))
        if equal:
            selfcheck.prove([dependent], device)
            report.launches = report.launches or _faster(plain, dependent, seconds)
        else:
            report.launches = Launches(False, "dependent launch gave other results")
    except Exception as error:  # the step is sound without it, so this is no fallback
        _logger.info("dependent launch failed", exc_info=True)
        message = next(iter(str(error).strip().splitlines()), "")
        report.launches = Launches(False, f"dependent launch failed ({type(error).__name__}: {message})")
        error.__traceback__ = None  # its frames would keep the caller's cache alive until the next garbage collection
    return _Either(plain, dependent, report) if report.launches.dependent else plain


def _faster(plain: Capture, dependent: Capture, seconds: Callable[[Capture], float]) -> Launches:
    """They take turns, so that a card whose clock is still rising favours neither."""
    before, after = map(min, zip(*((seconds(plain), seconds(dependent)) for _ in range(_TIMINGS)), strict=True))
    times = f"a step took {after * 1e3:.3f} ms with dependent launch and {before * 1e3:.3f} ms without"
    return Launches(after < _MARGIN * before, f"{times}, with equal results")
