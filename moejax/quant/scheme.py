"""Quantization schemes. In every scheme, a weight is `value(code) * scale + bias`."""

import dataclasses
import math
from typing import Literal

from moejax.utils.math import ceil_div

CODES_PER_BLOCK = 32  # this many codes fill whole 32-bit words at any bit width
NIBBLES_PER_WORD = 8
SUPPORTED_BITS = range(2, 9)
_FALLBACK_GROUP_SIZES = (128, 64, 32, 16)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The storage format of a quantized weight.

    The field names are written to `moejax.json`, so they are part of the checkpoint format.

    Attributes:
        mode: How codes and scales are interpreted.
            With `affine`, a code's value is `code - zero_point` and scales are floats.
            With `mxfp4`, a code is an E2M1 float and a scale is a byte e, for `2 ** (e - 127)`.
            With `nvfp4`, a code is an E2M1 float, a scale is the byte of an E4M3 float, and each
            output feature also has a divisor.
        bits: Width of one code.
        group: Group size: the number of consecutive input features that share a scale.
        symmetric: If false, each group also has a bias.
    """

    mode: Literal["affine", "mxfp4", "nvfp4"]
    bits: int
    group: int
    symmetric: bool = True

    def __str__(self) -> str:
        if self.mode != "affine":
            return self.mode
        symmetry = "sym" if self.symmetric else "asym"
        return f"W{self.bits}/g{self.group}/{symmetry}"

    @property
    def zero_point(self) -> int:
        """The affine code whose value is zero."""
        return 1 << (self.bits - 1) if self.symmetric else 0

    @property
    def alignment(self) -> int:
        """The smallest number of input features that fills both whole groups and whole blocks."""
        return math.lcm(CODES_PER_BLOCK, self.group)

    def count_words(self, in_features: int) -> int:
        """Returns the number of 32-bit words that hold the codes of one output feature."""
        return ceil_div(self.count_groups(in_features) * self.group * self.bits, 32)

    def count_groups(self, in_features: int) -> int:
        """Returns the number of groups in one output feature, including a partial last group."""
        return ceil_div(in_features, self.group)

    def fit_group_size(self, in_features: int) -> Scheme:
        """Returns this scheme with a group size that divides `in_features`.

        The candidates are the current size, the smaller powers of two from 128 down to 16, and
        `in_features` itself, in that order. Only an affine scheme can change its group size.
        """
        if self.mode != "affine":
            return self
        smaller_sizes = [size for size in _FALLBACK_GROUP_SIZES if size < self.group]
        candidates = (self.group, *smaller_sizes, in_features)
        group_size = next(size for size in candidates if in_features % size == 0)
        return dataclasses.replace(self, group=group_size)


MXFP4 = Scheme("mxfp4", 4, 32)
NVFP4 = Scheme("nvfp4", 4, 16)
