"""Pipelined steps, and concurrent calls that share an engine."""

import itertools
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moejax
from moejax.generation import engine_core
from moejax.generation.model_runner import ModelRunner
from moejax.loading.abstract import replace_kernels
from moejax.utils import memory
from tests.support.cases import TINY_DIRECTORY
from tests.support.generation import (
    SHORT_RUN,
    assert_matches_uncached_forward,
    describe_batch,
    generate_token_ids,
    generate_verified_completion,
    make_random_prompt,
    record_batches,
)

NAN_TOKEN_ID = 511


@pytest.fixture
def batches(monkeypatch):
    return record_batches(monkeypatch)


@pytest.fixture
def events(monkeypatch, batches):
    """A list of ("D", step index) for each dispatch and ("F", step index) for each fetch."""
    events = []
    dispatch_step = ModelRunner.dispatch_step
    fetch_outputs = ModelRunner.fetch_outputs

    def record_dispatch(runner, batch):
        events.append(("D", len(batches)))
        return dispatch_step(runner, batch)

    def record_fetch(runner, batch, output):
        events.append(("F", batches.index(batch)))
        assert output.token_buffer.is_fully_replicated  # so that every process can read it
        return fetch_outputs(runner, batch, output)

    monkeypatch.setattr(ModelRunner, "dispatch_step", record_dispatch)
    monkeypatch.setattr(ModelRunner, "fetch_outputs", record_fetch)
    return events


def format_events(events):
    _, first_index = events[0]
    return " ".join(f"{action}{index - first_index}" for action, index in events)


def set_nan_embedding(model, token_id):
    embedding = model.model.embed_tokens.embedding
    embedding[...] = embedding[...].at[token_id].set(np.nan)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 9, "top_p": 0.9}], ids=str)
def test_step_is_dispatched_before_previous_is_fetched(events, settings):
    engine = moejax.Engine.load(TINY_DIRECTORY / "hf", mesh="data=2,tensor=2", chunk_size=16)
    engine.generate([make_random_prompt(30, 30)], max_tokens=4, ignore_eos=True, **settings)
    # Two prefill chunks, three decode steps, and no step past max_tokens.
    assert format_events(events) == "D0 D1 F0 D2 F1 D3 F2 D4 F3 F4"


def test_decode_step_reads_its_input_token_on_device(tiny_model, monkeypatch):
    """The host is given wrong tokens during decode, and the devices still sample the right ones."""
    engine = moejax.Engine(tiny_model)
    [expected] = generate_token_ids(engine, [[5, 6]], ignore_eos=True)
    fetch_outputs = ModelRunner.fetch_outputs
    device_token_ids = []

    def fetch_wrong_tokens(runner, batch, async_output):
        output = fetch_outputs(runner, batch, async_output)
        device_token_ids.append(output.sampled_token_ids[0][0])
        return output if batch.rows[0].is_prefill else output._replace(sampled_token_ids=[[0]])

    monkeypatch.setattr(ModelRunner, "fetch_outputs", fetch_wrong_tokens)
    assert generate_token_ids(engine, [[5, 6]], ignore_eos=True) == [expected[:1] + [0] * 9]
    assert device_token_ids == expected


def test_step_after_stop_token_is_discarded_and_not_counted(tiny_model, events):
    engine = moejax.Engine(tiny_model, batch_size=1)
    engine.count_active_experts = True
    prompts = [[5, 6], [7, 8]]

    def get_counts():
        phases = (engine.statistics.prefill, engine.statistics.decode)
        return [(phase.tokens, phase.steps, phase.active_expert_count) for phase in phases]

    expected = generate_token_ids(engine, prompts, max_tokens=3)
    expected_counts = get_counts()
    events.clear()
    engine.clear()
    stop_tokens = [token_ids[-1] for token_ids in expected]
    assert generate_token_ids(engine, prompts, stop_tokens=stop_tokens) == expected
    assert format_events(events) == "D0 D1 F0 D2 F1 D3 F2 D4 F3 D5 F4 D6 F5 D7 F6 F7"
    assert get_counts() == expected_counts


def test_active_experts_are_counted_only_on_request(tiny_model):
    engine = moejax.Engine(tiny_model)
    engine.generate([[5, 6]], **SHORT_RUN)
    assert engine.statistics.decode.active_expert_count == 0

    engine.count_active_experts = True
    engine.generate([[5, 6]], **SHORT_RUN)
    experts_per_step = tiny_model.config.num_hidden_layers * tiny_model.config.num_experts_per_tok
    assert engine.statistics.decode.active_expert_count == 5 * experts_per_step


@pytest.mark.parametrize("temperature", [0, 1e-3])
def test_non_finite_logits_are_ignored_in_discarded_step(tiny_model, temperature):
    engine = moejax.Engine(tiny_model)
    settings = {"temperature": temperature, "seed": 0}
    [expected] = generate_token_ids(engine, [[5, 6]], max_tokens=3, **settings)
    set_nan_embedding(tiny_model, expected[-1])
    stopped = generate_token_ids(engine, [[5, 6]], stop_tokens=expected[-1:], **settings)
    assert stopped == [expected]

    stream = engine.stream([[5, 6]], **settings)
    assert [piece.token for piece in itertools.islice(stream, 3)] == expected
    with pytest.raises(moejax.MoejaxError, match="logits are not finite"):
        next(stream)


def test_seconds_include_pause_only_while_step_is_in_flight(tiny_model, monkeypatch):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(engine_core, "time", clock)
    engine = moejax.Engine(tiny_model)
    for pause, _ in zip((1, 10, 100, 1000), engine.stream([[5, 6]], max_tokens=4), strict=True):
        clock.now += pause
    assert engine.statistics.prefill.seconds == 0
    assert engine.statistics.decode.seconds == 111


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "draft"),
    [
        pytest.param("data=1", None, marks=pytest.mark.exhaustive),
        pytest.param("data=1", "lookup", marks=pytest.mark.exhaustive),
        ("data=2", None),
    ],
)
def test_randomly_interleaved_calls_match_uncached_forward(mesh, draft):
    # With two experts both are always selected, so routing has no ties.
    config = moejax.GptOssConfig.tiny(num_local_experts=2, num_hidden_layers=2)
    reference_model = moejax.random_model(config, mesh="data=1", dtype="float32")
    model = moejax.random_model(config, mesh=mesh, dtype="float32")
    engine = moejax.Engine(model, draft=draft, batch_size=4, chunk_size=16, cache_tokens=640)
    rng = np.random.default_rng(0)
    earlier_sequences = [make_random_prompt(0, 40)]
    open_calls = []
    num_reused_tokens = 0
    for iteration in range(1500):
        if iteration < 900 and len(open_calls) < 7 and rng.random() < 0.2:
            base = earlier_sequences[rng.integers(len(earlier_sequences))][:90]
            prefix_length = max(len(base) - rng.choice([0, 0, 1, 2, 9, 20]), 1)
            prompt = base[:prefix_length] + make_random_prompt(iteration, rng.choice([0, 1, 20]))
            max_tokens = int(rng.integers(1, 16))
            stream = engine.stream([prompt], max_tokens=max_tokens, logprobs=0, ignore_eos=True)
            open_calls.append((prompt, stream, []))
            earlier_sequences.append(prompt)
        elif open_calls:
            index = rng.integers(len(open_calls))
            prompt, stream, pieces = open_calls[index]
            pieces.append(next(stream))
            if pieces[-1].finish_reason or rng.random() < 0.04:
                stream.close()
                del open_calls[index]
                completion = moejax.Completion.from_pieces(pieces)
                assert_matches_uncached_forward(reference_model, prompt, completion)
                earlier_sequences.append(prompt + completion.tokens)
                num_reused_tokens += completion.reused
    assert not open_calls
    assert num_reused_tokens > 500


def test_threads_share_steps(tiny_model, batches):
    engine = moejax.Engine(tiny_model)
    barrier = threading.Barrier(4)
    prompts = [make_random_prompt(seed, 9) for seed in range(4)]

    def generate_completion(prompt):
        stream = engine.stream([prompt], max_tokens=40, logprobs=0, ignore_eos=True)
        first_piece = next(stream)
        barrier.wait()
        return moejax.Completion.from_pieces([first_piece, *stream])

    with ThreadPoolExecutor(4) as pool:
        for prompt, completion in zip(prompts, pool.map(generate_completion, prompts), strict=True):
            assert_matches_uncached_forward(tiny_model, prompt, completion)
    assert (4, []) in map(describe_batch, batches)


def test_running_sequence_gets_a_token_in_every_step_of_long_prompt(tiny_model, batches):
    engine = moejax.Engine(tiny_model, chunk_size=16)
    stream = engine.stream([[1, 2]], max_tokens=100, ignore_eos=True)
    next(stream)
    batches.clear()
    generate_verified_completion(engine, make_random_prompt(0, 64), max_tokens=1)
    assert list(map(describe_batch, batches[:5])) == [(1, [15])] * 4 + [(1, [4])]


def test_short_prompt_does_not_wait_for_long_prompt_of_other_call(tiny_model):
    engine = moejax.Engine(tiny_model, chunk_size=16, min_slots=2)
    long_call = engine.prepare_request([make_random_prompt(0, 200)])
    long_call.start()
    long_call.run_step()
    engine.generate([[1, 2]], max_tokens=1)
    assert long_call.statistics.prefill.tokens <= 48


def test_dropped_stream_frees_its_slot_immediately(tiny_model, batches):
    engine = moejax.Engine(tiny_model, batch_size=1)
    stream = engine.stream([[1, 2], [3, 4]], max_tokens=10**6, ignore_eos=True)
    list(itertools.islice(stream, 3))
    del stream
    batches.clear()
    generate_verified_completion(engine, [5, 6])
    assert len(batches) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failing_prompt", "expected_message"),
    [
        ([*make_random_prompt(0, 40), NAN_TOKEN_ID], "not finite"),
        (make_random_prompt(0, 5000), "5000 tokens does not fit in the KV cache"),
    ],
    ids=["non-finite", "out-of-memory"],
)
def test_failed_call_does_not_affect_others(
    tiny_model, monkeypatch, failing_prompt, expected_message
):
    set_nan_embedding(tiny_model, NAN_TOKEN_ID)
    reference_model = moejax.load(TINY_DIRECTORY / "hf", mesh="data=1", dtype="float32")
    model = replace_kernels(tiny_model, "portable")  # which multiplies masked values
    engine = moejax.Engine(model, batch_size=2, min_slots=2)
    stream = engine.stream([[1, 2]], max_tokens=30, logprobs=0, ignore_eos=True)
    first_piece = next(stream)
    monkeypatch.setattr(memory, "get_free_host_bytes", lambda: 1000)
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        engine.generate([failing_prompt])

    [later_completion] = engine.generate([[3]], logprobs=0, **SHORT_RUN)
    assert_matches_uncached_forward(reference_model, [3], later_completion)
    streamed_completion = moejax.Completion.from_pieces([first_piece, *stream])
    assert_matches_uncached_forward(reference_model, [1, 2], streamed_completion)


@pytest.mark.slow
def test_page_with_nan_does_not_affect_next_sequence(tiny_model):
    set_nan_embedding(tiny_model, NAN_TOKEN_ID)
    engine = moejax.Engine(replace_kernels(tiny_model, "portable"), batch_size=2, cache_tokens=64)
    failing_call = engine.prepare_request(
        [[*make_random_prompt(0, 40), NAN_TOKEN_ID]], max_tokens=1
    )
    failing_call.start()
    [completion] = engine.generate([[3]], logprobs=0, **SHORT_RUN)
    assert failing_call.error
    reference_model = moejax.load(TINY_DIRECTORY / "hf", mesh="data=1", dtype="float32")
    assert_matches_uncached_forward(reference_model, [3], completion)


def test_call_cancelled_while_waiting_is_released(tiny_model):
    engine = moejax.Engine(tiny_model, batch_size=1)
    stream = engine.stream([[1, 2]], max_tokens=99, ignore_eos=True)
    next(stream)
    waiting_call = engine.prepare_request([[3]])
    waiting_call.start()
    waiting_call.close()
    output_queue = weakref.ref(waiting_call._output_queue)
    del waiting_call
    assert output_queue() is None


def test_engine_recovers_from_interrupted_step(tiny_model, monkeypatch):
    engine = moejax.Engine(tiny_model)
    stream = engine.stream([[1, 2]], max_tokens=99, ignore_eos=True)
    next(stream)
    dispatch_step = ModelRunner.dispatch_step

    def run_interrupted_step(runner, batch):
        donated_arrays = runner.kv_cache_pool.arrays
        dispatch_step(runner, batch)
        runner.kv_cache_pool.arrays = donated_arrays
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelRunner, "dispatch_step", run_interrupted_step)
        engine.generate([[3, 4]])
    with pytest.raises(moejax.MoejaxError, match="a step that this call shared failed"):
        list(stream)
    generate_verified_completion(engine, [1, 2])
