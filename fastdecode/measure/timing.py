"""Times plain `model.generate` calls, patched or not."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Stopwatch:
    """A streamer that notes when each token reaches the host. It can pass the tokens on to another streamer."""

    def __init__(self, inner: Any = None) -> None:
        self.start = time.perf_counter()
        self._times: list[float] = []  # the first is the prompt's
        self.inner = inner

    def put(self, tokens: Tensor) -> None:
        self._times.append(time.perf_counter())
        if self.inner:
            self.inner.put(tokens)

    def end(self) -> None:
        if self.inner:
            self.inner.end()

    @property
    def tokens(self) -> int:
        return len(self._times) - 1

    @property
    def first_token_seconds(self) -> float:
        return self._times[1] - self.start

    @property
    def steps_per_second(self) -> float | None:
        return (self.tokens - 1) / (self._times[-1] - self._times[1]) if self.tokens > 1 else None


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    prefill_rate: float  # tokens a second, over all rows
    decode_rate: float

    def best(self, other: "Timing") -> "Timing":
        first = min(self.first_token_seconds, other.first_token_seconds)
        return Timing(first, max(self.prefill_rate, other.prefill_rate), max(self.decode_rate, other.decode_rate))


def random_prompt(model: Any, batch: int, tokens: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, model.config.get_text_config().vocab_size, (batch, tokens), generator=generator).to(
        model.device
    )


def time_once(model: Any, prompt: Tensor, new: int, **kwargs: Any) -> Timing:
    """One call that generates exactly `new` tokens, at least two. Greedy, unless `kwargs` say otherwise."""
    mask = torch.ones_like(prompt)
    settings = {"do_sample": False, "max_new_tokens": new, "min_new_tokens": new} | kwargs
    synchronize(prompt.device)
    watch = Stopwatch()
    model.generate(prompt, attention_mask=mask, streamer=watch, **settings)
    first = watch.first_token_seconds
    return Timing(first, prompt.numel() / first, len(prompt) * (watch.steps_per_second or 0))


def time_best(model: Any, prompt: Tensor, new: int, runs: int = 3, **kwargs: Any) -> Timing:
    """The best of `runs` calls. The first pays for compiling and capturing, so use at least two."""
    timing = time_once(model, prompt, new, **kwargs)
    for _ in range(runs - 1):
        timing = timing.best(time_once(model, prompt, new, **kwargs))
    return timing
