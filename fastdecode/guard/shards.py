"""Recognises the modules that transformers' own tensor parallelism has sharded, in the styles that we serve."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from fastdecode.blocks.split import Split
from fastdecode.guard.origin import source_of, within
from fastdecode.parallel.link import Group, connect

HOME = "transformers.distributed.tensor_parallel"


class Shard(NamedTuple):
    weight: Tensor  # this rank's part
    bias: Tensor | None
    split: Split | None
    forward: Any  # the module's own, which stock has wrapped


def is_sharded(tensor: Any) -> bool:
    return within(type(tensor).__module__, "torch.distributed")


def _group(mesh: Any, tensor: Tensor) -> Group:
    return connect(dist.get_process_group_ranks(mesh.get_group()), tensor.device)


def group_of(model: Any) -> Group | None:
    """The ranks among which `from_pretrained` has sharded the model by tensor parallelism, if it has."""
    if (getattr(model, "_tp_size", None) or 1) == 1:
        return None
    mesh = model._device_mesh
    return _group(mesh["tp"] if mesh.ndim > 1 else mesh, next(model.parameters()))


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def shard_of(module: Any) -> Shard | None:
    """This rank's part of a linear layer or an embedding, or None unless each rank holds an equal part of it."""
    forward, weight = vars(module).get("forward"), module._parameters.get("weight")
    if source_of(forward) != HOME or not is_sharded(weight) or weight.device_mesh.ndim != 1:
        return None
    assert forward is not None
    held = {
        name: cell.cell_contents for name, cell in zip(forward.__code__.co_freevars, forward.__closure__, strict=True)
    }
    style, (placement,), size = held.get("self"), weight.placements, weight.device_mesh.size()
    if type(style).__module__ != HOME or type(placement).__name__ != "Shard" or weight.shape[placement.dim] % size:
        return None
    kind, dim = type(style).__name__, placement.dim % 2
    layout = getattr(style, "output_layouts", None)
    whole = layout is None or layout.is_replicate()
    if isinstance(module, nn.Embedding):
        known = kind in ("EmbeddingParallel", "RowwiseParallel") and dim == 0 and whole
    else:
        known = (kind, dim) == ("ColwiseParallel", 0) or ((kind, dim) == ("RowwiseParallel", 1) and whole)
    if not known or not getattr(style, "use_local_output", False):
        return None
    split = Split(_group(weight.device_mesh, weight), sums=dim == 1) if whole else None
    return Shard(_local(weight), _local(module._parameters.get("bias")), split, held["original_forward"])
