"""A scheduler with no model, and a simulation of what the devices would hold in its pages."""

import zlib
from array import array

from moejax.generation.batch import ModelRunnerOutput
from moejax.generation.config import SchedulerConfig
from moejax.generation.scheduler import Scheduler
from moejax.generation.speculative import DecodeCosts, SpeculationPolicy
from moejax.layers.kv_cache import CacheGroup
from tests.support.generation import describe_batch

FULL_GROUP = CacheGroup(window=0, page_size=4)
SAMPLED_TOKEN_ID = 9
# With these costs, verifying more tokens takes no longer.
CONSTANT_COSTS = DecodeCosts(
    dense_weights=1, expert_weights=0, inactive_expert_fraction=0.5, per_token=0
)


def make_scheduler(
    *sequences, batch_size=4, chunk_size=32, dp_size=1, proposer=None, num_pages=None
):
    """Returns a scheduler whose cache has `num_pages` pages of each group on each rank."""
    num_pages = num_pages or {FULL_GROUP: 1000}
    config = SchedulerConfig(
        batch_size,
        chunk_size,
        context=10**6,
        dp_size=dp_size,
        num_draft_tokens=proposer.max_draft_tokens if proposer else 0,
    )
    speculation = SpeculationPolicy(proposer, CONSTANT_COSTS) if proposer else None
    scheduler = Scheduler(config, sorted(num_pages), speculation)
    for manager in scheduler.cache_managers:
        manager.grow_pools(config.max_slots, num_pages)
    scheduler.add_sequences(sequences)
    return scheduler


def complete_batch(scheduler, batch, token_id=SAMPLED_TOKEN_ID):
    token_ids = [[token_id] * row.num_samples for row in batch.rows]
    scheduler.update_from_output(batch, ModelRunnerOutput(token_ids))


def run_step(scheduler, token_id=SAMPLED_TOKEN_ID):
    batch = scheduler.schedule().batch
    complete_batch(scheduler, batch, token_id)
    return batch


def run_until_idle(scheduler):
    """Returns the description of every remaining batch."""
    descriptions = []
    while batch := scheduler.schedule().batch:
        complete_batch(scheduler, batch)
        descriptions.append(describe_batch(batch))
    return descriptions


def hash_tokens(token_ids):
    return zlib.crc32(array("i", token_ids))


def predict_token(token_ids):
    """The simulated model, whose next token depends on all earlier ones."""
    return hash_tokens(token_ids) % 5


class SimulatedDevices:
    """Stores the hash of each position's prefix in its pages, and asserts that rows read theirs."""

    def __init__(self):
        self._pages = {}  # by rank, group and page id: a dict from offset to hash
        self._previous_samples = {}

    def copy_pages(self, page_copies):
        for dp_rank, page_ids in page_copies:
            for group, (source_id, target_id) in page_ids.items():
                source = self._pages[dp_rank, group, source_id]
                self._pages[dp_rank, group, target_id] = dict(source)

    def run_batch(self, batch):
        """Writes all rows and then reads all rows, as a step does. Returns its output."""
        row_token_ids = [self._get_token_ids(row) for row in batch.rows]
        for row, token_ids in zip(batch.rows, row_token_ids, strict=True):
            for group in row.block_tables:
                for position in range(row.start_position, len(token_ids)):
                    page = self._get_page(row, group, position)
                    page[position % group.page_size] = hash_tokens(token_ids[: position + 1])
            if row.prompt_state_page is not None and row.query_len:
                self._get_state_page(row)["state"] = hash_tokens(token_ids)

        sampled_token_ids = []
        self._previous_samples = {}
        for row, token_ids in zip(batch.rows, row_token_ids, strict=True):
            self._assert_row_reads_its_tokens(row, token_ids)
            lengths = range(row.end_position, len(token_ids) + 1)
            sampled_token_ids.append([predict_token(token_ids[:length]) for length in lengths])
            self._previous_samples[row.dp_rank, row.sample_index] = sampled_token_ids[-1][0]
        return ModelRunnerOutput(sampled_token_ids)

    def _get_token_ids(self, row):
        token_ids = row.sequence.token_ids[: row.end_position].tolist()
        if row.pending_sample:
            token_ids.append(self._previous_samples[row.pending_sample])
        assert len(token_ids) == row.end_position
        return [*token_ids, *row.draft_token_ids]

    def _assert_row_reads_its_tokens(self, row, token_ids):
        for group in row.block_tables:
            first_position = max(row.start_position - group.window + 1, 0) if group.window else 0
            for position in range(first_position, len(token_ids)):
                page = self._get_page(row, group, position)
                assert page[position % group.page_size] == hash_tokens(token_ids[: position + 1])
        if not row.query_len:
            assert self._get_state_page(row)["state"] == hash_tokens(token_ids)

    def _get_page(self, row, group, position):
        index = position // group.page_size - group.get_first_page(row.start_position)
        assert index >= 0
        return self._pages.setdefault((row.dp_rank, group, row.block_tables[group][index]), {})

    def _get_state_page(self, row):
        return self._pages[row.dp_rank, FULL_GROUP, row.prompt_state_page]
