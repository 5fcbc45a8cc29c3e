"""The class of a patched model: a subclass of its own, with the same name, that overrides a few methods."""

import functools
import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from fastdecode import families
from fastdecode.errors import Obstacle, Unsupported
from fastdecode.hf import inputs, rules, served, speculation
from fastdecode.hf.cache import Cache
from fastdecode.hf.forward import forward as forward_with_our_cache
from fastdecode.hf.request import Request, check_config, open_request
from fastdecode.hf.runtime import runtime_of
from fastdecode.hf.sample import Sampler

_DEFERRED = "_fastdecode_deferred"


def new_patched(stock: type) -> Any:
    """Pickles of patched models name this function: keep its name and its module."""
    return object.__new__(patched_class(stock))


def _prepare_fallback(model: Any, config: Any, kwargs: dict[str, Any], names_cache: bool) -> None:
    """A class that isn't transformers' own may ignore a cache or a mask, and would then give another text."""
    owner: Any = families.defining_class(model)
    if owner.__module__.startswith("transformers."):
        return
    mask, parameters = kwargs.get("attention_mask"), inspect.signature(owner.forward).parameters
    has_cache = inputs.take_cache(dict(kwargs)) is not None
    lacks = {
        "a cache": (has_cache or kwargs.get("inputs_embeds") is not None) and not names_cache,
        "an attention_mask": mask is not None and not mask.all() and "attention_mask" not in parameters,
    }
    for what in (what for what, lacking in lacks.items() if lacking):
        raise ValueError(f"fastdecode: this call needs {owner.__name__}'s own forward, which doesn't take {what}")
    if not has_cache and kwargs.get("inputs_embeds") is None:
        config.use_cache = kwargs["use_cache"] = False  # so it gets the whole text for each token


@functools.cache
def patched_class(stock: Any) -> type:
    if not hasattr(stock, "_sample"):
        raise Unsupported(f"fastdecode: {stock.__name__} has no generate(): it must inherit from GenerationMixin")
    signature = inspect.signature(stock.forward)
    positional = list(signature.parameters)[1:]
    name = next((name for name in served.CACHE_NAMES if name in signature.parameters), inputs.CACHE_FIELD)
    generate_parameters = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]

    @functools.wraps(stock.forward)  # `generate` inspects the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (cache := inputs.take_cache(kwargs)) is not None:
            kwargs[name] = cache
        if not any(isinstance(value, Cache) for value in (*args, kwargs.get(name))):
            return stock.forward(self, *args, **kwargs)
        kwargs.update(zip(positional, args, strict=False))
        run = (
            torch.compiler.disable(forward_with_our_cache) if torch.compiler.is_compiling() else forward_with_our_cache
        )
        return run(self, functools.partial(stock.forward, self), name, kwargs.pop(name), kwargs)

    @functools.wraps(stock.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        cache = inputs.take_cache(kwargs)
        candidates = (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
        prompt = next((each for each in candidates if isinstance(each, Tensor)), None)
        if prompt is not None:
            cached = 0
            with suppress(ValueError):  # a stock cache with no attention layer may refuse to tell
                cached = 0 if cache is None else int(cache.get_seq_length())
            inputs.check_shapes(prompt, kwargs.get("attention_mask"), cached)
        named = dict(zip(generate_parameters, args, strict=False))
        try:
            served.check_generate_arguments(named | {key: kwargs[key] for key in generate_parameters if key in kwargs})
            speculation.take_assistant(self, kwargs)
        except Obstacle as obstacle:
            if isinstance((named | kwargs).get("custom_generate"), str):  # that gets the arguments as they are
                runtime_of(self).report.fall_back(str(obstacle))
            else:
                kwargs[speculation.CARRIER] = obstacle
        # transformers 5.17 skips the cached tokens only if it finds the cache under the usual name.
        names = () if cache is None else (name, inputs.CACHE_FIELD) if isinstance(cache, Cache) else (name,)
        return stock.generate(self, *args, **kwargs, **dict.fromkeys(names, cache))

    def _prepare_generation_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        carried = kwargs.pop(speculation.CARRIER, None)
        config, model_kwargs = stock._prepare_generation_config(self, *args, **kwargs)
        speculation.note(config, carried)
        return config, model_kwargs

    def _prepare_cache_for_generation(self: Any, config: Any, kwargs: dict[str, Any], mode: Any, *rest: Any) -> Any:
        """Only the decoding method sees enough to choose a path, so a stock cache waits until one is needed."""
        try:
            check_config(self, config, mode, kwargs)
        except Obstacle as obstacle:
            runtime_of(self).report.fall_back(str(obstacle))
            _prepare_fallback(self, config, kwargs, name in signature.parameters)
            return stock._prepare_cache_for_generation(self, config, kwargs, mode, *rest)
        setattr(config, _DEFERRED, (mode, *rest))

    def choose(
        model: Any, input_ids: Tensor, config: Any, synced_gpus: bool, callbacks: Any, kwargs: dict[str, Any]
    ) -> Request | None:
        if (deferred := vars(config).pop(_DEFERRED, None)) is None:
            return None
        (processors, criteria), beams, given = callbacks, config.num_beams > 1, inputs.take_cache(dict(kwargs))
        try:
            served.check_generate_arguments({"synced_gpus": synced_gpus})
            families.check_entry(model, calls_forward=beams)
            if beams and not isinstance(given, Cache | None) and served.is_users_code([*processors, *criteria]):
                raise Obstacle("a beam search has both a stock cache and a processor or criterion that may look at it")
            max_length = float(config.max_length) if beams else rules.max_length(criteria)
            return open_request(model, input_ids, given, config, max_length, kwargs)
        except Obstacle as obstacle:
            runtime_of(model).report.fall_back(str(obstacle))
        _prepare_fallback(model, config, kwargs, name in signature.parameters)
        stock._prepare_cache_for_generation(model, config, kwargs, *deferred)
        return None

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
        steering = (logits_processor, stopping_criteria, generation_config)
        request = choose(
            self, input_ids, generation_config, synced_gpus, (logits_processor, stopping_criteria), model_kwargs
        )
        if request is None:
            return stock._sample(self, input_ids, *steering, synced_gpus, streamer, **model_kwargs)
        sampler = Sampler(request, input_ids, *steering, streamer)
        request.serve(sampler.run)
        if streamer is not None:
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return sampler.transcript.ids
        return GenerateDecoderOnlyOutput(
            sampler.transcript.ids, sampler.scores, sampler.logits, **{inputs.CACHE_FIELD: request.users_cache}
        )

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
        arguments = (self, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus)
        request = choose(
            self, input_ids, generation_config, synced_gpus, (logits_processor, stopping_criteria), model_kwargs
        )
        if request is None:
            return stock._beam_search(*arguments, **model_kwargs)
        generation_config.use_cache = True
        runtime_of(self).report.picks["on the host"] += 1
        model_kwargs.pop("position_ids", None)  # they were checked, and stock's would count from any right padding
        model_kwargs |= {name: None, inputs.CACHE_FIELD: request.cache, "use_cache": True}
        output = request.serve(lambda: stock._beam_search(*arguments, **model_kwargs))
        if generation_config.return_dict_in_generate:
            output[inputs.CACHE_FIELD] = request.users_cache
        return output

    def prepare_inputs_for_generation(
        self: Any, input_ids: Tensor, *args: Any, inputs_embeds: Any = None, **kwargs: Any
    ) -> Any:
        """Some families' own drop the cache or the mask. `generate` refuses `inputs_embeds` unless this names it."""
        if inputs_embeds is not None:
            kwargs["inputs_embeds"] = inputs_embeds
        if not any(isinstance(kwargs.get(key), Cache) for key in served.CACHE_NAMES):
            return stock.prepare_inputs_for_generation(self, input_ids, *args, **kwargs)
        kwargs[inputs.CACHE_FIELD] = inputs.take_cache(kwargs)
        return GenerationMixin.prepare_inputs_for_generation(self, input_ids, *args, **kwargs)

    def _validate_model_kwargs(self: Any, kwargs: dict[str, Any]) -> None:
        """A class of the user's own need not name a cache or a mask for the fast path to take them."""
        stock._validate_model_kwargs(
            self, {key: kwargs[key] for key in kwargs.keys() - {*served.CACHE_NAMES, "attention_mask"}}
        )

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        """`.to(...)` must free the old weights, and `.to` that moves nothing must keep the captured steps."""
        before = [parameter.data_ptr() for parameter in self.parameters()]
        result = stock._apply(self, *args, **kwargs)
        if before != [parameter.data_ptr() for parameter in self.parameters()]:
            runtime_of(self).release()
        return result

    @functools.wraps(stock.init_continuous_batching)
    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        runtime_of(self).report.fall_back("continuous batching is not served")
        return stock.init_continuous_batching(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return new_patched, (stock,), self.__getstate__()

    methods: list[Any] = [forward, generate, _sample, _beam_search, _apply, __reduce_ex__, _validate_model_kwargs]
    methods += [_prepare_generation_config, _prepare_cache_for_generation, prepare_inputs_for_generation]
    methods += [init_continuous_batching]
    body = {method.__name__: method for method in methods}
    identity = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), {**body, **identity, "_patched": stock})
