"""Reads a request's body. A field takes effect or is refused: none that could change the answer is ignored."""

from dataclasses import dataclass
from typing import Any

_CUTS = ("top_p", "top_k", "min_p")
_SETTINGS = ("temperature", *_CUTS, "repetition_penalty", "seed")
_BUDGETS = ("max_completion_tokens", "max_tokens")
# What transformers' handlers read, with each field's type.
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
    for_handler: dict[str, Any]  # the body that transformers' handler gets
    settings: dict[str, Any]  # for `Manager.add_request`
    max_tokens: int | None
    stops: list[str]


def _check_messages(messages: list[Any]) -> None:
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"each of the messages must be an object with a role, got {message!r:.80}")
        content = message.get("content")
        if isinstance(content, str) or (content is None and message["role"] == "assistant"):  # it may call a tool
            continue
        for part in content if isinstance(content, list) else [None]:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError(f"a message's content must be a string or a list of text parts, got {content!r:.80}")


def _for_handler(given: dict[str, Any], types: dict[str, type]) -> dict[str, Any]:
    required = "messages" if "messages" in types else "prompt"
    if not given.get(required):
        raise ValueError(f"{required} is missing or empty")
    chosen = {name: given[name] for name in types if name in given}
    for name, value in chosen.items():
        if not isinstance(value, types[name]):
            raise ValueError(f"{name} must be {_JSON_NAMES[types[name]]}, got {value!r:.80}")
    _check_messages(chosen.get("messages", []))
    if "chat_template" in chosen.get("chat_template_kwargs", ()):
        raise ValueError("chat_template_kwargs can't replace the chat template")
    return chosen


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
    """`types` is `CHAT` or `COMPLETION`. Raises `ValueError`."""
    given = {name: value for name, value in body.items() if value is not None}
    usable = (*types, *_SETTINGS, *_BUDGETS, "stop")
    for name, value in given.items():
        if name in _OFF and (value != _OFF[name] or (name == "logprobs" and value is not False)):
            raise ValueError(f"{name}={value!r:.80} isn't supported: leave it out")
        if name not in (*usable, *_LABELS, *_OFF):
            raise ValueError(f"{name!r:.80} isn't supported. A request can set {', '.join(usable)}.")
    settings = {name: given[name] for name in _SETTINGS if name in given}
    if any(name in settings for name in _CUTS):  # a greedy model would otherwise ignore them
        settings["do_sample"] = True
    return Fields(_for_handler(given, types), settings, _max_tokens(given), _stops(given.get("stop", [])))
