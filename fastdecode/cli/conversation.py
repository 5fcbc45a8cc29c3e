"""A conversation that keeps its cache between turns."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from fastdecode.hf.cache import Cache


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


class _Printer(TextStreamer):
    """Prints the answer, and appends its tokens to `text`."""

    def __init__(self, tokenizer: Any, text: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._text = text

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self._text += value.flatten().tolist()
        super().put(value)


class Conversation:
    """The chat template renders the whole conversation at each turn, and may not give the same tokens as last time.

    The cache is then cropped to the tokens that stayed. Recurrent state and sliding windows can't be cropped, so for
    those a copy is kept from the end of the user's last message.
    """

    def __init__(self, model: Any, tokenizer: Any, system: str | None, arguments: dict[str, Any]) -> None:
        """`arguments` go to `generate`."""
        self._model, self._tokenizer, self._arguments = model, tokenizer, arguments
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._text: list[int] = []  # the last prompt and its answer; both caches hold a beginning of it
        self._cache, self._before_answer = Cache(), Cache()

    def answer(self, message: str) -> tuple[int, int]:
        """Print the answer, which Ctrl-C cuts short. Returns how many of the prompt's tokens were cached and new."""
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt = self._render(messages, add_generation_prompt=True)
        history = _common_length(prompt[:-1], self._render(messages, add_generation_prompt=False))
        self._rewind(_common_length(prompt[:-1], self._text))
        cached = self._cache.get_seq_length()
        self._text = list(prompt)
        printer = _Printer(self._tokenizer, self._text)
        try:
            self._generate(prompt, history, printer)
        except KeyboardInterrupt:
            printer.end()
        answer = self._tokenizer.decode(self._text[len(prompt) :], skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        return cached, len(prompt) - cached

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> list[int]:
        try:
            rendered = self._tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses this conversation: {error}") from None
        return rendered["input_ids"]

    def _rewind(self, length: int) -> None:
        """Afterwards neither cache holds more than the text's first `length` tokens."""
        if self._before_answer.get_seq_length() > length:
            self._before_answer.reset()
        if (surplus := self._cache.get_seq_length() - length) <= 0:
            return
        if self._cache.is_croppable:
            self._cache.crop(-surplus)
        else:
            self._cache = copy.deepcopy(self._before_answer)

    @torch.no_grad()
    def _generate(self, prompt: list[int], history: int, printer: _Printer) -> None:
        """`history` is the prompt's length without the tokens that open the answer."""
        ids, cache = torch.tensor([prompt], device=self._model.device), self._cache
        if not cache.is_croppable and (cached := cache.get_seq_length()) < history:
            self._model(ids[:, cached:history], past_key_values=cache, use_cache=True, logits_to_keep=1)
            self._before_answer = Cache() if cache.is_croppable else copy.deepcopy(cache)
        mask = torch.ones_like(ids)
        self._model.generate(ids, attention_mask=mask, past_key_values=cache, streamer=printer, **self._arguments)
