"""The fused op `moe_mlp`: gate and up projections, activation, weighting and down projection."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moejax.ops.matmul import grouped_matmul
from moejax.ops.operands import ProjectionWeights, declare_static_field, define_record
from moejax.ops.registry import Kernels, define_fused_op
from moejax.quant.tensor import QuantizedTensor

Activation = Callable[[Array, Array], Array]  # Maps the gate and up projections to one array.
# Up to this many rows per expert, as in a decode step, casting every expert's LoRA factors to the
# compute dtype costs more than it saves.
_MAX_FLOAT32_LORA_ROWS = 4


@define_record
class MoeMlpOperands:
    """The operands of `moe_mlp`, for one device's experts or its slice of them.

    Attributes:
        x: The input of each token.
        topk_ids: Indices into this device's experts. An out-of-range id contributes nothing.
        topk_weights: The routing weight of each selected expert.
        gate: `[num_experts, hidden_size, intermediate_size]` weights.
        up: Weights with the shape of `gate`. Their LoRA uses the gate's `lora_a` and `lora_scale`.
        down: `[num_experts, intermediate_size, hidden_size]` weights.
        adds_down_bias: Whether this device adds the down bias. The results of the slices of the
            intermediate axis are summed, so only one slice may add it.
        activation: An elementwise function. It must be hashable.
        compute_dtype: The dtype of the activations in each matmul.
        out_dtype: The dtype of the result.
    """

    x: Float[Array, "num_tokens hidden_size"]
    topk_ids: Int[Array, "num_tokens top_k"]
    topk_weights: Float[Array, "num_tokens top_k"]
    gate: ProjectionWeights
    up: ProjectionWeights
    down: ProjectionWeights
    adds_down_bias: Bool[Array, ""] | bool = True
    activation: Activation = declare_static_field()
    compute_dtype: DTypeLike = declare_static_field()
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)

    @property
    def num_experts(self) -> int:
        """The number of experts on this device."""
        return jax.tree.leaves(self.gate.kernel)[0].shape[0]


def reference_moe_mlp(
    operands: MoeMlpOperands, kernels: Kernels
) -> Float[Array, "num_tokens hidden_size"]:
    """Computes the weighted sum of the selected experts' outputs with grouped matmuls."""
    topk_ids = operands.topk_ids
    compute_dtype = operands.compute_dtype
    num_rows = topk_ids.size
    has_few_rows = num_rows <= _MAX_FLOAT32_LORA_ROWS * operands.num_experts
    lora_dtype = jnp.float32 if has_few_rows else compute_dtype

    def apply_grouped_matmul(x: Array, weights: Array | QuantizedTensor) -> Array:
        """Returns one row per (token, expert) pair. `x` has one row per token or per pair."""
        group_ids = topk_ids if len(x) == len(topk_ids) else topk_ids.reshape(-1, 1)
        output = grouped_matmul(x.astype(compute_dtype), weights, group_ids, kernels=kernels)
        return output.reshape(num_rows, -1)

    def apply_lora_a(x: Array, weights: ProjectionWeights) -> Array | None:
        if weights.lora_a is None:
            return None
        return weights.lora_scale * apply_grouped_matmul(x, weights.lora_a.astype(lora_dtype))

    def apply_projection(x: Array, weights: ProjectionWeights, lora_hidden: Array | None) -> Array:
        output = apply_grouped_matmul(x, weights.kernel)
        if lora_hidden is None or weights.lora_b is None:
            return output
        return output + apply_grouped_matmul(lora_hidden, weights.lora_b.astype(lora_dtype))

    def gather_bias(weights: ProjectionWeights) -> Array | float:
        if weights.bias is None:
            return 0.0
        return weights.bias.astype(jnp.float32).at[topk_ids.ravel()].get(mode="clip")

    lora_hidden = apply_lora_a(operands.x, operands.gate)
    gate = apply_projection(operands.x, operands.gate, lora_hidden) + gather_bias(operands.gate)
    up = apply_projection(operands.x, operands.up, lora_hidden) + gather_bias(operands.up)

    # Weighting precedes the down projection, so the backward pass need not save its result.
    is_local = (topk_ids >= 0) & (topk_ids < operands.num_experts)
    row_weights = jnp.where(is_local, operands.topk_weights, 0).reshape(-1, 1)
    hidden = _apply_weighted_activation(operands.activation, compute_dtype, gate, up, row_weights)

    rows = apply_projection(hidden, operands.down, apply_lora_a(hidden, operands.down))
    if operands.down.bias is not None:
        rows += jnp.where(operands.adds_down_bias, row_weights, 0) * gather_bias(operands.down)
    expert_outputs = jnp.unstack(rows.reshape(*topk_ids.shape, -1), axis=1)
    # XLA fuses a chain of additions with its consumer, but not a `sum` reduction.
    return functools.reduce(jnp.add, expert_outputs).astype(operands.out_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply_weighted_activation(
    activation: Activation, dtype: DTypeLike, gate: Array, up: Array, row_weights: Array
) -> Array:
    return (row_weights * activation(gate, up)).astype(dtype)


def _activation_fwd(
    activation: Activation, dtype: DTypeLike, gate: Array, up: Array, row_weights: Array
) -> tuple[Array, tuple]:
    """Saves `gate` and `up` in `dtype`, since they are most of the backward pass's memory."""
    residuals = (gate.astype(dtype), up.astype(dtype), row_weights)
    output = _apply_weighted_activation(activation, dtype, gate, up, row_weights)
    return jax.lax.optimization_barrier((output, residuals))  # XLA must cast them immediately.


def _activation_bwd(
    activation: Activation, dtype: DTypeLike, residuals: tuple, d_output: Array
) -> tuple:
    float32_residuals = (residual.astype(jnp.float32) for residual in residuals)
    _, vjp = jax.vjp(lambda gate, up, weights: weights * activation(gate, up), *float32_residuals)
    return vjp(d_output.astype(jnp.float32))


_apply_weighted_activation.defvjp(_activation_fwd, _activation_bwd)

moe_mlp = define_fused_op("moe_mlp", reference_moe_mlp)
