"""Page ownership, prefix sharing and eviction, with no model."""

import collections
import itertools
import random

import pytest

from moejax.generation.outputs import OutputQueue
from moejax.generation.speculative import CallableProposer
from moejax.layers.kv_cache import CacheGroup
from tests.support.generation import make_sequence
from tests.support.scheduling import (
    FULL_GROUP,
    SimulatedDevices,
    make_scheduler,
    predict_token,
    run_step,
    run_until_idle,
)

WINDOW_GROUP = CacheGroup(window=6, page_size=4)
CONVOLUTION_GROUP = CacheGroup(window=3, page_size=2)


def count_reused_tokens(scheduler, prompt, **settings):
    sequence = make_sequence(prompt, **{"max_tokens": 1} | settings)
    scheduler.add_sequences([sequence])
    run_until_idle(scheduler)
    return sequence.request.output_queue.statistics.reused


def assert_pages_are_consistent(manager):
    """Recounts every reference, and checks that no page is leaked or has two writers."""
    running = manager.get_running_sequences()
    for group, allocator in manager.allocators.items():
        pinned = collections.Counter()
        writers = collections.Counter()
        for sequence in running:
            pages = manager.get_pages(sequence)[group]
            pinned.update(pages.page_ids)
            first_writable = sequence.num_computed_tokens // group.page_size
            writers.update(pages.select_pages(first_writable, pages.stop).page_ids)
        referenced = pinned.copy()
        for prefix in manager.prefix_cache._sorted_prefixes:
            referenced.update(prefix.pages[group].page_ids)
        page_ids = range(allocator.num_pages)
        assert allocator._pin_counts.tolist() == [pinned[page_id] for page_id in page_ids]
        assert allocator._reference_counts.tolist() == [referenced[page_id] for page_id in page_ids]
        assert sorted([*allocator._free_page_ids, *referenced]) == list(page_ids)
        assert all(pinned[page_id] == 1 for page_id in writers)


def predict_tokens(token_ids, count):
    token_ids = list(token_ids)
    for _ in range(count):
        token_ids.append(predict_token(token_ids))
    return token_ids[len(token_ids) - count :]


def make_random_call(rng, earlier_texts):
    """Returns the sequences of a call, whose prompts often repeat or extend earlier text."""
    output_queue = OutputQueue(is_streamed=False)
    sequences = []
    for _ in range(rng.choice([1, 1, 3])):
        base = rng.choice(earlier_texts)[:60]
        prefix = base[: rng.choice([len(base), rng.randrange(len(base) + 1)])]
        prompt = [*prefix, *rng.choices(range(5), k=rng.choice([0, 0, 1, 7, 25]))] or [0]
        max_tokens = rng.choice([1, 2, 9, 30])
        settings = {"stop_tokens": [0]} if rng.random() < 0.2 else {}
        for _ in range(rng.choice([1, 1, 5])):
            sequences.append(make_sequence(prompt, output_queue, max_tokens=max_tokens, **settings))
        earlier_texts += [prompt, prompt + predict_tokens(prompt, max_tokens)]
    return sequences


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_leaks_no_page_and_reads_only_its_own_tokens(seed):
    rng = random.Random(seed)
    num_pages = {FULL_GROUP: rng.choice([34, 50, 300])}
    if seed % 3:
        num_pages |= {WINDOW_GROUP: rng.choice([18, 60]), CONVOLUTION_GROUP: rng.choice([30, 90])}

    def propose_tokens(token_ids):
        return [*predict_tokens(token_ids, rng.randrange(4)), rng.randrange(5)]

    scheduler = make_scheduler(
        batch_size=rng.choice([1, 3, 8]),
        chunk_size=rng.choice([5, 16]),
        dp_size=rng.choice([1, 1, 2]),
        proposer=CallableProposer(propose_tokens, 5) if seed % 4 == 0 else None,
        num_pages=num_pages,
    )
    devices = SimulatedDevices()
    earlier_texts = [rng.choices(range(5), k=40)]
    sequences = []
    in_flight = None
    for step_index in itertools.count():
        assert step_index < 10_000
        if step_index < 150 and rng.random() < 0.15:
            call = make_random_call(rng, earlier_texts)
            scheduler.add_sequences(call)
            sequences += call
        if sequences and step_index < 150 and rng.random() < 0.02:
            rng.choice(sequences).request.output_queue.cancel()
        page_copies, batch = scheduler.schedule(in_flight[0] if in_flight else None)
        devices.copy_pages(page_copies)
        next_step = batch and (batch, devices.run_batch(batch))
        if in_flight:
            scheduler.update_from_output(*in_flight)
        in_flight = next_step
        scheduler.remove_finished_requests()
        for manager in scheduler.cache_managers:
            assert_pages_are_consistent(manager)
        if step_index >= 150 and scheduler.is_idle and not in_flight:
            break

    for sequence in sequences:
        assert sequence.request.output_queue.error is None
        output = sequence.token_ids[sequence.num_prompt_tokens :].tolist()
        assert output == predict_tokens(
            sequence.token_ids[: sequence.num_prompt_tokens], len(output)
        )
    assert sum(sequence.request.output_queue.statistics.reused for sequence in sequences)
    for manager in scheduler.cache_managers:
        assert all(pool.count_unpinned() == pool.num_pages for pool in manager.allocators.values())


def test_least_recently_used_prefix_is_evicted_first():
    scheduler = make_scheduler(num_pages={FULL_GROUP: 15})
    first, second, third, fourth = ([token] * 20 for token in range(4))
    for prompt in (first, second, third):
        assert count_reused_tokens(scheduler, prompt) == 0
    assert count_reused_tokens(scheduler, first) == 20
    assert count_reused_tokens(scheduler, fourth) == 0
    assert [count_reused_tokens(scheduler, prompt) for prompt in (first, third, second)] == [
        20,
        20,
        0,
    ]


def test_short_common_prefix_is_not_reused():
    scheduler = make_scheduler()
    count_reused_tokens(scheduler, range(40))
    assert count_reused_tokens(scheduler, [*range(15), 99]) == 0
    assert count_reused_tokens(scheduler, [*range(17), 99]) == 17


def test_prompt_with_logprobs_reuses_nothing():
    scheduler = make_scheduler()
    count_reused_tokens(scheduler, range(40))
    assert count_reused_tokens(scheduler, range(40), prompt_logprobs=0) == 0


def test_windows_are_kept_where_prompts_have_diverged():
    scheduler = make_scheduler(chunk_size=128, num_pages={FULL_GROUP: 200, WINDOW_GROUP: 80})
    prompts = [[*range(50), *[token] * 50] for token in (100, 101, 102)]
    assert [count_reused_tokens(scheduler, prompt) for prompt in prompts] == [0, 0, 50]


def test_prompt_may_rewrite_its_last_tokens_in_next_turn():
    scheduler = make_scheduler(chunk_size=128, num_pages={FULL_GROUP: 200, WINDOW_GROUP: 80})
    count_reused_tokens(scheduler, range(100))
    assert count_reused_tokens(scheduler, [*range(92), 0, 0]) == 92


def test_sequence_holds_only_its_window():
    sequence = make_sequence(range(200), max_tokens=50)
    scheduler = make_scheduler(sequence, num_pages={FULL_GROUP: 100, WINDOW_GROUP: 14})
    [manager] = scheduler.cache_managers
    while sequence.num_output_tokens < 49:
        run_step(scheduler)
        assert len(manager.get_pages(sequence)[WINDOW_GROUP].page_ids) <= 5
    assert not sequence.request.output_queue.statistics.preempted
