"""Scheduling decisions, with made-up outputs in place of a model."""

import types
import weakref

from moejax.generation.batch import DraftBatch, ModelRunnerOutput, SampleAddress, SchedulerOutput
from moejax.generation.outputs import OutputQueue
from moejax.generation.sequence import SequenceStatus
from moejax.generation.speculative import CallableProposer, DraftModelProposer
from tests.support.generation import describe_batch, make_sequence
from tests.support.scheduling import (
    FULL_GROUP,
    SAMPLED_TOKEN_ID,
    complete_batch,
    make_scheduler,
    run_step,
    run_until_idle,
)


def make_call(prompts, **settings):
    output_queue = OutputQueue()
    return [make_sequence(prompt, output_queue, **settings) for prompt in prompts]


def test_long_prompt_is_prefilled_in_chunks_and_then_decoded():
    sequence = make_sequence(range(70), max_tokens=3)
    output_queue = sequence.request.output_queue
    expected = [(0, [32]), (0, [32]), (0, [6]), (1, []), (1, [])]
    assert run_until_idle(make_scheduler(sequence)) == expected
    assert [piece.finish_reason for piece in output_queue.pieces] == [None, None, "length"]
    assert output_queue.statistics.prefill.tokens == 70
    assert output_queue.statistics.decode.steps == 2


def test_prompts_fill_a_step_up_to_chunk_size():
    sequences = make_call([[size] * size for size in (3, 19, 15)], max_tokens=1)
    assert run_until_idle(make_scheduler(*sequences)) == [(0, [3, 19, 10]), (0, [5])]


def test_waiting_sequence_starts_when_slot_is_freed():
    scheduler = make_scheduler(
        make_sequence([1, 2], max_tokens=2), make_sequence([3, 4, 5], max_tokens=1), batch_size=1
    )
    assert run_until_idle(scheduler) == [(0, [2]), (1, []), (0, [3])]


def test_running_sequences_decode_in_every_step_of_a_long_prefill():
    scheduler = make_scheduler(*make_call([[1, 2], [3, 4]], max_tokens=5))
    run_step(scheduler)
    scheduler.add_sequences([make_sequence(range(100, 196), max_tokens=1)])
    assert run_until_idle(scheduler) == [(2, [30])] * 3 + [(2, [6])]


def test_short_call_starts_at_once_behind_256_samples():
    samples = make_call([[1, 2, 3]] * 256, max_tokens=20)
    scheduler = make_scheduler(*samples, batch_size=16)
    for _ in range(5):
        run_step(scheduler)
    short_sequence = make_sequence([4, 5], max_tokens=4)
    scheduler.add_sequences([short_sequence])
    assert describe_batch(run_step(scheduler)) == (15, [2])
    run_until_idle(scheduler)
    assert {sequence.num_output_tokens for sequence in samples} == {20}
    assert samples[0].request.output_queue.statistics.preempted == 1
    assert samples[0].request.output_queue.statistics.prefill.tokens == 3


def test_calls_share_the_slots_equally():
    calls = [make_call([[token, index] for index in range(9)], max_tokens=9) for token in range(3)]
    scheduler = make_scheduler(*calls[0], batch_size=6)
    run_step(scheduler)
    scheduler.add_sequences(calls[1] + calls[2])
    running = [row.sequence for row in run_step(scheduler).rows]
    assert [len(set(call) & set(running)) for call in calls] == [2, 2, 2]


def test_call_that_is_not_read_gives_up_its_slot():
    unread_sequence = make_sequence([1, 2], max_tokens=10**6)
    scheduler = make_scheduler(unread_sequence, batch_size=1)
    for _ in range(100):
        run_step(scheduler)
    scheduler.add_sequences([make_sequence([3, 4, 5], max_tokens=2)])
    descriptions = [describe_batch(run_step(scheduler)) for _ in range(3)]
    assert descriptions == [(0, [3]), (1, []), (1, [])]
    assert unread_sequence.num_output_tokens == 101


def test_latest_sequence_is_preempted_when_pages_run_out():
    first, second = make_call([[1] * 4, [2] * 4], max_tokens=20)
    scheduler = make_scheduler(first, second, num_pages={FULL_GROUP: 8})
    descriptions = run_until_idle(scheduler)
    # The second sequence recomputes all but its prompt, which is still cached.
    assert descriptions == [(0, [4, 4]), *[(2, [])] * 12, *[(1, [])] * 7, (0, [13]), *[(1, [])] * 6]
    assert first.num_output_tokens == second.num_output_tokens == 20


def test_sequence_that_exceeds_the_cache_fails_only_its_call():
    sequences = [make_sequence([1] * 50), make_sequence([2] * 30, max_tokens=9), make_sequence([3])]
    run_until_idle(make_scheduler(*sequences, num_pages={FULL_GROUP: 8}))
    errors = [sequence.request.output_queue.error for sequence in sequences]
    assert "50 tokens does not fit in the KV cache" in str(errors[0])
    assert "33 tokens does not fit in the KV cache" in str(errors[1])
    assert errors[2] is None


def test_sequences_are_balanced_over_ranks():
    sequences = [make_sequence([token] * 3) for token in range(3)]
    batch = make_scheduler(*sequences, dp_size=2).schedule().batch
    assert [(row.dp_rank, row.token_index) for row in batch.rows] == [(0, 0), (0, 3), (1, 0)]
    assert batch.token_bucket == 16


def test_next_step_is_scheduled_while_previous_is_in_flight():
    sequence = make_sequence([1, 2], max_tokens=2)
    scheduler = make_scheduler(sequence)
    assert sequence.status is SequenceStatus.WAITING
    prefill = scheduler.schedule().batch
    assert sequence.status is SequenceStatus.RUNNING
    scheduler.add_sequences([make_sequence([3, 4], max_tokens=1)])
    mixed_step = scheduler.schedule(prefill).batch
    assert describe_batch(mixed_step) == (1, [2])
    assert [row.pending_sample for row in mixed_step.rows] == [SampleAddress(0, 0), None]

    complete_batch(scheduler, prefill)
    assert scheduler.schedule(mixed_step).batch is None
    assert sequence.status is SequenceStatus.DRAINING
    complete_batch(scheduler, mixed_step)
    assert sequence.status is SequenceStatus.FINISHED


def test_row_scheduled_after_stop_token_is_discarded():
    sequence = make_sequence([1, 2], stop_tokens=[7])
    output_queue = sequence.request.output_queue
    scheduler = make_scheduler(sequence)
    run_step(scheduler)
    stopping_batch = scheduler.schedule().batch
    extra_batch = scheduler.schedule(stopping_batch).batch
    complete_batch(scheduler, stopping_batch, token_id=7)
    complete_batch(scheduler, extra_batch)
    assert [piece.token for piece in output_queue.pieces] == [SAMPLED_TOKEN_ID, 7]
    assert output_queue.statistics.decode.steps == 1


def test_finished_sequence_releases_its_request():
    sequence = make_sequence([1, 2])
    request = weakref.ref(sequence.request)
    scheduler = make_scheduler(sequence)
    run_step(scheduler)
    sequence.request.output_queue.cancel()
    scheduler.remove_finished_requests()
    assert scheduler.is_idle
    del sequence
    assert request() is None


def test_identical_prompt_samples_from_stored_state():
    scheduler = make_scheduler(make_sequence([1, 2, 3], max_tokens=1))
    [first_row] = run_step(scheduler).rows
    scheduler.add_sequences([make_sequence([1, 2, 3], max_tokens=1)])
    [page_copy], batch = scheduler.schedule()
    assert describe_batch(batch) == (0, [0])
    state_pages = (first_row.prompt_state_page, batch.rows[0].prompt_state_page)
    assert page_copy.page_ids == {FULL_GROUP: state_pages}


def test_repeated_samples_decode_in_the_same_batches():
    scheduler = make_scheduler(*make_call([[1, 2, 3]] * 3, max_tokens=3))
    assert run_until_idle(scheduler) == [(0, [3]), (0, [0, 0]), (3, []), (3, [])]
    scheduler.add_sequences(make_call([[1, 2, 3]] * 3, max_tokens=3))
    assert run_until_idle(scheduler) == [(0, [0, 0, 0]), (3, []), (3, [])]


def test_non_finite_logits_fail_only_their_call():
    sequences = [make_sequence([1, 2]), make_sequence([3, 4])]
    failing_queue, other_queue = (sequence.request.output_queue for sequence in sequences)
    scheduler = make_scheduler(*sequences)
    batch = scheduler.schedule().batch
    scheduler.update_from_output(batch, ModelRunnerOutput([[None], [SAMPLED_TOKEN_ID]]))
    assert "not finite" in str(failing_queue.error)
    assert other_queue.error is None


def test_verification_accepts_draft_up_to_first_mismatch():
    sequence = make_sequence([1, 2], max_tokens=10)
    scheduler = make_scheduler(sequence, proposer=CallableProposer(lambda _: [4, 5, 6], 10))
    run_step(scheduler)
    batch = scheduler.schedule().batch
    assert batch.rows[0].query_len == 4
    assert scheduler.schedule(batch) == SchedulerOutput()

    scheduler.update_from_output(batch, ModelRunnerOutput([[4, 8, 6, 7]]))
    assert sequence.token_ids.tolist() == [1, 2, SAMPLED_TOKEN_ID, 4, 8]
    assert sequence.num_computed_tokens == 4
    assert sequence.request.output_queue.statistics.drafted == 3
    assert sequence.request.output_queue.statistics.accepted == 1


def test_draft_model_is_scheduled_before_verification():
    network = types.SimpleNamespace(num_draft_tokens=4, block_size=5)
    sequence = make_sequence([1, 2], max_tokens=4)
    scheduler = make_scheduler(sequence, proposer=DraftModelProposer(network))
    run_step(scheduler)
    draft_batch = scheduler.schedule().batch
    assert isinstance(draft_batch, DraftBatch)

    [row] = scheduler.schedule_verification(draft_batch, [[4, 5, 6, 7]]).rows
    assert row.draft_token_ids == [4, 5]  # more would exceed max_tokens
