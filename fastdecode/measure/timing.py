"""Times calls, above all plain `model.generate` calls, patched or not."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import TextIteratorStreamer

Name = TypeVar("Name")
Result = TypeVar("Result")
_NO_TOKENIZER = SimpleNamespace(decode=lambda tokens, **_: "")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The mean time of `repeats` calls in a row, including the work that they queue on the device."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def alternate(sides: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """Each side's result in each round. Odd rounds run in reverse order, so that a drift in speed favours no side."""
    results: dict[Name, list[Result]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in reversed(results) if turn % 2 else results:
            results[name].append(sides[name]())
    return results


class Stopwatch:
    """Notes when each token reaches the host, through `streamer`. With a tokenizer it also prints and keeps the text.

    The streamer is of a stock class, with this object as its queue. A class of our own would count as the user's code,
    which might edit the model, and `generate` would then do checks that a plain call doesn't.
    """

    def __init__(self, tokenizer: Any = None) -> None:
        self.streamer = TextIteratorStreamer(tokenizer or _NO_TOKENIZER, skip_special_tokens=True)
        self.streamer.text_queue = self
        # The first call brings the prompt. Skip it here, because the class refuses a prompt of several rows.
        self.streamer.put = lambda prompt: delattr(self.streamer, "put")
        self.text = ""
        self._times: list[float] = []
        self._start = time.perf_counter()

    def put(self, text: str | None, timeout: object = None) -> None:
        """The streamer calls this for each token, then with the text that it has held back, and then with None."""
        if text is None:
            self._times.pop()
        else:
            self._times.append(time.perf_counter())
        if text:
            self.text += text
            print(text, end="", flush=True)

    @property
    def tokens(self) -> int:
        return len(self._times)

    @property
    def first_token_seconds(self) -> float:
        return self._times[0] - self._start

    @property
    def steps_per_second(self) -> float:
        """After the first token, or 0 if no other came."""
        return (self.tokens - 1) / (self._times[-1] - self._times[0]) if self.tokens > 1 else 0.0


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    prefill_rate: float  # tokens a second, over all rows
    decode_rate: float


def random_prompt(model: Any, batch: int, tokens: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(3, vocabulary, (batch, tokens), generator=torch.Generator().manual_seed(0)).to(model.device)


def time_generate(model: Any, prompt: Tensor, new: int, runs: int = 1, **kwargs: Any) -> Timing:
    """The best of `runs` calls that generate exactly `new` tokens, greedily unless `kwargs` say otherwise.

    A model's first call pays for compiling and capturing, so give a cold model at least two runs.
    """
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new, "min_new_tokens": new}
    watches = []
    for _ in range(runs):
        synchronize(prompt.device)
        watches.append(Stopwatch())
        model.generate(prompt, streamer=watches[-1].streamer, **{"do_sample": False, **settings, **kwargs})
    first = min(watch.first_token_seconds for watch in watches)
    return Timing(first, prompt.numel() / first, len(prompt) * max(watch.steps_per_second for watch in watches))
