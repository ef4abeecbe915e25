"""The shape of a step, and its inputs, which reach the devices in one transfer."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moejax.generation.batch import ScheduledRow
from moejax.layers.kv_cache import AttentionMetadata, CacheGroup


class StepShape(NamedTuple):
    """The padded sizes of a step on each data-parallel rank. With the cache's, they key a program.

    Attributes:
        num_tokens: The token bucket.
        num_rows: The number of sequences.
        num_samples: The number of logit rows.
        buffer_size: The length of the token buffer, which is the same for every bucket.
        table_widths: Each cache group, with the number of pages in one row of its block table.
    """

    num_tokens: int
    num_rows: int
    num_samples: int
    buffer_size: int
    table_widths: tuple[tuple[CacheGroup, int], ...]

    def list_field_shapes(self) -> list[tuple[int, ...]]:
        """Returns the shape of each array of `StepInputs`, without the axis of the ranks."""
        vector_lengths = [self.num_tokens] * 2 + [self.num_rows] * 3 + [self.num_samples] * 3
        table_shapes = [(self.num_rows, width) for _, width in self.table_widths]
        return [*((length,) for length in vector_lengths), *table_shapes]

    def make_packed_padding(self, dp_size: int) -> Int[np.ndarray, "dp_size columns"]:
        """Returns the packed inputs of a step that is all padding."""
        return np.zeros((dp_size, sum(map(math.prod, self.list_field_shapes()))), np.int32)


class SampleSource(enum.IntEnum):
    """Where the hidden state of a logit row comes from.

    An identical prompt samples from the stored state of the first. Computing the last token again
    would round differently, so a repeated call could differ.
    """

    PADDING = 0
    TOKEN = 1
    LAST_PROMPT_TOKEN = 2  # whose state is stored
    STORED_STATE = 3


class StepInputs(NamedTuple):
    """Views of the packed inputs, on the host or on the devices. Zeros are padding.

    Attributes:
        token_ids: The new tokens. A negative value `~i` stands for entry i of the flattened token
            buffer, which the previous step wrote.
        is_output: 1 for the tokens whose final hidden states are read.
        query_starts: The index of each row's first token.
        query_lens: The number of each row's tokens.
        context_lens: The number of each row's tokens that are already cached.
        sample_sources: The `SampleSource` of each logit row.
        sample_token_indices: The index of its token.
        sample_state_pages: The page in which its state is stored.
        block_tables: The block table of each cache group.
    """

    token_ids: Int[Array | np.ndarray, "dp_size num_tokens"]
    is_output: Int[Array | np.ndarray, "dp_size num_tokens"]
    query_starts: Int[Array | np.ndarray, "dp_size num_rows"]
    query_lens: Int[Array | np.ndarray, "dp_size num_rows"]
    context_lens: Int[Array | np.ndarray, "dp_size num_rows"]
    sample_sources: Int[Array | np.ndarray, "dp_size num_samples"]
    sample_token_indices: Int[Array | np.ndarray, "dp_size num_samples"]
    sample_state_pages: Int[Array | np.ndarray, "dp_size num_samples"]
    block_tables: dict[CacheGroup, Int[Array | np.ndarray, "dp_size num_rows table_width"]]

    @classmethod
    def unpack(
        cls, packed: Int[Array | np.ndarray, "dp_size columns"], shape: StepShape
    ) -> StepInputs:
        arrays = []
        start = 0
        for field_shape in shape.list_field_shapes():
            stop = start + math.prod(field_shape)
            arrays.append(packed[:, start:stop].reshape(-1, *field_shape))
            start = stop
        groups = [group for group, _ in shape.table_widths]
        block_tables = dict(zip(groups, arrays[-len(groups) :], strict=True))
        return cls._make([*arrays[: -len(groups)], block_tables])

    def build_attention_metadata(self, tokens_per_input: int = 1) -> AttentionMetadata:
        """Returns the metadata, with every input token expanded to `tokens_per_input` tokens."""
        return AttentionMetadata.from_rows(
            query_starts=jnp.asarray(tokens_per_input * self.query_starts),
            query_lens=jnp.asarray(tokens_per_input * self.query_lens),
            context_lens=jnp.asarray(self.context_lens),
            block_tables={group: jnp.asarray(table) for group, table in self.block_tables.items()},
            num_tokens=tokens_per_input * self.token_ids.shape[1],
        )


def pack_step_inputs(
    rows: Sequence[ScheduledRow], shape: StepShape, dp_size: int
) -> Int[np.ndarray, "dp_size columns"]:
    """Returns the inputs of `rows`, as `StepInputs.unpack` reads them."""
    packed = shape.make_packed_padding(dp_size)
    inputs = StepInputs.unpack(packed, shape)
    for row in rows:
        rank = row.dp_rank
        inputs.query_starts[rank, row.row_index] = row.token_index
        inputs.query_lens[rank, row.row_index] = row.query_len
        inputs.context_lens[rank, row.row_index] = row.start_position
        for group, width in shape.table_widths:
            page_ids = row.block_tables[group][:width]
            inputs.block_tables[group][rank, row.row_index, : len(page_ids)] = page_ids

        token_ids = row.sequence.token_ids[row.start_position : row.end_position]
        if pending := row.pending_sample:
            token_ids.append(~(pending.dp_rank * shape.buffer_size + pending.sample_index))
        token_ids.extend(row.draft_token_ids)
        token_stop = row.token_index + row.query_len
        inputs.token_ids[rank, row.token_index : token_stop] = token_ids

        first_sampled = max(token_stop - row.num_samples, row.token_index)
        first_output = row.token_index if row.get_prompt_targets() else first_sampled
        inputs.is_output[rank, first_output:token_stop] = 1
        for offset in range(row.num_samples):
            inputs.sample_sources[rank, row.sample_index + offset] = _get_sample_source(row)
            inputs.sample_token_indices[rank, row.sample_index + offset] = first_sampled + offset
        inputs.sample_state_pages[rank, row.sample_index] = row.prompt_state_page or 0
    return packed


def _get_sample_source(row: ScheduledRow) -> SampleSource:
    if row.prompt_state_page is None:
        return SampleSource.TOKEN
    return SampleSource.LAST_PROMPT_TOKEN if row.query_len else SampleSource.STORED_STATE
