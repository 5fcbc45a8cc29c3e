"""`quantize`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastdecode import families
from fastdecode.blocks.attention import Attention
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.mamba import Mamba
from fastdecode.blocks.moe import Moe
from fastdecode.blocks.projection import Foreign, Plain
from fastdecode.checkpoints import stock_loaded
from fastdecode.errors import Obstacle
from fastdecode.families.audit import holds
from fastdecode.families.shards import is_sharded
from fastdecode.hf.runtime import ATTRIBUTE, inner_model, runtime_of
from fastdecode.hf.saving import mark_quantised
from fastdecode.quantization.tensor import TRANSPOSED, PackedTensor

Model = TypeVar("Model")

PACKINGS = ("int8", "int4")
_LARGEST = torch.finfo(torch.float16).max / 2


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Old pickles of quantised models name this function: keep its name and its module."""
    raise ValueError(
        "fastdecode: a quantised model that an earlier release pickled can't be saved as it is. Nothing was written. "
        "Call fastdecode.hf.saving.mark_quantised(model), and save it again."
    )


def _plan(decoder: Decoder, packing: str) -> Callable[[Tensor], str | None]:
    """A function that gives a parameter's packing, or None if it stays as it is.

    Errors in keys, values and logits cost the most, so they stay at 8 bits, and the queries with them to share one
    launch. Routers and Mamba's Δ, B and C are small and sensitive, and stay as they are.
    """
    parts = list(decoder.parts())
    finer, spared = (
        [decoder.embedding, decoder.head, *([decoder.layer_inputs.table] if decoder.layer_inputs else [])],
        [],
    )
    for part in parts:
        if isinstance(part, Attention):
            finer += part.qkv
        if isinstance(part, Mamba):
            spared += [part.select, part.widen]
        if isinstance(part, Moe):
            spared += [part.router.logits, *([part.shared_gate] if part.shared_gate else [])]
    if foreign := next((part for part in parts if isinstance(part, Foreign)), None):
        name = type(foreign.module).__name__
        raise ValueError(
            f"fastdecode: can't quantise a model with a {name} that is hooked, wrapped or already quantised"
        )
    if any(isinstance(part, Plain) and part.weight.packed for part in parts):
        raise ValueError("fastdecode: this model is already quantised. Start from its unquantised checkpoint.")

    def among(chosen: Iterable[object]) -> Callable[[Tensor], bool]:
        return holds([part.weight.matrix for part in chosen if isinstance(part, Plain)])

    is_matrix, is_finer, is_spared = among(parts), among(finer), among(spared)
    return lambda weight: (
        None if is_spared(weight) or not is_matrix(weight) else "int8" if is_finer(weight) else packing
    )


def quantize(model: Model, dtype: str) -> Model:
    """Quantise `model`'s weights in place, to "int8" or "int4", and return it. It needs no data.

    It works before or after `patch`. The original weights are freed, layer by layer. The model's ordinary forward
    still works, adapters can be trained on it, and `save_pretrained` writes it packed.
    """
    if dtype not in PACKINGS:
        raise ValueError(f"fastdecode: quantize takes {' or '.join(map(repr, PACKINGS))}, got {dtype!r}")
    inner = inner_model(model)
    families.check_model_type(getattr(getattr(inner, "config", None), "model_type", None), type(inner).__name__)
    if any(map(is_sharded, inner.parameters())):
        raise ValueError("fastdecode: can't quantise a model that from_pretrained has sharded. Use fastdecode.load.")
    if ATTRIBUTE not in vars(inner):
        stock_loaded.check_weights(inner)
    try:
        plan = _plan(families.read(inner), dtype)
    except Obstacle as obstacle:
        raise ValueError(f"fastdecode: can't quantise this model, because {obstacle}") from None
    owners: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)  # a tied weight has several
    packings: dict[int, str] = {}
    for prefix, module in inner.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.numel() and plan(parameter):
                if not all(abs(float(bound)) < _LARGEST for bound in parameter.detach().aminmax()):
                    raise ValueError(f"fastdecode: can't quantise {prefix}.{name}: it holds nan, inf or huge values")
                owners[parameter.data_ptr()].append((module, name))
                packings[parameter.data_ptr()] = (
                    f"{plan(parameter)}{TRANSPOSED * getattr(module, 'is_transposed', False)}"
                )
    del parameter
    if ATTRIBUTE in vars(inner):
        runtime_of(inner).release()
    mark_quantised(inner)  # first, so that an interrupted call leaves a model that saves
    with torch.inference_mode(False), torch.no_grad():
        for address, places in tqdm(owners.items(), f"fastdecode: quantising to {dtype}", unit=" weights", leave=False):
            packed = nn.Parameter(PackedTensor.of(getattr(*places[0]), packings[address]), requires_grad=False)
            for module, name in places:
                setattr(module, name, packed)
    inner.hf_quantizer.describe(inner)
    return model
