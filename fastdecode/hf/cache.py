"""Our state, as a transformers cache."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from fastdecode.blocks.positions import Rotary
from fastdecode.cache import storage
from fastdecode.cache.layout import Layout
from fastdecode.engine import prompts
from fastdecode.engine.engine import Engine
from fastdecode.engine.session import Session
from fastdecode.engine.step import plain_modes
from fastdecode.hf.interrupts import uninterrupted
from fastdecode.hf.layer_state import LayerState, Views
from fastdecode.hf.ledger import UNKNOWN, Ledger

PICKLE_FORMAT = 1


class Cache(transformers.Cache):
    """The state of a batch of texts. It takes its model and batch size from its first use."""

    is_compileable = False  # keeps masks 2-D, and transformers' own compiling off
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
        if not self._session.interrupted:  # in the middle of a step, the lengths are behind the keys
            state.wipe_unfilled(self._session.lengths)
        with torch.inference_mode(False):
            views, layers = iter(state.filled(longest)), []
        for specs in state.layout.layers:
            named = Views({name: next(views) for name in specs})
            usual = {name: named.get(name) for name in ("keys", "values", "conv", "ssm")}
            window = getattr(specs.get("keys"), "window", None)
            layers.append(LayerState(**usual, states=named, sliding_window=window, columns=self._ledger.columns))
        return layers

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
        for layer in self.layers:
            yield layer.keys, layer.values, torch.tensor(layer.sliding_window) if layer.is_sliding else None

    @property
    def is_linear(self) -> list[bool]:
        layers = self._session.layout.layers if self._session else ()
        return [bool(specs) and "keys" not in specs for specs in layers]

    @property
    def is_croppable(self) -> bool:
        return self._session is not None and self._session.layout.can_forget(1 << 62)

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

    @uninterrupted()
    def reset(self) -> None:
        Cache.__init__(self)

    @uninterrupted()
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

    @uninterrupted()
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

    def _bind(self, model: Any, engine: Engine, batch: int, layout: Layout | None = None) -> Session:
        self._check_fits(model, batch)
        fits = self._session is not None and self._session.layout.serves(engine.layout)
        if self._session is None or not (self._ledger.columns or (fits and batch == self.batch_size)):
            self._session, self._ledger = Session(layout or engine.layout, batch, engine.pool), Ledger.empty(batch)
        elif not fits:
            mine, theirs = self._session.layout, engine.layout
            raise ValueError(
                f"fastdecode: this cache was filled by another model, or before this one changed: it has "
                f"{len(mine.layers)} layers in {mine.dtype} on {mine.device}, and the model has "
                f"{len(theirs.layers)} in {theirs.dtype} on {theirs.device}"
            )
        self._session.join(engine.pool)
        self._model = weakref.ref(model)
        return self._session

    def _checkpoint(self, engine: Engine, rows: Sequence[int] | None = None) -> Callable[[], None]:
        """A function that makes the cache again what it is now. With `rows`, it restores only their states."""
        session, ledger, positions = self._session, self._ledger, engine.decoder.positions
        if session is None or not ledger.columns:
            return self.reset
        restore_state = session.checkpoint(isinstance(positions, Rotary) and positions.switches_once, rows)

        def restore() -> None:
            restore_state()
            self._session, self._ledger = session, ledger

        return restore if rows is None else restore_state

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
            else:
                warnings.warn(
                    "fastdecode: the text has passed LongRoPE's original length, and can't be read again, since the "
                    "cache doesn't know its ids. Pass the whole text as input_ids.",
                    stacklevel=2,
                )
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
