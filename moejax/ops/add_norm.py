"""Normalization, and the fused op `add_and_normalize`: a residual add followed by a norm."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moejax.ops.operands import declare_static_field, define_record
from moejax.ops.registry import Kernels, define_fused_op


@define_record
class NormWeights:
    """The parameters of an RMS norm, or of a layer norm if `subtracts_mean` is set."""

    scale: Float[Array, " hidden_size"]
    bias: Float[Array, " hidden_size"] | None = None
    epsilon: float = declare_static_field()
    subtracts_mean: bool = declare_static_field(default=False)


@define_record
class AddNormOperands:
    """The operands of `add_and_normalize`.

    Attributes:
        residual: The residual stream.
        update: The output of a sublayer.
        norm: The norm that is applied to `residual + update_scale * update`.
        update_scale: The factor of `update`.
        out_dtype: The dtype of the normalized result. The residual stream is not cast to it.
    """

    residual: Float[Array, "*tokens hidden_size"]
    update: Float[Array, "*tokens hidden_size"]
    norm: NormWeights
    update_scale: float = declare_static_field(default=1.0)
    out_dtype: DTypeLike = declare_static_field(default=jnp.float32)


def apply_norm(
    x: Float[Array, "*tokens hidden_size"], norm: NormWeights
) -> Float[Array, "*tokens hidden_size"]:
    """Normalizes the last axis of `x` in float32."""
    x = x.astype(jnp.float32)
    if norm.subtracts_mean:
        x -= x.mean(axis=-1, keepdims=True)
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    output = x * jax.lax.rsqrt(mean_square + norm.epsilon) * norm.scale
    return output if norm.bias is None else output + norm.bias


def reference_add_and_normalize(
    operands: AddNormOperands, kernels: Kernels
) -> tuple[Float[Array, "*tokens hidden_size"], Float[Array, "*tokens hidden_size"]]:
    """Returns the updated residual stream, and its normalization."""
    residual = operands.residual + operands.update_scale * operands.update
    return residual, apply_norm(residual, operands.norm).astype(operands.out_dtype)


add_and_normalize = define_fused_op("add_and_normalize", reference_add_and_normalize)
