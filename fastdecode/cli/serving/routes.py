"""The server's routes, with responses in OpenAI's shapes."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from jinja2 import TemplateError

from fastdecode.cli.serving import fields
from fastdecode.cli.serving.answer import Answer, Service
from fastdecode.cli.serving.decoding import ParsingDecoder, PlainDecoder, response_template

_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


def _error_body(status: int, message: object) -> dict[str, Any]:
    text = str(message).removeprefix("fastdecode: ").encode(errors="backslashreplace").decode()
    return {"error": {"message": text, "type": "invalid_request_error" if status < 500 else "server_error"}}


def _error(status: int, message: object) -> JSONResponse:
    return JSONResponse(_error_body(status, message), status_code=status)


def _encode(service: Service, given: fields.Fields) -> tuple[list[int], PlainDecoder | ParsingDecoder]:
    """The prompt's tokens, and the decoder for its answer."""
    tokenizer = service.tokenizer
    if isinstance(given.prompt, str):
        return tokenizer.encode(given.prompt), PlainDecoder(tokenizer)
    arguments = given.template_arguments
    text = tokenizer.apply_chat_template(given.prompt, add_generation_prompt=True, tokenize=False, **arguments)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    if template := response_template(tokenizer, service.manager.model.config.model_type):
        return prompt, ParsingDecoder(tokenizer, template, prompt, arguments["tools"])
    return prompt, PlainDecoder(tokenizer)


async def _cancel_at_hang_up(request: Request, answer: Answer) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.cancel()


def _choices(key: str, message: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    """`key` is "message" or "delta" in a chat, and "text" in a completion."""
    value = message.get("content", "") if key == "text" else message
    return {"choices": [{"index": 0, key: value, "finish_reason": finish_reason}]}


async def _events(answer: Answer, head: dict[str, Any], key: str, with_usage: bool) -> AsyncIterator[str]:
    def event(body: dict[str, Any]) -> str:
        return f"data: {json.dumps(body)}\n\n"

    if key == "delta":
        yield event(head | _choices(key, {"role": "assistant"}))
    try:
        async for delta in answer.deltas():
            yield event(head | _choices(key, delta))
        yield event(head | _choices(key, {}, answer.finish_reason))
        if with_usage:
            yield event(head | {"choices": [], "usage": answer.usage()})
    except Exception as error:  # the status has been sent, so only an event can tell the client
        yield event(_error_body(500, error))
    yield "data: [DONE]\n\n"


async def _respond(service: Service, request: Request, body: dict[str, Any], is_chat: bool) -> Any:
    if body.get("model") not in (None, service.name):
        return _error(404, f"this server has only the model {service.name!r}, not {body['model']!r:.80}")
    try:
        given = fields.read(body, fields.CHAT if is_chat else fields.COMPLETION)
        answer = Answer(service, given, *await asyncio.to_thread(_encode, service, given))
    except RuntimeError as error:
        return _error(500, error)
    except ValueError as error:
        return _error(400, error)
    except (TemplateError, TypeError, LookupError, AttributeError, OverflowError) as error:
        # The chat template and the tokenizer raise these for messages and tools of the wrong shape.
        return _error(400, f"the request can't be read: {type(error).__name__}: {error}")
    watcher = asyncio.create_task(_cancel_at_hang_up(request, answer))
    _watchers.add(watcher)
    watcher.add_done_callback(_watchers.remove)

    head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
    if given.stream:
        head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
        events = _events(answer, head, "delta" if is_chat else "text", given.streams_usage)
        return StreamingResponse(events, media_type="text/event-stream")
    head["object"] = "chat.completion" if is_chat else "text_completion"
    try:
        message = {"role": "assistant"} | await answer.message()
    except Exception as error:  # generation has failed, or the parser has refused the model's text
        return _error(500, error)
    choices = _choices("message" if is_chat else "text", message, answer.finish_reason)
    return JSONResponse(head | choices | {"usage": answer.usage()})


def application(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.post("/v1/chat/completions")
    async def chat(request: Request, body: dict[str, Any]) -> Any:
        return await _respond(service, request, body, is_chat=True)

    @app.post("/v1/completions")
    async def complete(request: Request, body: dict[str, Any]) -> Any:
        return await _respond(service, request, body, is_chat=False)

    @app.get("/v1/models")
    async def models() -> Any:
        model = {"id": service.name, "object": "model", "created": 0, "owned_by": "fastdecode"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"} if service.manager.is_running() else _error(503, "generation has stopped")

    return app
