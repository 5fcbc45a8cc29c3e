"""Serve a model at an OpenAI-compatible endpoint, with continuous batching."""

import argparse
import copy
import importlib.util
import socket
from typing import Any

from transformers import ContinuousBatchingConfig

from fastdecode.cli import loading
from fastdecode.errors import Obstacle
from fastdecode.hf import served
from fastdecode.hf.api import patch
from fastdecode.hf.batching import settings
from fastdecode.hf.runtime import Use, runtime_of

_EXTRA = ("fastapi", "uvicorn")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _megabytes(text: str) -> int:
    return 0 if text == "0" else loading.positive(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a share above 0 and up to 1, got {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, shapes=False)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 takes any free port")
    sizes = {
        "--max-requests": "requests that run at once; default: 32 on a CPU and 256 on a GPU, if they fit",
        "--max-batch-tokens": "prompt tokens that are read between two decode steps",
        "--max-length": "a request's tokens, prompt and answer; default: the model's context",
        "--pages": "pages of 256 tokens for keys and values; default: as many as fit",
    }
    for flag, meaning in sizes.items():
        parser.add_argument(flag, type=loading.positive, help=meaning)
    parser.add_argument(
        "--prefix-cache", type=_megabytes, default=1024, metavar="MB", help="of earlier texts' state; default: 1024"
    )
    parser.add_argument("--memory", type=_share, help="share of the free memory; default: 0.6 on a CPU, 0.9 on a GPU")
    parser.add_argument(
        "--max-new-tokens", type=loading.positive, default=1024, help="for a request without max_tokens; default: 1024"
    )


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"can't listen on {host}, port {port}: {error}") from None


def _new_manager(options: argparse.Namespace) -> Any:
    model = loading.load_model(options)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    kept = options.prefix_cache << 20
    patch(model, backend=options.backend, max_length=options.max_length or context, prefix_cache_bytes=kept)
    config = copy.deepcopy(model.generation_config)
    config.num_return_sequences = 1
    try:  # these would make `init_continuous_batching` fall back to stock code
        served.check_batching_config(config)
        if stops := settings.merge(config, {}).get("stop_strings"):  # an answer would show them, and end as "length"
            raise Obstacle(f"stop_strings is {stops!r}")
        runtime_of(model).runner_for(model.eval(), Use.BATCH)
    except Obstacle as obstacle:
        raise ValueError(f"can't serve {options.model}, because {obstacle}") from None
    batching = ContinuousBatchingConfig(
        max_requests_per_batch=options.max_requests,
        max_batch_tokens=options.max_batch_tokens,
        num_blocks=options.pages,
        max_memory_percent=options.memory,
    )
    return model.init_continuous_batching(config, batching)


def _announce(name: str, listener: socket.socket, sizes: Any) -> None:
    host, port = listener.getsockname()[:2]
    print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    print(f"Requests at once: {sizes.slots}. Tokens in each: {sizes.capacity:,}. Ctrl-C stops it.", flush=True)


def run(options: argparse.Namespace) -> int:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ImportError(f"serving needs {', '.join(missing)}, from the extra serve: pip install '.[serve]'")
    from fastdecode.cli.serving.answer import Service
    from fastdecode.cli.serving.server import Server

    with _bind(options.host, options.port) as listener:  # first, so that a taken port is reported before a long load
        tokenizer = loading.load_tokenizer(options)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"can't serve {options.model}, because streaming needs a tokenizer.json, and it has none")
        manager = _new_manager(options)
        manager.warmup()
        manager.start()
        try:
            _announce(options.model, listener, manager.batcher.sizes)
            Server(Service(options.model, manager, tokenizer, options.max_new_tokens)).run(sockets=[listener])
        finally:
            manager.stop(hard_stop=True, timeout=10)
    if cause := manager.background_thread_status.fatal_error:
        raise RuntimeError(f"the server has stopped, because generation failed: {cause}")
    return 0
