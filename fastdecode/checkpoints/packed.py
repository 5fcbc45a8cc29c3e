"""Loads a checkpoint in another library's quantised format, in place of `from_pretrained`."""

import copy
from functools import partial
from typing import Any

import torch

from fastdecode.checkpoints import placing
from fastdecode.checkpoints.converters.parts import FLOATS
from fastdecode.checkpoints.converters.scheme import Scheme
from fastdecode.checkpoints.files import Files, open_files
from fastdecode.checkpoints.filling import fill
from fastdecode.checkpoints.parameters import Checkpoint
from fastdecode.checkpoints.source import Source, auto_class
from fastdecode.errors import CheckpointError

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
    """That of the largest weight that isn't quantised."""
    names = [name for name in files.entries if name.endswith(".weight") and files.dtype(name) in FLOATS]
    largest = max(names, key=lambda name: torch.Size(files.entries[name].shape).numel(), default=None)
    return files.dtype(largest) if largest else torch.bfloat16


def check_arguments(arguments: dict[str, Any], subject: str) -> None:
    known = (*_FOR_THE_MODEL, *_FOR_THE_LOADER, *_WITHOUT_EFFECT)
    if unknown := [name for name, value in arguments.items() if name not in known and value not in (None, False)]:
        raise ValueError(f"fastdecode: load doesn't take {', '.join(unknown)} for {subject}")


def must_open(source: Source, arguments: dict[str, Any]) -> Files:
    if not (files := open_files(source, arguments.get("variant"))):
        raise CheckpointError(source.label("model.safetensors"), "neither it nor an index of shards can be found")
    return files


def empty_model(config: Any, files: Files | None, arguments: dict[str, Any]) -> Any:
    """The model on the meta device."""
    options = {name: arguments[name] for name in _FOR_THE_MODEL if arguments.get(name) is not None}
    dtype = asked_dtype(arguments) or config.dtype or (_stored_dtype(files) if files else torch.float32)
    with torch.inference_mode(False), torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, **options)


def load_packed(source: Source, config: Any, scheme: Scheme, arguments: dict[str, Any]) -> Any:
    """`config` has no `quantization_config`, and `arguments` are those that neither it nor `source` has taken."""
    check_arguments(arguments, f"a checkpoint in {scheme.method}")
    files = must_open(source, arguments)
    model = empty_model(config, files, arguments)
    checkpoint = Checkpoint(model, files, scheme, arguments.get("key_mapping"))
    device_map = placing.resolve(model, checkpoint, arguments.get("device_map"), arguments.get("max_memory"))
    fill(model, checkpoint, partial(placing.device_of, device_map=device_map), cuts={})
    placing.dispatch(model, device_map)
    return finish(model, source, arguments)


def finish(model: Any, source: Source, arguments: dict[str, Any]) -> Any:
    """Give the model its generation config, as `from_pretrained` does."""
    model.adjust_generation_fn(
        generation_config=arguments.get("generation_config"),
        from_auto_class=True,
        from_pipeline=None,
        pretrained_model_name_or_path=source.name,
        trust_remote_code=arguments.get("trust_remote_code"),
        **source.hub,
    )
    return model.eval()
