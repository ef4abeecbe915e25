"""Normalization of each token's hidden state."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from moejax.layers.context import ModelContext
from moejax.ops.add_norm import AddNormOperands, NormWeights, add_and_normalize, apply_norm
from moejax.ops.registry import list_kernels


class RmsNorm(nnx.Module):
    """Root-mean-square normalization, computed in float32."""

    def __init__(self, hidden_size: int, epsilon: float, context: ModelContext) -> None:
        self.kernel = context.create_param((hidden_size,), (None,))
        self.epsilon = epsilon
        self.context = context

    def get_weights(self) -> NormWeights:
        return NormWeights(scale=self.kernel[...], epsilon=self.epsilon)

    def __call__(
        self, x: Float[Array, "*tokens hidden_size"]
    ) -> Float[Array, "*tokens hidden_size"]:
        return apply_norm(x, self.get_weights())


class LayerNorm(RmsNorm):
    """Subtracts the mean before normalizing, and adds an optional bias."""

    def __init__(
        self, hidden_size: int, epsilon: float, context: ModelContext, *, bias: bool = True
    ) -> None:
        super().__init__(hidden_size, epsilon, context)
        self.bias = context.create_param((hidden_size,), (None,)) if bias else None

    def get_weights(self) -> NormWeights:
        return NormWeights(
            scale=self.kernel[...],
            bias=None if self.bias is None else self.bias[...],
            epsilon=self.epsilon,
            subtracts_mean=True,
        )


def add_residual_and_normalize(
    norm: RmsNorm,
    residual: Float[Array, "batch seq_len hidden_size"],
    update: Float[Array, "batch seq_len hidden_size"],
    update_scale: float = 1.0,
) -> tuple[Float[Array, "batch seq_len hidden_size"], Float[Array, "batch seq_len hidden_size"]]:
    """Returns `residual + update_scale * update` and its `norm`, through the fused op."""
    if type(norm) not in (RmsNorm, LayerNorm):  # The op would bypass a replaced module.
        residual = residual + update_scale * update
        return residual, norm(residual)
    kernels = norm.context.kernels
    mesh_layout = norm.context.mesh_layout

    def run_op(residual: Array, update: Array, weights: NormWeights) -> tuple[Array, Array]:
        operands = AddNormOperands(
            residual=residual, update=update, norm=weights, update_scale=update_scale
        )
        return add_and_normalize(operands, kernels)

    if not list_kernels("add_and_normalize", kernels):
        # XLA partitions the reference, where `shard_map` would add collectives to the gradient.
        return run_op(residual, update, norm.get_weights())
    token_spec = mesh_layout.get_spec(mesh_layout.get_batch_axis(len(residual)))
    sharded_op = mesh_layout.shard_map(run_op, (token_spec, token_spec, jax.P()), token_spec)
    return sharded_op(residual, update, norm.get_weights())
