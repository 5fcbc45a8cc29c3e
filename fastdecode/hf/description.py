"""Checks a user's description of their model against the model's own forward."""

from typing import Any

import torch

from fastdecode.engine.options import Options
from fastdecode.errors import Obstacle, Unsupported
from fastdecode.hf.ledger import Ledger, Turn
from fastdecode.hf.runtime import Runtime
from fastdecode.hf.texts import Texts

TOKENS = 24


def check_description(model: Any, backend: str) -> None:
    """A short text can't show a window that is longer than it."""
    try:
        runner = Runtime(Options(backend, compile=False)).runner(model)
    except Obstacle as obstacle:
        raise Unsupported(
            f"fastdecode: can't check the reader of {model.config.model_type!r}: {obstacle}"
        ) from obstacle
    ids = (torch.arange(TOKENS, device="cpu")[None] * 7919 + 13) % runner.decoder.embedding.outputs
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            expected = model.eval()(input_ids=ids.to(runner.layout.device)).logits.float()
    finally:
        for module, mode in modes.items():
            module.training = mode
    logits = Texts(runner.layout, 1).feed(runner, Turn(Ledger.of(ids, ids >= 0), resumed=ids[:, :0] > 0), TOKENS)
    error = float((logits - expected).norm() / expected.norm())
    if not error <= (1e-3 if runner.layout.dtype == torch.float32 else 0.1):
        raise Unsupported(
            f"fastdecode: the reader registered for {model.config.model_type!r} doesn't describe this model: on a "
            f"short text, its logits differ from the model's own by {error:.1%}"
        )
