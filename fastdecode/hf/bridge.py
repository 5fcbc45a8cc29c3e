"""Moves state between our cache and transformers' DynamicCache and StaticCache.

Theirs keep a slot for every column, padding included, and ours one for every real token.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from fastdecode.cache.layout import KV, Layout
from fastdecode.engine.session import Session
from fastdecode.errors import Obstacle
from fastdecode.hf.ledger import Ledger


def check_layout(layout: Layout) -> None:
    if others := {name for layer in layout.layers for name in layer} - {"keys", "values", "conv", "ssm"}:
        raise Obstacle(f"a stock cache has no place for the states {sorted(others)}")


def check_convertible(stock: Any) -> None:
    if type(stock) not in (DynamicCache, StaticCache):
        raise Obstacle(f"the cache is a {type(stock).__name__}")
    if stock.offloading:
        raise Obstacle("the cache is offloaded")


def columns_in(stock: Any) -> int:
    lengths = (layer.get_seq_length() for layer in stock.layers if getattr(layer, "keys", None) is not None)
    return max(map(int, lengths), default=0)


def is_empty(stock: Any) -> bool:
    recurrent = (any(layer.has_previous_state.values()) for layer in stock.layers if hasattr(layer, "conv_states"))
    return not columns_in(stock) and not any(recurrent)


def tensors_of(stock: Any) -> list[Tensor]:
    found = []
    for layer in stock.layers:
        found += [getattr(layer, "keys", None), getattr(layer, "values", None)]
        found += [getattr(layer, name)[0] for name in ("conv_states", "recurrent_states") if hasattr(layer, name)]
    return [tensor for tensor in found if tensor is not None and tensor.numel()]


def read(stock: Any, session: Session, fed: Tensor) -> None:
    """Replace the session's texts by those in `stock`, whose real columns are `fed` (batch, columns)."""
    lengths, position = fed.sum(1), fed.cumsum(1) - 1
    columns = fed.shape[1]
    state = session.reserve(max(1, int(lengths.max())))
    copies: list[tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor] | None]] = []
    for index, (specs, tensors) in enumerate(zip(state.layout.layers, state.buffers.layers, strict=True)):
        layer = stock.layers[index] if index < len(stock.layers) else None
        for name, spec in specs.items():
            ours, theirs = tensors[name], _stock_tensor(layer, name)
            shape = ours.shape if theirs is None or not isinstance(spec, KV) else spec.shape(len(ours), theirs.shape[2])
            if theirs is None or theirs.shape[:2] != shape[:2] or theirs.shape[-1] != shape[-1]:
                raise ValueError(
                    f"fastdecode: this cache is from another model or batch size: layer {index} should hold {name} "
                    f"of shape {tuple(shape)}, and holds {None if theirs is None else tuple(theirs.shape)}"
                )
            if not isinstance(spec, KV):
                copies.append((ours, theirs, None))
                continue
            first = columns - min(columns, theirs.shape[2])  # a windowed layer holds only its last columns
            needed = fed & (position > lengths[:, None] - spec.window) if spec.window else fed
            if needed[:, :first].any():
                raise Obstacle("the stock cache has dropped keys that are still inside the window")
            row, column = needed.nonzero(as_tuple=True)
            copies.append((ours, theirs, (row, position[row, column] % ours.shape[2], column - first)))
    for ours, theirs, where in copies:  # only now that nothing can fail
        if where is None:
            ours.copy_(theirs.detach())
        else:
            row, slot, column = where
            ours[row, :, slot] = theirs.detach()[row, :, column].to(ours)
    session.set_lengths(lengths.tolist())


def _stock_tensor(layer: Any, name: str) -> Tensor | None:
    if name in ("keys", "values"):
        held = getattr(layer, name, None)
        return held if held is not None and held.dim() == 4 else None
    held = getattr(layer, "conv_states" if name == "conv" else "recurrent_states", {0: None})[0]
    return held.transpose(1, 2) if held is not None and name == "conv" else held


def write(session: Session, ledger: Ledger, stock: Any, config: Any, start: int) -> None:
    """Append the columns from `start` on to `stock`, which holds those before them."""
    state, count = session.state, ledger.columns - start
    if not count:
        return
    if not stock.layers:  # a bare DynamicCache() doesn't know which layers are recurrent or windowed
        vars(stock).update(vars(DynamicCache(config=config)))
    device, dtype = state.layout.device, state.layout.dtype
    position = (ledger.fed.cumsum(1) - 1)[:, start:].to(device)
    fed, lengths = ledger.fed[:, start:].to(device), state.buffers.lengths[:, None]
    for index, tensors in enumerate(state.buffers.layers):
        if "keys" in tensors:
            slots = tensors["keys"].shape[2]
            held = (fed & (position >= lengths - slots))[:, None, :, None]
            slot = (position % slots)[:, None, :, None]
            stock.update(*(tensors[name].take_along_dim(slot, 2).where(held, 0) for name in ("keys", "values")), index)
        if "conv" in tensors:
            conv = tensors["conv"].transpose(1, 2).to(dtype)
            # Stock counts the columns that it is given, and keeps only the last few.
            stock.update_conv_state(conv[:, :, -1:].expand(-1, -1, count), index, conv_kernel_size=conv.shape[2])
            stock.layers[index].conv_states[0].copy_(conv)
        if "ssm" in tensors:
            stock.update_recurrent_state(tensors["ssm"], index)


def checksum(stock: Any) -> Tensor:
    """Changes when anyone edits, reorders or extends the cache."""
    return torch.cat([tensor.detach().flatten(1).sum(1, dtype=torch.float32).cpu() for tensor in tensors_of(stock)])
