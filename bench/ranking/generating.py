"""The cases of `generate`: its decode steps, its prefill, and whole calls with a feature."""

import itertools
import string
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import drafts
from common import CPU
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fastdecode
from fastdecode.measure.timing import random_prompt, time_generate, wall_seconds
from fastdecode.measure.work import ModelWork
from ranking import variants
from ranking.layouts import in_layout
from ranking.loop import Case, Subject, Trial

Pick = Callable[[Subject], Any]  # the model that a case runs
PLAIN, TOP_P = "plain", "top-p"
_SAMPLED = {"do_sample": True, "top_p": 0.9, "top_k": 0}
_PROMPT, _NEW = 2, 32  # of a whole call


def variant(change: Callable[..., Any] = lambda model: model, *arguments: object) -> Pick:
    """Picks `change(model, *arguments)`, which is made once for all the cases of a subject."""
    return lambda subject: subject.once(change, subject.model, *arguments)


ITSELF = variant()


def decode(feature: str = PLAIN, pick: Pick = ITSELF, batch: int = 1, context: int = 16, new: int = 24) -> Case:
    def prepare(subject: Subject) -> Trial:
        model = pick(subject)
        generate = partial(time_generate, model, random_prompt(model, batch, context), new)
        work = ModelWork(model).forward(batch, 1, cached=context + new // 2)
        return Trial(lambda: batch / generate().decode_rate, work, batch)

    return Case("generate", feature, f"decode, batch {batch}, context {context}", prepare)


def prefill(feature: str = PLAIN, pick: Pick = ITSELF, batch: int = 1, tokens: int = 128) -> Case:
    def prepare(subject: Subject) -> Trial:
        model = pick(subject)
        generate = partial(time_generate, model, random_prompt(model, batch, tokens), 1)
        return Trial(lambda: generate().first_token_seconds, ModelWork(model).forward(batch, tokens), batch * tokens)

    return Case("generate", feature, f"prefill, batch {batch}, prompt {tokens}", prepare)


def verify(length: int) -> Case:
    def prepare(subject: Subject) -> Trial:
        seconds = partial(drafts.round_seconds, subject.model, length, prompt_lookup_num_tokens=length)
        return Trial(seconds, ModelWork(subject.model).forward(1, 1 + length, 140, logits=1 + length), 1 + length)

    return Case("generate", "lookup drafts", f"verify, draft {length}", prepare)


def whole(feature: str, pick: Pick = ITSELF, batch: int = 1, **settings: Any) -> Case:
    """The time includes the building of the outputs. A setting may be a function of the model."""

    def prepare(subject: Subject) -> Trial:
        model = pick(subject)
        given = {"max_new_tokens": _NEW, "min_new_tokens": _NEW, "return_dict_in_generate": True}
        given |= {name: value(model) if callable(value) else value for name, value in settings.items()}
        generate = partial(model.generate, random_prompt(model, batch, _PROMPT), **given)
        work = ModelWork(model).requests([(_PROMPT, _NEW)] * batch, batch)
        return Trial(partial(wall_seconds, generate, CPU), work, batch * _NEW)

    return Case("generate", feature, f"whole call, batch {batch}", prepare)


def weights(name: str, pick: Pick, batches: tuple[int, ...] = (1, 16)) -> list[Case]:
    return [*(decode(name, pick, batch) for batch in batches), prefill(name, pick)]


def layout(name: str) -> Pick:
    return variant(in_layout, name)


def quantized(dtype: str) -> Pick:
    return lambda subject: variant(variants.quantized, dtype)(subject)[0]


def _grammar(model: Any) -> Any:
    """A schema that a short answer can't complete, for a tokenizer of bytes and of short strings of letters."""
    words = map("".join, itertools.chain(*(itertools.product(string.ascii_lowercase, repeat=n) for n in (2, 3, 4))))
    pieces = itertools.chain(["<end>"], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(model.config.vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    schema = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": _NEW}
    return fastdecode.Grammar(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>"), schema)


def research() -> Iterator[Case]:
    """Hooks, steering and recorded outputs, with the plain calls that they are compared with."""
    yield whole(PLAIN)
    yield whole("a hook that steers one layer", variant(variants.hooked))
    yield whole("a hook on a convolution", variant(variants.hooked_convolution))
    yield whole("steer", variant(variants.steered))
    yield whole("output_hidden_states", output_hidden_states=True)
    for flag, kind in (("attentions", "Attention"), ("router_logits", "Router"), ("ssm_states", "A_log")):
        yield whole(f"output_{flag}, one layer", **{f"output_{flag}": partial(variants.first_with, kind=kind)})
    yield whole(PLAIN, batch=8)
    yield whole("steer, a vector for each of 8 rows", variant(variants.steered, 8), batch=8)
    yield whole(TOP_P, batch=8, **_SAMPLED)
    for flag in ("output_logits", "output_scores", "output_logprobs"):
        yield whole(f"{flag}, {TOP_P}", batch=8, **_SAMPLED, **{flag: True})


def settings() -> Iterator[Case]:
    """Sampling, grammars, drafts and adapters."""
    yield whole("sampling", **_SAMPLED)
    yield whole("repetition_penalty", repetition_penalty=1.2)
    yield whole("grammar", grammar=_grammar, min_new_tokens=None, eos_token_id=0)
    yield from map(verify, (3, 7))
    yield decode("LoRA", variant(variants.with_lora))
