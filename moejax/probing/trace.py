"""Runs a forward pass and records the intermediate activations of its layers."""

import dataclasses
import functools
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from moejax.errors import MoejaxError
from moejax.models.base import LanguageModel, validate_model
from moejax.utils.math import get_bucket_length
from moejax.utils.memory import check_free_memory


@jax.tree_util.register_pytree_node_class
class LayerArrays(dict[int, Array]):
    """The arrays that were recorded at one point, by layer index.

    A negative index counts from the model's last layer. Indexing a layer that was not recorded
    raises `MoejaxError`.

    Attributes:
        point: The name of the `Trace` field.
        num_layers: The number of layers in the model.
    """

    def __init__(
        self, point: str, num_layers: int, items: Iterable[tuple[int, Array]] = ()
    ) -> None:
        super().__init__(items)
        self.point = point
        self.num_layers = num_layers

    def tree_flatten(self) -> tuple[list[Array], tuple]:
        return list(self.values()), (self.point, self.num_layers, tuple(self))

    @classmethod
    def tree_unflatten(cls, aux_data: tuple, arrays: list[Array]) -> LayerArrays:
        point, num_layers, layer_indices = aux_data
        return cls(point, num_layers, zip(layer_indices, arrays, strict=True))

    def __missing__(self, layer: Any) -> Array:
        if isinstance(layer, Integral) and int(layer) < 0 and int(layer) + self.num_layers in self:
            return self[int(layer) + self.num_layers]
        if not self:
            raise MoejaxError(
                f"the trace has no {self.point}: add {self.point!r} to keep, "
                "if the model computes it"
            )
        raise MoejaxError(
            f"the trace has {self.point} for layers {list(self)}, not for layer {layer!r}"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    """The logits and the intermediate activations of one forward pass, as a pytree.

    Each field after `logits` maps a layer index to an array, and is empty unless `keep` named it.

    Attributes:
        tokens: The input token ids, `[batch, seq_len]`.
        logits: The model's output, `[batch, seq_len, vocab_size]`.
        attention: Attention probabilities, `[batch, num_heads, query, key]`.
        sink_share: The softmax probability of the attention sink, `[batch, num_heads, query]`.
        attention_output: Output of the attention module, `[batch, seq_len, hidden_size]`.
        router_logits: The router's logits, `[batch, seq_len, num_experts]`.
        experts: Indices of the selected experts, best first, `[batch, seq_len, top_k]`.
        weights: Routing weights of those experts, `[batch, seq_len, top_k]`.
        experts_output: Output of the feed-forward module, `[batch, seq_len, hidden_size]`.
        residual: The residual stream after the layer, `[batch, seq_len, hidden_size]`.
    """

    tokens: Int[ArrayLike, "batch seq_len"]
    logits: Float[Array, "batch seq_len vocab_size"]
    attention: LayerArrays
    sink_share: LayerArrays
    attention_output: LayerArrays
    router_logits: LayerArrays
    experts: LayerArrays
    weights: LayerArrays
    experts_output: LayerArrays
    residual: LayerArrays

    def __repr__(self) -> str:
        layers_by_point = {
            point: list(getattr(self, point)) for point in TRACE_POINTS if getattr(self, point)
        }
        return f"Trace({list(np.shape(self.tokens))} tokens, {layers_by_point})"


TRACE_POINTS = tuple(field.name for field in dataclasses.fields(Trace) if field.type is LayerArrays)
_DEFAULT_POINTS = ("sink_share", "router_logits", "experts", "weights", "residual")


def trace(
    model: LanguageModel,
    tokens: Int[ArrayLike, "batch seq_len"],
    keep: str | Iterable[str] = _DEFAULT_POINTS,
    *,
    layers: int | Iterable[int] | None = None,
) -> Trace:
    """Runs `model(tokens)` and records intermediate activations.

    Args:
        model: The model to run.
        tokens: Token ids.
        keep: The name or names of the `Trace` fields to record. The default omits `attention`,
            `attention_output` and `experts_output`.
        layers: The index or indices of the layers to record, or None for all. A negative index
            counts from the last layer.

    Returns:
        The logits and the recorded activations.

    Raises:
        MoejaxError: If an argument is invalid, or if the requested attention probabilities would
            not fit in memory.
    """
    validate_model(model)
    points = (keep,) if isinstance(keep, str) else tuple(keep)
    for point in points:
        if point not in TRACE_POINTS:
            raise MoejaxError(f"cannot keep {point!r}; accepted: {', '.join(TRACE_POINTS)}")
    token_ids = model.config.validate_tokens(tokens, ndim=2)
    batch_size, seq_len = token_ids.shape
    layer_indices = resolve_layer_indices(model, layers)
    if "attention" in points:
        _check_attention_memory(model, batch_size, seq_len, len(layer_indices))
    capture_points = tuple((layer_index, points) for layer_index in layer_indices)
    logits, intermediates = model.compute_logits_and_intermediates(token_ids, capture_points)
    fields = {point: LayerArrays(point, len(intermediates)) for point in TRACE_POINTS}
    for layer_index, arrays in enumerate(_remove_padding(intermediates, seq_len)):
        for point, array in arrays.items():
            fields[point][layer_index] = array
    return Trace(token_ids, logits, **fields)


def compute_logit_lens(
    model: LanguageModel, residual: Float[ArrayLike, "batch seq_len hidden_size"]
) -> tuple[Int[Array, "batch seq_len"], Float[Array, "batch seq_len"]]:
    """Applies the final norm and the LM head to `residual`.

    Returns:
        The most probable next token at each position, and its probability.
    """
    with model.context.mesh_layout.use_mesh():
        return _predict_top_tokens(model, residual)


def resolve_layer_indices(model: LanguageModel, layers: Any) -> list[int]:
    """Returns the sorted, distinct, non-negative indices that a `layers` argument selects."""
    num_layers = model.config.num_hidden_layers
    if layers is None:
        return list(range(num_layers))
    indices = list(layers) if np.iterable(layers) else [layers]
    for index in indices:
        if not isinstance(index, Integral) or not -num_layers <= int(index) < num_layers:
            raise MoejaxError(
                f"each of layers must be an integer from {-num_layers} to {num_layers - 1}, "
                f"got {index!r}"
            )
    return sorted({int(index) % num_layers for index in indices})


@jax.jit
def _predict_top_tokens(model: LanguageModel, residual: Array) -> tuple[Array, Array]:
    probabilities = jax.nn.softmax(model.compute_logits(model.model.norm(residual)))
    return probabilities.argmax(axis=-1), probabilities.max(axis=-1)


@functools.partial(jax.jit, static_argnames="seq_len")
def _remove_padding(intermediates: list[dict[str, Array]], seq_len: int) -> list[dict[str, Array]]:
    def slice_positions(point: str, array: Array) -> Array:
        if point == "attention":
            return array[..., :seq_len, :seq_len]
        if point == "sink_share":
            return array[..., :seq_len]
        return array[:, :seq_len]

    return [
        {point: slice_positions(point, array) for point, array in arrays.items()}
        for arrays in intermediates
    ]


def _check_attention_memory(
    model: LanguageModel, batch_size: int, seq_len: int, layer_count: int
) -> None:
    """Raises `MoejaxError` if the attention probabilities of `layer_count` layers would not fit."""
    num_heads = model.config.num_attention_heads
    matrix_bytes = 4 * batch_size * num_heads * get_bucket_length(seq_len) ** 2
    mesh_layout = model.context.mesh_layout
    shard_count = 1 if mesh_layout.is_cpu else mesh_layout.get_shard_count("heads")
    # Each layer has a padded and an unpadded copy, and one softmax has three temporaries.
    required_bytes = matrix_bytes * (2 * layer_count + 3) // shard_count
    check_free_memory(
        f"the attention of {layer_count} layers on {seq_len} tokens",
        required_bytes,
        model.mesh,
        "pass fewer layers, or keep 'sink_share' instead of 'attention'",
    )
