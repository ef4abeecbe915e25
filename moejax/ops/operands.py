"""The named operands of the base ops, which every implementation of an op receives.

Each record is a pytree. Its arrays are leaves, and its options are static.
"""

import dataclasses
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt

from moejax.quant.scheme import Scheme
from moejax.quant.tensor import QuantizedTensor


def declare_static_field(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that is known at compile time. Its value must be hashable."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(declare_static_field,)
)
def define_record[RecordT](record_class: type[RecordT]) -> type[RecordT]:
    """Makes `record_class` a frozen, keyword-only dataclass, and registers it as a pytree."""
    dataclasses.dataclass(frozen=True, kw_only=True)(record_class)
    return jax.tree_util.register_dataclass(record_class)


@define_record
class MatmulOperands:
    """The operands of `grouped_matmul`.

    Attributes:
        x: The activations. Each token has `num_rows // num_tokens` consecutive output rows.
        group_ids: The group of each output row. A row whose group is out of range is zero.
        weights: `[num_groups, in_features, out_features]`, or the uint32 codes if `scheme` is set.
        scales: The scales of quantized weights.
        biases: The biases of asymmetrically quantized weights.
        scheme: The quantization scheme, or None for unquantized weights.
        transposed: Whether `x` is contracted with the last axis of the weights.
        out_dtype: The dtype of the result. Accumulation is always in float32.
    """

    x: Float[Array, "num_tokens in_features"]
    group_ids: Int[Array, " num_rows"]
    weights: Shaped[Array, "num_groups weight_rows weight_columns"]
    scales: Array | None = None
    biases: Array | None = None
    scheme: Scheme | None = declare_static_field(default=None)
    transposed: bool = declare_static_field(default=False)
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)

    @property
    def weight_arrays(self) -> tuple[Array, ...]:
        """The weights, followed by their scales and biases if they have any."""
        arrays = (self.weights, self.scales, self.biases)
        return tuple(array for array in arrays if array is not None)

    @property
    def num_groups(self) -> int:
        return self.weights.shape[0]

    @property
    def output_shape(self) -> tuple[int, int]:
        _, weight_rows, weight_columns = self.weights.shape
        if self.scheme:
            weight_rows = weight_rows * 32 // self.scheme.bits
        return self.group_ids.shape[0], weight_rows if self.transposed else weight_columns


@define_record
class WeightGradOperands:
    """The operands of `grouped_matmul_weight_grad`: `left.T @ right` over each group's rows.

    Either side may have one row per token instead of one per element of `group_ids`.
    """

    left: Float[Array, "_ left_features"]
    group_ids: Int[Array, " num_rows"]
    right: Float[Array, "_ right_features"]
    num_groups: int = declare_static_field()
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.num_groups, self.left.shape[1], self.right.shape[1]


class RelativePositionBias(NamedTuple):
    """Adds `queries @ table[:, distance]` to the score of each key within `max_distance`."""

    queries: Float[Array, "batch query_len num_heads rank"]
    table: Float[Array, "rank max_distance"]


class PageTable(NamedTuple):
    """Locates the keys of batch row b: its page i is `block_tables[table_ids[b], i]`."""

    block_tables: Int[Array, "num_tables table_width"]
    table_ids: Int[Array, " batch"]


@define_record
class AttentionOperands:
    """The operands of `attention`.

    Attributes:
        query: The queries, whose dtype is that of both matmuls.
        keys: The keys, in the query's dtype.
        values: The values, in the query's dtype.
        sinks: The float32 sink logit of each head. `MASK_VALUE` disables it.
        q_offset: The key index of each batch row's first query.
        kv_start: The first unmasked key index, for each batch row or for each query.
        page_table: If set, `keys` and `values` are both the `pages` of `PagedAttentionOperands`.
            Only `run_on_query_tiles` sets it.
        relative_bias: An optional bias on the scores.
        scale: The factor of the scores.
        window: The number of keys that a query attends to, or None for no limit.
        bidirectional: Whether queries are positioned past the last key, so that all are unmasked.
        out_dtype: The dtype of the result.
    """

    query: Float[Array, "batch query_len num_heads head_dim"]
    keys: Shaped[Array, "batch num_kv_heads kv_len head_dim"]
    values: Shaped[Array, "batch num_kv_heads kv_len head_dim"]
    sinks: Float[Array, " num_heads"]
    q_offset: Int[Array, " batch"]
    kv_start: Int[Array, " batch"] | Int[Array, "batch query_len"]
    page_table: PageTable | None = None
    relative_bias: RelativePositionBias | None = None
    scale: float = declare_static_field()
    window: int | None = declare_static_field(default=None)
    bidirectional: bool = declare_static_field(default=False)
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)

    @property
    def kv_len(self) -> int:
        """The number of key positions that a batch row can address."""
        num_pages = self.page_table.block_tables.shape[1] if self.page_table else 1
        return num_pages * self.keys.shape[2]

    @property
    def is_simple_causal(self) -> bool:
        """Whether attention is causal, with one sequence per batch row and no score bias."""
        return self.relative_bias is None and not self.bidirectional and self.kv_start.ndim == 1


@define_record
class PagedAttentionOperands:
    """The operands of `paged_attention`: causal attention from ragged rows to a paged KV cache.

    A row is consecutive queries of one sequence, and the rows are in ascending order without
    overlap. A token outside every row has an output of zero. Masked keys may be NaN, but all values
    must be finite.

    Attributes:
        query: The queries of all rows, whose dtype is that of both matmuls.
        pages: The bits of each position's key followed by its value, in the query's dtype.
        sinks: The float32 sink logit of each head. `MASK_VALUE` disables it.
        block_tables: The pages of each row. Key index i is in entry `i // page_size`.
        query_starts: The index in `query` of each row's first token.
        query_lens: The number of each row's tokens, which is 0 for a padding row.
        q_offset: The key index of each row's first query.
        kv_start: The first unmasked key index of each row.
        relative_bias: An optional bias on the scores, whose queries are `[num_tokens, ...]`.
        scale: The factor of the scores.
        window: The number of keys that a query attends to, or None for no limit.
        out_dtype: The dtype of the result.
    """

    query: Float[Array, "num_tokens num_heads head_dim"]
    pages: UInt[Array, "num_pages num_kv_heads page_size 2*head_dim"]
    sinks: Float[Array, " num_heads"]
    block_tables: Int[Array, "num_rows table_width"]
    query_starts: Int[Array, " num_rows"]
    query_lens: Int[Array, " num_rows"]
    q_offset: Int[Array, " num_rows"]
    kv_start: Int[Array, " num_rows"]
    relative_bias: RelativePositionBias | None = None
    scale: float = declare_static_field()
    window: int | None = declare_static_field(default=None)
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)


@define_record
class AttentionGradOperands:
    """The operands of `attention_grad`: those of the forward pass, and its output's gradient."""

    forward: AttentionOperands
    d_output: Float[Array, "batch query_len num_heads head_dim"]


class AttentionGradients(NamedTuple):
    """The float32 gradients of the differentiable fields of `AttentionOperands`."""

    query: Array
    keys: Array
    values: Array
    sinks: Array
    relative_bias: RelativePositionBias | None = None


@define_record
class LogitThresholdOperands:
    """The operands of `logit_threshold`, which finds the lowest logit that each row keeps.

    Attributes:
        logits: The float32 logits.
        min_logits: Tokens below this are excluded already. A row with no filter returns it.
        temperature: The positive temperature of the probabilities.
        top_k: If positive, the number of tokens to keep.
        top_p: Otherwise, if below 1, the probability mass to keep.
    """

    logits: Float[Array, "batch vocab_size"]
    min_logits: Float[Array, " batch"]
    temperature: Float[Array, " batch"]
    top_k: Int[Array, " batch"]
    top_p: Float[Array, " batch"]


@define_record
class ProjectionWeights:
    """The parameters of `x @ kernel + lora_scale * x @ lora_a @ lora_b + bias`.

    For experts, every array has a leading expert axis.
    """

    kernel: Array | QuantizedTensor
    bias: Array | None = None
    lora_a: Array | None = None
    lora_b: Array | None = None
    lora_scale: float = declare_static_field(default=1.0)
