"""The mixture-of-experts layer: a router, and the gated experts that it selects.

No token is dropped, and only the selected experts are computed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moejax.layers.context import ModelContext
from moejax.layers.hooks import ActivationHooks
from moejax.layers.linear import Linear, get_projection_specs, get_projection_weights
from moejax.layers.lora import Lora
from moejax.layers.mlp import swiglu
from moejax.ops.moe import Activation, MoeMlpOperands, moe_mlp
from moejax.ops.operands import ProjectionWeights
from moejax.parallel.sharding import Axes
from moejax.quant.tensor import QuantizedTensor

# Computes the routing weights from the selected experts' logits and from all logits.
Weighting = Callable[[Array, Array], Array]


def softmax_over_topk(topk_logits: Array, _: Array) -> Array:
    return jax.nn.softmax(topk_logits)


def softmax_over_all(topk_logits: Array, logits: Array) -> Array:
    return jnp.exp(topk_logits - jax.nn.logsumexp(logits, axis=-1, keepdims=True))


def sigmoid(topk_logits: Array, _: Array) -> Array:
    return jax.nn.sigmoid(topk_logits)


def normalized_sigmoid(topk_logits: Array, _: Array) -> Array:
    """Divides the sigmoids by their sum, in log space so that none underflows."""
    return jax.nn.softmax(jax.nn.log_sigmoid(topk_logits))


def select_experts(
    logits: Float[Array, "*tokens num_experts"],
    selection_scores: Float[Array, "*tokens num_experts"],
    top_k: int,
    token_mask: Bool[Array, " *tokens"] | None,
    hooks: ActivationHooks,
) -> tuple[Int[Array, "*tokens top_k"], Float[Array, "*tokens top_k"]]:
    """Returns the ids and the logits of the `top_k` experts with the highest `selection_scores`.

    The ids of padding tokens, for which `token_mask` is False, are -1.
    """
    selection_scores = hooks("ranking", selection_scores)
    topk_logits, topk_ids = jax.lax.top_k(selection_scores, top_k)
    if selection_scores is not logits:
        topk_logits = jnp.take_along_axis(logits, topk_ids, axis=-1)
    if token_mask is not None:
        topk_ids = jnp.where(token_mask[..., None], topk_ids, -1)
    return hooks("experts", topk_ids), topk_logits


class ExpertProjection(nnx.Module):
    """The parameters of one projection, with a matrix and an optional bias for each expert."""

    def __init__(
        self, shape: tuple[int, int, int], axes: Axes, context: ModelContext, *, bias: bool
    ) -> None:
        num_experts, _, out_features = shape
        bias_shape = (num_experts, out_features)
        self.kernel: nnx.Variable = context.create_param(shape, axes)
        self.bias = context.create_param(bias_shape, (axes[0], None)) if bias else None
        self.lora: Lora | None = nnx.data(None)


class Experts(nnx.Module):
    """A stack of gated MLPs. `axes` names the logical expert and intermediate axes."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        context: ModelContext,
        *,
        bias: bool,
        axes: tuple[str | None, str] = ("experts", "intermediate"),
    ) -> None:
        expert_axis, intermediate_axis = axes
        up_shape = (num_experts, hidden_size, intermediate_size)
        up_axes = (expert_axis, None, intermediate_axis)
        down_shape = (num_experts, intermediate_size, hidden_size)
        down_axes = (expert_axis, intermediate_axis, None)
        self.gate_proj = ExpertProjection(up_shape, up_axes, context, bias=bias)
        self.up_proj = ExpertProjection(up_shape, up_axes, context, bias=bias)
        self.down_proj = ExpertProjection(down_shape, down_axes, context, bias=bias)
        self.axes = axes
        self.activation = activation
        self.context = context

    def __call__(
        self,
        x: Float[Array, "*tokens hidden_size"],
        topk_ids: Int[Array, "*tokens top_k"],
        topk_weights: Float[Array, "*tokens top_k"],
    ) -> Float[Array, "*tokens hidden_size"]:
        """Returns the weighted sum of the selected experts' outputs. A negative id adds nothing."""
        mesh_layout = self.context.mesh_layout
        token_spec = mesh_layout.get_spec(mesh_layout.get_batch_axis(len(x) if x.ndim > 1 else 1))
        projections = (self.gate_proj, self.up_proj, self.down_proj)
        weight_specs = [get_projection_specs(module, self.context) for module in projections]
        weights = _pad_intermediate_axis(*map(get_projection_weights, projections))
        sharded_experts = mesh_layout.shard_map(
            self._compute_local_experts,
            (token_spec, token_spec, token_spec, *weight_specs),
            token_spec,
        )
        token_arrays = [array.reshape(-1, array.shape[-1]) for array in (x, topk_ids, topk_weights)]
        return sharded_experts(*token_arrays, *weights).reshape(x.shape)

    def _compute_local_experts(
        self,
        x: Array,
        topk_ids: Array,
        topk_weights: Array,
        gate: ProjectionWeights,
        up: ProjectionWeights,
        down: ProjectionWeights,
    ) -> Array:
        """Runs one device's experts, or its slice of them, and sums the results of all devices."""
        mesh_layout = self.context.mesh_layout
        expert_axis, intermediate_axis = self.axes
        num_experts = self.gate_proj.kernel.get_value().shape[0]
        num_local_experts = num_experts // mesh_layout.get_shard_count(expert_axis)
        operands = MoeMlpOperands(
            x=x,
            topk_ids=topk_ids - mesh_layout.axis_index(expert_axis) * num_local_experts,
            topk_weights=topk_weights,
            gate=gate,
            up=up,
            down=down,
            adds_down_bias=mesh_layout.axis_index(intermediate_axis) == 0,
            activation=self.activation,
            compute_dtype=self.context.dtype,
        )
        return mesh_layout.psum(moe_mlp(operands, self.context.kernels), *self.axes)


def _pad_intermediate_axis(
    gate: ProjectionWeights, up: ProjectionWeights, down: ProjectionWeights
) -> tuple[ProjectionWeights, ProjectionWeights, ProjectionWeights]:
    """Pads the unquantized arrays to the intermediate size of any padded, quantized kernel."""

    def get_size(kernel: Array | QuantizedTensor, axis: int) -> int:
        return (kernel.padded_shape if isinstance(kernel, QuantizedTensor) else kernel.shape)[axis]

    padded_size = max(get_size(gate.kernel, 2), get_size(up.kernel, 2), get_size(down.kernel, 1))

    def pad_axis(array: Any, axis: int) -> Any:
        if array is None or isinstance(array, QuantizedTensor) or array.shape[axis] == padded_size:
            return array
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, padded_size - array.shape[axis])
        return jnp.pad(array, padding)

    def pad_output_axis(weights: ProjectionWeights) -> ProjectionWeights:
        return dataclasses.replace(
            weights,
            kernel=pad_axis(weights.kernel, 2),
            bias=pad_axis(weights.bias, 1),
            lora_b=pad_axis(weights.lora_b, 2),
        )

    padded_down = dataclasses.replace(
        down, kernel=pad_axis(down.kernel, 1), lora_a=pad_axis(down.lora_a, 1)
    )
    return pad_output_axis(gate), pad_output_axis(up), padded_down


class MixtureOfExperts(nnx.Module):
    """Routes each token to `top_k` experts, and sums their outputs with the routing weights."""

    def __init__(
        self,
        hidden_size: int,
        context: ModelContext,
        *,
        num_experts: int,
        top_k: int,
        intermediate_size: int,
        activation: Activation = swiglu,
        weighting: Weighting = softmax_over_topk,
        bias: bool = False,
    ) -> None:
        self.router = Linear(hidden_size, num_experts, (None, None), context, bias=bias)
        self.experts = Experts(
            num_experts, hidden_size, intermediate_size, activation, context, bias=bias
        )
        self.top_k = top_k
        self.weighting = weighting

    def route_tokens(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
        hooks: ActivationHooks | None = None,
    ) -> tuple[Int[Array, "*tokens top_k"], Float[Array, "*tokens top_k"]]:
        """Returns the ids and the routing weights of each token's experts."""
        hooks = hooks or ActivationHooks()
        logits = hooks("router_logits", self.router(x, token_mask))
        topk_ids, topk_logits = select_experts(logits, logits, self.top_k, token_mask, hooks)
        return topk_ids, hooks("weights", self.weighting(topk_logits, logits))

    def __call__(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
        hooks: ActivationHooks | None = None,
    ) -> Float[Array, "*tokens hidden_size"]:
        return self.experts(x, *self.route_tokens(x, token_mask, hooks))
