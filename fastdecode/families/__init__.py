"""One file for each `model_type`, which reads a loaded model into blocks. Private."""

from collections.abc import Callable
from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.errors import Obstacle, Unsupported
from fastdecode.families import falcon, llama, mistral, nemotron_h
from fastdecode.families.audit import audit

READERS: dict[str, Callable[[Any], Decoder]] = {
    "falcon": falcon.read,
    "llama": llama.read,
    "mistral": mistral.read,
    "nemotron_h": nemotron_h.read,
}


def _supported() -> str:
    return f"It supports causal language models of these types: {', '.join(READERS)}."


def check_model_type(model_type: str | None, name: str) -> None:
    if model_type not in READERS:
        raise Unsupported(f"fastdecode does not support {name} (model_type {model_type!r}). {_supported()}")


def read(model: Any) -> Decoder:
    """Describe `model` as it is now. Raises `Unsupported` or `Obstacle` for whatever the description would miss."""
    model_type: Any = getattr(getattr(model, "config", None), "model_type", None)
    name = type(model).__name__
    check_model_type(model_type, name)
    defines_forward = next(cls for cls in type(model).__mro__ if "forward" in vars(cls) and "_patched" not in vars(cls))
    if not (
        defines_forward.__name__.endswith("ForCausalLM") and defines_forward.__module__.startswith("transformers.")
    ):
        raise Unsupported(
            f"fastdecode does not support {name} (model_type {model_type!r}): its forward is not that of transformers' "
            f"own ForCausalLM class. Load it with AutoModelForCausalLM, without trust_remote_code. {_supported()}"
        )
    try:
        decoder = READERS[model_type](model)
    except AttributeError as error:
        raise Obstacle(f"a module was replaced: {error}") from error
    audit(model, decoder)
    return decoder
