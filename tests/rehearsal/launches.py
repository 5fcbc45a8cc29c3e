"""Sends a decoder through the Triton wrappers, to count its launches and find what isn't one."""

from collections.abc import Callable
from dataclasses import replace

import torch

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder, walk
from fastdecode.blocks.delta import DeltaNet
from fastdecode.blocks.latent import LatentAttention
from fastdecode.blocks.mlp import Mlp
from fastdecode.blocks.moe import Moe
from fastdecode.blocks.normed_sum import NormedSum
from fastdecode.blocks.projection import Plain
from fastdecode.blocks.streams import Streams
from fastdecode.engine.steps import commit, decode, draft, verify
from fastdecode.kernels.linear_fused import FUSED_ROWS
from fastdecode.ops.linear import MAX_WEIGHTS
from fastdecode.ops.modes import plain_modes
from fastdecode.quantization.weight import Weight
from tests.rehearsal.compiler import LIBRARY, counting
from tests.rehearsal.graphs import TorchOps
from tests.rehearsal.steps import Rig

# A Llama layer is the first two.
# A norm or a gate after a block, a shared expert, and a batch's sort by expert add theirs.
LIMITS = {"Attention": 4, "Mlp": 2, "Mamba2": 4, "Mamba": 8, "DeltaNet": 5, "ShortConv": 3, "Moe": 7}
LIMITS |= {"GatedInput": 3}
LIMITS |= {"Lru": 4}
LIMITS |= {"SparseAttention": 8}
LIMITS |= {"Streams": 4, "Ngrams": 12}
LIMITS |= {"LatentAttention": 7}
LARGE_BATCH = 64


def launch_all(decoder: Decoder, batch: int, tokens: int, verifies: bool = False, page_size: int = 0) -> None:
    """One pass from the embedding to both kinds of pick. Call it inside `counting` or `compiling`."""
    _pass(decoder, batch, tokens, verifies, page_size)()


def _pass(decoder: Decoder, batch: int, tokens: int, verifies: bool, page_size: int) -> Callable[[], None]:
    rig = Rig(decoder, "triton", batch, tokens if verifies else 1, page_size=page_size)
    ids = torch.zeros(batch, tokens, dtype=torch.int64, device=decoder.device)

    def run() -> None:
        if verifies:
            if decoder.draft:
                rig.bound(draft)()
            rig.bound(verify, sampled=True)()
            return rig.bound(commit)()
        if tokens == 1:
            rig.bound(decode)()
        else:
            hidden = decoder.run(decoder.embed(ids, rig.context), rig.store.layers, decoder.with_ids(ids, rig.context))
            rig.batch.pick(decoder.logits(hidden[:, -1:].contiguous(), rig.context), "triton", sampled=False)
        rig.batch.pick(rig.batch.logits, "triton", sampled=True)

    return plain_modes(decoder.device)(run)


def torch_ops(decoder: Decoder, batch: int, tokens: int = 1, page_size: int = 0) -> list[str]:
    """Each call of one of torch's own ops in a step, or with more tokens in a verifying step."""
    run, found = _pass(decoder, batch, tokens, tokens > 1, page_size), []
    with counting(), TorchOps(lambda op, *_: found.append(str(op))).watching():
        run()
    return found


def loose_ops(decoder: Decoder, batch: int, tokens: int = 1, page_size: int = 0) -> list[str]:
    """The step's faults: torch ops in it, cuBLAS's product aside."""
    found = set(torch_ops(decoder, batch, tokens, page_size))
    return [f"the step calls {op} at batch {batch}" for op in sorted(found)]


def _reorderings(block: Block) -> int:
    """Count the launches that reorder columns. Each also does the norm, unless that has groups, as in Mamba2."""
    if not any(isinstance(part, Weight) and part.order is not None for part in walk(block)):
        return 0
    return 2 + (type(block).__name__ == "Mamba2") + 2 * (isinstance(block, Moe) and block.shared is not None)


def _more_of_experts(block: Moe, batch: int) -> int:
    """Count the experts' extra launches at a large batch: a cast without a norm, and an epilogue with a bias."""
    large, logits = batch > FUSED_ROWS, block.router.logits
    router = large * (1 + (isinstance(logits, Plain) and logits.bias is not None))
    shared = (_limit(block.shared, batch) if block.shared else 0) + (2 + large if block.shared_gate else 0)
    router += 1 < batch <= FUSED_ROWS and block.router.norm is not None
    return (batch > 1) + router + shared + bool(block.limit) + 2 * bool(block.result_norm)


def _limit(block: Block, batch: int) -> int:
    large = batch > FUSED_ROWS
    if isinstance(block, NormedSum):
        return 1 + sum(_limit(each, batch) for each in block.parts)
    own = LIMITS[type(block).__name__] + bool(getattr(block, "last_norm", None))
    own += bool(getattr(block, "swiglu_limit", 0))
    if isinstance(block, Streams):  # a large batch has no fused read, and converts two inputs and activates apart
        return own + (batch > 1) + 4 * large + _limit(block.inner, batch)
    if isinstance(block, Moe):
        return own + _more_of_experts(block, batch)
    if isinstance(block, DeltaNet) and len(block.into) > MAX_WEIGHTS:  # a second product, and joining its result
        own += 2 + (batch > 1) + large + (block.widen_gate is not None) + (block.widen_decay is not None)
    if 1 < batch <= FUSED_ROWS:  # on sm_90, each norm before a projection is faster as a launch of its own
        own += 1 + (type(block).__name__ in ("Mamba2", "Mamba"))
    if large:  # the first norm and the residual take a launch each, as do an inner norm and an activation
        own += 2 + (type(block).__name__ == "Mamba2") + (isinstance(block, Mlp) and not block.gated)
    if isinstance(block, LatentAttention):  # widening the queries takes a launch, and in a batch its norm another
        own += block.head_gates + (block.q_up is not None) * (1 + (batch > 1))
    if isinstance(block, Attention):  # a norm outside the op takes a launch, and joining its result another
        norms = sum(norm is not None for norm in block.outer_norms)
        own += (block.gated or block.head_gates) + norms + bool(norms or block.borrows)
    return own


def count(decoder: Decoder, batch: int, page_size: int = 0) -> tuple[dict[str, int], list[str]]:
    """The launches of each kind of block in a decode step, and the faults."""
    rig, x = Rig(decoder, "triton", batch, page_size=page_size), torch.empty(batch, 1, decoder.layer_width)
    counts, faults, context = {}, set(), replace(rig.context, lent={}, ids=rig.batch.tokens)
    with counting():
        context = replace(context, rotations=decoder._rotations(context, 1))
    for layer, state in zip(decoder.layers, rig.store.layers, strict=True):
        if columns := layer.input_columns:
            context = replace(context, layer_input=torch.empty(batch, 1, columns[1] - columns[0]))
        for block in layer.blocks:
            with plain_modes(decoder.device), counting() as launches:
                block(x, x, state, context)
            name = type(block).__name__
            counts[name] = len(launches)
            if len(launches) > (limit := _limit(block, batch) + _reorderings(block)):
                faults.add(f"{name} takes {len(launches)} launches at batch {batch}, and the limit is {limit}")
            if batch <= FUSED_ROWS and any(launch.kernel == LIBRARY for launch in launches):
                faults.add(f"{name} calls cuBLAS at batch {batch}")
    return counts, sorted(faults)
