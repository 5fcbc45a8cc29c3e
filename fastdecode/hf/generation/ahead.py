"""Lets the host run ahead of a user's streamer, by undoing the queued step if the streamer may have changed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fastdecode.cache.store import copy_all
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.guard.watch import TensorWatch
from fastdecode.ops.modes import plain_modes

# Of recurrent state, over all rows. Copying more at each token would take longer than waiting for the streamer.
MAX_COPIED_BYTES = 1 << 27


def can_undo_steps(runner: Runner, rows: int) -> bool:
    """Whether a `Lookahead` pays. One rank of several can't use it, since the others would not repeat the step."""
    return runner.can_run_ahead and not runner.consensus and rows * runner.layout.state_bytes(0) <= MAX_COPIED_BYTES


class Lookahead:
    """Keeps the recurrent state from before each step that `scheduler` queues.

    Keys and values need no copy: the repeated step writes the same places, and what a ring lost had left the window.
    """

    def __init__(self, scheduler: Scheduler, rows: int, edits: Callable[[], int]) -> None:
        self._scheduler = scheduler
        self._edits = edits  # counts the edits of the weights, on any thread
        self._state = scheduler.store.recurrent(rows)  # growth doesn't move it
        with plain_modes(scheduler.runner.layout.device):
            self._saved = [tensor.new_empty(tensor.shape) for tensor in self._state]
        scheduler.before_queueing = partial(copy_all, self._saved, self._state)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Undo the queued step if the block uses any tensor but token ids, since that may be an edit of a weight."""
        edits = self._edits()
        with TensorWatch() as watch:
            yield
        if watch.touched or edits != self._edits():
            self.undo()

    def undo(self) -> None:
        """Take back any queued step. The rest of the call waits for each token, so at most one step is wasted."""
        if self._scheduler.queued:
            with plain_modes(self._scheduler.runner.layout.device):
                copy_all(self._state, self._saved)
        self._scheduler.drop_queued()
