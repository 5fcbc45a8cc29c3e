"""Generates one request's answer on the manager, for a handler of `transformers serve`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tokenizers.decoders import DecodeStream

from fastdecode.cli.serving.fields import Fields
from fastdecode.cli.serving.stops import StopFinder
from fastdecode.hf.batching import settings
from fastdecode.hf.batching.manager import Manager


@dataclass(frozen=True)
class Service:
    name: str
    manager: Manager
    tokenizer: Any
    default_max_tokens: int


class Failed(Exception):
    """Generation failed, through no fault of the request."""


class Decoder(Protocol):
    """transformers' own. It gives `Answer.put_nowait` text, reasoning and tool calls, and None at the end."""

    def put_token(self, token_id: int) -> None: ...

    def end(self) -> None: ...


class Answer:
    """To a handler it is the streamer, and to transformers' decoder the queue. It lives on the event loop."""

    def __init__(self, service: Service, fields: Fields) -> None:
        self._service, self._fields = service, fields
        self._request_id: str | None = None  # while the request runs
        self._shown = StopFinder(fields.stops)
        self._kind: type[str] = str  # of the text that `_shown` holds back: reasoning is a subclass
        # This one also sees what the client doesn't: special tokens and the markup of reasoning and tool calls.
        self._raw, self._raw_stream = StopFinder(fields.stops), DecodeStream([], skip_special_tokens=False)
        self.tokens: list[int] = []
        self.queue: asyncio.Queue[Any] = asyncio.Queue()

    @property
    def total_tokens(self) -> int:
        return len(self.tokens)

    def _budget(self, prompt: list[int]) -> int:
        capacity, asked = self._service.manager.batcher.sizes.capacity, self._fields.max_tokens
        if len(prompt) + (asked or 1) > capacity:
            raise ValueError(
                f"the prompt has {len(prompt):,} tokens{f' and max_tokens is {asked:,}' if asked else ''}, but a "
                f"request can have {capacity:,} in all. The server's --max-length, --pages and --memory set that limit."
            )
        return asked or min(self._service.default_max_tokens, capacity - len(prompt))

    def start(
        self, prompt: list[int], decoder: Decoder, on_end: Callable[[bool], None], as_error: Callable[[str], object]
    ) -> None:
        """Raises `ValueError` for a bad request, while the response's status can still say so.

        `on_end` learns whether the budget cut the answer short. `as_error` makes the queue's item for a failure.
        """
        manager = self._service.manager
        settings.read_prompt(prompt, manager.model.get_input_embeddings().num_embeddings)
        own = {"max_new_tokens": self._budget(prompt), **self._fields.settings}
        end_tokens = settings.sampling(settings.merge(manager.generation_config, own), prompt, "", False).stops

        def receive(output: Any) -> None:
            if self._request_id is None:
                return
            try:
                stopped = self._decode(output.generated_tokens[len(self.tokens) :], decoder)
                if output.error is not None:
                    raise Failed(output.error)
                if stopped or output.is_finished():
                    self.cancel()
                    on_end(not stopped and self.tokens[-1] not in end_tokens)
                    decoder.end()
            except Exception as error:  # the event loop would only log it, and the client would wait forever
                self.cancel()
                self.queue.put_nowait(as_error(str(error).removeprefix("fastdecode: ")))

        streaming = bool(self._fields.stops or self._fields.for_handler.get("stream"))
        self._request_id = manager.add_request(prompt, streaming=streaming, **own)
        if self._request_id is None:
            raise Failed("the server is stopping")
        manager.register_result_handler(self._request_id, receive)

    def _decode(self, tokens: list[int], decoder: Decoder) -> bool:
        """Returns whether a stop string has come."""
        for token in tokens:
            self.tokens.append(token)
            decoder.put_token(token)
            if self._fields.stops:
                self._raw.feed(self._raw_stream.step(self._service.tokenizer.backend_tokenizer, token) or "")
            if self._raw.found or self._shown.found:
                return True
        return False

    def put_nowait(self, item: Any) -> None:
        if type(item) is not self._kind and (held := self._shown.flush()):
            self.queue.put_nowait(self._kind(held))
        if not isinstance(item, str):
            self.queue.put_nowait(item)
            return
        self._kind = type(item)
        if text := self._shown.feed(item):
            self.queue.put_nowait(self._kind(text))

    async def whole_text(self) -> str:
        """Wait for the end. Stop strings are still in the text."""
        while (item := await self.queue.get()) is not None:
            if isinstance(item, Failed):
                raise item
        return self._service.tokenizer.decode(self.tokens, skip_special_tokens=True)

    def cancel(self) -> None:
        """Free the request's slot, if it still has one."""
        request_id, self._request_id = self._request_id, None
        if request_id is not None:
            self._service.manager.cancel_request(request_id)
