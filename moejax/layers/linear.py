"""Dense projections and the token embedding."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moejax.layers.context import ModelContext
from moejax.layers.lora import Lora
from moejax.ops.matmul import dense_matmul
from moejax.ops.operands import ProjectionWeights
from moejax.ops.projections import MultiProjectionOperands, multi_projection
from moejax.parallel.sharding import Axes
from moejax.quant.tensor import QuantizedTensor


class Projection(Protocol):
    """A module that holds the parameters of a projection: `Linear` or `ExpertProjection`."""

    kernel: nnx.Variable
    bias: nnx.Param | None
    lora: Lora | None


class Linear(nnx.Module):
    """Computes `x @ kernel + bias`. `axes` names the kernel's logical input and output axes."""

    def __init__(
        self, in_features: int, out_features: int, axes: Axes, context: ModelContext, *, bias: bool
    ) -> None:
        self.kernel: nnx.Variable = context.create_param((in_features, out_features), axes)
        self.bias = context.create_param((out_features,), axes[1:]) if bias else None
        self.lora: Lora | None = nnx.data(None)
        self.context = context

    def __call__(
        self,
        x: Float[Array, "*tokens in_features"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens out_features"]:
        """Projects `x`. A kernel may skip the padding tokens, for which `token_mask` is False."""
        output = apply_linear(x, token_mask, self.kernel, self.context)
        if self.lora and self.lora.a is not None:
            lora_hidden = self.lora.scale * apply_linear(x, token_mask, self.lora.a, self.context)
            output += apply_linear(lora_hidden, token_mask, self.lora.b, self.context)
        return output if self.bias is None else output + self.bias[...]


class Embedding(nnx.Module):
    """A token embedding table. `axis` is the logical axis of the vocabulary, if it is sharded."""

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        context: ModelContext,
        axis: str | None = "vocabulary",
    ) -> None:
        self.embedding: nnx.Variable = context.create_param((vocab_size, hidden_size), (axis, None))
        self.context = context
        self.axis = axis

    def __call__(
        self, token_ids: Int[Array, "batch seq_len"]
    ) -> Float[Array, "batch seq_len hidden_size"]:
        """Returns float32 embeddings, which are NaN for an out-of-range id."""
        mesh_layout = self.context.mesh_layout
        table = self.embedding.get_value()
        vocab_size = table.shape[0]
        local_vocab_size = vocab_size // mesh_layout.get_shard_count(self.axis)

        def gather_embeddings(local_table: Array | QuantizedTensor, token_ids: Array) -> Array:
            local_ids = token_ids - mesh_layout.axis_index(self.axis) * local_vocab_size
            is_local = (local_ids >= 0) & (local_ids < local_vocab_size)
            rows = jnp.where(is_local[..., None], _gather_rows(local_table, local_ids), 0)
            return mesh_layout.psum(rows, self.axis)

        table_spec = self.context.get_weight_specs(table, self.embedding.axes)
        token_spec = mesh_layout.get_spec(mesh_layout.get_batch_axis(len(token_ids)))
        sharded_gather = mesh_layout.shard_map(
            gather_embeddings, (table_spec, token_spec), token_spec
        )
        embeddings = sharded_gather(table, token_ids)
        # Traced ids cannot raise an error, so an invalid one propagates NaN instead.
        is_valid = (token_ids >= 0) & (token_ids < vocab_size)
        return jnp.where(is_valid[..., None], embeddings, jnp.nan)

    def attend(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens vocab_size"]:
        """Computes logits with the table as a tied LM head, as `nnx.Embed.attend` does."""
        return apply_linear(x, token_mask, self.embedding, self.context, transposed=True)


def _gather_rows(table: Array | QuantizedTensor, token_ids: Array) -> Array:
    if not isinstance(table, QuantizedTensor):
        return table.at[token_ids].get(mode="clip").astype(jnp.float32)

    def gather_columns(_: str, part: Array) -> Array:
        bits = part.view(f"u{part.dtype.itemsize}")  # XLA would convert a whole bfloat16 array.
        return bits.at[:, token_ids.ravel()].get(mode="clip").view(part.dtype)

    rows = table.map_parts(gather_columns, shape=(token_ids.size, table.shape[1]))
    return rows.dequantize().reshape(*token_ids.shape, -1)


def apply_linear(
    x: Float[Array, "*tokens in_features"],
    token_mask: Bool[Array, " *tokens"] | None,
    weight: nnx.Variable,
    context: ModelContext,
    *,
    transposed: bool = False,
) -> Float[Array, "*tokens out_features"]:
    """Multiplies `x` by each device's shard of `weight`, and sums over a sharded input axis.

    If `transposed`, the first axis of `weight` is the output, and all its other axes are inputs.
    """
    mesh_layout = context.mesh_layout
    input_axis, output_axis = weight.axes[::-1] if transposed else weight.axes
    batch_axis, rows, row_mask = _flatten_tokens(x, token_mask, context)
    rows = rows.astype(context.dtype)
    value = weight.get_value()
    if isinstance(weight, nnx.LoRAParam):
        value = value.astype(context.dtype)
    if isinstance(value, QuantizedTensor):
        rows = jnp.pad(rows, ((0, 0), (0, value.padded_shape[0] - value.matrix_shape[0])))

    def multiply_shards(rows: Array, value: Array | QuantizedTensor, row_mask: Array) -> Array:
        output = dense_matmul(rows, value, row_mask, transposed=transposed, kernels=context.kernels)
        return mesh_layout.psum(output, input_axis)

    in_specs = (
        mesh_layout.get_spec(batch_axis, input_axis),
        context.get_weight_specs(value, weight.axes),
        mesh_layout.get_spec(batch_axis),
    )
    out_spec = mesh_layout.get_spec(batch_axis, output_axis)
    output = mesh_layout.shard_map(multiply_shards, in_specs, out_spec)(rows, value, row_mask)
    return output.reshape(*x.shape[:-1], output.shape[-1])


def apply_linear_layers(
    layers: Sequence[Linear],
    x: Float[Array, "*tokens in_features"],
    token_mask: Bool[Array, " *tokens"] | None,
) -> tuple[Float[Array, "*tokens _"], ...]:
    """Returns `layer(x, token_mask)` for each layer, through the fused op `multi_projection`."""
    # The op has no collective for a sharded input axis, and would bypass a replaced module.
    if any(type(layer) is not Linear or layer.kernel.axes[0] for layer in layers):
        return tuple(layer(x, token_mask) for layer in layers)
    context = layers[0].context
    mesh_layout = context.mesh_layout
    batch_axis, rows, row_mask = _flatten_tokens(x, token_mask, context)

    def get_weights(layer: Linear) -> ProjectionWeights:
        weights = get_projection_weights(layer)
        if weights.lora_a is None or weights.lora_b is None:
            return weights
        return dataclasses.replace(
            weights,
            lora_a=weights.lora_a.astype(context.dtype),
            lora_b=weights.lora_b.astype(context.dtype),
        )

    def project_shards(rows: Array, row_mask: Array, projections: tuple) -> tuple[Array, ...]:
        operands = MultiProjectionOperands(
            x=rows, token_mask=row_mask, projections=projections, compute_dtype=context.dtype
        )
        return multi_projection(operands, context.kernels)

    token_spec = mesh_layout.get_spec(batch_axis)
    weight_specs = tuple(get_projection_specs(layer, context) for layer in layers)
    out_specs = tuple(mesh_layout.get_spec(batch_axis, layer.kernel.axes[1]) for layer in layers)
    sharded_projection = mesh_layout.shard_map(
        project_shards, (token_spec, token_spec, weight_specs), out_specs
    )
    outputs = sharded_projection(rows, row_mask, tuple(map(get_weights, layers)))
    return tuple(output.reshape(*x.shape[:-1], output.shape[-1]) for output in outputs)


def get_projection_weights(module: Projection) -> ProjectionWeights:
    """Returns the arrays of `module` as the operand of a fused op."""

    def get_array(variable: nnx.Variable | None) -> Array | None:
        return None if variable is None else variable.get_value()

    lora = module.lora
    return ProjectionWeights(
        kernel=module.kernel.get_value(),
        bias=get_array(module.bias),
        lora_a=get_array(lora.a) if lora else None,
        lora_b=get_array(lora.b) if lora else None,
        lora_scale=lora.scale if lora else 1.0,
    )


def get_projection_specs(module: Projection, context: ModelContext) -> Any:
    """Returns the pytree of `get_projection_weights` with a `PartitionSpec` for each array."""
    *stack_axes, input_axis, output_axis = module.kernel.axes
    weights = get_projection_weights(module)
    return dataclasses.replace(
        weights,
        kernel=context.get_weight_specs(weights.kernel, module.kernel.axes),
        bias=context.get_weight_specs(weights.bias, (*stack_axes, output_axis)),
        lora_a=context.get_weight_specs(weights.lora_a, (*stack_axes, input_axis)),
        lora_b=context.get_weight_specs(weights.lora_b, (*stack_axes, None, output_axis)),
    )


def _flatten_tokens(
    x: Array, token_mask: Array | None, context: ModelContext
) -> tuple[str | None, Float[Array, "num_tokens in_features"], Bool[Array, " num_tokens"]]:
    """Returns the logical axis that shards the tokens, and `x` and its mask with one token axis."""
    batch_axis = context.mesh_layout.get_batch_axis(len(x) if x.ndim > 1 else 1)
    rows = x.reshape(-1, x.shape[-1])
    row_mask = jnp.ones(len(rows), bool) if token_mask is None else token_mask.ravel()
    return batch_axis, rows, row_mask
