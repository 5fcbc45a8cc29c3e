"""Reads how a checkpoint is quantised from its settings, and refuses every setting that isn't listed here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fastdecode.errors import CheckpointError
from fastdecode.quantization.grouped import GROUPS

Settings = Mapping[str, Any]

STOCK_METHODS = ("bitsandbytes", "torchao", "hqq", "fastdecode")  # `from_pretrained` loads these correctly


class Rule(NamedTuple):
    """One way in which a checkpoint's matrices are quantised. A matrix's own tensors show which rule it follows."""

    kind: str  # "int", "fp8", "nvfp4" or "mxfp4"
    bits: int
    rows: int  # that share a scale; 0 is all of them
    columns: int  # likewise
    asymmetric: bool = False  # it must have zero points
    reordered: bool = False  # it must say which group each input is in


@dataclass(frozen=True)
class Scheme:
    method: str  # "compressed-tensors", "modelopt", "fp8", "mxfp4", "awq", "gptq" or "gptq_v2"
    rules: tuple[Rule, ...]


PLAIN = Scheme("plain", ())  # nothing is quantised


class _Refused(Exception):
    pass


def _one_of(settings: Settings, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    value = getattr(value, "value", value)  # settings that were never saved may hold enums
    value = value.lower() if isinstance(value, str) else value
    if value not in list(allowed):
        raise _Refused(f"its {key} is {settings.get(key)!r}, and fastdecode reads {', '.join(map(str, allowed))}")
    return value


def _group(settings: Settings) -> int:
    return max(0, _one_of(settings, "group_size", (*GROUPS[:-1], -1)))


def _block(settings: Settings, key: str) -> tuple[int, int]:
    rows, columns = settings[key]
    if not isinstance(rows, int) or rows < 1 or columns not in GROUPS[:-1]:
        raise _Refused(f"its {key} is {settings[key]}, and fastdecode reads blocks of {GROUPS[:-1]} columns")
    return rows, columns


_NVFP4, _MXFP4 = Rule("nvfp4", bits=4, rows=1, columns=16), Rule("mxfp4", bits=4, rows=1, columns=32)
_COMPRESSED_FORMATS = (
    *("dense", "naive-quantized", "float-quantized", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_MODELOPT = {
    "fp8": Rule("fp8", bits=8, rows=0, columns=0),
    "fp8_per_channel_per_token": Rule("fp8", bits=8, rows=1, columns=0),
    "fp8_pb_wo": Rule("fp8", bits=8, rows=128, columns=128),
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
}


def _compressed_rule(weights: Settings) -> Rule:
    bits, kind = _one_of(weights, "num_bits", (4, 8), default=8), _one_of(weights, "type", ("int", "float"), "int")
    if (kind, bits) == ("float", 4):
        return _NVFP4 if _one_of(weights, "group_size", (16, 32)) == 16 else _MXFP4
    strategy = _one_of(weights, "strategy", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        rows, columns = _block(weights, "block_structure")
    else:
        rows, columns = int(strategy != "tensor"), _group(weights) if strategy == "group" else 0
    order = _one_of(weights, "actorder", (False, "weight", "static", True, "group", "dynamic"), default=False)
    return Rule(
        "int" if kind == "int" else "fp8",
        bits=bits,
        rows=rows,
        columns=columns,
        asymmetric=weights.get("symmetric") is False,
        reordered=order in (True, "group", "dynamic"),
    )


def _compressed_tensors(settings: Settings) -> Scheme:
    for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        if settings.get(key) and settings[key].get("format") != "dense":
            raise _Refused(f"it has a {key}, and fastdecode reads neither sparse nor transformed weights")
    groups = list((settings.get("config_groups") or {}).values())
    for each in (settings, *groups):
        _one_of(each, "format", _COMPRESSED_FORMATS, default="dense")
    return Scheme("compressed-tensors", tuple(_compressed_rule(each["weights"]) for each in groups if each["weights"]))


def _modelopt(settings: Settings) -> Scheme:
    settings = settings.get("quantization", settings)
    if settings["quant_algo"] is None:  # only the KV cache is quantised
        return Scheme("modelopt", ())
    mixed = _one_of(settings, "quant_algo", (*_MODELOPT, "mixed_precision")) == "mixed_precision"
    layers = settings["quantized_layers"].values() if mixed else [settings]
    rules = (_MODELOPT[_one_of(layer, "quant_algo", _MODELOPT)] for layer in layers)
    return Scheme("modelopt", tuple(dict.fromkeys(rules)))


def _fp8(settings: Settings) -> Scheme:
    _one_of(settings, "fmt", ("e4m3",), default="e4m3")
    rows, columns = _block(settings, "weight_block_size") if settings.get("weight_block_size") else (0, 0)
    return Scheme("fp8", (Rule("fp8", bits=8, rows=rows, columns=columns),))


def _awq(settings: Settings) -> Scheme:
    for key in ("version", "format"):
        _one_of(settings, key, ("gemm",), default="gemm")
    _one_of(settings, "backend", ("auto", "autoawq"), default="auto")
    _one_of(settings, "zero_point", (True,), default=True)
    return Scheme("awq", (Rule("int", bits=_one_of(settings, "bits", (4,)), rows=1, columns=_group(settings)),))


def _gptq(settings: Settings) -> Scheme:
    version = _one_of(settings, "format", ("gptq", "gptq_v2"), default="gptq")
    version = _one_of(settings, "checkpoint_format", ("gptq", "gptq_v2"), default=version)
    _one_of(settings, "is_marlin_format", (False,), default=False)
    _one_of(settings, "rotation", (False,), default=False)
    layers = [settings, *({**settings, **(changes or {})} for changes in (settings.get("dynamic") or {}).values())]
    rules = (
        Rule("int", _one_of(each, "bits", (4, 8)), rows=1, columns=_group(each), reordered=bool(each.get("desc_act")))
        for each in layers
    )
    return Scheme(version, tuple(dict.fromkeys(rules)))


_READERS: dict[str, Callable[[Settings], Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp4": lambda settings: Scheme("mxfp4", (_MXFP4,)),
    "awq": _awq,
    "gptq": _gptq,
}


def read_scheme(settings: Settings, file: Path | str = "config.json") -> Scheme | None:
    """The scheme in a `quantization_config`, or in hf_quant_config.json. None if `from_pretrained` should load it."""
    try:
        implied = "modelopt" if "quant_algo" in settings.get("quantization", settings) else None
        implied = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else implied
        method = _one_of(settings, "quant_method", (*_READERS, *STOCK_METHODS), default=implied)
        return None if method in STOCK_METHODS else _READERS[method](settings)
    except _Refused as refusal:
        raise CheckpointError(file, f"its weights are quantised in an unknown way: {refusal}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(file, f"its quantisation settings are malformed ({error!r})") from error
