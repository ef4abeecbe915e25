"""Log-probabilities of prompts and of generated tokens."""

import jax
import numpy as np
import pytest

import moejax
from moejax.generation.step import StaticModelSpec, build_prompt_logprobs_function
from tests.support.cases import TINY_DIRECTORY


@pytest.mark.parametrize(("mesh", "chunk_size"), [("data=1", 512), ("data=2,tensor=2", 7)])
def test_logprobs_match_transformers(tiny_golden, mesh, chunk_size):
    engine = moejax.Engine.load(
        TINY_DIRECTORY / "hf", mesh=mesh, dtype="float32", chunk_size=chunk_size
    )
    input_ids = tiny_golden["input_ids"]
    golden_logprobs = np.asarray(jax.nn.log_softmax(tiny_golden["logits"]))
    prompts = [input_ids[0], input_ids[1][:22], input_ids[0][:1], input_ids[0]]
    golden_rows = (0, 1, 0, 0)
    completions = engine.generate(
        prompts, max_tokens=1, temperature=3.0, logprobs=3, prompt_logprobs=3
    )
    for prompt, row, completion in zip(prompts, golden_rows, completions, strict=True):
        entries = completion.prompt_logprobs + completion.logprobs
        assert [entry.token for entry in entries] == [*prompt[1:], *completion.tokens]
        for entry, expected in zip(entries, golden_logprobs[row], strict=False):
            assert list(entry.top) == np.argsort(-expected)[:3].tolist()
            actual = [entry.logprob, *entry.top.values()]
            np.testing.assert_allclose(actual, expected[[entry.token, *entry.top]], atol=1e-3)


def test_prompt_logprobs_of_long_prompt_need_no_new_token(tiny_model):
    prompt = np.random.default_rng(0).integers(500, size=600)
    engine = moejax.Engine(tiny_model)
    [completion] = engine.generate([prompt], max_tokens=0, prompt_logprobs=0, logprobs=0)
    assert completion.tokens == []
    assert completion.logprobs == []
    assert completion.prompt_logprobs[0].top == {}
    expected = np.asarray(jax.nn.log_softmax(tiny_model([prompt])))[0, np.arange(599), prompt[1:]]
    actual = [entry.logprob for entry in completion.prompt_logprobs]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_prompt_logprobs_materialize_logits_of_few_tokens():
    model = moejax.abstract_model(moejax.GptOssConfig(num_hidden_layers=1), mesh="data=1")
    model_spec, weights = StaticModelSpec.flatten_modules(model)
    hidden_states = np.zeros((1, 512, 2880), np.float32)
    target_ids = np.zeros((1, 64), np.int32)
    function = build_prompt_logprobs_function(model_spec)
    compiled = function.lower(weights, hidden_states, 0, target_ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 160e6  # a chunk's logits are 412 MB
