"""Describes how one weight is written, and converts its slabs to the chunks of stored arrays.

A weight is divided along one axis. A chunk is the unit that is written and checksummed. A slab is
the unit that is read: a whole number of chunks, of both the source and the output.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.metadata import describe_quantized_weight
from moejax.checkpoint.tensor import LazyTensor, Weight, read_fused_parts
from moejax.errors import MoejaxError
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index
from moejax.utils.math import ceil_div
from moejax.utils.memory import count_bytes
lazy from moejax.quant.quantize import quantize_weights  # numba is slow to import

_MAX_CHUNK_BYTES = 16 << 20
# A larger weight has at least `_MIN_CHUNK_COUNT` chunks, so that each host reads only its shards.
_MAX_UNCHUNKED_BYTES = 16 << 10
_MIN_CHUNK_COUNT = 8
_MXFP4_BLOCK_BYTES = 16


class PendingQuantization(NamedTuple):
    """A weight that is quantized as it is written.

    Attributes:
        matrix: The unquantized values, as `[..., in_features, out_features]`.
        spec: The abstract result.
    """

    matrix: LazyTensor
    spec: QuantizedTensor


WeightPart = LazyTensor | QuantizedTensor | PendingQuantization


class OutputChunk(NamedTuple):
    """The `values` at `array_index` in the stored array `array_name`."""

    array_name: str
    array_index: Index
    values: np.ndarray


def get_quantized_spec(part: WeightPart) -> QuantizedTensor | None:
    """Returns the shapes and scheme that `part` is written with, or None if it is unquantized."""
    if isinstance(part, PendingQuantization):
        return part.spec
    return part if isinstance(part, QuantizedTensor) else None


@dataclasses.dataclass(frozen=True)
class WriteSpec:
    """One stored weight. It is one array, or one array for each of its codes, scales and biases.

    Attributes:
        name: The stored name.
        parts: One weight, or several of one shape that are fused along their output axis.
        axis: The axis of the parts that is divided into chunks.
        transposed: Whether the last two axes are swapped in the file.
        interleaved: Whether the outputs of fused parts alternate, instead of being concatenated.
        array_names: For a quantized weight, the stored names of its codes, scales and so on.
        uses_mxfp4_blocks: Whether MXFP4 codes are stored in OpenAI's layout of bytes.
    """

    name: str
    parts: Sequence[WeightPart]
    axis: int = 0
    transposed: bool = False
    interleaved: bool = False
    array_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    uses_mxfp4_blocks: bool = False

    @property
    def quantized_spec(self) -> QuantizedTensor | None:
        return get_quantized_spec(self.parts[0])

    @property
    def quantization_entry(self) -> dict[str, Any] | None:
        """The weight's entry in `moejax.json`. OpenAI's MXFP4 layout needs none."""
        if not self.quantized_spec or self.uses_mxfp4_blocks:
            return None
        return describe_quantized_weight(
            self.quantized_spec, self.array_names, outputs_first=self.transposed
        )

    @functools.cached_property
    def nbytes(self) -> int:
        """The uncompressed size of the stored arrays."""
        return count_bytes(self._outputs)

    @functools.cached_property
    def chunk_length(self) -> int:
        """The length of a chunk along `axis`. Like most shard counts, the count is a power of 2."""
        chunk_count = 1
        if self.nbytes > _MAX_UNCHUNKED_BYTES:
            chunk_count = max(1 << (self.nbytes // _MAX_CHUNK_BYTES).bit_length(), _MIN_CHUNK_COUNT)
        return max(ceil_div(self._axis_length, chunk_count), 1)

    @functools.cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """The shape, dtype and chunk shape of each stored array, by name."""

        def make_empty_chunk(array: Any) -> np.ndarray:
            return np.zeros(_replace_axis(array.shape, self.axis, 0), array.dtype)

        # Converting a chunk of length zero gives the dtypes and the other axes.
        empty_chunks = self._to_stored_layout(jax.tree.map(make_empty_chunk, self._outputs))
        array_length = self._fused_axis_factor * self._axis_length
        chunk_length = self._fused_axis_factor * self.chunk_length
        return {
            name: ArraySpec(
                _replace_axis(chunk.shape, self._stored_axis, array_length),
                chunk.dtype,
                _replace_axis(chunk.shape, self._stored_axis, chunk_length),
            )
            for name, chunk in empty_chunks.items()
        }

    def iter_slabs(self) -> Iterator[tuple[slice, int]]:
        """Yields the range of each slab along `axis`, and the number of bytes that it reads."""
        source_chunk_shape = self._first_tensor.get_chunk_shape()
        slab_length = 1
        if source_chunk_shape:
            slab_length = math.lcm(self.chunk_length, max(source_chunk_shape[self.axis], 1))
        axis_length = self._axis_length
        input_bytes = count_bytes(self._inputs)
        for start in range(0, axis_length, slab_length):
            stop = min(start + slab_length, axis_length)
            yield slice(start, stop), input_bytes * (stop - start) // axis_length

    def read_slab(self, slab: slice) -> list[Any]:
        """Returns each part's slab, in the memory order in which it is written or quantized."""
        is_column_major = self.transposed and not isinstance(self.parts[0], PendingQuantization)

        def allocate_buffer(tensor: LazyTensor) -> np.ndarray:
            shape = _replace_axis(tensor.shape, self.axis, slab.stop - slab.start)
            if is_column_major:
                return np.empty((*shape[:-2], shape[-1], shape[-2]), tensor.dtype).mT
            return np.empty(shape, tensor.dtype)

        values = jax.tree.map(allocate_buffer, self._inputs)
        # A group has the same array, such as the scales, of every part.
        tensor_groups = zip(*map(jax.tree.leaves, self._inputs), strict=True)
        buffer_groups = zip(*map(jax.tree.leaves, values), strict=True)
        for tensors, buffers in zip(tensor_groups, buffer_groups, strict=True):
            index = _replace_axis(tensors[0].full_index, self.axis, slab)
            is_fused_in_source = len({tensor.name for tensor in tensors}) == 1
            if is_fused_in_source:
                read_fused_parts(tensors, index, buffers)
            else:
                for tensor, buffer in zip(tensors, buffers, strict=True):
                    read_fused_parts([tensor], index, [buffer])
        return values

    def build_chunks(
        self, values: list[Any], slab: slice, start: int
    ) -> tuple[list[OutputChunk], np.ndarray]:
        """Converts one chunk of a slab to the stored layout, and quantizes it if that is pending.

        Args:
            values: The result of `read_slab`.
            slab: The range of the slab along `axis`.
            start: The position of the chunk along `axis`.

        Returns:
            The chunk of each stored array, and the sums of the squared quantization errors and of
            the squared weights.
        """
        stop = min(start + self.chunk_length, slab.stop)
        index = (*[slice(None)] * self.axis, slice(start - slab.start, stop - slab.start))
        part_chunks = jax.tree.map(lambda array: array[index] if array.ndim else array, values)

        squared_error_sums = np.zeros(2)
        for part_index, part in enumerate(self.parts):
            if isinstance(part, PendingQuantization):
                quantized, sums = quantize_weights(part_chunks[part_index], part.spec.scheme)
                if not np.isfinite(sums).all():
                    raise MoejaxError(f"{part.matrix.name} contains values that are not finite")
                part_chunks[part_index] = quantized
                squared_error_sums += sums

        stored_range = slice(self._fused_axis_factor * start, self._fused_axis_factor * stop)
        chunks = []
        for name, array in self._to_stored_layout(part_chunks).items():
            full_index = tuple(map(slice, array.shape))
            array_index = _replace_axis(full_index, self._stored_axis, stored_range)
            chunks.append(OutputChunk(name, array_index, array))
        return chunks, squared_error_sums

    @property
    def _inputs(self) -> list[Weight]:
        """The parts as they are read."""
        return [
            part.matrix if isinstance(part, PendingQuantization) else part for part in self.parts
        ]

    @property
    def _outputs(self) -> list[Weight]:
        """The shapes and dtypes of the parts as they are written."""
        return [part.spec if isinstance(part, PendingQuantization) else part for part in self.parts]

    @property
    def _first_tensor(self) -> LazyTensor:
        return jax.tree.leaves(self._inputs)[0]

    @property
    def _axis_length(self) -> int:
        shape = self._first_tensor.shape
        return shape[self.axis] if shape else 1

    @property
    def _stored_axis(self) -> int:
        """The position of `axis` in the stored arrays."""
        return 0 if self.transposed else self.axis

    @property
    def _fused_axis_factor(self) -> int:
        """The number of stored positions for each position along `axis`."""
        is_output_axis = self.axis == len(self._first_tensor.shape) - 1
        return len(self.parts) if is_output_axis else 1

    def _to_stored_layout(self, part_chunks: Sequence[Any]) -> dict[str, np.ndarray]:
        """Returns the stored arrays for one chunk of each part, by name."""
        if not self.quantized_spec:
            return {self.name: self._fuse_arrays(part_chunks)}
        arrays = {
            key: self._fuse_arrays([chunk.parts[key] for chunk in part_chunks])
            for key in self.array_names
        }
        if self.uses_mxfp4_blocks:
            blocks_shape = (*arrays["scales"].shape, _MXFP4_BLOCK_BYTES)
            arrays["codes"] = arrays["codes"].view(np.uint8).reshape(blocks_shape)
        return {self.array_names[key]: array for key, array in arrays.items()}

    def _fuse_arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Joins `arrays` along the output axis, in the stored orientation and row-major order."""
        output_axis = -1
        if self.transposed:
            arrays = [array.mT for array in arrays]
            output_axis = -2
        if len(arrays) == 1:
            return np.asarray(arrays[0], order="C")
        fused_shape = list(arrays[0].shape)
        fused_shape[output_axis] *= len(arrays)
        stacked = np.stack(arrays, output_axis if self.interleaved else output_axis - 1)
        return np.asarray(stacked.reshape(fused_shape), order="C")


def _replace_axis[T](items: tuple[T, ...], axis: int, value: T) -> tuple[T, ...]:
    """Returns a shape or an index with `value` at `axis`. A scalar's `()` is unchanged."""
    return tuple(value if position == axis else item for position, item in enumerate(items))
