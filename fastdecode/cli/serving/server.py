"""Builds `transformers serve`'s application around one model, and runs it with uvicorn."""

import inspect
import logging
import socket
from typing import Any

import uvicorn
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.server import build_server

from fastdecode.cli.serving import fields
from fastdecode.cli.serving.answer import Service
from fastdecode.cli.serving.endpoint import Endpoint, EndsWithClient
from fastdecode.cli.serving.versions import Status

_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health")
_SECONDS_TO_CLOSE = 2  # for connections, once the server is told to stop


def _application(service: Service) -> Any:
    known = {
        "model_manager": Status(service),
        "generation_state": Status(service),
        "chat_handler": Endpoint(service, ChatCompletionHandler, fields.CHAT),
        "completion_handler": Endpoint(service, CompletionHandler, fields.COMPLETION),
    }
    parameters = inspect.signature(build_server).parameters.values()  # the other handlers differ between versions
    app = build_server(**{each.name: known.get(each.name) for each in parameters if each.default is each.empty})
    app.router.routes[:] = [route for route in app.router.routes if route.path in _PATHS]
    return EndsWithClient(app)


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        app = _application(service)
        super().__init__(
            uvicorn.Config(
                app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_CLOSE
            )
        )
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        sizes = self._service.manager.batcher.sizes
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
            print(f"Serving {self._service.name} at {url}", flush=True)
        print(f"Requests at once: {sizes.slots}. Tokens in each: {sizes.capacity:,}. Ctrl-C stops it.", flush=True)

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to stop."""
        return await super().on_tick(counter) or not self._service.manager.is_running()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.manager.stop(block=False, hard_stop=True)  # unfinished requests get an error, and don't delay it
        await super().shutdown(sockets)


def run_server(service: Service, listener: socket.socket) -> None:
    """Runs until a signal comes or generation fails."""
    logging.getLogger("transformers.cli").setLevel(logging.ERROR)  # 5.17 announces each request as a warning
    _Server(service).run(sockets=[listener])
