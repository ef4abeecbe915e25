"""The engine's public behavior: batching, seeds, stop conditions, weights and compilation."""

import gc
import weakref

import numpy as np
import pytest

import moejax
from moejax.generation import engine as engine_module
from moejax.lora.inject import get_lora_params
from moejax.utils import memory
from tests.support.cases import TINY_DIRECTORY
from tests.support.generation import (
    SHORT_RUN,
    generate_token_ids,
    generate_verified_completion,
    get_cache_managers,
    make_random_prompt,
)
from tests.support.helpers import add_random_lora, edit_json, record_compilations, run_python

PROMPTS = [make_random_prompt(length, length) for length in (1, 30, 2, 17, 70, 9, 16)]


def count_step_compilations(compilations):
    return sum("model_step" in compilation["fun_name"] for compilation in compilations)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        pytest.param("data=1", {}, marks=pytest.mark.exhaustive),
        ("data=1", {"batch_size": 3, "chunk_size": 7}),
        ("data=3", {"batch_size": 5, "chunk_size": 32}),
    ],
    ids=str,
)
def test_generate_gives_same_tokens_alone_and_batched(tiny_model, mesh, options):
    engine = moejax.Engine.load(TINY_DIRECTORY / "hf", mesh=mesh, dtype="float32", **options)
    # Stop tokens end sequences at different steps, so slots are reused while others run.
    for settings in ({}, {"temperature": 1.0, "seed": 4, "stop_tokens": range(0, 512, 5)}):
        expected = [
            generate_token_ids(moejax.Engine(tiny_model), [prompt], **settings)[0]
            for prompt in PROMPTS
        ]
        assert generate_token_ids(engine, PROMPTS, **settings) == expected
    assert len(set(map(len, expected))) > 2


def test_generate_accepts_settings_for_each_prompt(tiny_model):
    per_prompt_settings = {
        "max_tokens": [3, 9, 5],
        "temperature": [0, 1.0, 2.0],
        "top_k": [None, 5, None],
        "top_p": [1, 1, 0.5],
        "seed": [None, 1, 2],
    }
    prompts = [make_random_prompt(seed, 9) for seed in range(3)]
    completions = moejax.Engine(tiny_model).generate(prompts, **per_prompt_settings)
    for index, completion in enumerate(completions):
        settings = {name: values[index] for name, values in per_prompt_settings.items()}
        assert [completion] == moejax.Engine(tiny_model).generate([prompts[index]], **settings)


def test_seed_determines_samples(tiny_model):
    engine = moejax.Engine(tiny_model)

    def sample_tokens(num_prompts, seed):
        return generate_token_ids(engine, [[1, 2]] * num_prompts, temperature=2.0, seed=seed)

    first, duplicate = sample_tokens(2, seed=1)
    assert first != duplicate
    assert sample_tokens(2, seed=1) == [first, duplicate]
    assert sample_tokens(2, seed=[1, 1]) == [first, first]
    assert sample_tokens(1, seed=2) != [first]
    assert sample_tokens(1, seed=None) != sample_tokens(1, seed=None)


def test_narrowest_sampling_equals_greedy(tiny_model):
    engine = moejax.Engine(tiny_model)
    for settings in ({"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-60}, {"temperature": 1e-40}):
        sampled = generate_token_ids(engine, [[1, 2]], **{"temperature": 5} | settings)
        assert sampled == generate_token_ids(engine, [[1, 2]])


def test_generate_stops_at_checkpoint_and_caller_stop_tokens(checkpoint_directory, tiny_golden):
    prompt = tiny_golden["input_ids"][0]
    greedy = tiny_golden["greedy"][0].tolist()
    stop_length = greedy.index(greedy[5]) + 1
    edit_json(
        checkpoint_directory / "generation_config.json",
        lambda config: config.update(eos_token_id=[greedy[5]]),
    )
    engine = moejax.Engine.load(checkpoint_directory, mesh="data=1", dtype="float32")
    expected = moejax.Completion(greedy[:stop_length], finish_reason="stop")
    assert engine.generate(prompt) == [expected]

    [completion] = engine.generate(prompt, max_tokens=24, ignore_eos=True)
    assert completion.tokens == greedy
    assert completion.finish_reason == "length"
    stopped = generate_token_ids(engine, prompt, ignore_eos=True, stop_tokens=[greedy[0]])
    assert stopped == [greedy[:1]]


def test_gpt_oss_stop_tokens_include_return_and_call_but_not_end():
    assert moejax.GptOssConfig(eos_token_id=199999).stop_tokens == {199999, 200002, 200012}


def test_text_streams_incrementally_and_ends_at_stop_string(tokenizer_checkpoint_directory):
    engine = moejax.Engine.load(tokenizer_checkpoint_directory, mesh="data=1", dtype="float32")
    settings = {"max_tokens": 80, "temperature": 1.5, "seed": 0, "ignore_eos": True}
    [completion] = engine.generate("Hello", **settings)
    assert completion.text == engine.tokenizer.decode(completion.tokens)
    assert "".join(piece.text for piece in engine.stream("Hello", **settings)) == completion.text

    stop_string = completion.text[12:16]
    [stopped] = engine.generate("Hello", stop=["never generated", stop_string], **settings)
    assert stopped.text == completion.text.partition(stop_string)[0]
    assert stopped.finish_reason == "stop"
    partial_match = completion.text[-3:] + "never generated"
    assert engine.generate("Hello", stop=partial_match, **settings) == [completion]


def test_stream_is_lazy_and_unaffected_by_other_calls(tiny_model):
    engine = moejax.Engine(tiny_model)
    [expected] = generate_token_ids(engine, [[5, 6]], max_tokens=4)
    stream = engine.stream([[5, 6]], max_tokens=10**9)
    statistics = engine.statistics
    first_piece = next(stream)
    assert statistics.decode.steps == 0
    generate_token_ids(engine, [[7, 8, 9]])
    assert [first_piece.token] + [next(stream).token for _ in range(3)] == expected


def test_generate_ends_at_context_length():
    config = moejax.GptOssConfig.tiny(max_position_embeddings=20)
    engine = moejax.Engine(moejax.random_model(config, mesh="data=1"))
    [completion] = engine.generate([[1] * 15], max_tokens=100)
    assert len(completion.tokens) == 5
    assert completion.finish_reason == "length"
    with pytest.raises(moejax.MoejaxError, match="fills the model's context length of 20"):
        engine.generate([[1] * 20])
    assert engine.generate([]) == []
    assert generate_token_ids(engine, [[1]], max_tokens=0) == [[]]


@pytest.mark.slow
def test_cache_grows_between_steps_and_keeps_running_sequences_and_prefixes():
    config = moejax.GptOssConfig.tiny(sliding_window=4200, num_hidden_layers=2)
    engine = moejax.Engine(
        moejax.random_model(config, mesh="data=2", dtype="float32"), chunk_size=64
    )
    prompt = make_random_prompt(0, 60)
    [expected] = generate_token_ids(engine, [prompt], ignore_eos=True)
    assert get_cache_managers(engine)[0].capacity == 4096

    stream = engine.stream([prompt], max_tokens=10, ignore_eos=True)
    first_piece = next(stream)
    long_stream = engine.stream([[1, 2]], max_tokens=9000, ignore_eos=True)
    next(long_stream)
    assert 9002 <= get_cache_managers(engine)[0].capacity < 1.1 * 9002
    assert [first_piece.token] + [piece.token for piece in stream] == expected
    assert engine.generate([prompt], max_tokens=1)[0].reused == 60


def test_max_cache_takes_a_share_of_free_memory_and_limits_context(tiny_model, monkeypatch):
    monkeypatch.setattr(memory, "get_free_host_bytes", lambda: 10**9 + 40 * 10**6)
    engine = moejax.Engine(tiny_model, cache_tokens="max")
    config = tiny_model.config
    bytes_per_token = 2 * 2 * config.num_key_value_heads * config.head_dim * 4  # two full layers
    assert 4e6 < engine.cache_tokens * bytes_per_token < 10e6
    assert engine.max_model_len == engine.cache_tokens
    with pytest.raises(moejax.MoejaxError, match="exceeds the engine's context length"):
        engine.generate([[1] * (engine.cache_tokens + 1)])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"cache_tokens": 100, "context": 200}, "context=200 exceeds the KV cache"),
        ({"cache_tokens": "all"}, "cache_tokens"),
        ({"cache_tokens": 10**13}, "KV cache of 10000000000000 tokens needs .* GB is free"),
    ],
)
def test_invalid_cache_size_is_rejected(tiny_model, options, expected_message):
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.Engine(tiny_model, **options).generate([[1]])


def test_generate_uses_current_weights(tiny_model):
    engine = moejax.Engine(tiny_model)
    [before] = generate_token_ids(engine, [[1, 2]])
    tiny_model.lm_head.kernel[...] = np.roll(tiny_model.lm_head.kernel[...], 1, axis=1)
    [after] = generate_token_ids(engine, [[1, 2]])
    assert after[0] == before[0] + 1


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_new_weights_drop_prefixes_and_compile_nothing(tiny_model, change):
    if change == "adapter":
        changed_params = get_lora_params(add_random_lora(tiny_model)).values()
    else:
        changed_params = [tiny_model.model.layers[1].self_attn.v_proj.kernel]
    prompt = make_random_prompt(0, 60)
    engine = moejax.Engine(tiny_model)
    before = generate_verified_completion(engine, prompt)
    for param in changed_params:
        param[...] = param[...] * -2
    with record_compilations() as compilations:
        [after] = engine.generate([prompt], logprobs=0, **SHORT_RUN)
    assert compilations == []
    assert after.reused == 0
    assert after.tokens != before.tokens
    assert [after] == moejax.Engine(tiny_model).generate([prompt], logprobs=0, **SHORT_RUN)


def test_stream_keeps_its_weights_and_idle_engine_keeps_none(tiny_model):
    engine = moejax.Engine(tiny_model)
    kernel = tiny_model.lm_head.kernel
    expected = generate_verified_completion(engine, [1, 2]).tokens
    stream = engine.stream([[1, 2]], **SHORT_RUN)
    first_kernel = weakref.ref(kernel[...])
    first_piece = next(stream)
    kernel[...] = -kernel[...]
    assert generate_verified_completion(engine, [1, 2]).tokens != expected
    assert [first_piece.token] + [piece.token for piece in stream] == expected

    second_kernel = weakref.ref(kernel.get_value())
    kernel[...] = -kernel[...]
    gc.collect()
    assert first_kernel() is None
    assert second_kernel() is None


@pytest.mark.slow
def test_new_settings_and_prompts_in_same_bucket_compile_nothing():
    model = moejax.random_model(
        moejax.GptOssConfig.tiny(vocab_size=200, num_hidden_layers=1),
        mesh="data=2,expert=2,tensor=2",
    )
    with record_compilations() as first_compilations:
        generate_token_ids(moejax.Engine(model), [[1] * 20], max_tokens=2)
    assert count_step_compilations(first_compilations) == 2

    counting_engine = moejax.Engine(model)
    counting_engine.count_active_experts = True
    with record_compilations() as later_compilations:
        moejax.Engine(model).generate(
            [[2] * 31], max_tokens=10, temperature=0.7, seed=1, top_k=5, top_p=0.9
        )
        counting_engine.generate([[3] * 17], max_tokens=40, temperature=1.1, seed=2)
    assert later_compilations == []


@pytest.mark.slow
def test_nothing_compiles_after_first_token():
    config = moejax.GptOssConfig.tiny(vocab_size=201, num_hidden_layers=1)
    engine = moejax.Engine(moejax.random_model(config, mesh="data=1"), chunk_size=64)
    prompts = [[1] * 3, [2] * 150, [3] * 70]
    stream = engine.stream(prompts, max_tokens=[5000, 9, 2], logprobs=1, ignore_eos=True)
    next(stream)
    with record_compilations() as compilations:
        assert len(list(stream)) == 5010
    assert compilations == []


@pytest.mark.slow
def test_requests_of_any_length_compile_nothing_after_warm_up():
    config = moejax.GptOssConfig.tiny(
        vocab_size=203, num_hidden_layers=2, num_attention_heads=1, num_key_value_heads=1
    )
    engine = moejax.Engine(moejax.random_model(config, mesh="data=1"), cache_tokens=32768)
    with record_compilations() as warmup_compilations:
        engine.warm_up()
    assert count_step_compilations(warmup_compilations) == 7

    rng = np.random.default_rng(0)
    text = rng.integers(200, size=30_000)
    lengths = [1, 30_000, *np.exp(rng.uniform(0, np.log(30_000), 18)), *rng.integers(1, 99, 1980)]
    with record_compilations() as later_compilations:
        streams = []
        for index, length in enumerate(rng.permutation(lengths).astype(int)):
            settings = [{}, {"temperature": 1, "top_k": 9, "top_p": 0.5}, {"logprobs": 2}][
                index % 3
            ]
            if length < 50 and index % 7 == 0:
                settings = {"prompt_logprobs": 1}
            start = index if length < 100 else 0
            prompt = text[start : start + length]
            streams.append(engine.stream([prompt], max_tokens=3, ignore_eos=True, **settings))
            next(streams[-1])
        assert all(len(list(stream)) == 2 for stream in streams)
    assert later_compilations == []


@pytest.mark.slow
def test_first_steps_compile_during_restore(monkeypatch, tmp_path):
    config = moejax.GptOssConfig.tiny(vocab_size=207, num_hidden_layers=1)
    moejax.save(moejax.random_model(config, mesh="data=1"), tmp_path / "model")
    monkeypatch.setattr(engine_module, "_MIN_BYTES_FOR_EARLY_COMPILATION", 0)
    with record_compilations() as load_compilations:
        engine = moejax.Engine.load(tmp_path / "model", mesh="data=1")
    with record_compilations() as later_compilations:
        engine.generate([[1] * 100], max_tokens=3)
    assert count_step_compilations(load_compilations) == 2
    assert count_step_compilations(later_compilations) == 0


@pytest.mark.slow
def test_second_process_loads_steps_from_compilation_cache(tmp_path):
    code = f"""if True:
        import logging, moejax
        logging.basicConfig()
        logging.getLogger("jax._src.compiler").setLevel("DEBUG")
        moejax.Engine.load({str(TINY_DIRECTORY / "hf")!r}).generate([[1, 2]], max_tokens=2)"""
    environment = {"JAX_COMPILATION_CACHE_DIR": None, "XDG_CACHE_HOME": tmp_path, "HOME": tmp_path}
    logs = [run_python("-c", code, **environment).stderr for _ in range(2)]
    assert [log.count("cache hit for 'jit_model_step'") for log in logs] == [0, 2]
