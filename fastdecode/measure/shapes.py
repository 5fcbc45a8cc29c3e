"""Models of known shapes with random weights, so that a benchmark needs no download."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("shapes.json").read_text())


def skeleton(shape: str | dict[str, Any], dtype: torch.dtype) -> Any:
    """The model on the meta device. It has no EOS, so it always generates as many tokens as it is asked for."""
    settings = copy.deepcopy(SHAPES[shape] if isinstance(shape, str) else shape)
    config = AutoConfig.for_model(**(settings | {"eos_token_id": None, "pad_token_id": 0}))
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def random_model(shape: str | dict[str, Any], dtype: torch.dtype, device: torch.device | str) -> Any:
    model = skeleton(shape, dtype).to_empty(device=device)
    model.tie_weights()
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            bound = (3 / parameter[0].numel()) ** 0.5
            parameter.uniform_(-bound, bound, generator=generator)
        else:
            parameter.fill_(-3.0 if name.endswith("dt_bias") else 0.1 if name.endswith("bias") else 1.0)
    for module in model.modules():
        if hasattr(module, "inv_freq"):
            for name, buffer in type(module)(module.config).named_buffers():
                setattr(module, name, buffer.to(device))
    return model
