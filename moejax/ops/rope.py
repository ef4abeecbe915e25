"""Applies rotary position embeddings (RoPE) with precomputed frequencies."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class RopeParameters:
    """The compile-time constants of a rotation.

    Attributes:
        inv_freq: The angle per position of each pair. Features past the last pair are unchanged.
        attention_scaling: The factor of the sines and cosines.
        interleaved: Whether a pair is two adjacent features, instead of one from each half.
    """

    inv_freq: tuple[float, ...]
    attention_scaling: float
    interleaved: bool


def apply_rope(
    x: Float[Array, "*tokens num_heads head_dim"],
    positions: Int[Array, "*#tokens"],
    rope: RopeParameters,
) -> Float[Array, "*tokens num_heads head_dim"]:
    """Rotates each pair of features by its frequency times the token's position."""
    rotary_dim = 2 * len(rope.inv_freq)
    # Angles reach 100,000 radians, which bfloat16 cannot resolve.
    angles = positions[..., None, None].astype(jnp.float32) * np.array(rope.inv_freq, np.float32)
    cos = rope.attention_scaling * jnp.cos(angles)
    sin = rope.attention_scaling * jnp.sin(angles)
    cos, sin = jax.lax.optimization_barrier((cos, sin))  # XLA would recompute them for each head.
    pair_axis = -1 if rope.interleaved else -2
    pair_shape = (-1, 2) if rope.interleaved else (2, -1)
    pairs = x[..., :rotary_dim].reshape(*x.shape[:-1], *pair_shape)
    rotated = pairs * jnp.expand_dims(cos, pair_axis)
    rotated += jnp.flip(pairs, pair_axis) * jnp.stack([-sin, sin], pair_axis)
    rotated = rotated.reshape(*x.shape[:-1], rotary_dim)
    return jnp.concatenate([rotated, x[..., rotary_dim:]], axis=-1)
