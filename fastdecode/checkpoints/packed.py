"""Loads what `from_pretrained` can't: another library's quantised format, or one rank's part of a checkpoint."""

import copy
from functools import partial
from typing import Any

import torch

from fastdecode import families
from fastdecode.checkpoints import placing
from fastdecode.checkpoints.converters.parts import FLOATS
from fastdecode.checkpoints.converters.scheme import PLAIN, Scheme
from fastdecode.checkpoints.files import Files, open_files
from fastdecode.checkpoints.filling import fill
from fastdecode.checkpoints.location import Location, auto_class
from fastdecode.checkpoints.narrowing import narrow
from fastdecode.checkpoints.parameters import Checkpoint
from fastdecode.checkpoints.restoring import SavedCheckpoint
from fastdecode.checkpoints.saved import METHOD
from fastdecode.checkpoints.split_plan import SplitPlan
from fastdecode.errors import CheckpointError, Unsupported
from fastdecode.parallel import launch

_FOR_THE_MODEL = ("attn_implementation", "experts_implementation", "trust_remote_code", "code_revision")
_FOR_THE_LOADER = ("dtype", "torch_dtype", "device_map", "max_memory", "variant", "key_mapping", "generation_config")
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "use_safetensors", "weights_only", "disable_mmap", "name_or_path", "_from_auto")


def asked_dtype(arguments: dict[str, Any]) -> torch.dtype | None:
    asked = arguments.get("dtype") or arguments.get("torch_dtype") or "auto"
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if asked != "auto" and dtype not in FLOATS:
        raise ValueError(f"fastdecode: dtype must be 'auto', float32, bfloat16 or float16, got {asked!r}")
    return dtype


def _stored_dtype(files: Files) -> torch.dtype:
    """The dtype of the largest weight that isn't quantised."""
    names = [name for name in files.entries if name.endswith(".weight") and files.dtype(name) in FLOATS]
    largest = max(names, key=lambda name: torch.Size(files.entries[name].shape).numel(), default=None)
    return files.dtype(largest) if largest else torch.bfloat16


def _check_arguments(arguments: dict[str, Any], subject: str) -> None:
    known = (*_FOR_THE_MODEL, *_FOR_THE_LOADER, *_WITHOUT_EFFECT)
    if unknown := [name for name, value in arguments.items() if name not in known and value not in (None, False)]:
        raise ValueError(f"fastdecode: load doesn't take {', '.join(unknown)} for {subject}")


def _must_open(location: Location, arguments: dict[str, Any]) -> Files:
    if not (files := open_files(location, arguments.get("variant"))):
        raise CheckpointError(location.label("model.safetensors"), "neither it nor an index of shards can be found")
    return files


def empty_model(config: Any, files: Files | None, arguments: dict[str, Any]) -> Any:
    """The model on the meta device."""
    options = {name: arguments[name] for name in _FOR_THE_MODEL if arguments.get(name) is not None}
    dtype = asked_dtype(arguments) or config.dtype or (_stored_dtype(files) if files else torch.float32)
    with torch.inference_mode(False), torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, **options)


def load_packed(location: Location, config: Any, scheme: Scheme, arguments: dict[str, Any]) -> Any:
    """Load a whole model. `config` has no `quantization_config`, and `arguments` are those that are still unused."""
    _check_arguments(arguments, f"a checkpoint in {scheme.method}")
    files = _must_open(location, arguments)
    model = empty_model(config, files, arguments)
    checkpoint = Checkpoint(model, files, scheme, arguments.get("key_mapping"))
    device_map = placing.resolve(model, checkpoint, arguments.get("device_map"), arguments.get("max_memory"))
    fill(model, checkpoint, partial(placing.device_of, device_map=device_map), cuts={})
    placing.dispatch(model, device_map)
    return _finish(model, location, arguments)


def _split_plan(model: Any, size: int, checkpoint: Checkpoint | None) -> SplitPlan:
    read = families.READERS.get(model.config.model_type)
    if read is None or not type(model).__module__.startswith("transformers."):
        raise Unsupported(f"fastdecode splits only transformers' own classes among ranks, not {type(model).__name__}")
    plan = SplitPlan(
        model, read(model), launch.own_rank() % size, size, checkpoint.grain if checkpoint else lambda _: 1
    )
    plan.check()
    return plan


def load_split(
    location: Location, config: Any, scheme: Scheme | None, settings: Any, size: int, arguments: dict[str, Any]
) -> Any:
    """Load this rank's part of `size`. `settings` are the `quantization_config`, whose `scheme` is None for our own."""
    if scheme is None and settings and settings.get("quant_method") != METHOD:
        raise ValueError(f"fastdecode: a checkpoint of {settings.get('quant_method')} can't be split among ranks")
    if arguments.get("device_map") is not None:
        raise ValueError("fastdecode: each rank takes its own device, so tp_size excludes a device_map")
    _check_arguments(arguments, "a model that is split among ranks")
    if not settings:  # refuse a size before any download. With quantised weights, the sizes that work depend on them.
        _split_plan(empty_model(config, None, arguments), size, None)
    files = _must_open(location, arguments)
    model = empty_model(config, files, arguments)
    if scheme is None and settings:
        checkpoint: Checkpoint = SavedCheckpoint(model, files, settings)
    else:
        checkpoint = Checkpoint(model, files, scheme or PLAIN, arguments.get("key_mapping"))
    plan = _split_plan(model, size, checkpoint)
    group = launch.join(size)
    with group.link.call("load", repr(model)), torch.inference_mode(False):
        fill(model, checkpoint, lambda _: group.link.device, plan.cuts)
        narrow(_finish(model, location, arguments), plan, group)
    return model


def _finish(model: Any, location: Location, arguments: dict[str, Any]) -> Any:
    """Give the model its generation config, as `from_pretrained` does."""
    model.adjust_generation_fn(
        generation_config=arguments.get("generation_config"),
        from_auto_class=True,
        from_pipeline=None,
        pretrained_model_name_or_path=location.name,
        trust_remote_code=arguments.get("trust_remote_code"),
        **location.hub,
    )
    return model.eval()
