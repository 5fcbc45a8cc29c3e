"""Adapts a stock model that holds one rank's tensors: its modules get their new sizes, and communicate."""

import copy
from functools import partial
from typing import Any, NoReturn

from torch import nn

from fastdecode.blocks.rank_modules import GROUP, SplitEmbedding, SplitLinear, mixed_in
from fastdecode.blocks.split import Split
from fastdecode.checkpoints.split_plan import SplitPlan
from fastdecode.parallel.link import Group

# The methods that a split model refuses, with the end of each message.
_REFUSED = {
    "save_pretrained": "be saved",
    "resize_token_embeddings": "be resized",
    "add_adapter": "take an adapter",
    "load_adapter": "take an adapter",
}


def refuse(what: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"fastdecode: this rank holds only a part of the model, so it can't {what}. For that, load the model without a "
        "distributed_config."
    )


def is_narrowed(model: nn.Module) -> bool:
    return getattr(vars(model).get("save_pretrained"), "func", None) is refuse


def refuse_adapters(model: nn.Module) -> None:
    """Raise if a split model has an adapter, which PEFT's functions can add without calling `add_adapter`."""
    if vars(model).get("peft_config") and is_narrowed(model):
        refuse("run with an adapter")


def _follow_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    if isinstance(module, nn.Conv1d):
        module.in_channels = module.out_channels = module.groups = len(module.weight)


def narrow(model: Any, plan: SplitPlan, group: Group) -> None:
    """Fit the modules to their tensors, which are already cut. The config still describes the whole model."""
    for name in plan.cuts:
        _follow_weights(model.get_submodule(name.rpartition(".")[0]))
    for module, values in plan.attributes.items():
        vars(module).update({name: value for name, value in values.items() if name in vars(module)})
        if hasattr(module, "qkv_proj"):  # Phi-3's attention counts its heads in its config
            vars(module)["config"] = config = copy.copy(vars(module)["config"])
            config.num_attention_heads = values["num_attention_heads"]
    for name, sums in plan.linears.items():
        model.set_submodule(name, SplitLinear(model.get_submodule(name), Split(group, sums)).eval())
    for module, mixin in plan.mixins.items():
        module.__class__ = mixed_in(mixin, type(module))  # type: ignore[arg-type]
        vars(module).update({GROUP: group} | ({"padding_idx": None} if mixin is SplitEmbedding else {}))
    vars(model).update({GROUP: group} | {name: partial(refuse, what) for name, what in _REFUSED.items()})
