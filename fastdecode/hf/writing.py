"""`save_pretrained` for a patched or quantised model: stock writes the files aside, and they go in all at once."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastdecode.checkpoints import overwriting
from fastdecode.checkpoints.replacing import replace_files

_FOR_THE_HUB = ("repo_id", "commit_message", "create_pr", "private")


def arguments_of(stock_save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of `stock_save` by name, without the model."""
    signature = inspect.signature(stock_save)
    named: dict[str, Any] = {}
    for name, value in list(signature.bind(model, *args, **kwargs).arguments.items())[1:]:
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def refuse_ignored(stock_save: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> None:
    """Raise for an argument that can't take effect on a quantised model."""
    known = {*inspect.signature(stock_save).parameters, *_FOR_THE_HUB}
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
    if arguments.get("distributed_checkpoint"):  # every rank writes its own files
        stock_save(model, **arguments)
        return
    folder = Path(arguments["save_directory"])
    if folder.is_file():
        raise NotADirectoryError(f"fastdecode: save_pretrained needs a folder, and {folder} is a file")
    if not getattr(model, "_hf_peft_config_loaded", False):
        overwriting.check_no_adapter(folder)
    if arguments.get("push_to_hub"):
        arguments = {"repo_id": os.path.basename(os.path.abspath(folder))} | arguments

    def write(new: Path) -> set[str]:
        stock_save(model, **arguments | {"save_directory": str(new)})
        return overwriting.stale_files(folder, new, arguments.get("variant"))

    if model.should_save_on_this_rank(arguments.get("is_main_process", True)):
        replace_files(folder, write)
    else:
        stock_save(model, **arguments)  # it writes nothing, but may have to send its part of the weights
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))
