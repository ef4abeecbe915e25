"""A running server, tested with the official client and with raw HTTP requests."""

import gc
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk

import moejax
from moejax import MoejaxError
from moejax.cli.main import main
from moejax.generation.model_runner import ModelRunner
from moejax.generation.outputs import OutputProcessor
from moejax.generation.sequence import Request
from moejax.server.protocol import ChatCompletionRequest
from tests.support.chat_cases import make_object_schema, make_tool
from tests.support.server import (
    API_KEY,
    CHAT_PATH,
    COMPLETION_PATH,
    GREEDY_OPTIONS,
    LONG_REQUEST,
    MESSAGES,
    SOURCE,
    fetch_json,
    run_server,
    send_request,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions
ENGINE_OPTIONS = {"batch_size": 4, "min_slots": 4, "chunk_size": 32, "context": 1000}


@pytest.fixture(scope="module")
def engine():
    return moejax.Engine.load(SOURCE, mesh="data=1", dtype="float32", **ENGINE_OPTIONS)


@pytest.fixture(scope="module")
def offline_engine(engine):
    return moejax.Engine(engine.model, engine.tokenizer, **ENGINE_OPTIONS)


@pytest.fixture(scope="module")
def port(engine):
    with run_server(engine) as port:
        yield port


@pytest.fixture
def client(port):
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key=API_KEY, max_retries=0
    ) as client:
        yield client


def wait_for_pending_count(port, count):
    wait_until(lambda: fetch_json(port, "/health")[1]["completions"] == count)


def test_complete_and_streamed_chat_match_the_engine(client, offline_engine):
    expected = offline_engine.chat(MESSAGES, max_tokens=12, logprobs=2)
    prompt_length = len(offline_engine.tokenizer.encode(MESSAGES))
    fields = GREEDY_OPTIONS | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2}
    complete_reply = client.chat.completions.create(**fields)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
        assert sum(event.type == "content.delta" for event in stream) >= 1
        streamed_reply = stream.current_completion_snapshot
    for reply in (complete_reply, streamed_reply):
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_length, 12)
        entries = choice.logprobs.content
        top_logprobs = [[top.logprob for top in entry.top_logprobs] for entry in entries]
        content_logprobs = expected.logprobs[-len(entries) :]  # after the header
        expected_top_logprobs = [list(logprob.top.values()) for logprob in content_logprobs]
        np.testing.assert_allclose(top_logprobs, expected_top_logprobs, atol=1e-4)
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == expected.text
    assert streamed_reply.usage.prompt_tokens_details.cached_tokens == prompt_length
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]


def test_seeded_choices_match_the_engine(client, offline_engine):
    expected = offline_engine.generate(
        [MESSAGES], n=3, temperature=1, seed=5, max_tokens=12, stop="e"
    )
    reply = client.chat.completions.create(
        model="", messages=MESSAGES, n=3, seed=5, max_completion_tokens=12, stop="e"
    )
    assert [choice.message.content for choice in reply.choices] == [
        completion.text for completion in expected
    ]


def test_chat_accepts_zero_top_p_minimal_effort_and_unicode_name(client, offline_engine):
    messages = [MESSAGES[0] | {"name": "Zoë"}]
    options = {"top_p": 0, "reasoning_effort": "minimal", "max_tokens": 12}
    [choice] = client.chat.completions.create(model="", messages=messages, **options).choices
    assert (
        choice.message.content
        == offline_engine.chat(messages, reasoning_effort="low", max_tokens=12).text
    )


def test_unenforceable_keyword_is_rejected_only_if_strict(offline_engine):
    def render_prompt(**fields):
        response_format = {"type": "json_schema", "json_schema": {"name": "a", **fields}}
        request = ChatCompletionRequest.from_json(
            {"messages": MESSAGES, "response_format": response_format}
        )
        [tokens] = offline_engine.prepare_request(
            request.prompts, **request.build_sampling_options(9)
        ).prompt_token_ids
        return offline_engine.tokenizer.decode(tokens)

    schema = {"type": "array", "uniqueItems": True}
    expected = '{"description":"Tags","type":"array","uniqueItems":true}<|end|>'
    assert expected in render_prompt(schema=schema, description="Tags")
    assert '{"type":"object"}<|end|>' in render_prompt()
    with pytest.raises(MoejaxError, match="uniqueItems"):
        render_prompt(schema=schema, strict=True)


def test_streamed_chunks_match_openai_types(port):
    fields = {"messages": MESSAGES, "logprobs": True, "stream_options": {"include_usage": True}}
    with send_request(port, CHAT_PATH, GREEDY_OPTIONS | fields | {"stream": True}) as connection:
        *chunks, end = re.findall(r"data: (.*)\n\n", connection.getresponse().read().decode())
    for chunk in chunks:
        ChatCompletionChunk.model_validate_json(chunk, strict=True)
    *nulls, usage = (json.loads(chunk)["usage"] for chunk in chunks)
    assert (set(nulls), usage["completion_tokens"], end) == ({None}, 12, "[DONE]")


def test_invalid_recipient_fails_neither_request_nor_batch(client, offline_engine, monkeypatch):
    expected = offline_engine.chat(MESSAGES, max_tokens=30).text
    malformed_reply = "<|channel|>final to=user<|message|>Hi<|return|>"
    scripted_tokens = iter(offline_engine.tokenizer.encode(malformed_reply))
    process_token = OutputProcessor.process_token

    def replace_first_choice(processor, token, **options):
        token = token if processor.index else next(scripted_tokens)
        return process_token(processor, token, **options)

    monkeypatch.setattr(OutputProcessor, "process_token", replace_first_choice)
    fields = GREEDY_OPTIONS | {"messages": MESSAGES, "n": 2, "max_tokens": 30}
    malformed_choice, valid_choice = client.chat.completions.create(**fields).choices
    assert malformed_choice.message.content == "Hi"
    assert malformed_choice.defects == ["the recipient 'user' is not among the tools"]
    assert valid_choice.message.content == expected


def test_required_call_is_returned_and_its_result_accepted(client):
    tools = [
        make_tool(
            "lamp",
            "Sets it.",
            make_object_schema(["on"], on={"type": "boolean"}) | {"additionalProperties": False},
        )
    ]
    fields = GREEDY_OPTIONS | {
        "max_tokens": 60,
        "messages": MESSAGES,
        "tools": tools,
        "tool_choice": "required",
    }
    streamed = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **fields)]
    [choice] = client.chat.completions.create(**fields).choices
    [call] = choice.message.tool_calls
    [delta] = [delta for chunk in streamed for delta in chunk.delta.tool_calls or ()]
    assert (call.function.name, json.loads(call.function.arguments).keys()) == ("lamp", {"on"})
    assert (delta.index, delta.function.arguments) == (0, call.function.arguments)
    assert choice.finish_reason == streamed[-1].finish_reason == "tool_calls"
    assert choice.message.content is None

    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": [{"type": "text", "text": "completion"}],
    }
    messages = [*MESSAGES, choice.message, result]
    reply = client.chat.completions.create(messages=messages, tools=tools, **GREEDY_OPTIONS)
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


def test_client_parses_structured_output(client):
    class Verdict(pydantic.BaseModel):
        sure: bool
        stars: int = pydantic.Field(ge=1, le=5)

    reply = client.chat.completions.parse(
        model="", messages=MESSAGES, response_format=Verdict, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_returns_prompt_logprobs(client, offline_engine, max_tokens):
    """Sends lm-eval's request: a batch of token ids, scored from the second token on."""
    texts = ["If the file does not", "Café au lait"]
    prompts = list(map(offline_engine.tokenizer.encode, texts))
    fields = GREEDY_OPTIONS | {
        "prompt": prompts,
        "max_tokens": max_tokens,
        "echo": True,
        "logprobs": 1,
    }
    reply = client.completions.create(**fields)
    for text, prompt, choice in zip(texts, prompts, reply.choices, strict=True):
        [completion] = offline_engine.generate([prompt], max_tokens=max_tokens)
        tokens = prompt + completion.tokens
        logprobs = choice.logprobs
        expected = np.asarray(jax.nn.log_softmax(offline_engine.model([tokens])))[0, :-1]
        assert choice.text == text + completion.text
        assert logprobs.token_logprobs[0] is None
        token_logprobs = expected[np.arange(len(expected)), tokens[1:]]
        np.testing.assert_allclose(logprobs.token_logprobs[1:], token_logprobs, atol=1e-3)
        max_logprobs = [max(top.values()) for top in logprobs.top_logprobs[1:]]
        np.testing.assert_allclose(max_logprobs, expected.max(axis=1), atol=1e-3)
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text[offset:].startswith(token)
    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks if chunk.index == 1) == reply.choices[1].text


INVALID_REQUESTS = [
    (CHAT_PATH, b'{"messages": ', 400, "not valid JSON"),
    (CHAT_PATH, b"\xff\xfe\xfd", 400, "not valid JSON"),
    (CHAT_PATH, b"[" * 40_000, 400, "not valid JSON"),
    (CHAT_PATH, b'{"tools": %b}' % (b"[" * 200 + b"]" * 200), 400, "nested more than 128 deep"),
    (CHAT_PATH, {"messages": MESSAGES, "continue_final_message": True}, 400, "is not supported"),
    (
        COMPLETION_PATH,
        {"prompt": "a", "tools": [make_tool("a")]},
        400,
        "tools is part of the chat format",
    ),
    (CHAT_PATH, [MESSAGES], 400, "must be a JSON object"),
    (CHAT_PATH, {}, 400, "messages: Field required"),
    (CHAT_PATH, {"messages": []}, 400, "messages: List should have at least 1"),
    (
        CHAT_PATH,
        {"messages": [{"role": "robot", "content": "Hi"}]},
        400,
        "a message must have a role",
    ),
    (CHAT_PATH, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "not valid Unicode"),
    (CHAT_PATH, {"messages": MESSAGES, "temperature": "hot"}, 400, "temperature: Input should be"),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "temperature": float("nan")},
        400,
        "temperature must be a number >= 0",
    ),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "max_tokens": 901},
        400,
        "exceeds this server's limit of 900",
    ),
    (CHAT_PATH, {"messages": MESSAGES, "n": 10**9}, 400, "this server's capacity of 16"),
    (CHAT_PATH, {"messages": MESSAGES, "stop": ["a"] * 17}, 400, "stop accepts at most 16 strings"),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "presence_penalty": 1},
        400,
        "presence_penalty is not supported",
    ),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "web_search_options": {}},
        400,
        "web_search_options is not supp",
    ),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "modalities": ["text", "audio"]},
        400,
        "modalities is not supp",
    ),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "response_format": {"type": "xml"}},
        400,
        "response_format.type: ",
    ),
    (CHAT_PATH, {"messages": MESSAGES, "tools": [{}]}, 400, "a tool must be a function"),
    (
        CHAT_PATH,
        {"messages": MESSAGES, "response_format": {"type": "json_schema"}},
        400,
        "lacks its",
    ),
    (COMPLETION_PATH, {"prompt": ""}, 400, "the prompt is empty"),
    (COMPLETION_PATH, {"prompt": [1, 2048]}, 400, "token id 2048 is out of range"),
    (COMPLETION_PATH, {"prompt": [[1], {}]}, 400, "integer token ids"),
    (COMPLETION_PATH, {"prompt": [1, "a"]}, 400, "integer token ids"),
    (
        COMPLETION_PATH,
        {"prompt": [1] * 1001},
        400,
        "1001 tokens, which exceeds the engine's context length of 1000",
    ),
    (COMPLETION_PATH, {"prompt": "a" * 50_000}, 413, "larger than the limit of 50000 bytes"),
    (COMPLETION_PATH, None, 405, "Method Not Allowed"),
    ("/v1/embeddings", {}, 404, "Not Found: POST /v1/embeddings"),
]


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_message"),
    INVALID_REQUESTS,
    ids=range(len(INVALID_REQUESTS)),
)
def test_invalid_request_returns_openai_error(port, path, body, status, expected_message):
    actual_status, reply = fetch_json(port, path, body)
    assert (actual_status, reply["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert expected_message in reply["error"]["message"]


def test_stop_token_ids_end_the_answer(port, offline_engine):
    [expected] = offline_engine.generate("If the file does not", max_tokens=3)
    body = GREEDY_OPTIONS | {
        "prompt": "If the file does not",
        "stop_token_ids": expected.tokens[2:],
    }
    [choice] = fetch_json(port, COMPLETION_PATH, body)[1]["choices"]
    assert choice["text"] == offline_engine.tokenizer.decode(expected.tokens[:2])
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("strict", [False, True])
def test_schema_with_int64_bounds_is_enforced(port, strict):
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    definition = {"name": "count", "schema": schema, "strict": strict}
    response_format = {"type": "json_schema", "json_schema": definition}
    body = {"prompt": "a", "max_tokens": 30, "seed": 0, "response_format": response_format}
    status, reply = fetch_json(port, COMPLETION_PATH, body)
    assert status == 200
    assert -(2**63) <= int(reply["choices"][0]["text"]) < 2**63


@pytest.fixture(scope="module")
def low_memory_port(engine):
    with run_server(engine, max_response_bytes=300_000) as port:
        yield port


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            COMPLETION_PATH,
            {"prompt": [9] * 50, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 0},
        ),
        (
            COMPLETION_PATH,
            {"prompt": [[9] * 9] * 4, "n": 4, "echo": True, "logprobs": 20, "stream": True},
        ),
        (COMPLETION_PATH, {"prompt": " function" * 900, "n": 16, "echo": True, "max_tokens": 0}),
        (COMPLETION_PATH, {"prompt": "a", "n": 16, "max_tokens": 900}),
        (CHAT_PATH, {"messages": MESSAGES, "max_tokens": 40, "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_response_over_the_memory_limit_is_rejected(low_memory_port, path, body):
    status, reply = fetch_json(low_memory_port, path, body)
    assert (status, reply["error"]["code"]) == (400, "response_too_large")
    assert "0.30 MB (--max-response-memory)" in reply["error"]["message"]


def test_queued_responses_share_the_memory_limit(low_memory_port, monkeypatch):
    body = {"prompt": [9] * 40, "echo": True, "logprobs": 20, "max_tokens": 0}
    may_dispatch = threading.Event()
    dispatch_step = ModelRunner.dispatch_step
    monkeypatch.setattr(
        ModelRunner, "dispatch_step", lambda *args: may_dispatch.wait() and dispatch_step(*args)
    )
    with send_request(low_memory_port, COMPLETION_PATH, body | {"stream": True}) as connection:
        try:
            response = connection.getresponse()
            assert fetch_json(low_memory_port, COMPLETION_PATH, body)[0] == 429
        finally:
            may_dispatch.set()
        assert response.read().endswith(b"[DONE]\n\n")
    wait_for_pending_count(low_memory_port, 0)
    assert fetch_json(low_memory_port, COMPLETION_PATH, body)[0] == 200


def test_answer_without_max_tokens_fails_at_the_memory_limit(low_memory_port):
    body = {"messages": MESSAGES, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    status, reply = fetch_json(low_memory_port, CHAT_PATH, body)
    assert status == 429
    assert "this one is the largest" in reply["error"]["message"]
    assert fetch_json(low_memory_port, CHAT_PATH, body | {"max_tokens": 5})[0] == 200


def test_chunked_body_over_the_limit_is_rejected(port):
    assert fetch_json(port, COMPLETION_PATH, iter([b" " * 30_000] * 2))[0] == 413


def test_api_key_host_and_content_type_are_checked(port, client, offline_engine):
    with pytest.raises(openai.AuthenticationError, match="missing or incorrect"):
        client.with_options(api_key="other").models.list()
    assert fetch_json(port, "/v1/models", authorization="é")[0] == 401
    assert fetch_json(port, "/health", authorization="")[0] == 200
    assert fetch_json(port, "/v1/models", host="example.test")[0] == 200
    with run_server(offline_engine, api_key=None) as open_port:
        hosts = ["localhost:1", "[::1]:1", "127.0.0.1", "example.test"]
        assert [fetch_json(open_port, "/v1/models", host=host)[0] for host in hosts] == [
            200,
            200,
            200,
            403,
        ]
        assert (
            fetch_json(
                open_port, COMPLETION_PATH, {"prompt": "a"}, **{"content-type": "text/plain"}
            )[0]
            == 415
        )


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_rejects_requests_until_client_disconnects(port, monkeypatch, stream):
    may_dispatch = threading.Event()
    dispatch_step = ModelRunner.dispatch_step
    step_count = 0

    def dispatch_gated_step(*args):
        nonlocal step_count
        may_dispatch.wait()
        step_count += 1
        return dispatch_step(*args)

    monkeypatch.setattr(ModelRunner, "dispatch_step", dispatch_gated_step)
    try:
        with send_request(port, COMPLETION_PATH, LONG_REQUEST | {"n": 16, "stream": stream}):
            wait_for_pending_count(port, 16)
            status, reply = fetch_json(port, COMPLETION_PATH, {"prompt": "a"})
            assert (status, reply["error"]["code"]) == (429, "queue_full")
    finally:
        may_dispatch.set()
    wait_for_pending_count(port, 0)
    assert fetch_json(port, COMPLETION_PATH, {"prompt": "a", "max_tokens": 1})[0] == 200
    assert step_count < 900


def test_failed_step_is_reported_and_next_request_succeeds(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "dispatch_step", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            client.completions.create(prompt="If", **GREEDY_OPTIONS)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(client.completions.create(prompt="If", stream=True, **GREEDY_OPTIONS))
    assert client.completions.create(prompt="If", **GREEDY_OPTIONS).usage.completion_tokens == 12


@pytest.mark.slow
def test_mixed_requests_are_isolated_and_leak_no_memory(engine, offline_engine):
    prompts = ["If the file does not", "Return a new list. " * 9, "Return a new list. " * 8 + "The"]
    expected = [completion.text for completion in offline_engine.generate(prompts, max_tokens=5)]

    def send_random_request(seed):
        generator = random.Random(seed)
        scenario = generator.choice(["valid", "valid", "invalid", "disconnected", "truncated"])
        variant = generator.randrange(3)
        if scenario == "valid":
            _, reply = fetch_json(
                port,
                COMPLETION_PATH,
                GREEDY_OPTIONS | {"prompt": prompts[variant], "max_tokens": 5},
            )
            assert reply["choices"][0]["text"] == expected[variant]
        elif scenario == "invalid":
            path, body, status, _ = generator.choice(INVALID_REQUESTS)
            assert fetch_json(port, path, body)[0] == status
        elif scenario == "truncated":
            with send_request(port, CHAT_PATH, b'{"mess', **{"content-length": "99"}):
                pass
        else:
            with send_request(
                port, COMPLETION_PATH, LONG_REQUEST | {"stream": bool(variant), "n": 2}
            ) as connection:
                if variant == 2:
                    assert connection.getresponse().readline().startswith(b"data: ")

    def count_live_requests():
        gc.collect()
        return sum(type(value) is Request for value in gc.get_objects())

    with run_server(engine, max_queue_size=999) as port, ThreadPoolExecutor(8) as pool:
        initial_count = count_live_requests()
        array_bytes = []
        for first_seed in (0, 500):
            list(pool.map(send_random_request, range(first_seed, first_seed + 500)))
            wait_for_pending_count(port, 0)
            wait_until(lambda: count_live_requests() <= initial_count)
            array_bytes.append(sum(array.nbytes for array in jax.live_arrays()))
    assert array_bytes[1] - array_bytes[0] < 1e6  # the snapshots of four slots may differ


def test_serve_command_rejects_invalid_options_before_loading(port, capsys):
    cases = {
        f"--port={port}": "cannot listen on 127.0.0.1",
        "--host=a..b": "it is not a valid host name",
        "--api-key=": "the API key is empty",
        "--context=999999": "--context must be an integer from 2 to 131072",
    }
    for option, expected_message in cases.items():
        assert main(["serve", str(SOURCE), option]) == 1
        stderr = capsys.readouterr().err
        assert expected_message in stderr
        assert "of weights" not in stderr
