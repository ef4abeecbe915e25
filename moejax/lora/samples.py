"""Samples each weight at fixed indices, from a checkpoint or from a model's devices.

The indices depend only on the weight's path and shape, so a sample is comparable across formats,
dtypes, meshes and quantization schemes.
"""

import base64
import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from moejax.checkpoint.metadata import compute_checksum
from moejax.checkpoint.quantized import dequantize
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.checkpoint.weight_map import has_output_major_layout
from moejax.models.base import LanguageModel, is_decoder_param
from moejax.parallel.distributed import all_gather_object
from moejax.parallel.transfer import read_from_shards
from moejax.quant.scheme import MXFP4
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.concurrency import map_items_in_threads
from moejax.utils.indexing import Index, Shape
from moejax.utils.math import round_up
from moejax.utils.pytree import get_variables

SAMPLE_SIZE = 8  # a sample is this many inputs by this many outputs
MAX_READ_BYTES = 128 << 20  # of stored chunks, for one call of `select_within_budget`
_MAX_WORKERS = 8
_FLOAT16_MIN_SPACING = 2.0**-24
# Rounding to MXFP4 changes a nonzero value by about 15%, root mean square.
_MIN_MXFP4_RELATIVE_ERROR = 0.03
_MIN_NONZERO_COUNT = 32


@dataclasses.dataclass(frozen=True)
class Sample:
    """Values of one weight, with a bound on the root-mean-square quantization error in them."""

    values: np.ndarray  # float32, one-dimensional
    tolerance: float = 0.0
    is_mxfp4: bool = False

    @classmethod
    def from_block(cls, block: np.ndarray, bits: int | None = None) -> Sample:
        """Samples a block from `read_block`, which was dequantized from `bits` bits, if any."""
        block = np.nan_to_num(block)
        values = block[:SAMPLE_SIZE, :SAMPLE_SIZE].ravel() if block.ndim > 1 else block
        if bits is None:
            return cls(values)
        # One step of a grid that spans the block is about 3.5 times the expected error.
        return cls(values, 2 * float(np.abs(block).max()) / 2**bits)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Sample:
        values = np.frombuffer(base64.b64decode(fields["values"], validate=True), "<f4")
        return cls(values, float(fields.get("tolerance", 0.0)), bool(fields.get("mxfp4")))

    def to_dict(self) -> dict[str, Any]:
        encoded = base64.b64encode(self.values.astype("<f4").tobytes()).decode()
        if not self.tolerance:
            return {"values": encoded}
        return {"values": encoded, "tolerance": self.tolerance, "mxfp4": self.is_mxfp4}

    @property
    def digest(self) -> str:
        """The checksum of the values in bfloat16, which a change of dtype preserves."""
        # Adding zero normalizes negative zeros, whose sign depends on the dequantizer.
        return compute_checksum((self.values + np.float32(0)).astype(jnp.bfloat16))

    def matches_sample(self, other: Sample) -> bool:
        """Returns whether rounding and the recorded quantization explain every difference."""
        if self.values.shape != other.values.shape:
            return False
        difference = np.abs(self.values.astype(np.float64) - other.values)
        magnitude = np.minimum(np.abs(self.values), np.abs(other.values))
        # One side may be rounded to bfloat16 and the other to float16. Two different bfloat16
        # values are a whole spacing apart.
        if (difference <= 0.6 * get_bfloat16_spacing(magnitude) + _FLOAT16_MIN_SPACING).all():
            return True
        if _is_update_of_mxfp4(self, other) or _is_update_of_mxfp4(other, self):
            return False
        return _compute_rms(difference) <= self.tolerance + other.tolerance


def get_bfloat16_spacing(values: np.ndarray) -> np.ndarray:
    """Returns the distance between adjacent bfloat16 numbers at each of the float32 `values`."""
    return np.where(values == 0, 0.0, np.ldexp(1.0, np.frexp(values)[1] - 8))


def read_block(
    path: str, weight: Weight, input_count: int = SAMPLE_SIZE, output_count: int = SAMPLE_SIZE
) -> np.ndarray:
    """Reads the first inputs and outputs of a stored weight, as a float32 `[in, out]` matrix.

    A stack contributes one of its matrices, and a vector its first values. The block has more
    than `input_count` inputs if they are stored together: a quantization group, or an embedding.
    """
    cropped = _crop_weight(path, weight, LazyTensor.read_slice, input_count, output_count)
    return _convert_to_block(path, cropped)


def sample_block(block: np.ndarray, weight: Any, dequantized_bits: int | None = None) -> Sample:
    """Returns the sample of a `block` of `weight`, with the tolerance of its quantization.

    `dequantized_bits` is the stored width of a weight that its reader has already dequantized.
    """
    if not isinstance(weight, QuantizedTensor):
        return Sample.from_block(block, dequantized_bits)
    sample = Sample.from_block(block, weight.scheme.bits)
    return dataclasses.replace(sample, is_mxfp4=weight.scheme == MXFP4)


def sample_model(model: LanguageModel) -> dict[str, Sample]:
    """Returns a sample of each variable of the decoder and the head, by path.

    Every process of the model's mesh must call this.
    """
    weights = {
        path: variable.get_value()
        for path, variable in get_variables(model).items()
        if is_decoder_param(path)
    }
    cropped = {
        path: _crop_weight(path, weight, _read_local_shards, SAMPLE_SIZE, SAMPLE_SIZE)
        for path, weight in weights.items()
    }
    cropped = combine_process_shards(cropped, model.mesh)
    return {
        path: sample_block(_convert_to_block(path, cropped[path]), weight)
        for path, weight in weights.items()
    }


def combine_process_shards[T](tree: T, mesh: Mesh) -> T:
    """Completes a `tree` of arrays, in which each process has zeros for values that it lacks."""

    def combine_buffers(local_array: np.ndarray, encoded: Iterable[str]) -> np.ndarray:
        buffers = [np.frombuffer(bytes.fromhex(text), np.uint8) for text in encoded]
        return np.bitwise_or.reduce(buffers).view(local_array.dtype).reshape(local_array.shape)

    arrays, structure = jax.tree.flatten(tree)
    gathered = all_gather_object([array.tobytes().hex() for array in arrays], mesh)
    combined = map(combine_buffers, arrays, zip(*gathered, strict=True), strict=True)
    return jax.tree.unflatten(structure, combined)


def get_block_index(path: str, matrix_shape: Shape, input_count: int, output_count: int) -> Index:
    """Returns the position of the block of the weight at `path`, which is `[..., in, out]`."""
    *stack, in_features, out_features = matrix_shape
    indices = [hash_path(path) % size for size in stack]
    return (
        *(slice(index, index + 1) for index in indices),
        slice(0, min(in_features, input_count)),
        slice(0, min(out_features, output_count)),
    )


def select_within_budget(weights: Mapping[str, Weight]) -> list[str]:
    """Returns paths of `weights` whose samples can all be read within `MAX_READ_BYTES`."""

    def count_chunk_bytes(path: str) -> int:
        return sum(map(_count_sample_bytes, jax.tree.leaves(weights[path])))

    # The order of the hashes spreads the selection over layers and projections.
    costs = map_paths_in_threads(count_chunk_bytes, sorted(weights, key=hash_path))
    remaining_bytes = MAX_READ_BYTES
    selected = []
    for path, cost in costs.items():
        if cost <= remaining_bytes:
            selected.append(path)
            remaining_bytes -= cost
    return selected


def map_paths_in_threads[T](function: Callable[[str], T], paths: Iterable[str]) -> dict[str, T]:
    """Calls `function` on each path in threads, since it mostly waits for storage."""
    paths = list(paths)
    return dict(zip(paths, map_items_in_threads(function, paths, _MAX_WORKERS), strict=True))


def hash_path(path: str) -> int:
    """Returns a hash of `path` that is the same in every process and version."""
    return zlib.crc32(path.encode())


def _count_sample_bytes(tensor: LazyTensor) -> int:
    """Returns the size of the stored chunks that cover a sample of `tensor`."""
    axis_count = len(tensor.shape)
    sizes = [SAMPLE_SIZE**2] if axis_count == 1 else [1] * (axis_count - 2) + [SAMPLE_SIZE] * 2
    lengths = map(round_up, sizes[:axis_count], tensor.get_chunk_shape(), strict=True)
    return math.prod(map(min, lengths, tensor.shape, strict=True)) * tensor.dtype.itemsize


def _crop_weight(
    path: str,
    weight: Any,
    read: Callable[[Any, Index], np.ndarray],
    input_count: int,
    output_count: int,
) -> np.ndarray | QuantizedTensor:
    """Returns the stored values that a block needs. `read` extracts a slice of one array."""

    def read_matrix(array: Any, row_count: int) -> np.ndarray:
        values = read(array, get_block_index(path, array.shape, row_count, output_count))
        return values.reshape(values.shape[-2:])

    if isinstance(weight, QuantizedTensor):
        *_, in_features, out_features = weight.matrix_shape
        aligned_input_count = round_up(input_count, weight.scheme.group)
        shape = (min(in_features, aligned_input_count), min(out_features, output_count))
        return weight.map_parts(
            lambda name, part: read_matrix(part, weight.get_part_shape(name, shape)[0]),
            shape=shape,
            transposed=False,
        )
    if len(weight.shape) < 2:
        return read(weight, tuple(slice(0, min(size, SAMPLE_SIZE**2)) for size in weight.shape))
    if has_output_major_layout(path):
        sizes = min(weight.shape[0], output_count), *weight.shape[1:]
        return read(weight, tuple(slice(0, size) for size in sizes))
    return read_matrix(weight, input_count)


def _convert_to_block(path: str, cropped: np.ndarray | QuantizedTensor) -> np.ndarray:
    """Returns the result of `_crop_weight` in float32, with the inputs of a matrix first."""
    if isinstance(cropped, QuantizedTensor):
        return np.asarray(dequantize(cropped, np.float32))
    values = cropped.astype(np.float32)
    if values.ndim < 2:
        return values.reshape(-1)
    return values.reshape(len(values), -1).T if has_output_major_layout(path) else values


def _read_local_shards(array: jax.Array | np.ndarray, index: Index) -> np.ndarray:
    """Returns `array[index]`, with zeros where another process holds the first replica."""
    if isinstance(array, np.ndarray):
        return array[index]
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return read_from_shards(array, shards, index)


def _is_update_of_mxfp4(quantized: Sample, unquantized: Sample) -> bool:
    """Returns whether `unquantized` is too close to MXFP4 values to have been their source.

    gpt-oss is published in MXFP4, and its fine-tunes differ from it by far less than one step.
    """
    nonzero = quantized.values != 0
    if not quantized.is_mxfp4 or unquantized.tolerance or nonzero.sum() < _MIN_NONZERO_COUNT:
        return False
    ratios = unquantized.values[nonzero].astype(np.float64) / quantized.values[nonzero]
    return _compute_rms(ratios - 1) < _MIN_MXFP4_RELATIVE_ERROR


def _compute_rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values)))
