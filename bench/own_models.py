"""What a model of your own, and recorded SSM states, cost on this CPU. Each is a ratio of seconds, so lower is better.

Each case takes turns with its baseline, and the median ratio counts.
"""

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
from common import CPU
from torch import Tensor, nn
from transformers import GenerationMixin, Mamba2Config, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

import fastdecode
from fastdecode import extend
from fastdecode.measure.present import Row
from fastdecode.measure.timing import random_prompt, wall_seconds

MinGru = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_hybrid.py"))["MinGru"]

WIDTH = 512
PROMPTS = (128, 2048)


class GruConfig(PretrainedConfig):
    model_type = "gru_hybrid"
    vocab_size = 8192


class GruHybrid(PreTrainedModel, GenerationMixin):
    """Eight layers with an MLP each. The first mixer is Mamba2, and the rest are minimal GRUs with a scan."""

    config_class = GruConfig

    def __init__(self, config: GruConfig) -> None:
        super().__init__(config)
        mamba = Mamba2Config(hidden_size=WIDTH, num_heads=16, head_dim=64, n_groups=1, state_size=16, chunk_size=32)
        self.embedding = nn.Embedding(config.vocab_size, WIDTH)
        self.mixers = nn.ModuleList([Mamba2Mixer(mamba, 0), *(MinGru(WIDTH) for _ in range(7))])
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH)) for _ in self.mixers
        )
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, eps=1e-5) for _ in range(2 * len(self.mixers) + 1))
        self.head = nn.Linear(WIDTH, config.vocab_size)

    def forward(self, input_ids: Tensor, logits_to_keep: int = 0, **kwargs: object) -> CausalLMOutput:
        x = self.embedding(input_ids)
        for index, (mixer, mlp) in enumerate(zip(self.mixers, self.mlps, strict=True)):
            x = x + mixer(self.norms[2 * index](x))
            x = x + mlp(self.norms[2 * index + 1](x))
        return CausalLMOutput(logits=self.head(self.norms[-1](x[:, -logits_to_keep:])))


def describe(model: Any) -> object:
    layers = []
    for index, (mixer, (up, activation, down)) in enumerate(zip(model.mixers, model.mlps, strict=True)):
        norm = model.norms[2 * index]
        block = extend.recurrent(norm, mixer, {"hidden": (WIDTH,)}) if index else extend.mamba2(norm, mixer)
        layers.append([block, extend.mlp(model.norms[2 * index + 1], up, down, activation)])
    return extend.decoder(model.embedding, layers, model.norms[-1], model.head)


def compare(case: str, rounds: int, ours: Callable[[], float], baseline: Callable[[], float]) -> Row:
    return {"case": case} | common.ratios(*common.warm_rounds({"ours": ours, "baseline": baseline}, rounds).values())


def first_token(model: Any, prompt: Tensor, **settings: Any) -> float:
    fastdecode.clear_prefix_cache(model)
    return wall_seconds(partial(model.generate, prompt, max_new_tokens=1, **settings), CPU)


def recurrence(rounds: int) -> Iterator[Row]:
    """The baseline is the model's own forward, with the head on the last token alone."""
    extend.register(GruConfig.model_type, describe)
    stock = GruHybrid(GruConfig()).eval()
    model = fastdecode.patch(common.sharing_weights(stock), strict=True)
    for tokens in PROMPTS:
        prompt = random_prompt(model, 1, tokens)
        forward = partial(wall_seconds, torch.no_grad()(partial(stock, prompt, logits_to_keep=1)), CPU)
        yield compare(
            f"first token / own forward, {tokens} tokens", rounds, partial(first_token, model, prompt), forward
        )


def states(rounds: int) -> Iterator[Row]:
    model = common.patched("hybrid-250m")
    chosen = {"layers": [0], "positions": slice(63, None, 64)}
    for tokens in PROMPTS:
        plain = partial(first_token, model, random_prompt(model, 1, tokens))
        recording = partial(plain, return_dict_in_generate=True, output_ssm_states=chosen)
        yield compare(f"hybrid-250m, states at every 64th token / prefill, {tokens} tokens", rounds, recording, plain)


class OwnMlp(nn.Module):
    """The same weights and arithmetic, in a class that fastdecode doesn't know."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def replaced(rounds: int) -> Iterator[Row]:
    plain = common.patched("smollm2-135m")
    models = {
        "plain": plain,
        "one MLP": common.sharing_weights(plain),
        "all activations": common.sharing_weights(plain),
    }
    layer = models["one MLP"].model.layers[15]
    layer.mlp = OwnMlp(layer.mlp)
    for layer in models["all activations"].model.layers:
        layer.mlp.act_fn = nn.Mish()
    prompt = random_prompt(plain, 1, 32)
    calls = {name: partial(common.step_seconds, model, prompt, 48) for name, model in models.items()}
    times = common.warm_rounds(calls, rounds)
    for name in list(models)[1:]:
        yield {"case": f"smollm2-135m: a step with {name} replaced, over a plain one"} | common.ratios(
            times[name], times["plain"]
        )


PARTS = {"replaced": replaced, "recurrence": recurrence, "states": states}


def main() -> None:
    options = common.parser(__doc__, rounds=7, parts=PARTS).parse_args()
    common.print_tables(PARTS[name](options.rounds) for name in options.parts)


if __name__ == "__main__":
    main()
