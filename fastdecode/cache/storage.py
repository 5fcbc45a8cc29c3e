"""A store's texts as plain values and tensors, for pickles. What this writes must load in every later release."""

from typing import Any

import torch

from fastdecode.cache.layout import KV, Layout, Recurrent, Spec
from fastdecode.cache.store import Store


def dump(store: Store, lengths: list[int]) -> dict[str, Any]:
    layout = store.layout
    store.wipe_unfilled(lengths)
    views = iter(store.filled(slice(len(lengths)), max(lengths)))

    def entry(spec: Spec) -> dict[str, Any]:
        kind = {"kind": "kv", "window": spec.window} if isinstance(spec, KV) else {"kind": "recurrent"}
        return {**kind, "tensor": next(views).detach().clone(memory_format=torch.contiguous_format)}

    return {
        "lengths": list(lengths),
        "layers": [{name: entry(spec) for name, spec in layer.items()} for layer in layout.layers],
        "vocabulary": layout.vocabulary,
        "frequencies": layout.frequencies,
        "biased_heads": layout.biased_heads,
        "like": torch.empty(0, dtype=layout.dtype, device=layout.device),  # torch.load's map_location moves it too
        "places": [torch.empty(0, device=device) for device in layout.places],
    }


def describe(stored: dict[str, Any]) -> tuple[Layout, list[int]]:
    def spec(entry: dict[str, Any]) -> Spec:
        shape = entry["tensor"].shape
        return KV(shape[1], shape[3], entry["window"]) if entry["kind"] == "kv" else Recurrent(tuple(shape[1:]))

    layers = tuple({name: spec(entry) for name, entry in layer.items()} for layer in stored["layers"])
    sizes = (stored["vocabulary"], stored["frequencies"], stored["biased_heads"])
    places = tuple(like.device for like in stored.get("places", ()))
    if set(places) == {stored["like"].device}:  # map_location has put them all on one device
        places = ()
    return Layout(layers, *sizes, stored["like"].dtype, stored["like"].device, places), stored["lengths"]


def load(stored: dict[str, Any], store: Store) -> None:
    entries = (entry for layer in stored["layers"] for entry in layer.values())
    lengths = stored["lengths"]
    for view, entry in zip(store.filled(slice(len(lengths)), max(lengths)), entries, strict=True):
        view.copy_(entry["tensor"])
