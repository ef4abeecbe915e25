"""A float32 model and its complete trace, which the probing tests share."""

import pytest

import moejax
from moejax.probing.trace import TRACE_POINTS
from tests.support.cases import TINY_DIRECTORY, make_prompts


@pytest.fixture(scope="session")
def tokens():
    """Two sequences of 13 token ids."""
    return make_prompts("odd")[:, :13]


@pytest.fixture(scope="session")
def model():
    return moejax.load(TINY_DIRECTORY / "tensorstore", mesh="data=1", dtype="float32")


@pytest.fixture(scope="session")
def full_trace(model, tokens):
    return moejax.trace(model, tokens, TRACE_POINTS)
