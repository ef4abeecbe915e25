"""Every request field that would change the answer is applied or rejected."""

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from moejax import MoejaxError
from moejax.generation import request_fields
from moejax.server.protocol import ChatCompletionRequest, CompletionRequest

MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "integer"}


def parse_chat_settings(fields):
    return ChatCompletionRequest.from_json({"messages": MESSAGES} | fields).build_sampling_options(
        99
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning": {"effort": "high", "summary": "auto"}}, {"reasoning_effort": "high"}),
        (
            {"reasoning": {"effort": "xhigh"}, "reasoning_effort": "high"},
            {"reasoning_effort": "high"},
        ),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, {"reasoning_effort": "low"}),
        ({"stop_token_ids": [7, 8]}, {"stop_tokens": [7, 8]}),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"guided_json": '{"type": "integer"}'}, {"json_schema": SCHEMA}),
        ({"max_tokens": 5, "max_completion_tokens": 6}, {"max_tokens": 6}),
        ({"n": 2, "best_of": 2}, {"n": 2}),
        ({"chat_template_kwargs": {"enable_thinking": True}, "structured_outputs": {}}, {}),
        ({"continue_final_message": False, "min_tokens": 0, "presence_penalty": 0.0}, {}),
        ({"user": "me", "metadata": {"a": "b"}, "store": True, "verbosity": None}, {}),
    ],
)
def test_field_maps_to_engine_setting(fields, expected):
    assert parse_chat_settings(fields) == parse_chat_settings({}) | expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"continue_final_message": True}, "continue_final_message is not supported"),
        ({"add_generation_prompt": False}, "omit it or set it to true"),
        ({"chat_template_kwargs": {"persona": "x"}}, "chat_template_kwargs.persona is not"),
        ({"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex is not"),
        ({"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens is not"),
        ({"reasoning": "high"}, "reasoning must be an object"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "different values"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "contradicts reasoning_effort"),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, "different values"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, 'under "schema"'),
        ({"prompt_logprobs": 0}, "prompt_logprobs is not supported"),
        ({"stop_token_ids": ["a"]}, "stop_tokens must be a list in which each item is an integer"),
        ({"ignore_eos": "false"}, "ignore_eos must be a boolean"),
        ({"verbosity": "low"}, "verbosity is not supported"),
        ({"echo": True}, "echo is not supported"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "prefix is not"),
    ],
)
def test_field_that_cannot_be_applied_is_rejected(fields, message):
    with pytest.raises(MoejaxError, match=message):
        parse_chat_settings(fields)


@pytest.mark.parametrize(
    ("request_class", "client_type"),
    [
        (ChatCompletionRequest, chat_create_params.CompletionCreateParamsBase),
        (CompletionRequest, completion_create_params.CompletionCreateParamsBase),
    ],
)
def test_every_field_of_the_openai_client_is_classified(request_class, client_type):
    ignored_fields = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
    ignored_fields |= {"prediction"}  # only makes OpenAI's answer faster
    handled = {*request_fields._UNSUPPORTED_FIELDS, *request_fields._SETTING_BY_FIELD}
    handled |= {*request_class.model_fields, "response_format"}
    unclassified = client_type.__annotations__.keys() - handled - ignored_fields
    assert not [name for name in unclassified if not name.startswith("prompt_cache_")]
