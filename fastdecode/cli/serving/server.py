"""Runs the routes with uvicorn, until a signal comes or generation fails."""

import socket

import uvicorn

from fastdecode.cli.serving.answer import Service
from fastdecode.cli.serving.routes import application

_SECONDS_TO_CLOSE = 2  # for connections, once the server is told to stop


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        app = application(service)
        super().__init__(
            uvicorn.Config(
                app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_CLOSE
            )
        )
        self._manager = service.manager

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to stop."""
        return await super().on_tick(counter) or not self._manager.is_running()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._manager.stop(block=False, hard_stop=True)  # unfinished requests get an error, and don't delay it
        await super().shutdown(sockets)
