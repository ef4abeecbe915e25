"""Low-rank adaptation (LoRA): a trainable update to a frozen projection."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moejax.layers.context import ModelContext
from moejax.parallel.sharding import Axes


class Lora(nnx.Module):
    """Holds the factors of `scale * x @ a @ b`, in float32 so that small updates are not lost.

    Args:
        shape: The shape of the adapted kernel.
        axes: The logical axes of the adapted kernel.
        context: The model's mesh, dtype and kernels.
        rank: The inner size of `a @ b`.
        scale: The factor of the update.
        shares_a: Whether `a` is omitted. An expert's up projection uses the gate projection's `a`,
            because other libraries store the two projections as one matrix.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: Axes,
        context: ModelContext,
        *,
        rank: int,
        scale: float,
        shares_a: bool = False,
    ) -> None:
        def create_factor(shape: tuple[int, ...], axes: Axes) -> nnx.LoRAParam:
            abstract_value = context.create_param(shape, axes, jnp.float32).get_value()
            return nnx.LoRAParam(abstract_value, axes=axes)

        self.a = None if shares_a else create_factor((*shape[:-1], rank), (*axes[:-1], None))
        self.b = create_factor((*shape[:-2], rank, shape[-1]), (*axes[:-2], None, axes[-1]))
        self.scale = scale


def merge_weight(
    weight: Float[Array, "*stack in_features out_features"],
    a: Float[Array, "*stack in_features rank"],
    b: Float[Array, "*stack rank out_features"],
    scale: float,
    dtype: DTypeLike,
) -> Float[Array, "*stack in_features out_features"]:
    """Returns `weight + scale * a @ b`, computed in float32 and rounded once, to `dtype`."""
    return (weight + scale * jnp.matmul(a, b, precision="highest")).astype(dtype)


def compute_retention_sums(
    weight: Float[Array, "*stack in_features out_features"],
    a: Float[Array, "*stack in_features rank"],
    b: Float[Array, "*stack rank out_features"],
    scale: float,
    dtype: DTypeLike,
) -> Float[Array, " 2"]:
    """Returns the sums of `change * update` and of `update ** 2`, for a merge into `dtype`."""
    update = scale * jnp.matmul(a, b, precision="highest")
    # XLA may remove a cast that is followed by a cast back, but not `reduce_precision`.
    precision = jnp.finfo(dtype)
    change = jax.lax.reduce_precision(weight + update, precision.nexp, precision.nmant) - weight
    return jnp.stack([jnp.sum(change * update), jnp.sum(update**2)])
