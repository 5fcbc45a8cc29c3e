"""Reads a request's body. A field takes effect or is refused: none that could change the answer is ignored."""

import json
from dataclasses import dataclass
from typing import Any

_CUTS = ("top_p", "top_k", "min_p")
_SETTINGS = ("temperature", *_CUTS, "repetition_penalty", "seed")
_BUDGETS = ("max_completion_tokens", "max_tokens")
# The other fields of each route, with their types.
_COMMON = {"stream": bool, "stream_options": dict}
CHAT = {"messages": list, "tools": list, "chat_template_kwargs": dict, **_COMMON}
COMPLETION = {"prompt": str, **_COMMON}
_JSON_NAMES = {bool: "true or false", dict: "an object", list: "a list", str: "a string"}
_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")  # they don't change the answer
# Features that we lack, each with the value that turns it off. Many clients send these unasked.
_OFF: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "store": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
}


@dataclass(frozen=True)
class Fields:
    prompt: str | list[dict[str, Any]]  # a text, or messages as chat templates take them
    template_arguments: dict[str, Any]
    stream: bool
    streams_usage: bool
    settings: dict[str, Any]  # for `Manager.add_request`
    max_tokens: int | None
    stops: list[str]


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI sends a call's arguments as a string of JSON, and chat templates take an object."""
    arguments = call["function"]["arguments"]
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {**call["function"], "arguments": parsed}}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"each of the messages must be an object with a role, got {given!r:.80}")
    message = {name: value for name, value in given.items() if value is not None}
    content = message.get("content", "" if message["role"] == "assistant" else None)  # it may only call a tool
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = " ".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message's content must be a string or a list of text parts, got {content!r:.80}")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_tool_call, calls))
    return message | {"content": content}


def _prompt(given: dict[str, Any], name: str) -> str | list[dict[str, Any]]:
    if not given.get(name):
        raise ValueError(f"{name} is missing or empty")
    return list(map(_message, given[name])) if name == "messages" else given[name]


def _max_tokens(given: dict[str, Any]) -> int | None:
    budgets = {name: given[name] for name in _BUDGETS if name in given}
    for name, value in budgets.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r:.80}")
    return min(budgets.values(), default=None)


def _stops(stop: Any) -> list[str]:
    stops = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop must be a string or a list of strings, none of them empty, got {stop!r:.80}")
    return stops


def read(body: dict[str, Any], types: dict[str, type]) -> Fields:
    """Check a body against `types`, which is `CHAT` or `COMPLETION`. A bad one raises `ValueError`."""
    given = {name: value for name, value in body.items() if value is not None}
    usable = (*types, *_SETTINGS, *_BUDGETS, "stop")
    for name, value in given.items():
        if name in _OFF and (value != _OFF[name] or (name == "logprobs" and value is not False)):
            raise ValueError(f"{name}={value!r:.80} isn't supported: leave it out")
        if name not in (*usable, *_LABELS, *_OFF):
            raise ValueError(f"{name!r:.80} isn't supported. A request can set {', '.join(usable)}.")
        if name in types and not isinstance(value, types[name]):
            raise ValueError(f"{name} must be {_JSON_NAMES[types[name]]}, got {value!r:.80}")
    if "chat_template" in given.get("chat_template_kwargs", ()):
        raise ValueError("chat_template_kwargs can't replace the chat template")
    settings = {name: given[name] for name in _SETTINGS if name in given}
    if any(name in settings for name in _CUTS):  # a greedy model would otherwise ignore them
        settings["do_sample"] = True
    return Fields(
        prompt=_prompt(given, "messages" if types is CHAT else "prompt"),
        template_arguments={**given.get("chat_template_kwargs", {}), "tools": given.get("tools") or None},
        stream=given.get("stream", False),
        streams_usage=bool(given.get("stream_options", {}).get("include_usage")),
        settings=settings,
        max_tokens=_max_tokens(given),
        stops=_stops(given.get("stop", [])),
    )
