"""`QuantizedTensor`, and dequantization in JAX.

E2M1, the 4-bit float of MXFP4 and NVFP4, is decoded with bit arithmetic, which fuses in XLA and
also runs inside Pallas kernels. A lookup table would be a gather.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from moejax.quant.scheme import CODES_PER_BLOCK, MXFP4, Scheme
from moejax.utils.indexing import Shape

PART_NAMES = ("codes", "scales", "biases", "divisors")
SCALE_DTYPE = np.dtype(jnp.bfloat16)  # of the affine weights that moejax quantizes
# The values of E2M1 codes 0 to 7. Codes 8 to 15 are their negatives.
FLOAT4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FLOAT32_EXPONENT_BIAS = 127
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """A quantized `[..., in_features, out_features]` matrix, as a pytree.

    Its parts may be arrays, `jax.ShapeDtypeStruct`s or lazy tensors of a checkpoint. They may be
    padded with zeros, so that every shard holds whole groups.

    Attributes:
        codes: uint32 `[..., in_features * bits / 32, out_features]`. The codes of each output
            feature form one bit stream, least significant bit first.
        scales: `[..., in_features / group_size, out_features]`.
        biases: Shaped like `scales`, or None if the scheme is symmetric.
        divisors: NVFP4's global scale, float32 `[..., 1, out_features]`, or None.
        shape: Shape of the dequantized weight, without padding.
        scheme: How the parts encode the weight.
        transposed: Whether the output axis comes first in `shape`, as in an embedding table.
    """

    codes: Any
    scales: Any
    biases: Any = None
    divisors: Any = None
    _: dataclasses.KW_ONLY
    shape: Shape = dataclasses.field(metadata=_STATIC)
    scheme: Scheme = dataclasses.field(default=MXFP4, metadata=_STATIC)
    transposed: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def make_abstract_tensor(cls, matrix_shape: Shape, scheme: Scheme) -> QuantizedTensor:
        """Returns the part shapes and dtypes that quantizing a `[..., in, out]` matrix produces."""
        *batch_shape, in_features, out_features = matrix_shape
        codes_shape = (*batch_shape, scheme.count_words(in_features), out_features)
        scales_shape = (*batch_shape, scheme.count_groups(in_features), out_features)
        scale_dtype = SCALE_DTYPE if scheme.mode == "affine" else np.uint8
        codes = jax.ShapeDtypeStruct(codes_shape, np.uint32)
        scales = jax.ShapeDtypeStruct(scales_shape, scale_dtype)
        biases = None if scheme.symmetric else scales
        return cls(codes, scales, biases, shape=matrix_shape, scheme=scheme)

    @property
    def parts(self) -> dict[str, Any]:
        """The parts that are present, by name."""
        return {name: getattr(self, name) for name in PART_NAMES if getattr(self, name) is not None}

    @property
    def matrix_shape(self) -> Shape:
        """The shape `[..., in_features, out_features]`, without padding."""
        if self.transposed:
            return get_matrix_shape(self.shape, len(self.scales.shape))
        return self.shape

    @property
    def padded_shape(self) -> Shape:
        """The shape `[..., in_features, out_features]`, including padding."""
        *batch_shape, num_groups, out_features = self.scales.shape
        return (*batch_shape, num_groups * self.scheme.group, out_features)

    def map_parts(self, transform: Callable[[str, Any], Any], **fields: Any) -> QuantizedTensor:
        """Returns a copy with `transform(name, part)` for each part, and `fields` replaced."""
        parts = {name: transform(name, part) for name, part in self.parts.items()}
        return dataclasses.replace(self, **parts, **fields)

    def get_part_shape(self, name: str, matrix_shape: Shape) -> Shape:
        """Returns the shape of the part `name` for a matrix of `matrix_shape`.

        Given the aligned origin of a slice of the matrix, it returns the origin within the part.
        """
        *batch_shape, in_features, out_features = matrix_shape
        if name == "codes":
            row_count = self.scheme.count_words(in_features)
        elif name == "divisors":
            row_count = min(in_features, 1)
        else:
            row_count = self.scheme.count_groups(in_features)
        return (*batch_shape, row_count, out_features)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, " *shape"]:
        """Returns the weight as an array of `shape` and `dtype`.

        bfloat16 represents MXFP4 exactly, and may round the other schemes.
        """
        weights = dequantize_groups(
            self.codes, self.scales, self.biases, scheme=self.scheme, dtype=jnp.float32
        )
        if self.divisors is not None:
            weights /= self.divisors
        in_features, out_features = self.matrix_shape[-2:]
        weights = weights[..., :in_features, :out_features].astype(dtype)
        return weights.mT.reshape(self.shape) if self.transposed else weights


def get_matrix_shape(shape: Shape, ndim: int) -> Shape:
    """Returns `[..., in_features, out_features]` for a weight whose output axis comes first.

    Args:
        shape: The weight's shape. All axes after the output axis are flattened into `in_features`.
        ndim: Number of axes of the result: 2, or 3 for a stack of experts.
    """
    output_axis = ndim - 2
    return (*shape[:output_axis], math.prod(shape[output_axis + 1 :]), shape[output_axis])


def dequantize_groups(
    codes: Array, scales: Array, biases: Array | None = None, *, scheme: Scheme, dtype: DTypeLike
) -> Float[Array, "... in_features out_features"]:
    """Dequantizes whole groups, including their padding. The caller applies any divisors."""
    *batch_shape, num_groups, out_features = scales.shape
    in_features = num_groups * scheme.group
    scales = scales[..., None, :]
    shifted_codes = _unpack_codes(codes, scheme.bits)[..., :in_features, :]
    shifted_codes = shifted_codes.reshape(*batch_shape, num_groups, scheme.group, out_features)
    if scheme.mode == "mxfp4":
        weights = _decode_float4(shifted_codes, scales.astype(jnp.uint32))
    elif scheme.mode == "nvfp4":
        float_scales = lax.bitcast_convert_type(scales, jnp.float8_e4m3fn).astype(jnp.float32)
        weights = _decode_float4(shifted_codes, jnp.uint32(_FLOAT32_EXPONENT_BIAS)) * float_scales
    else:
        values = (shifted_codes >> (32 - scheme.bits)).astype(jnp.float32) - scheme.zero_point
        weights = values * scales.astype(jnp.float32)
    if biases is not None:
        weights += biases[..., None, :].astype(jnp.float32)
    return weights.reshape(*batch_shape, in_features, out_features).astype(dtype)


def split_float4_factors(
    shifted_codes: Array, exponents: Array, *, field_multiplier: int
) -> tuple[Array, Array]:
    """Returns the bit patterns of the two operands of `multiply_float4_factors`.

    Args:
        shifted_codes: uint32 words with an E2M1 code in the top 4 bits of each 16-bit half in use.
        exponents: The biased power-of-two exponent of each code's scale, as uint32.
        field_multiplier: Copies a 16-bit field into the halves in use: 0x10000 for one float32 in
            each word, and 0x10001 for two bfloat16s.
    """

    def replicate_field(field: int) -> np.uint32:
        return np.uint32(field * field_multiplier)

    magnitude = ((shifted_codes >> 6) & replicate_field(0x01C0)) | replicate_field(0x3E00)
    sign = shifted_codes & replicate_field(0x8000)
    return magnitude, sign | ((exponents + 2) * replicate_field(0x0080))


def multiply_float4_factors(magnitude: Array, signed_scale: Array) -> Array:
    """Returns the scaled E2M1 values, from the results of `split_float4_factors` as floats.

    For codes 2 to 7, `magnitude` is a quarter of the code's value, and `signed_scale` includes the
    factor of 4. For the subnormal codes 0 and 1 it is 1/8 and 3/16, which become 0 and 1/8 here.
    """
    return jnp.minimum(magnitude, 2 * magnitude - 0.25) * signed_scale


def _decode_float4(shifted_codes: Array, exponents: Array) -> Array:
    factors = split_float4_factors(shifted_codes, exponents, field_multiplier=0x10000)
    magnitude, signed_scale = (lax.bitcast_convert_type(bits, jnp.float32) for bits in factors)
    return multiply_float4_factors(magnitude, signed_scale)


def _unpack_codes(
    words: UInt32[Array, "... num_words out_features"], bits: int
) -> UInt32[Array, "... in_features out_features"]:
    """Returns one word for each code, with the code in its most significant bits."""
    *batch_shape, num_words, out_features = words.shape
    if 32 % bits == 0:
        shifts = 32 - bits - bits * lax.broadcasted_iota(jnp.uint32, (32 // bits, 1), 0)
        return (words[..., None, :] << shifts).reshape(*batch_shape, -1, out_features)
    padding = [(0, 0)] * len(batch_shape) + [(0, -num_words % bits), (0, 0)]
    blocks = jnp.pad(words, padding).reshape(*batch_shape, -1, bits, out_features)
    # A code ends at bit `last_bit` of word `word_index`, and may begin in the previous word.
    end_offsets = np.arange(CODES_PER_BLOCK, dtype=np.uint32) * bits + bits - 1
    word_index, last_bit = np.divmod(end_offsets, np.uint32(32))
    high_bits = blocks[..., word_index, :] << (31 - last_bit)[:, None]
    low_bits = blocks[..., np.maximum(word_index, 1) - 1, :] >> last_bit[:, None] >> 1
    return (high_bits | low_bits).reshape(*batch_shape, -1, out_features)
