"""Loads one rank's part of a checkpoint, for tensor parallelism."""

from typing import Any

import torch

from fastdecode import families
from fastdecode.checkpoints.converters.scheme import Scheme
from fastdecode.checkpoints.files import Files
from fastdecode.checkpoints.filling import fill
from fastdecode.checkpoints.narrowing import narrow
from fastdecode.checkpoints.packed import check_arguments, empty_model, finish, must_open
from fastdecode.checkpoints.parameters import Checkpoint
from fastdecode.checkpoints.source import Source
from fastdecode.checkpoints.split_plan import Plan
from fastdecode.errors import Unsupported
from fastdecode.hf.saved_parts import SavedCheckpoint
from fastdecode.hf.saving import mark_quantised
from fastdecode.hf.stored_weights import METHOD, FastdecodeConfig
from fastdecode.parallel import launch
from fastdecode.quantization.tensor import PackedTensor


def _checkpoint(model: Any, files: Files, scheme: Scheme | None, settings: Any, key_mapping: Any) -> Checkpoint:
    if scheme is None and settings:
        return SavedCheckpoint(model, files, FastdecodeConfig(**settings))
    return Checkpoint(model, files, scheme or Scheme("plain", ()), key_mapping)


def _plan(model: Any, size: int, checkpoint: Checkpoint | None) -> Plan:
    if (read := families.READERS.get(model.config.model_type)) is None or not type(model).__module__.startswith(
        "transformers."
    ):
        raise Unsupported(f"fastdecode splits only transformers' own classes among ranks, not {type(model).__name__}")
    plan = Plan(model, read(model), launch.own_rank() % size, size, checkpoint.grain if checkpoint else lambda _: 1)
    plan.check()
    return plan


def load_split(
    source: Source, config: Any, scheme: Scheme | None, settings: Any, size: int, arguments: dict[str, Any]
) -> Any:
    """`settings` are the checkpoint's `quantization_config`, and `scheme` is what they say if they are another's."""
    if scheme is None and settings and settings.get("quant_method") != METHOD:
        raise ValueError(f"fastdecode: a checkpoint of {settings.get('quant_method')} can't be split among ranks")
    if arguments.get("device_map") is not None:
        raise ValueError("fastdecode: each rank takes its own device, so tp_size excludes a device_map")
    check_arguments(arguments, "a model that is split among ranks")
    if not settings:  # otherwise the sizes that work depend on which weights are quantised
        _plan(empty_model(config, None, arguments), size, None)
    files = must_open(source, arguments)
    model = empty_model(config, files, arguments)
    checkpoint = _checkpoint(model, files, scheme, settings, arguments.get("key_mapping"))
    plan, group = _plan(model, size, checkpoint), launch.join(size)
    with group.link.call("load", repr(model)):
        fill(model, checkpoint, lambda _: group.link.device, plan.cuts)
        if any(isinstance(parameter, PackedTensor) for parameter in model.parameters()):
            mark_quantised(model)
        with torch.inference_mode(False):
            narrow(finish(model, source, arguments), plan, group)
    return model
