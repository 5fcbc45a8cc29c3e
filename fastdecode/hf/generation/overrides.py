"""The methods through which stock's `generate` reaches the fast path."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList
from transformers.generation import GenerateDecoderOnlyOutput

from fastdecode.engine.row import Sampling
from fastdecode.errors import Obstacle
from fastdecode.families import steering
from fastdecode.hf import inputs, media, rules, served
from fastdecode.hf.cache import Cache
from fastdecode.hf.generation import plain, route
from fastdecode.hf.generation.call import Call
from fastdecode.hf.generation.columns import Columns
from fastdecode.hf.generation.lockstep import Lockstep
from fastdecode.hf.generation.route import Route
from fastdecode.hf.grammars import GrammarProcessor
from fastdecode.hf.ranks import share_the_clock
from fastdecode.hf.runtime import link_of, on_all_ranks, runtime_of, stock_class
from fastdecode.hf.state.mirror import noted_ledger

_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


class Generates:
    """Overrides of a model's methods, in the order in which stock's `generate` calls them."""

    @on_all_ranks
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        cache = inputs.take_cache(kwargs)
        candidates = (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
        prompt = next((each for each in candidates if isinstance(each, Tensor)), None)
        if prompt is not None:
            cached = 0
            with suppress(ValueError):  # a stock cache with no attention layer may refuse to tell
                cached = 0 if cache is None else int(cache.get_seq_length())
            inputs.check_shapes(prompt, kwargs.get("attention_mask"), cached)
        if isinstance(cache, Cache) and cache.texts:
            media.restore_rope_shifts(self, cache.texts.ledger)
        elif cache is not None and media.rope_shifts(self) is not None and (ledger := noted_ledger(cache)):
            media.restore_rope_shifts(self, ledger)
        named = dict(zip(_PARAMETERS, args, strict=False)) | {key: kwargs[key] for key in _PARAMETERS if key in kwargs}
        report = runtime_of(self).report
        counted = (report.fast_calls, report.fallbacks.total())
        chosen = Route(has_own_loop=named.get("custom_generate") is not None)
        if (grammar := kwargs.pop("grammar", None)) is not None:
            if chosen.has_own_loop:
                raise ValueError("fastdecode: a grammar doesn't work with custom_generate")
            chosen.grammar = GrammarProcessor(grammar, 1 if prompt is None else len(prompt))
            named["logits_processor"] = LogitsProcessorList([*(named.get("logits_processor") or ()), chosen.grammar])
            args, kwargs = (), kwargs | named
        if isinstance(named.get("custom_generate"), str):  # that gets the arguments as they are
            report.fall_back("custom_generate was passed")
        else:
            kwargs[route.KEY] = chosen
            chosen.take_outputs(kwargs)
            try:
                served.check_generate_arguments(named)
                chosen.take_assistant(self, kwargs)
            except Obstacle as obstacle:
                chosen.obstacle = Obstacle(str(obstacle))
        # transformers 5.17 skips the cached tokens only if it finds the cache under the usual name.
        name = self.fastdecode_cache_name
        names = () if cache is None else (name, inputs.CACHE_FIELD) if isinstance(cache, Cache) else (name,)
        output = stock_class(self).generate(self, *args, **kwargs, **dict.fromkeys(names, cache))
        if counted == (report.fast_calls, report.fallbacks.total()):
            report.fall_back(f"{type(self).__name__}.generate ran a token loop other than transformers' own")
        return chosen.finish(output)

    def _prepare_generation_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = kwargs.pop(route.KEY, None)
        config, model_kwargs = stock_class(self)._prepare_generation_config(self, *args, **kwargs)
        if chosen:
            chosen.take_drafts(self, config)
            if chosen.grammar:
                chosen.grammar.configure(config)
            model_kwargs[route.KEY] = chosen
        return config, model_kwargs

    def _validate_model_kwargs(self: Any, kwargs: dict[str, Any]) -> None:
        """Check as stock does, except that a class of the user's own need not name a cache or a mask."""
        others = kwargs.keys() - {*served.CACHE_NAMES, "attention_mask", route.KEY}
        stock_class(self)._validate_model_kwargs(self, {key: kwargs[key] for key in others})

    def _prepare_cache_for_generation(self: Any, config: Any, kwargs: dict[str, Any], *rest: Any) -> None:
        chosen = kwargs.pop(route.KEY, None) or Route()
        if chosen.reaches_our_loop(self, config, kwargs, cache_arguments=rest):
            kwargs[route.KEY] = chosen

    def _get_stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        criteria = stock_class(self)._get_stopping_criteria(self, *args, **kwargs)
        if link := link_of(self):
            share_the_clock(link, criteria)
        return criteria

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        chosen = _take_route(model_kwargs)
        callbacks = (logits_processor, stopping_criteria)
        # Stock's loop for drafts takes a single row, and streams (1, tokens).
        shape = (1, 1) if chosen.drafts and len(input_ids) == 1 else (len(input_ids),)
        call = chosen.open(self, input_ids, generation_config, callbacks, synced_gpus, model_kwargs)
        _check_steering(self, call, len(input_ids), generation_config)
        if call is None:
            return stock_class(self)._sample(
                self, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer,
                **model_kwargs,
            )  # fmt: skip
        columns = Columns(call, input_ids, logits_processor, stopping_criteria, generation_config, streamer, shape)
        chosen.choose_drafts(call, columns)
        _run(call, columns)
        if streamer is not None:
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return columns.ids
        cache = {inputs.CACHE_FIELD: call.users_cache if route.returns_cache(call, generation_config) else None}
        output = GenerateDecoderOnlyOutput(columns.ids, columns.scores, columns.logits, **cache)
        if call.recording:
            call.recording.add_to(output, by_step=True)
        if chosen.logprobs:
            output["logprobs"] = columns.padded_logprobs()
        return output

    def _beam_search(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        """Stock's search, which steps through `forward` and reorders our cache."""
        chosen = _take_route(model_kwargs)
        callbacks = (logits_processor, stopping_criteria)
        search = partial(
            stock_class(self)._beam_search, self, input_ids, logits_processor, stopping_criteria, generation_config
        )
        call = chosen.open(self, input_ids, generation_config, callbacks, synced_gpus, model_kwargs)
        _check_steering(self, call, len(input_ids), generation_config)
        if call is None:
            return search(synced_gpus, **model_kwargs)
        returns_cache = route.returns_cache(call, generation_config)
        generation_config.use_cache = True
        call.runner.report.picks["on the host"] += 1
        inputs.take_cache(model_kwargs)
        model_kwargs.pop("position_ids", None)  # they were checked, and stock's would count from any right padding
        model_kwargs |= {inputs.CACHE_FIELD: call.need_cache(), "use_cache": True}

        def run() -> Any:
            if (shifts := call.turn.new.shifts) is not None:
                call.texts.follow(replace(call.texts.ledger, shifts=shifts))
            return search(synced_gpus, **model_kwargs)

        output = call.serve(run, only_appends=False)
        if not generation_config.return_dict_in_generate:
            return output
        return type(output)(**(dict(output) | {inputs.CACHE_FIELD: call.users_cache if returns_cache else None}))


def _take_route(kwargs: dict[str, Any]) -> Route:
    """Remove the call's route from its keywords. A call without one was never judged, and falls back."""
    return kwargs.pop(route.KEY, None) or Route(Obstacle("the token loop was called without generate's preparations"))


def _check_steering(model: Any, call: Call | None, batch: int, config: Any) -> None:
    """Raise unless steering vectors for rows come one for each prompt, or one for each sample."""
    vectors = call.runner.decoder.steered_rows if call else steering.rows(model)
    beams = config.num_beams or 1
    prompts = batch // max(beams, config.num_return_sequences or 1)
    if vectors not in (0, prompts, batch // beams):
        raise ValueError(
            f"fastdecode: steer was given a vector for each of {vectors} rows, and this batch has {prompts}"
        )


def _run(call: Call, columns: Columns) -> None:
    """Choose where tokens are picked, and the loop."""
    users_code = columns.is_watched
    # With drafts, rows run ahead of each other: a row's end must follow from its own tokens, and change no other's.
    ends_alone = columns.ends_are_independent if call.drafter else not columns.criteria
    is_plain = ends_alone and not (users_code or columns.returns_logits or call.recording)
    in_step: list[Sampling] = []
    if (
        (is_plain or not call.drafter)
        and not (users_code and call.held)
        and not served.is_users_code(columns.processors)
    ):
        in_step = rules.as_samplings(columns.processors, columns.stops, columns.ids, columns.seeds, call.logprobs)
    call.runner.report.picks["in the step" if in_step else "on the host"] += 1
    if is_plain and in_step:
        plain.run(call, columns, in_step)
    else:
        call.serve(Lockstep(call, columns, in_step).run, only_appends=not users_code)
