"""Generates one request's answer on the manager, and ends it at a stop string. It runs on the event loop."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers.decoders import DecodeStream

from fastdecode.cli.serving.decoding import ParsingDecoder, Piece, PlainDecoder
from fastdecode.cli.serving.fields import Fields
from fastdecode.cli.serving.stops import StopFinder, before_stop
from fastdecode.hf.batching import settings
from fastdecode.hf.batching.manager import Manager


@dataclass(frozen=True)
class Service:
    name: str
    manager: Manager
    tokenizer: Any
    default_max_tokens: int


def _budget(service: Service, prompt: list[int], asked: int | None) -> int:
    capacity = service.manager.batcher.sizes.capacity
    if len(prompt) + (asked or 1) > capacity:
        raise ValueError(
            f"the prompt has {len(prompt):,} tokens{f' and max_tokens is {asked:,}' if asked else ''}, but a "
            f"request can have {capacity:,} in all. The server's --max-length, --pages and --memory set that limit."
        )
    return asked or min(service.default_max_tokens, capacity - len(prompt))


class Answer:
    def __init__(self, service: Service, fields: Fields, prompt: list[int], decoder: PlainDecoder | ParsingDecoder):
        """Starts the request. A bad one raises `ValueError` here, while the response's status can still say so."""
        manager = service.manager
        settings.read_prompt(prompt, manager.model.get_input_embeddings().num_embeddings)
        own = {"max_new_tokens": _budget(service, prompt, fields.max_tokens), **fields.settings}
        self._end_tokens = settings.sampling(settings.merge(manager.generation_config, own), prompt, "", False).stops
        self._service = service
        self._stops = fields.stops
        self._prompt = prompt
        self._decoder = decoder
        self._shown = StopFinder(fields.stops)
        self._field = "content"  # of the text that `_shown` holds back
        self._tokens: list[int] = []
        self._calls: list[dict[str, Any]] = []
        self._latest: Any = None  # the manager's output, which has all the tokens so far
        self._arrived = asyncio.Event()
        self.finish_reason = "length"
        self._id = manager.add_request(prompt, streaming=fields.stream or bool(fields.stops), **own)
        if self._id is None:
            raise RuntimeError("the server is stopping")
        manager.register_result_handler(self._id, self._receive)

    def _receive(self, output: Any) -> None:
        self._latest = output
        self._arrived.set()

    def cancel(self) -> None:
        """Free the request's slot, if it still has one, and end `deltas`."""
        if self._id is not None:
            self._service.manager.cancel_request(self._id)
        self._id = None
        self._arrived.set()

    async def _new_tokens(self) -> AsyncIterator[int]:
        while await self._arrived.wait() and self._id is not None:
            self._arrived.clear()
            output = self._latest
            for token in output.generated_tokens[len(self._tokens) :]:
                self._tokens.append(token)
                yield token
                await asyncio.sleep(0)  # so that many tokens at once hold up no other request, and no hang-up
            if output.error is not None:
                raise RuntimeError(output.error)
            if output.is_finished():
                return

    async def deltas(self) -> AsyncIterator[dict[str, Any]]:
        """The parts of OpenAI's message, as they come."""
        # This finder also sees what the client doesn't: special tokens, and the markup of reasoning and tool calls.
        raw = StopFinder(self._stops)
        spelled = DecodeStream([], skip_special_tokens=False)
        async for token in self._new_tokens():
            spelling = spelled.step(self._service.tokenizer.backend_tokenizer, token) or ""
            raw.feed(spelling)
            for delta in self._as_deltas(self._decoder.feed(token, spelling)):
                yield delta
            if raw.found or self._shown.found:
                break
        self.cancel()
        for delta in self._as_deltas([*self._decoder.finish(), ("end", "")]):
            yield delta
        if raw.found or self._shown.found or set(self._tokens[-1:]) & set(self._end_tokens):
            self.finish_reason = "tool_calls" if self._calls else "stop"

    def _as_deltas(self, pieces: list[Piece]) -> Iterator[dict[str, Any]]:
        for field, value in pieces:
            if field != self._field and (held := self._shown.flush()):
                yield {self._field: held}
            self._field = field
            if field == "tool_calls":
                arguments = (
                    value["arguments"] if isinstance(value["arguments"], str) else json.dumps(value["arguments"])
                )
                function = {"name": value["name"], "arguments": arguments}
                self._calls.append({"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function})
                yield {field: [{"index": len(self._calls) - 1, **self._calls[-1]}]}
            elif text := self._shown.feed(value):
                yield {field: text}

    async def message(self) -> dict[str, Any]:
        """Wait for the whole answer."""
        async for _ in self.deltas():
            pass
        texts = {field: before_stop(text, self._stops) for field, text in self._decoder.texts(self._tokens).items()}
        return {**texts, "tool_calls": self._calls} if self._calls else texts

    def usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": len(self._prompt), "completion_tokens": len(self._tokens)}
        return counts | {"total_tokens": sum(counts.values())}
