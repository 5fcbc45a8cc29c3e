"""Our state, as a transformers cache."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from fastdecode.blocks.positions import Rotary
from fastdecode.cache import storage
from fastdecode.engine import prompts
from fastdecode.engine.engine import Engine
from fastdecode.engine.session import Session
from fastdecode.engine.step import plain_modes
from fastdecode.hf.ledger import UNKNOWN, Ledger

PICKLE_FORMAT = 1


@dataclass(frozen=True)
class LayerState:
    """Views of one layer's state: editing them in place edits the cache. What the layer lacks is None."""

    keys: Tensor | None = None  # (batch, kv_heads, slots, head_dim); a row's token p is in slot p % window
    values: Tensor | None = None
    conv: Tensor | None = None  # (batch, taps, channels), the latest inputs, oldest first
    ssm: Tensor | None = None  # fp32, in stock's shape: for Mamba2, (batch, heads, head_dim, state_size)
    states: dict[str, Tensor] = field(default_factory=dict)  # all of them by name, a user's own recurrence's too


class Cache(transformers.Cache):
    """The state of a batch of texts. It takes its model and batch size from its first use."""

    is_compileable = False  # keeps masks 2-D, and transformers' own compiling off
    is_croppable = False
    offloading = False

    def __init__(self) -> None:
        self._session: Session | None = None
        self._ledger = Ledger.empty(0)
        self._model: weakref.ref[Any] | None = None

    # What users and transformers call.

    @property
    def layers(self) -> list[LayerState]:
        if self._session is None:
            return []
        state, longest = self._session.state, self._session.longest
        state.shown = True
        state.wipe_unfilled(self._session.lengths)
        views = iter(state.filled(longest))
        named = ({name: next(views) for name in layer} for layer in state.layout.layers)
        return [
            LayerState(each.get("keys"), each.get("values"), each.get("conv"), each.get("ssm"), each) for each in named
        ]

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row's state holds. Padding is not among them."""
        return list(self._session.lengths) if self._session else []

    @property
    def batch_size(self) -> int:
        return len(self.lengths) or -1

    @property
    def is_initialized(self) -> bool:
        return self._session is not None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """How many columns, padding included, the cache has seen."""
        return self._ledger.columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def __len__(self) -> int:
        return len(self._session.layout.layers) if self._session else 0

    def __repr__(self) -> str:
        return f"fastdecode.Cache(columns={self._ledger.columns}, lengths={self.lengths})"

    def reset(self) -> None:
        Cache.__init__(self)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._session is None:
            return
        rows = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(beam_idx).cpu()]
        if len(rows) == self.batch_size:
            self._session.reorder(rows)
        else:
            self._session = self._session.fork(rows)
        self._ledger = self._ledger.rows(rows)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.lengths), device="cpu").repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last -n columns, or for a positive n all but the first n."""
        ledger, session, count = self._ledger, self._session, int(tokens_to_remove)
        columns = min(count, ledger.columns) if count > 0 else max(0, ledger.columns + count)
        if session is None or columns == ledger.columns:
            return
        if not session.layout.can_forget(session.longest):
            raise ValueError("fastdecode: this cache can't be cropped, since SSM state and a full window have no past")
        session.set_lengths(ledger.fed[:, :columns].sum(1).tolist())
        self._ledger = Ledger(ledger.ids[:, :columns], ledger.fed[:, :columns], ledger.skipped[:, :columns])

    def activate_past_recording(self, **kwargs: Any) -> None:
        """`crop` needs no recording where it works at all."""

    def _refuse_stock_code(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "fastdecode: a fastdecode.Cache reached stock model code. Pass it to the patched model itself, "
            "not to an unpatched model or to an inner module."
        )

    update = get_mask_sizes = has_previous_state = get_conv_state = get_recurrent_state = _refuse_stock_code

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        twin = Cache()
        twin._session = self._session and self._session.fork()
        twin._ledger, twin._model = self._ledger, self._model
        return twin

    def __copy__(self) -> "Cache":
        return self.__deepcopy__({})

    def __getstate__(self) -> dict[str, Any]:
        session = self._session
        self._check_whole()
        stored = storage.dump(session.state, session.lengths) if session else None
        return {"format": PICKLE_FORMAT, "state": stored, "ledger": vars(self._ledger)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] > PICKLE_FORMAT:
            raise ValueError(f"fastdecode: this cache has format {stored['format']}, which needs a newer fastdecode")
        self.reset()
        self._ledger = Ledger(**{name: tensor.cpu() for name, tensor in stored["ledger"].items()})
        if stored["state"]:
            layout, lengths = storage.describe(stored["state"])
            self._session = Session(layout, len(lengths), None)
            storage.load(stored["state"], self._session.reserve(max(1, *lengths)))
            self._session.set_lengths(lengths)

    # What the patched model calls.

    def _check_whole(self) -> None:
        if self._session and self._session.interrupted:
            raise ValueError("fastdecode: this cache was interrupted in the middle of a step, and can't be used again")

    def _check_fits(self, model: Any, batch: int) -> None:
        self._check_whole()
        if not self._ledger.columns:
            return
        if self._model is not None and self._model() is not model:
            raise ValueError("fastdecode: this cache was filled by another model")
        if batch != self.batch_size:
            raise ValueError(f"fastdecode: the cache has batch size {self.batch_size}, but the input has {batch}")

    def _bind(self, model: Any, engine: Engine, batch: int) -> Session:
        self._check_fits(model, batch)
        if self._session is None or not self._ledger.columns:
            self._session, self._ledger = Session(engine.layout, batch, engine.pool), Ledger.empty(batch)
        if self._session.layout != engine.layout:
            mine, theirs = self._session.layout, engine.layout
            raise ValueError(
                f"fastdecode: this cache was filled by another model, or before this one changed: it has "
                f"{len(mine.layers)} layers in {mine.dtype} on {mine.device}, and the model has "
                f"{len(theirs.layers)} in {theirs.dtype} on {theirs.device}"
            )
        self._session.join(engine.pool)
        self._model = weakref.ref(model)
        return self._session

    @contextmanager
    def _atomic(self, engine: Engine) -> Iterator[None]:
        """If the block raises, the cache is as it was before it."""
        ledger, positions = self._ledger, engine.decoder.positions
        try:
            if self._session is None or not ledger.columns:
                yield
            else:
                with self._session.atomic(may_restart=isinstance(positions, Rotary) and positions.switches_once):
                    yield
        except BaseException:
            self._ledger = ledger
            if not ledger.columns:
                self.reset()
            raise

    def _feed(
        self,
        engine: Engine,
        inputs: Tensor,
        new: Ledger,
        *,
        revived: Tensor | None = None,
        keep: int = 1,
        more: int = 0,
    ) -> Tensor:
        """Take in the `revived` earlier tokens and then `inputs`, which `new` describes. `more` tokens may follow."""
        session, past, positions = self._session, self._ledger, engine.decoder.positions
        assert session is not None
        ledger = (past if revived is None else past.settled(revived)) + new
        lengths = ledger.fed.sum(1).tolist()
        session.reserve(max(lengths), more)
        if isinstance(positions, Rotary) and positions.switches(session.lengths, lengths):
            held = ledger.fed[:, : past.columns]
            if (past.ids[held] != UNKNOWN).all():
                session.restart()
                revived = held
        real = new.fed
        if revived is not None and revived.any():
            first = int(revived.any(0).nonzero()[0])
            earlier = past.ids[:, first:].to(engine.layout.device)
            if inputs.dim() == 3:
                with plain_modes(engine.layout.device):
                    earlier = engine.decoder.embed(earlier, engine.now)
            inputs, real = torch.cat([earlier, inputs.to(earlier)], dim=1), torch.cat([revived[:, first:], real], dim=1)
        if not past.columns and inputs.dim() == 2 and keep == 1 and real.any(1).all():
            logits = prompts.take_in(engine, session, inputs, real)
        else:
            logits = session.feed(engine, inputs, real, keep)
        self._ledger = ledger
        return logits
