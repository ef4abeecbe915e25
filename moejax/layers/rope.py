"""Rotary position embeddings: unscaled, scaled linearly, or scaled by YaRN."""

import dataclasses
import math

import numpy as np
from jaxtyping import Array, Float, Int

from moejax.ops.rope import RopeParameters, apply_rope


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN scaling, whose fields are the keys of transformers' `rope_scaling`.

    It divides the lowest frequencies by `factor`, keeps the highest, and interpolates in between.
    """

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None

    def get_correction_range(self, rotary_dim: int, theta: float) -> tuple[float, float]:
        """Returns the pairs that turn `beta_fast` and `beta_slow` times at the original length."""
        max_rotations = self.original_max_position_embeddings / (2 * math.pi)
        low = rotary_dim / 2 * math.log(max_rotations / self.beta_fast, theta)
        high = rotary_dim / 2 * math.log(max_rotations / self.beta_slow, theta)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        return max(low, 0), min(high, rotary_dim - 1)

    @property
    def attention_scaling(self) -> float:
        """The factor of the sines and cosines."""
        return self.attention_factor or self.compute_default_scaling(self.factor)

    @staticmethod
    def compute_default_scaling(factor: float) -> float:
        """Returns the factor of the sines and cosines that the YaRN paper gives for `factor`."""
        return 1 + 0.1 * math.log(max(factor, 1))


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary position embedding.

    Attributes:
        theta: The base of the frequencies.
        yarn: The YaRN scaling, or None.
        partial_rotary_factor: The leading fraction of each head that is rotated.
        interleaved: Whether a pair is two adjacent features, instead of one from each half.
        linear_factor: The divisor of every frequency.
    """

    theta: float
    yarn: Yarn | None = None
    partial_rotary_factor: float = 1.0
    interleaved: bool = False
    linear_factor: float = 1.0

    def get_rotary_dim(self, head_dim: int) -> int:
        return int(round(self.partial_rotary_factor * head_dim, 6))

    def compute_inv_freq(self, rotary_dim: int) -> Float[np.ndarray, " rotary_dim//2"]:
        """Returns the angle per position of each pair of features."""
        pair_indices = np.arange(rotary_dim // 2)
        inv_freq = self.theta ** (-2 * pair_indices / rotary_dim) / self.linear_factor
        if self.yarn:
            low, high = self.yarn.get_correction_range(rotary_dim, self.theta)
            ramp = np.clip((pair_indices - low) / (high - low or 1e-3), 0, 1)
            inv_freq *= 1 - ramp + ramp / self.yarn.factor
        return inv_freq.astype(np.float32)

    def compute_parameters(self, head_dim: int) -> RopeParameters:
        """Returns the constants that the ops take, for heads of `head_dim`."""
        return RopeParameters(
            inv_freq=tuple(self.compute_inv_freq(self.get_rotary_dim(head_dim)).tolist()),
            attention_scaling=self.yarn.attention_scaling if self.yarn else 1.0,
            interleaved=self.interleaved,
        )

    def __call__(
        self,
        x: Float[Array, "batch seq_len num_heads head_dim"],
        positions: Int[Array, "#batch seq_len"],
    ) -> Float[Array, "batch seq_len num_heads head_dim"]:
        return apply_rope(x, positions, self.compute_parameters(x.shape[-1]))
