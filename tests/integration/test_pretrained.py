"""Pretrained models, compared with the outputs of transformers."""

import json

import jsonschema
import openai
import pytest

import moejax
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer
from tests.support.cases import CONVERSATION, DATA_DIRECTORY, GRANITE_REPOSITORY
from tests.support.chat_cases import make_object_schema, make_tool
from tests.support.family_cases import FAMILIES_DIRECTORY, PHI_REPOSITORY
from tests.support.server import API_KEY, run_server

pytestmark = pytest.mark.trained


@pytest.fixture
def granite_golden():
    return json.loads((DATA_DIRECTORY / "granite.json").read_text())


def test_granite_float32_greedy_tokens_match_transformers(granite_golden):
    engine = moejax.Engine.load(GRANITE_REPOSITORY, mesh="data=1", dtype="float32")
    cases = granite_golden["prompts"].values()
    assert engine.tokenizer.encode(CONVERSATION) == granite_golden["chat"]
    completions = engine.generate([case["text"] for case in cases], max_tokens=40, ignore_eos=True)
    for completion, case in zip(completions, cases, strict=True):
        assert engine.tokenizer.encode(case["text"]) == case["ids"]
        assert completion.tokens == case["greedy"]


def test_granite_training_example_matches_transformers_tokenization(granite_golden):
    checkpoint = ModelCheckpoint(GRANITE_REPOSITORY)
    tokenizer = read_tokenizer(checkpoint)
    [example] = moejax.read_examples([{"messages": CONVERSATION}], tokenizer, checkpoint.config)
    assert example.tokens.tolist() == granite_golden["chat"][: len(example.tokens)]
    assert tokenizer.decode(example.tokens[example.mask]) == "4.<|end_of_text|>"


def test_granite_answers_in_bfloat16_on_mesh():
    engine = moejax.Engine.load(GRANITE_REPOSITORY, mesh="expert=2,tensor=2")
    reply = engine.chat([{"role": "user", "content": "What is the capital of Australia?"}])
    assert "Canberra" in reply.text
    assert reply.finish_reason == "stop"


def test_granite_calls_tool_before_answering_in_schema():
    engine = moejax.Engine.load(GRANITE_REPOSITORY, mesh="data=1", context=1024)
    parameters = make_object_schema(["city"], city={"type": "string"})
    tools = [make_tool("weather", "The weather in a city now.", parameters)]
    schema = make_object_schema(["celsius"], celsius={"type": "integer"})
    schema["additionalProperties"] = False
    response_format = {"type": "json_schema", "json_schema": {"name": "report", "schema": schema}}

    with run_server(engine) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=API_KEY)

        def query_server(messages):
            [choice] = client.chat.completions.create(
                model="any",
                messages=messages,
                tools=tools,
                response_format=response_format,
                temperature=0,
            ).choices
            return choice.finish_reason, choice.message.model_dump()

        def query_engine(messages):
            reply = engine.chat(messages, tools=tools, json_schema=schema)
            assert reply.defects == []
            return reply.finish_reason, reply.message

        for query_model in (query_engine, query_server):
            question = {"role": "user", "content": "What's the weather in Lima?"}
            finish_reason, message = query_model([question])
            [call] = message["tool_calls"]
            assert finish_reason == "tool_calls"
            assert call["function"]["name"] == "weather"
            assert json.loads(call["function"]["arguments"]) == {"city": "Lima"}

            result = {"role": "tool", "tool_call_id": call["id"], "content": "17 °C, dry"}
            finish_reason, answer = query_model([question, message, result])
            jsonschema.validate(json.loads(answer["content"]), schema)
            assert finish_reason == "stop"
            assert json.loads(answer["content"]) == {"celsius": 17}


def test_phi_greedy_tokens_match_transformers():
    cases = json.loads((FAMILIES_DIRECTORY / "phi-1_5.json").read_text())
    engine = moejax.Engine.load(PHI_REPOSITORY, mesh="data=1")
    completions = engine.generate([case["text"] for case in cases], max_tokens=24, ignore_eos=True)
    for completion, case in zip(completions, cases, strict=True):
        assert engine.tokenizer.encode(case["text"]) == case["ids"]
        assert completion.tokens[: len(case["greedy"])] == case["greedy"]
