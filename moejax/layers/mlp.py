"""Dense feed-forward layers and their activation functions."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float

from moejax.layers.context import ModelContext
from moejax.layers.linear import Linear, apply_linear_layers


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def tanh_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=True)


def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


class GatedMlp(nnx.Module):
    """A SwiGLU MLP without biases."""

    def __init__(self, hidden_size: int, intermediate_size: int, context: ModelContext) -> None:
        self.gate_proj = Linear(hidden_size, intermediate_size, (None, "mlp"), context, bias=False)
        self.up_proj = Linear(hidden_size, intermediate_size, (None, "mlp"), context, bias=False)
        self.down_proj = Linear(intermediate_size, hidden_size, ("mlp", None), context, bias=False)

    def __call__(
        self,
        x: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens hidden_size"]:
        gate, up = apply_linear_layers([self.gate_proj, self.up_proj], x, token_mask)
        return self.down_proj(swiglu(gate, up), token_mask)


class Mlp(nnx.Module):
    """A two-layer MLP with biases and no gate.

    Args:
        sizes: The input, intermediate and output sizes.
        activation: The function between the two layers.
        context: The model's mesh, dtype and kernels.
        axis: The logical axis of the intermediate size, if it is sharded.
    """

    def __init__(
        self,
        sizes: tuple[int, int, int],
        activation: Callable[[Array], Array],
        context: ModelContext,
        *,
        axis: str | None = None,
    ) -> None:
        in_features, intermediate_size, out_features = sizes
        self.fc1 = Linear(in_features, intermediate_size, (None, axis), context, bias=True)
        self.fc2 = Linear(intermediate_size, out_features, (axis, None), context, bias=True)
        self.activation = activation

    def __call__(
        self,
        x: Float[Array, "*tokens in_features"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens out_features"]:
        return self.fc2(self.activation(self.fc1(x, token_mask)), token_mask)
