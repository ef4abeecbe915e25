"""Conversion of requests to sampling options."""

import typing

import pytest
from openai.types import ReasoningEffort

from moejax.server.protocol import ChatCompletionRequest
from moejax.text.conversation import REASONING_EFFORTS
from tests.support.server import MESSAGES


@pytest.mark.parametrize("effort", typing.get_args(typing.get_args(ReasoningEffort)[0]))
def test_chat_request_accepts_every_openai_reasoning_effort(effort):
    request = ChatCompletionRequest.from_json({"messages": MESSAGES, "reasoning_effort": effort})
    assert request.build_sampling_options(9)["reasoning_effort"] in REASONING_EFFORTS
