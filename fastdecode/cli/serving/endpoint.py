"""Checks a request, hands it to transformers' handler, and frees its slot when its client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from jinja2 import TemplateError

from fastdecode.cli.serving import fields, versions
from fastdecode.cli.serving.answer import Answer, Failed, Service
from fastdecode.cli.serving.stops import before_stop

_at_request_end: ContextVar[ExitStack] = ContextVar("at_request_end")


class EndsWithClient:
    """ASGI middleware. transformers 5.17 by itself generates to the end for a client that has hung up."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        messages: asyncio.Queue[Any] = asyncio.Queue()

        async def wait_for_hang_up() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                messages.put_nowait(message)

        with ExitStack() as at_end:
            _at_request_end.set(at_end)
            handling = asyncio.create_task(self._app(scope, messages.get, send))
            tasks = (handling, asyncio.create_task(wait_for_hang_up()))
            for task in tasks:
                at_end.callback(task.cancel)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if handling.done():
                handling.result()


def _error(status: int, message: object) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    text = str(message).removeprefix("fastdecode: ").encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {"message": text, "type": kind}}, status_code=status)


async def _as_openai_streams(events: Any) -> AsyncIterator[str]:
    """In OpenAI's streams an error is an object with a message, and a last event marks the end."""
    async for event in events:
        if event.startswith('data: {"error"') and isinstance(cause := json.loads(event[6:])["error"], str):
            event = f"data: {json.dumps({'error': {'message': cause, 'type': 'server_error'}})}\n\n"
        yield event
    yield "data: [DONE]\n\n"


def _without_stops(response: JSONResponse, stops: list[str]) -> JSONResponse:
    content = json.loads(bytes(response.body))
    choice = content["choices"][0]
    texts = choice.get("message", choice)
    for name in texts.keys() & {"text", "content", "reasoning_content"}:
        texts[name] = before_stop(texts[name], stops)
    return JSONResponse(content)


class Endpoint:
    """It stands where the application expects a handler. `types` are the fields that `handler_class` is to read."""

    def __init__(self, service: Service, handler_class: Any, types: dict[str, type]) -> None:
        self._service, self._handler_class, self._types = service, handler_class, types

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        if body.get("model") not in (None, self._service.name):
            return _error(404, f"this server has only the model {self._service.name!r}, not {body['model']!r:.80}")
        try:
            given = fields.read(body, self._types)
            answer = Answer(self._service, given)
            _at_request_end.get().callback(answer.cancel)
            handler = versions.new_handler(self._handler_class, self._service, answer)
            response = await handler.handle_request(dict(given.for_handler), request_id)
        except Failed as error:
            return _error(500, error)
        except ValueError as error:
            return _error(400, error)
        except (TemplateError, TypeError, LookupError, AttributeError, OverflowError) as error:
            # The chat template and the tokenizer raise these for messages and tools of the wrong shape.
            return _error(400, f"the request can't be read: {type(error).__name__}: {error}")
        if isinstance(response, StreamingResponse):
            response.body_iterator = _as_openai_streams(response.body_iterator)
            return response
        return _without_stops(response, given.stops) if given.stops else response
