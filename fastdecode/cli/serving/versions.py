"""What the handlers of `transformers serve` ask of their model manager and generation state, in each version.

Stock's own drop a request's seed and stop strings, and share or drop its sampling settings. So each request gets a
handler of its own, with one of these objects in their place. The handler still renders the prompt, parses reasoning
and tool calls, and builds the response.
"""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving import utils

from fastdecode.cli.serving.answer import Answer, Failed, Service


class _Bridge(utils.GenerationState):
    def __init__(self, service: Service, answer: Answer) -> None:
        super().__init__(continuous_batching=True)
        self.model_id, self.processor, self.model = service.name, service.tokenizer, service.manager.model
        self._answer = answer

    def _start(self, inputs: Any, settings: dict[str, Any], parser: Any, as_error: Callable[[str], object]) -> None:
        def set_finish_reason(cut_short: bool) -> None:
            """The handler reports "length" if the answer has reached `max_new_tokens`."""
            settings["max_new_tokens"] = self._answer.total_tokens if cut_short else None

        self._answer.start(inputs["input_ids"], self._decoder(parser), set_finish_reason, as_error)

    async def _whole(self, inputs: Any, settings: dict[str, Any]) -> tuple[str, int, list[int]]:
        self._start(inputs, settings, None, Failed)
        return await self._answer.whole_text(), len(inputs["input_ids"]), self._answer.tokens

    def _decoder(self, parser: Any) -> Any:
        raise NotImplementedError


class _EngineBridge(_Bridge):
    """For transformers 5.27, whose handlers talk to an `EngineClient`."""

    modality, use_cb = utils.Modality.LLM, True

    def __init__(self, service: Service, answer: Answer) -> None:
        super().__init__(service, answer)
        self.model_config, self.generation_config = self.model.config, self.model.generation_config

    def get_engine(self, model: str | None) -> "_EngineBridge":
        return self

    def context_length(self, config: Any) -> None:
        """`Answer` checks the length."""

    def _decoder(self, parser: Any) -> Any:
        return utils.Detokenizer(self.processor.backend_tokenizer, self._answer, response_parser=parser)

    def generate_streaming(self, inputs: Any, settings: dict[str, Any], response_parser: Any = None) -> tuple[Any, Any]:
        self._start(inputs, settings, response_parser, utils._StreamError)
        return self._answer.queue, self._answer

    async def generate_non_streaming(self, inputs: Any, settings: dict[str, Any]) -> tuple[str, int, list[int]]:
        return await self._whole(inputs, settings)


class _ManagerBridge(_Bridge):
    """For transformers 5.17, whose handlers talk to a `ModelManager` and a `CBGenerateManager`."""

    force_model = "model"  # the request's has been checked

    def process_model_name(self, name: str) -> str:
        return self.model_id

    def load_model_and_processor(self, model_id: str, **unused: Any) -> tuple[Any, Any]:
        return self.model, self.processor

    def get_model_modality(self, model: Any, processor: Any = None) -> Any:
        return utils.Modality.LLM

    def get_manager(self, model_id: str, use_cb: bool = False) -> "_ManagerBridge":
        return self

    def init_cb(self, model: Any, config: Any) -> None:
        """The manager is already running."""

    def _decoder(self, parser: Any) -> Any:
        streamer = utils.CBStreamer(
            cb_manager=None,
            request_id=None,
            tokenizer=self.processor.backend_tokenizer,
            loop=None,
            queue=self._answer,
            response_parser=parser,
        )
        so_far = SimpleNamespace(generated_tokens=self._answer.tokens)
        return SimpleNamespace(put_token=lambda token: streamer.put(so_far), end=streamer.end)

    def generate_streaming(
        self, model: Any, processor: Any, inputs: Any, config: Any, request_id: str, response_parser: Any = None
    ) -> tuple[Any, Any]:
        def as_error(message: str) -> Any:
            return utils._StreamError(json.dumps(message)[1:-1])  # the handler puts it into JSON without escaping it

        self._start(inputs, vars(config), response_parser, as_error)
        return self._answer.queue, self._answer

    async def generate_non_streaming(
        self, model: Any, processor: Any, inputs: Any, config: Any, request_id: str
    ) -> tuple[str, int, list[int]]:
        return await self._whole(inputs, vars(config))


def new_handler(handler_class: Any, service: Service, answer: Answer) -> Any:
    bridge = (_ManagerBridge if hasattr(utils, "CBStreamer") else _EngineBridge)(service, answer)
    return handler_class(model_manager=bridge, generation_state=bridge)


class Status:
    """What the application itself asks, for /v1/models and /health and when it shuts down."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def list_models(self) -> list[dict[str, Any]]:
        return [{"id": self._service.name, "object": "model", "created": 0, "owned_by": "fastdecode"}]

    get_gen_models = list_models

    def is_cb_alive(self) -> bool:
        return self._service.manager.is_running()

    @property
    def is_dead(self) -> bool:
        return not self.is_cb_alive()

    def shutdown(self) -> None:
        """Whoever started the manager stops it."""
