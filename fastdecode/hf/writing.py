"""`save_pretrained` for a patched or quantised model: stock writes the files aside, and they go in all at once."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastdecode.checkpoints import overwriting
from fastdecode.checkpoints.replacing import replace_files

_FOR_THE_HUB = ("repo_id", "commit_message", "create_pr", "private")
# Stock's parameters in order. An override or a wrapper that takes `*args` and `**kwargs` hides them.
_STOCK = """save_directory is_main_process state_dict push_to_hub max_shard_size variant token save_peft_format
    save_original_format distributed_checkpoint""".split()  # noqa: SIM905


def arguments_of(stock_save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of `stock_save` by name, without the model. The first is called `save_directory`."""
    signature = inspect.signature(stock_save)
    signature.bind(model, *args, **kwargs)  # for its TypeError
    own = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    names = [*own, *_STOCK[len(own) :]]
    named = dict(zip(names[: len(args)], args, strict=True)) | kwargs
    if names[0] not in named:
        raise TypeError("fastdecode: save_pretrained needs a folder")
    return {"save_directory": named.pop(names[0])} | named


def refuse_ignored(stock_save: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> None:
    """Raise for an argument that can't take effect on a quantised model."""
    known = {*inspect.signature(stock_save).parameters, *_STOCK, *_FOR_THE_HUB}
    for name, value in arguments.items():
        if name == "safe_serialization":
            ignored = not value
        elif name == "distributed_checkpoint":
            ignored = bool(value)
        elif name == "variant":  # an adapter's file has one name
            ignored = bool(value) and getattr(model, "_hf_peft_config_loaded", False)
        else:
            ignored = name not in known and not arguments.get("push_to_hub")  # which passes them to the Hub
        if ignored:
            raise ValueError(f"fastdecode: save_pretrained doesn't take {name}={value!r} for this quantised model")


def save(stock_save: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> None:
    """Call `stock_save` so that the folder has either its earlier checkpoint or the whole new one."""
    arguments = dict(arguments)
    given = arguments.pop("save_directory")
    if arguments.get("distributed_checkpoint"):  # every rank writes its own files
        stock_save(model, given, **arguments)
        return
    folder = Path(given)
    if folder.is_file():
        raise NotADirectoryError(f"fastdecode: save_pretrained needs a folder, and {folder} is a file")
    if not getattr(model, "_hf_peft_config_loaded", False):
        overwriting.check_no_adapter(folder)
    if arguments.get("push_to_hub"):
        arguments = {"repo_id": os.path.basename(os.path.abspath(folder))} | arguments

    def write(new: Path) -> set[str]:
        stock_save(model, str(new), **arguments)
        return overwriting.stale_files(folder, new, arguments.get("variant"))

    if model.should_save_on_this_rank(arguments.get("is_main_process", True)):
        replace_files(folder, write)
    else:
        stock_save(model, given, **arguments)  # it writes nothing, but may have to send its part of the weights
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))
