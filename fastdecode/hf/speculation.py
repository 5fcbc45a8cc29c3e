"""Takes transformers' arguments for speculation out of its hands, which allow one row and no recurrent state."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastdecode.engine.assistant import Assistant
from fastdecode.engine.drafts import Drafter, Lookup
from fastdecode.engine.engine import Engine, Options
from fastdecode.errors import Obstacle
from fastdecode.hf.runtime import ATTRIBUTE, Runtime, inner_model, runtime_of

CARRIER = "_fastdecode_speculation"  # first a keyword of `generate`, then an attribute of the call's own config
_DEFAULT_ASSISTANT_TOKENS = 20
_unpatched: "weakref.WeakKeyDictionary[Any, Runtime]" = weakref.WeakKeyDictionary()  # so assistants stay untouched


@dataclass(frozen=True)
class Speculation:
    limit: int  # tokens in a draft
    assistant: Engine | None = None

    def drafter(self, engine: Engine, texts: Sequence[Sequence[int]]) -> Drafter:
        if self.assistant is None:
            return Lookup(texts, self.limit, engine.layout.device.type)
        return Assistant(self.assistant, engine, texts, self.limit)


def _engine_of(assistant: Any, options: Options) -> Engine:
    assistant = inner_model(assistant)
    if ATTRIBUTE in vars(assistant):
        return runtime_of(assistant).engine(assistant)
    wanted = Options(options.backend, options.compile, strict=options.strict)
    if assistant not in _unpatched or _unpatched[assistant].options != wanted:
        _unpatched[assistant] = Runtime(wanted)
    return _unpatched[assistant].engine(assistant)


def take_assistant(model: Any, kwargs: dict[str, Any]) -> None:
    """Replace an `assistant_model` that we can run by a `Speculation`. For any other, add the `Obstacle`."""
    if (assistant := kwargs.get("assistant_model")) is None:
        return
    try:
        sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
        if kwargs.get("assistant_tokenizer") is not None or len(sizes) > 1:
            raise Obstacle("it has another tokenizer")
        engine = _engine_of(assistant, runtime_of(model).options)
    except Obstacle as obstacle:
        kwargs[CARRIER] = Obstacle(f"the assistant_model can't be served: {obstacle}")
        return
    limit = getattr(assistant.generation_config, "num_assistant_tokens", None) or _DEFAULT_ASSISTANT_TOKENS
    kwargs[CARRIER] = Speculation(max(1, int(kwargs.get("num_assistant_tokens") or limit)), engine)
    del kwargs["assistant_model"]


def note(config: Any, carried: Speculation | Obstacle | None) -> None:
    """Leave the call's speculation on its config, hidden from stock code. Lookup comes before an assistant."""
    lookup = config.prompt_lookup_num_tokens
    if lookup is not None and not isinstance(carried, Obstacle):
        if isinstance(lookup, bool) or not isinstance(lookup, int) or lookup < 1:
            raise ValueError(f"fastdecode: prompt_lookup_num_tokens must be a positive integer, got {lookup!r}")
        config.prompt_lookup_num_tokens, carried = None, Speculation(lookup)
    if carried is not None:
        setattr(config, CARRIER, carried)
