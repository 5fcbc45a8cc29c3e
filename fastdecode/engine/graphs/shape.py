"""The sizes of a pass that decide its kernels, so that each kind of pass is checked only once."""

from dataclasses import dataclass, replace

from fastdecode.cache.layout import SMALLEST_BUCKET, UNROUNDED, Dtypes
from fastdecode.ops.delta import SHORTEST_SCAN

# A larger pass takes the same kernels as one of these sizes.
MOST_TOKENS = 512
_MOST_LOGITS = 32  # rows
_MOST_CAPACITY = 8192


@dataclass(frozen=True)
class Shape:
    """What decides which kernels a pass launches. Without tokens, it runs the head and picks."""

    batch: int
    tokens: int = 0
    logits: int = 1  # columns that go through the head
    capacity: int = SMALLEST_BUCKET
    verifies: bool = False
    page_size: int = 0  # if a row has several pages
    logprobs: bool = False
    scores: bool = False
    replays: bool = False
    late: bool = False  # the pick is the late one
    packed: bool = False  # the rows are packed, and `tokens` is the longest
    dtypes: Dtypes = UNROUNDED  # of the state

    def bounded(self) -> "Shape":
        """This shape, cut down to sizes that are cheap to check and launch the same kernels."""
        fewest = SHORTEST_SCAN if self.tokens >= SHORTEST_SCAN else 2
        tokens = self.tokens if self.verifies else min(self.tokens, max(fewest, MOST_TOKENS // self.batch))
        logits = self.logits if self.verifies else min(self.logits, max(1, _MOST_LOGITS // self.batch))
        return replace(self, tokens=tokens, logits=logits, capacity=min(self.capacity, _MOST_CAPACITY))

    def kind(self, has_experts: bool) -> tuple[object, ...]:
        """A key that shapes share if they launch the same kernels. Those change at powers of two, or with experts."""
        shape = self.bounded()
        rows, logits = shape.batch * shape.tokens, shape.batch * shape.logits
        size = rows if has_experts and rows <= 64 else (rows - 1).bit_length()
        stepping = (shape.batch, shape.capacity) if shape.tokens == 1 else shape.batch == 1
        return (
            shape.tokens > 0,
            shape.tokens >= SHORTEST_SCAN,
            size,
            (logits - 1).bit_length(),
            stepping,
            self.verifies,
            self.page_size,
            self.logprobs,
            self.scores,
            self.replays,
            self.late,
            self.packed,
            self.dtypes,
        )
