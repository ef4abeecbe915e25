"""The compiled programs that run the model, its draft model and its encoders.

They take the model's flat leaves, which are a hundred times faster to pass than a module. A step
updates the KV cache, and returns its sampled tokens in the token buffer. The next step reads input
tokens from that buffer, so it does not wait for the host.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Float, Int, UInt32

from moejax.generation.sampler import argmax, compute_top_logprobs
from moejax.generation.step_inputs import SampleSource, StepInputs, StepShape
from moejax.layers.decoder import MultimodalEmbeddings
from moejax.layers.kv_cache import (
    CacheGroup,
    CacheSpec,
    LayerCache,
    get_attention_group,
    get_storage_dtype,
    remove_rank_axis,
)
from moejax.models.base import LanguageModel, remove_load_metadata
from moejax.models.draft import DraftNetwork
from moejax.parallel.compilation import jit
from moejax.parallel.sharding import MeshLayout

_NON_FINITE_TOKEN_ID = -2


class StepCache(NamedTuple):
    """Everything that is stored in pages.

    Attributes:
        layers: The cache of each of the model's layers.
        draft_layers: The cache of each of the draft model's layers.
        prompt_states: For each page in which a prompt ends, the prompt's final hidden state.
    """

    layers: list[LayerCache]
    draft_layers: list[LayerCache]
    prompt_states: LayerCache


class StepOutputs(NamedTuple):
    """Sampled tokens, which `pack` encodes as the entries of the token buffer.

    That buffer is the single transfer from the devices. It is `[dp_size, buffer_size]`, and
    starts with each rank's samples.

    Attributes:
        token_ids: The sampled tokens, which are meaningless where `is_finite` is false.
        is_finite: Whether the logits were finite.
    """

    token_ids: Int[Array | np.ndarray, " *shape"]
    is_finite: Bool[Array | np.ndarray, " *shape"]

    def pack(self) -> Int[Array, " *shape"]:
        return jnp.where(self.is_finite, self.token_ids, _NON_FINITE_TOKEN_ID)

    @classmethod
    def unpack(cls, packed: Int[Array | np.ndarray, " *shape"]) -> StepOutputs:
        return cls(token_ids=packed.clip(min=0), is_finite=packed != _NON_FINITE_TOKEN_ID)


class ForwardOutput(NamedTuple):
    """What a step returns besides the cache.

    Attributes:
        logits: The logits of each rank's samples.
        token_buffer: The packed `StepOutputs` of the greedy tokens.
        hidden_states: The final hidden states, which are valid for the output tokens.
        topk_ids: The experts that were selected, or None for a dense model.
    """

    logits: Float[Array, "dp_size*num_samples vocab_size"]
    token_buffer: Int[Array, "dp_size buffer_size"]
    hidden_states: Float[Array, "dp_size num_tokens hidden_size"]
    topk_ids: Int[Array, "num_moe_layers dp_size num_tokens top_k"] | None


class StaticModelSpec(NamedTuple):
    """Everything about a model that is a compile-time constant. It keys the compiled programs.

    Attributes:
        structure: The pytree structure of the model and its draft model, which may be None.
    """

    structure: PyTreeDef

    @classmethod
    def flatten_modules(
        cls, model: LanguageModel, draft_model: DraftNetwork | None = None
    ) -> tuple[StaticModelSpec, list[Array]]:
        """Returns the spec of the modules, and the leaves that the programs take as `weights`."""
        model_weights, model_structure = jax.tree.flatten(model)
        draft_weights, draft_structure = jax.tree.flatten(draft_model)
        structures = [remove_load_metadata(model_structure), draft_structure]
        return cls(jax.tree_util.treedef_tuple(structures)), model_weights + draft_weights

    @property
    def mesh_layout(self) -> MeshLayout:
        return _get_mesh_layout(self.structure)

    @property
    def dp_size(self) -> int:
        return self.mesh_layout.get_shard_count("batch")

    @property
    def cache_groups(self) -> list[CacheGroup]:
        return _get_cache_groups(self.structure)

    def unflatten_modules(
        self, weights: list[Array] | None = None
    ) -> tuple[LanguageModel, DraftNetwork | None]:
        """Returns the model and the draft model. Without `weights`, their leaves are None."""
        return jax.tree.unflatten(self.structure, weights or [None] * self.structure.num_leaves)

    def get_cache_spec(self) -> StepCache:
        """Returns the cache's pytree, with a `CacheSpec` for each array."""
        model, draft_model = self.unflatten_modules()
        prompt_states = CacheSpec(
            group=get_attention_group(),
            num_heads=1,
            entries_per_page=1,
            entry_size=model.config.hidden_size,
            dtype=get_storage_dtype(jnp.float32),
            sharding=self.mesh_layout.get_sharding("batch"),
        )
        draft_layers = draft_model.get_cache_spec() if draft_model else []
        return StepCache(model.model.get_cache_spec(), draft_layers, prompt_states)

    def get_cache_shardings(self) -> StepCache:
        return jax.tree.map(lambda spec: spec.sharding, self.get_cache_spec())


@functools.lru_cache(maxsize=256)
def build_step_function(model_spec: StaticModelSpec, shape: StepShape) -> Callable:
    """Returns the jitted step, which runs the model and selects the greedy tokens."""
    layout = model_spec.mesh_layout

    def model_step(
        weights: list[Array],
        cache: StepCache,
        previous_token_buffer: Array,
        packed_inputs: Array,
        multimodal: MultimodalEmbeddings | None,
    ) -> tuple[ForwardOutput, StepCache]:
        model, draft_model = model_spec.unflatten_modules(weights)
        decoder = model.model
        num_layers = len(decoder.layers)
        target_layer_ids = draft_model.target_layer_ids if draft_model else ()

        inputs = StepInputs.unpack(packed_inputs, shape)
        metadata = inputs.build_attention_metadata()
        pending_tokens = previous_token_buffer.ravel().at[~inputs.token_ids].get(mode="clip")
        pending_token_ids = StepOutputs.unpack(pending_tokens).token_ids
        token_ids = jnp.where(inputs.token_ids < 0, pending_token_ids, inputs.token_ids)

        # The input of layer n is the residual stream after layer n - 1.
        capture = {
            index: ("experts", "residual") if index + 1 in target_layer_ids else ("experts",)
            for index in range(num_layers)
        }
        # The last layer runs its MLP only for the tokens whose hidden states are read.
        output_mask = None if num_layers in target_layer_ids else jnp.asarray(inputs.is_output > 0)
        hidden_states, layer_caches, intermediates = decoder(
            token_ids,
            metadata,
            cache.layers,
            multimodal=multimodal,
            capture=capture,
            output_mask=output_mask,
        )
        draft_caches = []
        if draft_model:
            target_hidden_states = [
                intermediates[index - 1]["residual"]
                if index
                else decoder.embed_inputs(token_ids, multimodal)
                for index in target_layer_ids
            ]
            draft_caches = draft_model.update_cache(
                model, target_hidden_states, metadata, cache.draft_layers
            )

        rank_spec = layout.get_spec("batch")
        select_states = layout.shard_map(_select_sample_states, rank_spec, rank_spec)
        sample_states, prompt_states = select_states(hidden_states, cache.prompt_states, inputs)
        sample_mask = jnp.ravel(inputs.sample_sources != SampleSource.PADDING)
        logits = model.compute_logits(sample_states, sample_mask)
        outputs = StepOutputs(argmax(logits), is_finite=jnp.isfinite(logits.sum(axis=-1)))
        token_buffer = pad_token_buffer(outputs.pack(), previous_token_buffer.shape)

        layer_topk_ids = [intermediates[index]["experts"] for index in decoder.moe_layers]
        topk_ids = jnp.stack(layer_topk_ids) if layer_topk_ids else None
        forward_output = ForwardOutput(logits, token_buffer, hidden_states, topk_ids)
        return forward_output, StepCache(layer_caches, draft_caches, prompt_states)

    # The cache must be returned with its input sharding, or the next step would compile again.
    row_sharding = layout.get_sharding("batch")
    output_shardings = ForwardOutput._make(
        [row_sharding, layout.get_sharding(), row_sharding, layout.get_sharding(None, "batch")]
    )
    out_shardings = (output_shardings, model_spec.get_cache_shardings())
    return jit(model_step, layout, out_shardings, donate_argnames="cache")


def pad_token_buffer(
    packed_outputs: Int[Array, " dp_size*num_samples"], buffer_shape: tuple[int, ...]
) -> Int[Array, "dp_size buffer_size"]:
    dp_size, buffer_size = buffer_shape
    samples = packed_outputs.reshape(dp_size, -1)
    return jnp.pad(samples, ((0, 0), (0, buffer_size - samples.shape[1])))


def _select_sample_states(
    hidden_states: Float[Array, "1 num_tokens hidden_size"],
    prompt_states: UInt32[Array, "num_pages 1 1 hidden_size"],
    inputs: StepInputs,
) -> tuple[Float[Array, "num_samples hidden_size"], UInt32[Array, "num_pages 1 1 hidden_size"]]:
    """Returns the hidden state of each sample of one rank, and the updated `prompt_states`."""
    inputs = remove_rank_axis(inputs)
    sources = inputs.sample_sources
    pages = inputs.sample_state_pages
    states = hidden_states[0, inputs.sample_token_indices].astype(jnp.float32)
    stored_pages = jnp.where(sources == SampleSource.LAST_PROMPT_TOKEN, pages, len(prompt_states))
    prompt_states = prompt_states.at[stored_pages, 0, 0].set(states.view(jnp.uint32), mode="drop")
    stored_states = prompt_states[pages, 0, 0].view(jnp.float32)
    is_stored = sources[:, None] == SampleSource.STORED_STATE
    return jnp.where(is_stored, stored_states, states), prompt_states


@functools.lru_cache(maxsize=256)
def build_draft_function(model_spec: StaticModelSpec, shape: StepShape) -> Callable:
    """Returns the jitted draft model, whose inputs have one token in each row.

    It returns the draft tokens as `[dp_size, num_rows, num_draft_tokens]`, and the updated cache.
    """

    def propose_draft_tokens(
        weights: list[Array], cache: StepCache, packed_inputs: Array
    ) -> tuple[Array, StepCache]:
        model, draft_model = model_spec.unflatten_modules(weights)
        assert draft_model
        inputs = StepInputs.unpack(packed_inputs, shape)
        metadata = inputs.build_attention_metadata(draft_model.block_size)
        anchor_tokens = jnp.asarray(inputs.token_ids)
        logits, draft_caches = draft_model(model, anchor_tokens, metadata, cache.draft_layers)
        token_ids = argmax(logits.reshape(-1, logits.shape[-1])).reshape(logits.shape[:-1])
        return draft_model.to_target_ids(token_ids), cache._replace(draft_layers=draft_caches)

    layout = model_spec.mesh_layout
    out_shardings = (layout.get_sharding(), model_spec.get_cache_shardings())
    return jit(propose_draft_tokens, layout, out_shardings, donate_argnames="cache")


@functools.lru_cache(maxsize=32)
def build_encoder_function(model_spec: StaticModelSpec, modality: str) -> Callable:
    """Returns the jitted encoder for `modality`, which returns the embeddings of one chunk."""

    def encode_chunk(weights: list[Array], features: Array, num_tokens: Array) -> Array:
        model, _ = model_spec.unflatten_modules(weights)
        return model.encoders[modality](features, num_tokens)

    layout = model_spec.mesh_layout
    return jit(encode_chunk, layout, layout.get_sharding())


@functools.lru_cache(maxsize=32)
def build_prompt_logprobs_function(model_spec: StaticModelSpec) -> Callable:
    """Returns a jitted function that scores some columns of a step, skipping negative targets."""

    def compute_prompt_logprobs(
        weights: list[Array], hidden_states: Array, start_column: Array, target_ids: Array
    ) -> tuple[Array, Array, Array]:
        model, _ = model_spec.unflatten_modules(weights)
        columns = start_column + jnp.arange(target_ids.shape[1])
        hidden_states = hidden_states.at[:, columns].get(mode="clip")
        target_ids = target_ids.ravel()
        logits = model.compute_logits(hidden_states.reshape(target_ids.size, -1), target_ids >= 0)
        return compute_top_logprobs(logits, target_ids)

    layout = model_spec.mesh_layout
    return jit(compute_prompt_logprobs, layout, layout.get_sharding())


@functools.lru_cache(maxsize=32)
def _get_mesh_layout(structure: PyTreeDef) -> MeshLayout:
    model, _ = StaticModelSpec(structure).unflatten_modules()
    return model.context.mesh_layout


@functools.lru_cache(maxsize=32)
def _get_cache_groups(structure: PyTreeDef) -> list[CacheGroup]:
    specs = jax.tree.leaves(StaticModelSpec(structure).get_cache_spec())
    return sorted({spec.group for spec in specs})
