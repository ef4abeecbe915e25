"""Compiles the programs of a step ahead of their first call, in parallel, and builds the sampler's.

The programs are ordinary jitted functions, and JAX caches what is compiled here. A program that was
not listed would still compile on its first call.
"""

import enum
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from tqdm import tqdm

from moejax.generation import sampler
from moejax.generation.cache_size import CacheSize, CacheSizer
from moejax.generation.config import SchedulerConfig
from moejax.generation.kv_cache_pool import build_copy_function, make_noop_page_copy
from moejax.generation.sampler import SamplingMetadata
from moejax.generation.sequence import SequenceState
from moejax.generation.step import (
    StaticModelSpec,
    StepOutputs,
    build_draft_function,
    build_prompt_logprobs_function,
    build_step_function,
    pad_token_buffer,
)
from moejax.generation.step_inputs import StepShape
from moejax.layers.decoder import MultimodalEmbeddings
from moejax.ops.registry import Kernels
from moejax.parallel.compilation import jit
from moejax.parallel.sharding import MeshLayout
from moejax.utils.math import ceil_div

IGNORED_TARGET_ID = -1
# The number of prompt tokens on each data-parallel rank whose logits exist at one time.
_MAX_SCORED_COLUMNS = 64

# The result of `sampler.compute_top_logprobs`.
type DeviceLogprobs = tuple[Array, Array, Array]


class Feature(enum.Flag):
    """The settings that need a program of their own. Sampling's are always compiled."""

    LOGPROBS = enum.auto()
    PROMPT_LOGPROBS = enum.auto()
    GRAMMAR = enum.auto()


def get_required_features(sequences: Sequence[SequenceState]) -> Feature:
    features = Feature(0)
    for sequence in sequences:
        if sequence.request.sampling_params.logprobs is not None:
            features |= Feature.LOGPROBS
        if sequence.request.needs_prompt_logprobs:
            features |= Feature.PROMPT_LOGPROBS
        if sequence.request.constraint:
            features |= Feature.GRAMMAR
    return features


def count_scored_columns(token_bucket: int) -> int:
    """Returns the number of a step's tokens that one call of the scoring program takes."""
    return min(token_bucket, _MAX_SCORED_COLUMNS)


class _Program(NamedTuple):
    """A jitted function, abstract arguments for it, and a key for their shapes."""

    function: Callable
    arguments: tuple
    shape_key: Hashable = None


class StepPrograms:
    """The shapes of the programs for one size of cache, and which of them have been compiled.

    Attributes:
        abstract_cache: The cache's shapes.
        abstract_token_buffer: The token buffer's shape.
    """

    def __init__(
        self, model_spec: StaticModelSpec, config: SchedulerConfig, cache_size: CacheSize
    ) -> None:
        sizer = CacheSizer(model_spec, config)
        self._model_spec = model_spec
        self._layout = model_spec.mesh_layout
        self._config = config
        self._num_slots = cache_size.num_slots
        self._num_pages = sizer.count_pages(cache_size)
        self._compiled_keys: set[Hashable] = set()
        self._last_request: tuple[frozenset[int], Feature] | None = None
        self.abstract_cache = sizer.build_abstract_cache(cache_size)
        buffer_shape = (config.dp_size, config.count_samples(cache_size.num_slots))
        self.abstract_token_buffer = self._build_struct(buffer_shape, jnp.int32, axis=None)

    def get_step_shape(self, token_bucket: int) -> StepShape:
        return self._build_shape(token_bucket, max_query_len=token_bucket)

    def get_draft_shape(self, token_bucket: int) -> StepShape:
        """Returns the shape of the draft model's inputs, which have one token in each row."""
        num_rows = min(token_bucket, self._num_slots)
        return self._build_shape(num_rows, max_query_len=1 + self._config.num_draft_tokens)

    def build_abstract_embeddings(self, token_bucket: int) -> Any:
        """Returns `MultimodalEmbeddings` with a `jax.ShapeDtypeStruct` for each array."""
        model, _ = self._model_spec.unflatten_modules()
        shape = (self._config.dp_size, token_bucket)
        inputs_embeds = self._build_struct((*shape, model.config.hidden_size), jnp.float32)
        return MultimodalEmbeddings._make([inputs_embeds, self._build_struct(shape, bool)])

    def compile_programs(
        self,
        weights: list[Array],
        token_buckets: frozenset[int],
        features: Feature,
        *,
        progress: bool = False,
    ) -> None:
        """Compiles what steps of `token_buckets` with `features` need, and waits for it.

        Tracing needs the interpreter, so it stays on this thread. XLA compiles on others meanwhile.
        """
        if self._last_request == (token_buckets, features):
            return
        executor = ThreadPoolExecutor(os.process_cpu_count())
        try:
            compilations = {}
            with self._layout.use_mesh():
                for program in self._iter_programs(weights, token_buckets, features):
                    key = (program.function, program.shape_key)
                    if key not in self._compiled_keys and key not in compilations:
                        lowered = program.function.lower(*program.arguments)  # type: ignore[attr-defined]
                        compilations[key] = executor.submit(lowered.compile)
            finished = as_completed(compilations.values())
            for future in tqdm(finished, "compiling", len(compilations), disable=not progress):
                future.result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
        self._compiled_keys.update(compilations)
        self._last_request = (token_buckets, features)

    def _build_shape(self, num_tokens: int, max_query_len: int) -> StepShape:
        _, buffer_size = self.abstract_token_buffer.shape
        max_length = self._config.context + self._config.num_draft_tokens
        table_widths = []
        for group, num_pages in self._num_pages.items():
            width = min(group.count_pages(max_length), num_pages)
            if group.window:
                width = min(width, group.count_window_pages(max_query_len))
            table_widths.append((group, width))
        return StepShape(
            num_tokens=num_tokens,
            num_rows=min(num_tokens, self._num_slots),
            num_samples=min(num_tokens, buffer_size),
            buffer_size=buffer_size,
            table_widths=tuple(table_widths),
        )

    def _iter_programs(
        self, weights: list[Array], token_buckets: frozenset[int], features: Feature
    ) -> Iterator[_Program]:
        """Yields the programs, with the slowest to compile first."""
        model_spec = self._model_spec
        model, draft_model = model_spec.unflatten_modules()
        dp_size = self._config.dp_size
        cache = self.abstract_cache
        shapes = list(map(self.get_step_shape, sorted(token_buckets, reverse=True)))
        for shape in shapes:
            inputs = shape.make_packed_padding(dp_size)
            embeddings = (
                self.build_abstract_embeddings(shape.num_tokens) if model.encoders else None
            )
            arguments = (weights, cache, self.abstract_token_buffer, inputs, embeddings)
            yield _Program(build_step_function(model_spec, shape), arguments)
        for shape in shapes:
            if draft_model:
                draft_shape = self.get_draft_shape(shape.num_tokens)
                inputs = draft_shape.make_packed_padding(dp_size)
                yield _Program(
                    build_draft_function(model_spec, draft_shape), (weights, cache, inputs)
                )
            if Feature.PROMPT_LOGPROBS in features:
                states_shape = (dp_size, shape.num_tokens, model.config.hidden_size)
                states = self._build_struct(states_shape, jnp.float32)
                target_ids = np.zeros((dp_size, count_scored_columns(shape.num_tokens)), np.int32)
                function = build_prompt_logprobs_function(model_spec)
                yield _Program(function, (weights, states, np.int32(0), target_ids), states_shape)
            logits_shape = (dp_size * shape.num_samples, model.config.num_logits)
            yield from self._iter_sampler_programs(logits_shape, model.context.kernels, features)
        yield _Program(build_copy_function(model_spec), (cache, make_noop_page_copy(model_spec)))

    def _iter_sampler_programs(
        self, logits_shape: tuple[int, int], kernels: Kernels, features: Feature
    ) -> Iterator[_Program]:
        layout = self._layout
        num_samples, vocab_size = logits_shape
        logits = self._build_struct(logits_shape, jnp.float32)
        metadata = SamplingMetadata.make_greedy_metadata(num_samples).pack()
        arguments = (logits, metadata, self._build_struct((num_samples,), jnp.float32))
        token_buffer = self.abstract_token_buffer
        yield _Program(build_filter_function(layout, kernels), arguments, logits_shape)
        yield _Program(build_sample_function(layout), (*arguments, token_buffer), logits_shape)
        if Feature.LOGPROBS in features:
            yield _Program(build_logprobs_function(layout), (logits, token_buffer), logits_shape)
        if Feature.GRAMMAR in features:
            bitmask = np.zeros((num_samples, ceil_div(vocab_size, 8)), np.uint8)
            yield _Program(build_bitmask_function(layout), (logits, bitmask), logits_shape)

    def _build_struct(
        self, shape: tuple[int, ...], dtype: Any, axis: str | None = "batch"
    ) -> jax.ShapeDtypeStruct:
        sharding = self._layout.get_sharding(axis) if axis else self._layout.get_sharding()
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


@functools.lru_cache(maxsize=32)
def build_filter_function(layout: MeshLayout, kernels: Kernels) -> Callable:
    """Returns the jitted top-k or top-p filter, which returns each row's minimum logit."""

    def filter_logits(logits: Array, packed_metadata: Array, min_logits: Array) -> Array:
        metadata = SamplingMetadata.unpack(packed_metadata)
        return sampler.find_min_logits(logits, metadata, min_logits, kernels)

    row_spec = layout.get_spec("batch")
    sharded_filter = layout.shard_map(filter_logits, row_spec, row_spec)
    return jit(sharded_filter, layout, layout.get_sharding("batch"))


@functools.lru_cache(maxsize=32)
def build_sample_function(layout: MeshLayout) -> Callable:
    """Returns the jitted sampler, which replaces the greedy tokens of a token buffer."""

    def resample_tokens(
        logits: Array, packed_metadata: Array, min_logits: Array, token_buffer: Array
    ) -> Array:
        metadata = SamplingMetadata.unpack(packed_metadata)
        token_ids = sampler.sample_tokens(logits, metadata, min_logits)
        outputs = _read_samples(token_buffer, len(logits))._replace(token_ids=token_ids)
        return pad_token_buffer(outputs.pack(), token_buffer.shape)

    return jit(resample_tokens, layout, layout.get_sharding())


@functools.lru_cache(maxsize=32)
def build_bitmask_function(layout: MeshLayout) -> Callable:
    return jit(sampler.apply_grammar_bitmask, layout, layout.get_sharding("batch"))


@functools.lru_cache(maxsize=32)
def build_logprobs_function(layout: MeshLayout) -> Callable:
    def compute_logprobs(logits: Array, token_buffer: Array) -> DeviceLogprobs:
        token_ids = _read_samples(token_buffer, len(logits)).token_ids
        return sampler.compute_top_logprobs(logits, jnp.asarray(token_ids))

    return jit(compute_logprobs, layout, layout.get_sharding())


def _read_samples(token_buffer: Array, num_samples: int) -> StepOutputs:
    """Returns the outputs of the `num_samples` logit rows of all ranks."""
    return StepOutputs.unpack(token_buffer[:, : num_samples // len(token_buffer)].ravel())
