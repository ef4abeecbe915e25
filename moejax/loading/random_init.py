"""Generates seeded random weights, scaled so that a bug in any layer changes the logits."""

import math
import zlib

import jax
import ml_dtypes
import numpy as np

from moejax.checkpoint.quantized import dequantize
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.quant.scheme import CODES_PER_BLOCK, NIBBLES_PER_WORD
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Shape
from moejax.utils.math import ceil_div

_MXFP4_CODE_RMS = 2.93  # the root mean square of the values of the 16 codes
_MXFP4_EXPONENT_BIAS = 127
# The mean and standard deviation of parameters that are not projections, by path suffix.
_DISTRIBUTIONS = {
    "sinks": (0.0, 2.0),
    "router/bias": (0.0, 0.2),
    "bias": (0.0, 0.1),
    "embedding": (0.0, 1.0),
    "_scale": (1.0, 0.1),
}
_NORM_DISTRIBUTION = (1.0, 0.1)
# With these gains, some activations reach the clamping limits of SwiGLU.
_EXPERT_GAINS = {"gate_proj/kernel": 3.0, "up_proj/kernel": 3.0, "down_proj/kernel": 0.1}
_CHUNK_ROW_COUNT = 1024


def make_random_weight(path: str, shape: Shape, seed: int, *, quantized: bool) -> Weight:
    """Returns the values of `make_random_array` as a weight. Experts are MXFP4 if `quantized`."""
    if quantized and _is_expert_kernel(path, shape):
        weight = make_random_quantized_tensor(path, shape, seed)
        return jax.tree.map(lambda part: LazyTensor.from_array(path, part), weight)
    return LazyTensor.from_array(path, make_random_array(path, shape, seed))


def make_random_array(path: str, shape: Shape, seed: int) -> np.ndarray:
    """Returns bfloat16 values. Experts are dequantized from MXFP4, like gpt-oss's in bfloat16."""
    if _is_expert_kernel(path, shape):
        return np.asarray(
            dequantize(make_random_quantized_tensor(path, shape, seed), ml_dtypes.bfloat16)
        )
    mean, std = _get_normal_parameters(path, shape)
    generator = _make_generator(path, seed)
    values = np.empty(shape, ml_dtypes.bfloat16)
    for chunk in np.array_split(values, ceil_div(len(values), _CHUNK_ROW_COUNT)):
        chunk[...] = mean + std * generator.standard_normal(chunk.shape, np.float32)
    return values


def make_random_quantized_tensor(path: str, shape: Shape, seed: int) -> QuantizedTensor:
    """Returns an MXFP4 expert kernel with uniformly distributed codes."""
    num_experts, in_features, out_features = shape
    block_count = ceil_div(in_features, CODES_PER_BLOCK)
    word_count = block_count * CODES_PER_BLOCK // NIBBLES_PER_WORD
    generator = _make_generator(path, seed)
    codes = generator.integers(1 << 32, size=(num_experts, word_count, out_features), dtype="u4")
    gain = next((gain for suffix, gain in _EXPERT_GAINS.items() if path.endswith(suffix)), 1.0)
    scale = gain / _MXFP4_CODE_RMS / math.sqrt(in_features)
    exponent = _MXFP4_EXPONENT_BIAS + math.floor(math.log2(scale))
    scales_shape = (num_experts, block_count, out_features)
    scales = generator.integers(exponent, exponent + 2, scales_shape, np.uint8)
    return QuantizedTensor(codes, scales, shape=shape)


def _get_normal_parameters(path: str, shape: Shape) -> tuple[float, float]:
    """Returns the mean and the standard deviation of the parameter at `path`."""
    if len(shape) == 1 and path.endswith("kernel"):
        return _NORM_DISTRIBUTION
    for suffix, distribution in _DISTRIBUTIONS.items():
        if path.endswith(suffix):
            return distribution
    fan_in = math.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return 0.0, fan_in**-0.5


def _is_expert_kernel(path: str, shape: Shape) -> bool:
    return len(shape) == 3 and path.endswith("kernel")


def _make_generator(path: str, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(path.encode())])
