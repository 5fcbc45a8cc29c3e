"""What the engine must settle with the other ranks of a split model. For a whole model, all of it does nothing."""

from collections.abc import Callable, Sequence

import torch

from fastdecode.ops.registry import triton_kernels
from fastdecode.parallel.link import Group


class Consensus:
    def __init__(self, group: Group | None) -> None:
        self._group = group

    def __bool__(self) -> bool:
        return self._group is not None

    def most(self, doing: str, numbers: Sequence[int], details: object = None) -> list[int]:
        """Each number's largest value on any rank. Raises unless all ranks are `doing` this, with these `details`."""
        return [*map(max, self._group.link.agree(doing, details, numbers))] if self._group else [*numbers]

    def least(self, doing: str, number: int) -> int:
        return -self.most(doing, [-number])[0]

    def all(self, doing: str, holds: bool) -> bool:
        return bool(self.least(doing, holds))

    def finished(self) -> Callable[[], None]:
        """A function that waits for the device's queued work, and raises if a rank has left it waiting."""
        return self._group.link.finished() if self._group else _nothing

    def awaited(self, function: Callable[[], object]) -> Callable[[], object]:
        def run() -> None:
            function()
            self.finished()()

        return run if self else function

    def share_tuning(self, device: torch.device) -> bool:
        """Give all ranks the same tuned kernels, so that they choose the same experts. Returns whether any changed."""
        if not self._group or device.type != "cuda":
            return False
        choices = triton_kernels("tuning_cache").choices(device)
        each = self._group.link.gather("shares its tuned kernels", choices.names)
        choices.names = {shape: name for names in reversed(each) for shape, name in names.items()}
        return any(names != choices.names for names in each)


def _nothing() -> None:
    pass
