"""The real `openai` client talks to `fastdecode serve`, which runs in a process of its own on loopback."""

import json
import random
import re
import signal
import socket
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import GenerationConfig, PreTrainedTokenizerFast

from fastdecode.cli import serve
from fastdecode.cli.main import main
from fastdecode.cli.serving.stops import StopFinder
from fastdecode.hf.batching.batcher import Batcher
from tests.chatting import make_tokenizer, render, save, stock_answer, stock_tokens

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions

SLOTS = 4
LENGTH = 1 << 18
ENDLESS = LENGTH - 1000  # tokens that take minutes
HELLO = [{"role": "user", "content": "hello there"}]


def connect(url):
    direct = openai.DefaultHttpxClient(trust_env=False)  # through no proxy
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=30, http_client=direct)


@contextmanager
def serving(folder, tokenizer, *flags, **overrides):
    model = save(folder, "nemotron_h", tokenizer, **overrides)
    command = [sys.executable, "-m", "fastdecode", "serve", str(folder), "--port=0", "--threads=1", *flags]
    log = folder / "errors.txt"
    with log.open("w") as errors:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            cwd=Path(__file__).parents[1],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
    try:
        found = re.search(r"at (http://127\.0\.0\.1:\d+/v1)$", process.stdout.readline())
        assert found, log.read_text()
        with connect(found[1]) as client:
            yield SimpleNamespace(
                client=client, name=str(folder), model=model, tokenizer=tokenizer, process=process, log=log
            )
    finally:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = [f"--max-requests={SLOTS}", f"--max-length={LENGTH}", "--max-new-tokens=20"]
    with serving(tmp_path_factory.mktemp("served"), make_tokenizer(), *flags) as server:
        yield server


def create(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(model=server.name, messages=messages, **fields)


def ask(server, messages=HELLO, stream=False, **fields):
    """The answer's text and its finish reason."""
    response = create(server, messages, stream=stream, **fields)
    if not stream:
        return response.choices[0].message.content, response.choices[0].finish_reason
    choices = [chunk.choices[0] for chunk in response]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def greedy(server, count, messages=HELLO, **settings):
    return stock_answer(server.model, server.tokenizer, messages, count, **settings)


@pytest.mark.parametrize("stream", [False, True])
def test_answers_equal_the_unpatched_model(server, stream):
    assert ask(server, stream=stream) == (greedy(server, 20), "length")
    assert ask(server, stream=stream, max_tokens=7) == (greedy(server, 7), "length")
    assert ask(server, stream=stream, max_completion_tokens=5, n=1, presence_penalty=0)[0] == greedy(server, 5)
    response = server.client.completions.create(model=server.name, prompt="once upon", max_tokens=9, stream=stream)
    tokens = stock_tokens(server.model, server.tokenizer.encode("once upon"), 9)
    text = "".join(chunk.choices[0].text for chunk in (response if stream else [response]))
    assert text == server.tokenizer.decode(tokens, skip_special_tokens=True)


def test_tokens_are_counted_and_a_stream_has_its_last_event(server):
    chunks = list(create(server, stream=True, max_tokens=6, stream_options={"include_usage": True}))
    for usage in (create(server, max_tokens=6).usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(render(server.tokenizer, HELLO)), 6)
    with server.client.completions.with_streaming_response.create(model=server.name, prompt="a", stream=True) as raw:
        assert raw.read().endswith(b"\n\ndata: [DONE]\n\n")


def test_32_clients_at_once_each_get_their_own_settings(server):
    def conversation(index):
        return [{"role": "user", "content": f"client {index} " * (1 + index % 5)}]

    def client(index):
        sampling = {"temperature": 1.0, "seed": index} if index % 2 else {"temperature": 0}
        same_id = {"x-request-id": "same"}
        fields = {"max_tokens": 4 + index % 7, "stream": index % 3 == 0, "extra_headers": same_id, **sampling}
        return ask(server, conversation(index), **fields)[0]

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(client, range(32)))
    assert answers[::2] == [greedy(server, 4 + index % 7, conversation(index)) for index in range(0, 32, 2)]
    assert answers[1::2] == [client(index) for index in range(1, 32, 2)]


def test_sampling_settings_take_effect(server):
    expected = greedy(server, 20)
    first, again, other = (ask(server, temperature=1, seed=seed)[0] for seed in (1, 1, 2))
    assert first == again and len({first, other, expected, ask(server, temperature=50, seed=1)[0]}) == 4
    assert ask(server, temperature=1)[0] != ask(server, temperature=1)[0]
    assert ask(server, top_p=0.9, seed=1)[0] != expected  # although the model is greedy
    for narrow in ({"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-6}):
        assert ask(server, extra_body={"temperature": 1} | narrow)[0] == expected
    penalised = greedy(server, 20, repetition_penalty=3.0)
    assert ask(server, extra_body={"repetition_penalty": 3})[0] == penalised != expected


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_a_stop_string(server, stream):
    text = greedy(server, 20)
    for place in range(4, 12):  # some begin or end inside a token
        stop = text[place : place + 3]
        assert ask(server, stream=stream, stop=["::::", stop], max_tokens=ENDLESS) == (text[: text.find(stop)], "stop")
    assert ask(server, stream=stream, stop=text) == ("", "stop")
    assert ask(server, stream=stream, stop=text[-2:] + "never") == (text, "length")


def test_stop_strings_are_found_wherever_the_pieces_part():
    draw = random.Random(0)
    for _ in range(500):
        stop, *pieces = ("".join(draw.choices("ab", k=draw.randint(1, 4))) for _ in range(5))
        finder, text = StopFinder([stop]), "".join(pieces)
        assert "".join(map(finder.feed, pieces)) + finder.flush() == text.partition(stop)[0]
        assert finder.found == (stop in text)


def fill_every_slot(server):
    streams = [create(server, stream=True, max_tokens=ENDLESS) for _ in range(SLOTS)]
    for stream in streams:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return streams


def test_a_client_that_hangs_up_frees_its_slot(server):
    first, *others = fill_every_slot(server)
    try:
        with pytest.raises(openai.APITimeoutError):  # no slot is free
            create(server, max_tokens=1, timeout=1)
        first.close()
        assert ask(server, max_tokens=3)[0] == greedy(server, 3)
        with pytest.raises(openai.APITimeoutError):  # it takes the free slot, and hangs up without streaming
            create(server, max_tokens=ENDLESS, timeout=1)
        assert ask(server, max_tokens=3)[0] == greedy(server, 3)
    finally:
        for stream in others:
            stream.close()


MALFORMED = [
    ({"messages": [{"role": "user"}]}, "content must be a string"),
    ({"messages": []}, "messages is missing or empty"),
    ({"messages": "hello"}, "messages must be a list"),
    ({"messages": [{"content": "hello"}]}, "with a role"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "text parts"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "can't be read"),
    ({"temperature": -1}, "temperature must be 0 or more"),
    ({"temperature": "warm"}, "temperature must be a number"),
    ({"top_p": 2}, "top_p must be from 0 to 1"),
    ({"seed": 1.5}, "seed must be an integer"),
    ({"max_tokens": 0}, "max_tokens must be a positive integer"),
    ({"max_tokens": LENGTH}, f"a request can have {LENGTH:,} in all"),
    ({"stop": [""]}, "stop must be"),
    ({"n": 2}, "n=2 isn't supported"),
    ({"frequency_penalty": 0.5}, "frequency_penalty=0.5 isn't supported"),
    ({"generation_config": "{}"}, "generation_config.* isn't supported"),
    ({"chat_template_kwargs": {"chat_template": "hello"}}, "can't replace the chat template"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_request_gets_its_cause_and_the_server_lives_on(server, stream):
    for fields, cause in MALFORMED:
        with pytest.raises(openai.BadRequestError) as caught:
            create(server, stream=stream, extra_body=fields)
        assert re.search(cause, caught.value.body["message"])
    with pytest.raises(openai.UnprocessableEntityError):
        server.client.post("/chat/completions", body=["no object"], cast_to=object)
    for extreme in ({"seed": 10**400}, {"top_k": 10**30}, {"temperature": 1e-300}, {"temperature": 1e30}, {"top_p": 0}):
        assert create(server, max_tokens=2, extra_body=extreme).usage.completion_tokens == 2
    assert ask(server)[0] == greedy(server, 20)
    assert "Traceback" not in server.log.read_text()


def test_it_serves_one_model_alone(server):
    root = str(server.client.base_url).removesuffix("v1/")
    assert [model.id for model in server.client.models.list()] == [server.name]
    assert server.client.get(f"{root}health", cast_to=object) == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="has only the model"):
        create(server, extra_body={"model": "another"})
    for path in ("load_model", "reset"):
        with pytest.raises(openai.NotFoundError):
            server.client.post(root + path, body={"model": server.name}, cast_to=object)


def test_the_end_token_reasoning_and_ctrl_c(tmp_path):
    """These need a server of their own. Two of the model's first tokens serve as the marks of reasoning and the end."""
    tokenizer = make_tokenizer(pairs=False)
    tokens = stock_tokens(save(tmp_path, "nemotron_h", tokenizer), render(tokenizer, HELLO), 12)
    new = [place for place, token in enumerate(tokens) if token > 2 and token not in tokens[:place]]
    opening, closing, end = new[0], new[3], new[-1]
    marks = {"open": tokenizer.decode(tokens[opening]), "close": tokenizer.decode(tokens[closing]), "content": "text"}
    fields = {"thinking": marks, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<turn>assistant:", "fields": fields}
    reasoning, content = (
        tokenizer.decode(part) for part in (tokens[opening + 1 : closing], tokens[closing + 1 : end + 1])
    )

    with serving(tmp_path, tokenizer, "--max-requests=1", f"--max-length={LENGTH}", eos_token_id=tokens[end]) as server:
        choice = create(server, max_tokens=end + 1).choices[0]
        assert (choice.message.reasoning_content, choice.message.content) == (reasoning, content)
        assert choice.finish_reason == "stop"
        deltas = [chunk.choices[0].delta for chunk in create(server, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
        for stream in (False, True):
            assert ask(server, stream=stream, stop=content[-1]) == (content[:-1], "stop")

        busy = create(server, [{"role": "user", "content": "x" * 200_000}], stream=True)  # its prefill takes long
        assert not psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError) as caught:
            list(busy)
        assert "stopped before this request had finished" in str(caught.value.body)
        assert server.process.wait(10) == 130
        assert "Traceback" not in server.log.read_text()


CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
QWEN = "<|im_start|>assistant\n"
LISTING = "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}{{ mood }}" + QWEN + "{{ '' }}"


@pytest.fixture
def scripted():
    """The routes, on a manager that says what it is told to. The tokenizer has no response template of its own."""
    from fastapi.testclient import TestClient

    from fastdecode.cli.serving.answer import Service
    from fastdecode.cli.serving.routes import application

    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(string.printable)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=LISTING)
    manager = mock.Mock(generation_config=GenerationConfig(eos_token_id=len(string.printable)))
    manager.model.config.model_type = "qwen3"
    manager.model.get_input_embeddings().num_embeddings = manager.batcher.sizes.capacity = 1000

    def say(text):
        output = SimpleNamespace(generated_tokens=tokenizer.encode(text), error=None, is_finished=lambda: True)
        manager.register_result_handler.side_effect = lambda _, receive: receive(output)

    def prompt():
        return tokenizer.decode(manager.add_request.call_args.args[0])

    with TestClient(application(Service("scripted", manager, tokenizer, 100))) as direct:  # which opens no socket
        yield SimpleNamespace(post=partial(direct.post, "/v1/chat/completions"), say=say, prompt=prompt)


@pytest.mark.parametrize(
    ("ending", "calls", "reason"),
    [(CALL + "<|im_end|>", 2, "tool_calls"), (CALL[:30], 1, "length")],
    ids=["whole", "cut"],
)
def test_reasoning_and_tool_calls_are_parsed(scripted, ending, calls, reason):
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    scripted.say(f"<think>hm</think>Adding.{CALL}\n{ending}")
    whole = ChatCompletion.model_validate(scripted.post(json={"messages": HELLO}).json()).choices[0]
    *events, _ = re.findall("data: (.*)", scripted.post(json={"messages": HELLO, "stream": True}).text)
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event))
    for message in (whole.message, state.current_completion_snapshot.choices[0].message):
        assert (message.reasoning_content, message.content) == ("hm", "Adding.")
        functions = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        assert functions == [("add", '{"a": 1}')] * calls
        assert len({call.id for call in message.tool_calls}) == calls
    assert whole.finish_reason == json.loads(events[-1])["choices"][0]["finish_reason"] == reason


def test_tools_and_earlier_calls_reach_the_template(scripted):
    def call(arguments):
        return {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}

    tools = [{"type": "function", "function": {"name": "add"}}]
    result = {"role": "tool", "tool_call_id": "1", "content": "2"}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call('{"a": 1}')]}, result]
    seen = [
        {"role": "user", "content": "one two"},
        {"role": "assistant", "tool_calls": [call({"a": 1})], "content": ""},
        result,
    ]
    scripted.say("ok")
    scripted.post(json={"messages": sent, "tools": tools, "chat_template_kwargs": {"mood": "calm"}})
    assert scripted.prompt() == "".join(map(json.dumps, [*seen, tools])) + "calm" + QWEN


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_of_generation_reaches_the_client_and_stops_the_server(stream, tmp_path, monkeypatch, capsys):
    def fail(batcher):
        raise RuntimeError('the "device" is lost')

    save(tmp_path, "nemotron_h", make_tokenizer())
    listener = socket.create_server(("127.0.0.1", 0))  # already listening, so the client may come first
    monkeypatch.setattr(serve, "_bind", lambda host, port: listener)
    monkeypatch.setattr(Batcher, "step", fail)
    with connect(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as client, ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask, SimpleNamespace(client=client, name=str(tmp_path)), stream=stream)
        assert main(["serve", str(tmp_path), "--pages=2"]) == 1
    assert 'the "device" is lost' in asked.exception().body["message"]
    assert 'generation failed: the "device" is lost' in capsys.readouterr().err


@pytest.mark.parametrize("name", ["nemotron_h", "llama"])
def test_a_model_that_cannot_be_served_fails_at_start_up(name, tmp_path, capsys):
    save(tmp_path, name, make_tokenizer())
    (tmp_path / "generation_config.json").write_text(json.dumps({"token_healing": True}))
    assert main(["serve", str(tmp_path), "--port=0"]) == 1
    assert re.search("can't serve .* because token_healing was passed", capsys.readouterr().err)


def test_stop_strings_in_the_models_config_fail_at_start_up(tmp_path, capsys):
    save(tmp_path, "nemotron_h", make_tokenizer())
    (tmp_path / "generation_config.json").write_text(json.dumps({"stop_strings": ["x"]}))
    assert main(["serve", str(tmp_path), "--port=0"]) == 1
    assert re.search("can't serve .* because stop_strings is", capsys.readouterr().err)


def test_a_taken_port_is_reported_before_the_model_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "/no/such/folder", f"--port={taken.getsockname()[1]}"]) == 1
    assert "can't listen on 127.0.0.1" in capsys.readouterr().err
