"""Converts a batch to arrays, dispatches the compiled programs, and fetches their outputs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, UInt8

from moejax.generation import sampler
from moejax.generation.batch import DraftBatch, InputBatch, LogprobArrays, ModelRunnerOutput
from moejax.generation.kv_cache_pool import KVCachePool
from moejax.generation.programs import (
    IGNORED_TARGET_ID,
    DeviceLogprobs,
    Feature,
    StepPrograms,
    build_bitmask_function,
    build_filter_function,
    build_logprobs_function,
    build_sample_function,
    count_scored_columns,
)
from moejax.generation.sampler import SamplingMetadata
from moejax.generation.step import (
    ForwardOutput,
    StaticModelSpec,
    StepOutputs,
    build_draft_function,
    build_encoder_function,
    build_prompt_logprobs_function,
    build_step_function,
)
from moejax.generation.step_inputs import StepShape, pack_step_inputs
from moejax.layers.decoder import MultimodalEmbeddings
from moejax.layers.encoder import EncoderChunk
from moejax.models.multimodal import PlaceholderRange
from moejax.utils.math import ceil_div, round_up

_MAX_TEMPERATURE = float(np.finfo(np.float32).max)


class AsyncStepOutput(NamedTuple):
    """The device arrays of a dispatched step, which are being copied to the host.

    Attributes:
        token_buffer: The packed `StepOutputs`.
        logprobs: The log-probabilities of the sampled tokens, if a row needs them.
        prompt_logprobs: Those of the prompt targets, in consecutive groups of columns.
        topk_ids: The selected experts, if a row needs their count.
    """

    token_buffer: Array
    logprobs: DeviceLogprobs | None
    prompt_logprobs: list[DeviceLogprobs]
    topk_ids: Array | None


class ModelRunner:
    """Executes the scheduler's batches. It reads sequences, and never changes them."""

    def __init__(self, model_spec: StaticModelSpec) -> None:
        self.kv_cache_pool = KVCachePool(model_spec)
        self._model_spec = model_spec
        self._layout = model_spec.mesh_layout
        self._dp_size = model_spec.dp_size
        model, _ = model_spec.unflatten_modules()
        self._model_config = model.config
        self._kernels = model.context.kernels
        self._has_encoders = bool(model.encoders)
        self._programs: StepPrograms | None = None
        self._weights: list[Array] | None = None
        self._token_buffer: Array | None = None
        self._last_encoded: tuple[EncoderChunk, np.ndarray] | None = None
        self._get_text_only_embeddings = functools.cache(self._transfer_empty_embeddings)

    @property
    def programs(self) -> StepPrograms:
        assert self._programs, "the cache has no size yet"
        return self._programs

    def set_weights(self, weights: list[Array] | None) -> None:
        """Sets the model's leaves. An idle engine sets None, so that they can be freed."""
        self._weights = weights

    def resize_cache(self, programs: StepPrograms) -> None:
        """Grows the cache to the size for which `programs` are compiled. No step is in flight."""
        self.kv_cache_pool.grow_arrays(programs.abstract_cache)
        self._programs = programs
        buffer = programs.abstract_token_buffer
        self._token_buffer = _transfer_array(np.zeros(buffer.shape, np.int32), buffer.sharding)

    def compile_programs(self, token_buckets: frozenset[int], features: Feature) -> None:
        """Compiles whatever steps of these sizes and features need, and is not yet compiled."""
        assert self._weights
        self.programs.compile_programs(self._weights, token_buckets, features)

    def dispatch_step(self, batch: InputBatch) -> AsyncStepOutput:
        """Starts a step and the copy of its outputs to the host, and waits for neither."""
        pool = self.kv_cache_pool
        shape = self.programs.get_step_shape(batch.token_bucket)
        inputs = pack_step_inputs(batch.rows, shape, self._dp_size)
        with self._layout.use_mesh():
            multimodal = self._build_multimodal_embeddings(batch)
            model_step = build_step_function(self._model_spec, shape)
            forward_output, pool.arrays = model_step(
                self._weights, pool.arrays, self._token_buffer, inputs, multimodal
            )
            self._token_buffer = self._sample_tokens(batch, shape, forward_output)
            output = AsyncStepOutput(
                token_buffer=self._token_buffer,
                logprobs=self._compute_logprobs(batch, forward_output.logits, self._token_buffer),
                prompt_logprobs=self._compute_prompt_logprobs(batch, forward_output.hidden_states),
                topk_ids=self._gather_topk_ids(batch, forward_output.topk_ids),
            )
        jax.copy_to_host_async(output)
        return output

    def fetch_outputs(self, batch: InputBatch, output: AsyncStepOutput) -> ModelRunnerOutput:
        """Waits for the step that `dispatch_step(batch)` started, and returns its results."""
        outputs = StepOutputs.unpack(np.asarray(output.token_buffer))
        token_ids = outputs.token_ids.tolist()
        for dp_rank, sample_index in zip(*np.nonzero(~outputs.is_finite), strict=True):
            token_ids[dp_rank][sample_index] = None
        logprob_chunks = [output.logprobs] if output.logprobs else []
        num_experts = self._model_config.num_local_experts
        return ModelRunnerOutput(
            sampled_token_ids=[
                token_ids[row.dp_rank][row.sample_index : row.sample_index + row.num_samples]
                for row in batch.rows
            ],
            logprobs=_fetch_logprobs(logprob_chunks, self._dp_size),
            prompt_logprobs=_fetch_logprobs(output.prompt_logprobs, self._dp_size),
            active_expert_count=_count_active_experts(output.topk_ids, num_experts),
        )

    def run_draft_model(self, batch: DraftBatch) -> list[list[int]]:
        """Runs the draft model, waits for it, and returns the draft tokens of each row."""
        pool = self.kv_cache_pool
        shape = self.programs.get_draft_shape(batch.token_bucket)
        inputs = pack_step_inputs(batch.rows, shape, self._dp_size)
        with self._layout.use_mesh():
            propose_draft_tokens = build_draft_function(self._model_spec, shape)
            device_token_ids, pool.arrays = propose_draft_tokens(self._weights, pool.arrays, inputs)
        token_ids = np.asarray(device_token_ids)
        return [token_ids[row.dp_rank, row.row_index].tolist() for row in batch.rows]

    def _build_multimodal_embeddings(self, batch: InputBatch) -> MultimodalEmbeddings | None:
        """Returns the embeddings of the placeholder tokens, or None if the model has no encoder."""
        if not self._has_encoders:
            return None
        segments = []
        for row in batch.rows:
            for placeholders in row.sequence.request.placeholder_ranges:
                start = max(placeholders.start, row.start_position)
                stop = min(placeholders.stop, row.end_position)
                if start < stop:
                    embeddings = self._encode_placeholders(placeholders)
                    offset = row.token_index - row.start_position
                    values = embeddings[start - placeholders.start : stop - placeholders.start]
                    segments.append((row.dp_rank, slice(offset + start, offset + stop), values))
        if not segments:
            return self._get_text_only_embeddings(batch.token_bucket)
        return self._transfer_embeddings(batch.token_bucket, segments)

    def _transfer_empty_embeddings(self, token_bucket: int) -> MultimodalEmbeddings:
        return self._transfer_embeddings(token_bucket, [])

    def _transfer_embeddings(
        self, token_bucket: int, segments: Sequence[tuple[int, slice, np.ndarray]]
    ) -> MultimodalEmbeddings:
        """Returns the embeddings of a step, from the rank, tokens and values of each segment."""
        abstract = self.programs.build_abstract_embeddings(token_bucket)
        inputs_embeds, mask = (np.zeros(array.shape, array.dtype) for array in abstract)
        for dp_rank, token_indices, values in segments:
            inputs_embeds[dp_rank, token_indices] = values
            mask[dp_rank, token_indices] = True
        sharding = self._layout.get_sharding("batch")
        return MultimodalEmbeddings._make(
            _transfer_array(array, sharding) for array in (inputs_embeds, mask)
        )

    def _encode_placeholders(self, placeholders: PlaceholderRange) -> np.ndarray:
        """Runs the encoder and waits for it.

        The last result is kept, for a range that continues in the next prefill chunk.
        """
        chunk = placeholders.chunk
        if self._last_encoded is None or self._last_encoded[0] is not chunk:
            modality = placeholders.multimodal_input.modality
            encode_chunk = build_encoder_function(self._model_spec, modality)
            embeddings = encode_chunk(self._weights, chunk.features, np.int32(chunk.num_tokens))
            self._last_encoded = (chunk, np.asarray(embeddings))
        return self._last_encoded[1]

    def _sample_tokens(
        self, batch: InputBatch, shape: StepShape, forward_output: ForwardOutput
    ) -> Array:
        """Returns the token buffer, with the greedy tokens replaced where rows need sampling.

        The host builds the grammar bitmask while the model step runs.
        """
        logits = forward_output.logits
        metadata = _build_sampling_metadata(batch, shape, logits.shape)
        bitmask = _build_grammar_bitmask(batch, shape, logits.shape)
        if bitmask is None and not metadata.temperature.any():
            return forward_output.token_buffer
        if bitmask is not None:
            logits = build_bitmask_function(self._layout)(logits, bitmask)
        no_minimum = np.full(len(logits), -np.inf, np.float32)
        min_logits = _transfer_array(no_minimum, self._layout.get_sharding("batch"))
        filter_logits = build_filter_function(self._layout, self._kernels)
        for pass_metadata in sampler.plan_filter_passes(metadata):
            min_logits = filter_logits(logits, pass_metadata.pack(), min_logits)
        sample_tokens = build_sample_function(self._layout)
        return sample_tokens(logits, metadata.pack(), min_logits, forward_output.token_buffer)

    def _compute_logprobs(
        self, batch: InputBatch, logits: Array, token_buffer: Array
    ) -> DeviceLogprobs | None:
        if not any(
            row.samples_token and row.sequence.request.sampling_params.logprobs is not None
            for row in batch.rows
        ):
            return None
        return build_logprobs_function(self._layout)(logits, token_buffer)

    def _compute_prompt_logprobs(
        self, batch: InputBatch, hidden_states: Array
    ) -> list[DeviceLogprobs]:
        """Scores the prompt targets a few columns at a time, to bound the size of the logits."""
        rows = [row for row in batch.rows if row.is_prefill and row.get_prompt_targets()]
        if not rows:
            return []
        num_columns = count_scored_columns(batch.token_bucket)
        stop = round_up(max(row.token_index + row.query_len for row in rows), num_columns)
        target_ids = np.full((self._dp_size, stop), IGNORED_TARGET_ID, np.int32)
        for row in rows:
            targets = row.get_prompt_targets()
            target_ids[row.dp_rank, row.token_index : row.token_index + len(targets)] = targets

        score_columns = build_prompt_logprobs_function(self._model_spec)
        chunks = []
        for start in range(0, stop, num_columns):
            chunk_target_ids = target_ids[:, start : start + num_columns]
            chunk = score_columns(self._weights, hidden_states, np.int32(start), chunk_target_ids)
            chunks.append(chunk)
        return chunks

    def _gather_topk_ids(self, batch: InputBatch, topk_ids: Array | None) -> Array | None:
        """Returns `topk_ids` where every process can read them, if a row needs their count."""
        if topk_ids is None:
            return None
        if not any(row.sequence.request.count_active_experts for row in batch.rows):
            return None
        if topk_ids.is_fully_addressable or topk_ids.is_fully_replicated:
            return topk_ids
        return jax.device_put(topk_ids, self._layout.get_sharding())


def _transfer_array(array: np.ndarray, sharding: jax.sharding.Sharding) -> Array:
    """Shards an array that every process has, without communication among them."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _build_sampling_metadata(
    batch: InputBatch, shape: StepShape, logits_shape: tuple[int, ...]
) -> SamplingMetadata:
    """Builds the sampling parameters of every sample in `batch`.

    A key depends only on the sequence's seed and the position, so drafts change no token.
    """
    num_samples, vocab_size = logits_shape
    metadata = SamplingMetadata.make_greedy_metadata(num_samples)
    for row in batch.rows:
        request = row.sequence.request
        params = request.sampling_params
        if not row.samples_token or not params.temperature:
            continue
        for column in range(row.num_samples):
            index = row.dp_rank * shape.num_samples + row.sample_index + column
            seed = np.random.SeedSequence(request.seed, spawn_key=[row.end_position + column])
            metadata.temperature[index] = min(params.temperature, _MAX_TEMPERATURE)
            metadata.top_k[index] = min(params.top_k or 0, vocab_size)
            metadata.top_p[index] = params.top_p
            metadata.key[index] = seed.generate_state(2)
    return metadata


def _build_grammar_bitmask(
    batch: InputBatch, shape: StepShape, logits_shape: tuple[int, ...]
) -> UInt8[np.ndarray, "num_samples num_bytes"] | None:
    """Returns a bit for each token that may be sampled, or None if no row has a constraint."""
    num_samples, vocab_size = logits_shape
    bitmask = None
    for row in batch.rows:
        constraint = row.sequence.request.constraint
        if not row.samples_token or not constraint:
            continue
        if bitmask is None:
            bitmask = np.full((num_samples, ceil_div(vocab_size, 8)), 0xFF, np.uint8)
        row_bitmasks = constraint.compute_bitmasks(row.draft_token_ids)
        start = row.dp_rank * shape.num_samples + row.sample_index
        bitmask[start : start + len(row_bitmasks)] = row_bitmasks
    return bitmask


def _fetch_logprobs(chunks: Sequence[DeviceLogprobs], dp_size: int) -> LogprobArrays | None:
    """Concatenates groups of columns on the host, each of which has flattened rows."""
    if not chunks:
        return None

    def concatenate_columns(arrays: Sequence[Array]) -> np.ndarray:
        parts = [np.asarray(array).reshape(dp_size, -1, *array.shape[1:]) for array in arrays]
        return np.concatenate(parts, axis=1)

    return LogprobArrays._make(map(concatenate_columns, zip(*chunks, strict=True)))


def _count_active_experts(
    topk_ids: Int[Array, "num_moe_layers dp_size num_tokens top_k"] | None, num_experts: int
) -> int:
    """Returns the number of distinct experts in each layer, summed. Padding is out of range."""
    if topk_ids is None:
        return 0
    expert_ids = np.asarray(topk_ids).reshape(len(topk_ids), -1)
    is_valid = (expert_ids >= 0) & (expert_ids < num_experts)
    is_active = np.zeros((len(expert_ids), num_experts), bool)
    is_active[np.nonzero(is_valid)[0], expert_ids[is_valid]] = True
    return int(is_active.sum())
