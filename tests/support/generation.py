"""Helpers for tests of the engine, its scheduler and its compiled step."""

import jax
import numpy as np

from moejax.generation.cache_size import CacheSize
from moejax.generation.config import SchedulerConfig
from moejax.generation.model_runner import ModelRunner
from moejax.generation.outputs import OutputProcessor, OutputQueue
from moejax.generation.programs import StepPrograms
from moejax.generation.sampling_params import SamplingParams
from moejax.generation.sequence import Request, SequenceState
from moejax.generation.step import StaticModelSpec, build_step_function
from moejax.layers.kv_cache import AttentionMetadata
from moejax.utils.math import ceil_div

SHORT_RUN = {"max_tokens": 6, "ignore_eos": True}


def make_random_prompt(seed, length):
    return np.random.default_rng(seed).integers(500, size=length).tolist()


def generate_token_ids(engine, prompts, *, max_tokens=10, **settings):
    completions = engine.generate(prompts, max_tokens=max_tokens, **settings)
    return [completion.tokens for completion in completions]


def assert_matches_uncached_forward(model, prompt, completion):
    """Compares greedy tokens and their log-probabilities with one forward pass without a cache."""
    all_logprobs = np.asarray(jax.nn.log_softmax(model([prompt + completion.tokens])))
    expected = all_logprobs[0, len(prompt) - 1 : -1]
    assert completion.tokens == expected.argmax(axis=1).tolist()
    actual = [entry.logprob for entry in completion.logprobs]
    np.testing.assert_allclose(actual, expected.max(axis=1), atol=2e-4)


def generate_verified_completion(engine, prompt, **settings):
    """Returns a short greedy completion, after comparing it with an uncached forward pass."""
    [completion] = engine.generate([prompt], **SHORT_RUN | {"logprobs": 0} | settings)
    assert_matches_uncached_forward(engine.model, prompt, completion)
    return completion


def make_oracle_proposer(prompts, completions, error_interval=None):
    """Returns a draft function that proposes `completions`, with an error at regular positions."""
    pairs = zip(prompts, completions, strict=True)
    sequences = [prompt + completion.tokens for prompt, completion in pairs]

    def propose_tokens(token_ids):
        start = len(token_ids)
        sequence = next(sequence for sequence in sequences if sequence[:start] == token_ids)
        return [
            token ^ 1 if error_interval and position % error_interval == 0 else token
            for position, token in enumerate(sequence[start:], start)
        ]

    return propose_tokens


def get_kv_cache_pool(engine):
    return engine._cached_core.core.model_runner.kv_cache_pool


def get_cache_managers(engine):
    return engine._cached_core.core._scheduler.cache_managers


def compute_draft_logits(engine, prompt, anchor_token, **settings):
    """Returns the draft model's logits after `prompt`, which must be in the prefix cache."""
    [sequence] = engine.prepare_request([prompt], **settings)._submission[1]
    key = sequence.get_cache_key(len(prompt))
    managers = get_cache_managers(engine)
    [manager] = [manager for manager in managers if manager.prefix_cache.get_prefix(key)]
    network = engine.draft.network
    block_tables = {}
    for group, pages in manager.prefix_cache.get_prefix(key).pages.items():
        page_ids = pages.select_pages(group.get_first_page(len(prompt)), pages.stop).page_ids
        page_ids.extend(manager.allocators[group]._free_page_ids[:2])  # for the draft's own keys
        block_tables[group] = np.tile(page_ids, (len(managers), 1, 1))
    zeros = np.zeros((len(managers), 1), np.int32)
    metadata = AttentionMetadata.from_rows(
        query_starts=zeros,
        query_lens=zeros + network.block_size,
        context_lens=zeros + len(prompt),
        block_tables=block_tables,
        num_tokens=network.block_size,
    )
    cache = get_kv_cache_pool(engine).arrays.draft_layers
    logits, _ = _run_draft_network(network, engine.model, zeros + anchor_token, metadata, cache)
    return logits[manager.dp_rank, 0]


@jax.jit
def _run_draft_network(network, *arguments):
    return network(*arguments)


def record_batches(monkeypatch):
    """Returns a list to which every batch is appended when it is dispatched."""
    batches = []
    dispatch_step = ModelRunner.dispatch_step

    def record_and_dispatch_batch(runner, batch):
        batches.append(batch)
        return dispatch_step(runner, batch)

    monkeypatch.setattr(ModelRunner, "dispatch_step", record_and_dispatch_batch)
    return batches


def describe_batch(batch):
    """Returns the number of decode rows, and the number of tokens in each prefill chunk."""
    chunk_lengths = [row.num_scheduled_tokens for row in batch.rows if row.is_prefill]
    return len(batch.rows) - len(chunk_lengths), chunk_lengths


def build_abstract_step(model, *, batch_size, query_len, num_slots, capacity):
    """Returns the jitted step of a model that may be abstract, and arguments to lower it with.

    The cache has space for `num_slots` sequences of `capacity` tokens.
    """
    model_spec, weights = StaticModelSpec.flatten_modules(model)
    dp_size = model_spec.dp_size
    config = SchedulerConfig(num_slots, chunk_size=512, context=capacity, dp_size=dp_size)
    cache_size = CacheSize(config.max_slots, config.max_slots * capacity)
    programs = StepPrograms(model_spec, config, cache_size)
    shape = programs.get_step_shape(ceil_div(batch_size, dp_size) * query_len)
    inputs = jax.ShapeDtypeStruct(
        shape.make_packed_padding(dp_size).shape,
        np.int32,
        sharding=model_spec.mesh_layout.get_sharding(),
    )
    cache = programs.abstract_cache
    arguments = (weights, cache, programs.abstract_token_buffer, inputs, None)
    return build_step_function(model_spec, shape), arguments


def make_sequence(prompt, output_queue=None, *, max_tokens=4, stop_tokens=(), **settings):
    """Returns a waiting sequence that needs no model, in its own call or `output_queue`'s."""
    output_queue = output_queue or OutputQueue()
    request = Request(
        sampling_params=SamplingParams(max_tokens=max_tokens, **settings),
        max_new_tokens=max_tokens,
        seed=(0,),
        output_processor=OutputProcessor(0, None, max_tokens, stop_tokens, ()),
        output_queue=output_queue,
    )
    output_queue.num_unfinished += 1
    return SequenceState(list(prompt), request)
