"""What `Cache.layers` shows of one layer."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


def _assign(name: object, view: Tensor | None, value: Any) -> None:
    if view is None or not isinstance(value, Tensor) or value.shape != view.shape:
        held, given = (tuple(each.shape) if isinstance(each, Tensor) else each for each in (view, value))
        raise ValueError(
            f"fastdecode: a cache's state {name!r} can't change from {held} to {given}; only its values can"
        )
    if value is not view:
        view.copy_(value.clone())  # it may be another view of the same memory


class Views(dict[Any, Tensor]):
    """Assigning to an item copies into the cache."""

    def __setitem__(self, name: Any, value: Tensor) -> None:
        _assign(name, self.get(name), value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Views, (dict(self),)


@dataclass
class LayerState:
    """Views of one layer's state. Editing one in place, or assigning to it, edits the cache. What it lacks is None."""

    keys: Tensor | None = None  # (batch, kv_heads, tokens, head_dim); a row's token p is at p % window
    values: Tensor | None = None
    conv: Tensor | None = None  # (batch, taps, channels), the latest inputs, oldest first
    ssm: Tensor | None = None  # fp32, in stock's shape: for Mamba2, (batch, heads, head_dim, state_size)
    states: dict[str, Tensor] = field(default_factory=Views)  # all of them by name, a user's own recurrence's too
    sliding_window: int | None = None
    columns: int = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            _assign(name, getattr(self, name), value)
        else:
            super().__setattr__(name, value)

    # The same, under the names and in the layout of transformers' own layers.

    @property
    def conv_states(self) -> Views:
        return Views({} if self.conv is None else {0: self.conv.transpose(1, 2)})

    @property
    def recurrent_states(self) -> Views:
        return Views({} if self.ssm is None else {0: self.ssm})

    @property
    def is_sliding(self) -> bool:
        return self.sliding_window is not None

    @property
    def is_initialized(self) -> bool:
        return True

    def get_seq_length(self) -> int:
        return self.columns

    def get_max_length(self) -> int:
        return self.sliding_window or -1
