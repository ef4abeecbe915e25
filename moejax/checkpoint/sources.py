"""The backing arrays of lazy tensors: in memory, in a zarr store, in a remote file, or computed."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol, Self

import numpy as np
import tensorstore as ts

from moejax.errors import MoejaxError, TruncatedFileError
from moejax.files.bucket import describe_storage_failure, format_error
from moejax.files.paths import RemotePath, StoragePath, is_remote
from moejax.utils.indexing import Index, Shape
from moejax.utils.math import round_up

# Reading through a gap of up to this size is faster than sending another request.
MAX_GAP_BYTES = 256 << 10
# One connection is slow, so a longer range is split into concurrent requests.
MAX_REQUEST_BYTES = 8 << 20

# A transposing copy works on tiles that fit in the CPU cache.
_TILE_ROWS = 1024
_TILE_COLUMNS = 128
_TILE_PADDING = 32  # keeps the columns of a tile from mapping to one cache set


class ArraySource(Protocol):
    """An opened array that can be sliced and transposed without reading any values."""

    # Whether a read first computes the values into a temporary array.
    is_virtual: ClassVar[bool] = False
    # Whether storage is compressed, so that even a small read transfers and decodes a whole chunk.
    is_compressed: ClassVar[bool] = False

    @property
    def chunk_shape(self) -> Shape:
        """The shape of the regions that are most efficiently read as a whole."""

    def select_region(self, index: Index) -> Self:
        """Returns a view of the region `index`, which has a slice for each axis."""

    def transpose(self, axes: Sequence[int]) -> Self:
        """Returns a view with the axes permuted."""

    def fill_buffer(self, output: np.ndarray) -> None:
        """Copies all values into `output`, converting them to its dtype."""

    def fetch_fused_parts(self, parts: Sequence[Self]) -> Sequence[np.ndarray] | None:
        """Returns the values of `parts`, views of one fused array, from a single read.

        `self` is the first of `parts`. Returns None if the parts are to be read separately.
        """
        return None


@dataclasses.dataclass(frozen=True)
class MemoryArray(ArraySource):
    """A numpy array or a memory map."""

    array: np.ndarray

    @property
    def chunk_shape(self) -> Shape:
        return _get_strided_chunk_shape(self.array.shape, self.array.strides)

    def select_region(self, index: Index) -> Self:
        return type(self)(self.array[index])

    def transpose(self, axes: Sequence[int]) -> Self:
        return type(self)(self.array.transpose(axes))

    def fill_buffer(self, output: np.ndarray) -> None:
        copy_array(self.array, output)


@dataclasses.dataclass(frozen=True)
class TensorStoreArray(ArraySource):
    """A zarr array. `name` identifies it in error messages."""

    name: str
    store: ts.TensorStore

    is_compressed = True

    @property
    def chunk_shape(self) -> Shape:
        shape = self.store.shape
        chunk_shape = self.store.chunk_layout.read_chunk.shape or shape
        return tuple(
            min(chunk_size or size, size)
            for chunk_size, size in zip(chunk_shape, shape, strict=True)
        )

    def select_region(self, index: Index) -> Self:
        # Unlike numpy, tensorstore keeps the original coordinates in a slice.
        return type(self)(self.name, self.store[index].translate_to[0])

    def transpose(self, axes: Sequence[int]) -> Self:
        return type(self)(self.name, self.store.transpose(axes))

    def fill_buffer(self, output: np.ndarray) -> None:
        target = ts.array(output, copy=False, write=True)
        try:
            target.write(ts.cast(self.store, target.dtype)).result()
        except ValueError as error:
            if failure := describe_storage_failure(error):
                raise MoejaxError(f"cannot read a chunk of {self.name}: {failure}") from None
            state = "missing" if "NOT_FOUND" in str(error) else "truncated or corrupt"
            raise MoejaxError(f"a chunk of {self.name} is {state}: {format_error(error)}") from None


@dataclasses.dataclass(frozen=True)
class ByteRangeArray(ArraySource):
    """A strided array in a remote file, which is read with range requests.

    Attributes:
        offset: The position of the first element in the file, in bytes.
        strides: The distance between consecutive elements along each axis, in bytes.
    """

    path: RemotePath
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def from_contiguous(cls, path: RemotePath, offset: int, shape: Shape, dtype: np.dtype) -> Self:
        """Returns the C-contiguous array that starts at `offset`."""
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        return cls(path, offset, shape, tuple(strides), dtype)

    @property
    def chunk_shape(self) -> Shape:
        return _get_strided_chunk_shape(self.shape, self.strides)

    def select_region(self, index: Index) -> Self:
        offset = self.offset
        shape = []
        strides = []
        for size, stride, axis_slice in zip(self.shape, self.strides, index, strict=True):
            positions = range(size)[axis_slice]
            offset += positions.start * stride
            shape.append(len(positions))
            strides.append(positions.step * stride)
        return dataclasses.replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))

    def transpose(self, axes: Sequence[int]) -> Self:
        shape = tuple(self.shape[axis] for axis in axes)
        strides = tuple(self.strides[axis] for axis in axes)
        return dataclasses.replace(self, shape=shape, strides=strides)

    def fill_buffer(self, output: np.ndarray) -> None:
        copy_array(self._fetch_values(), output)

    def fetch_fused_parts(self, parts: Sequence[Self]) -> Sequence[np.ndarray]:
        """Fetches two parts that differ only in their offsets, transferring no byte twice."""
        first, second = parts
        distance = second.offset - first.offset
        stacked = dataclasses.replace(
            self,
            offset=min(first.offset, second.offset),
            shape=(2, *self.shape),
            strides=(abs(distance), *self.strides),
        )
        values = stacked._fetch_values()
        return list(values[::-1] if distance < 0 else values)

    def _fetch_values(self) -> np.ndarray:
        """Returns a strided view of a buffer that concatenates the requested byte ranges."""
        # Coalesce the inner axes into one contiguous range, as long as the gaps are small.
        outer_axes = sorted(range(len(self.shape)), key=self.strides.__getitem__)
        range_bytes = self.dtype.itemsize
        while outer_axes:
            axis = outer_axes[0]
            if self.shape[axis] != 1 and self.strides[axis] - range_bytes > MAX_GAP_BYTES:
                break
            range_bytes += (self.shape[axis] - 1) * self.strides[axis]
            outer_axes.pop(0)

        # Each combination of positions on the remaining axes is one range.
        range_starts = [self.offset]
        buffer_strides = list(self.strides)
        for axis in outer_axes:
            buffer_strides[axis] = len(range_starts) * range_bytes
            offsets = range(0, self.shape[axis] * self.strides[axis], self.strides[axis])
            range_starts = [offset + start for offset in offsets for start in range_starts]
        requests = [
            slice(start + offset, start + min(offset + MAX_REQUEST_BYTES, range_bytes))
            for start in range_starts
            for offset in range(0, range_bytes, MAX_REQUEST_BYTES)
        ]

        buffer = np.empty(len(range_starts) * range_bytes, np.uint8)
        position = 0
        for content in self.path.read_ranges(requests):
            buffer[position : position + len(content)] = np.frombuffer(content, np.uint8)
            position += len(content)
        return np.ndarray(self.shape, self.dtype, buffer, strides=buffer_strides)


@dataclasses.dataclass(frozen=True)
class VirtualArray(ArraySource):
    """A view of a base array whose values a function computes, in whole chunks.

    Attributes:
        compute: Returns a region of the base array. The region is always aligned to its chunks.
        base_shape: The shape of the base array.
        base_chunk_shape: Its chunk shape.
        positions: For each axis of the base array, the positions that this view selects.
        permutation: For each axis of this view, the axis of the base array.
    """

    compute: Callable[[Index], np.ndarray]
    base_shape: Shape
    base_chunk_shape: Shape
    positions: tuple[range, ...]
    permutation: tuple[int, ...]

    is_virtual = True

    @classmethod
    def from_function(
        cls, compute: Callable[[Index], np.ndarray], shape: Shape, chunk_shape: Shape
    ) -> Self:
        """Returns the view of the entire base array."""
        chunk_shape = tuple(max(size, 1) for size in chunk_shape)
        return cls(compute, shape, chunk_shape, tuple(map(range, shape)), tuple(range(len(shape))))

    @property
    def chunk_shape(self) -> Shape:
        sizes = [
            max(min(chunk_size // positions.step, len(positions)), 1)
            for chunk_size, positions in zip(self.base_chunk_shape, self.positions, strict=True)
        ]
        return tuple(sizes[axis] for axis in self.permutation)

    def select_region(self, index: Index) -> Self:
        positions = list(self.positions)
        for base_axis, axis_slice in zip(self.permutation, index, strict=True):
            positions[base_axis] = positions[base_axis][axis_slice]
        return dataclasses.replace(self, positions=tuple(positions))

    def transpose(self, axes: Sequence[int]) -> Self:
        return dataclasses.replace(self, permutation=tuple(self.permutation[axis] for axis in axes))

    def fill_buffer(self, output: np.ndarray) -> None:
        [values] = self._compute_view_values([self])
        copy_array(values, output)

    def fetch_fused_parts(self, parts: Sequence[Self]) -> Sequence[np.ndarray] | None:
        has_same_base = all(part.compute == self.compute for part in parts)
        return self._compute_view_values(parts) if has_same_base else None

    def _compute_view_values(self, parts: Sequence[Self]) -> list[np.ndarray]:
        """Computes the chunks that enclose all `parts`, and returns a view of them for each."""
        region = []
        for axis, chunk_size in enumerate(self.base_chunk_shape):
            start = min(part.positions[axis][0] for part in parts)
            stop = max(part.positions[axis][-1] for part in parts) + 1
            aligned_stop = min(round_up(stop, chunk_size), self.base_shape[axis])
            region.append(slice(start - start % chunk_size, aligned_stop))
        values = self.compute(tuple(region))

        views = []
        for part in parts:
            index = [
                slice(positions.start - bounds.start, positions.stop - bounds.start, positions.step)
                for positions, bounds in zip(part.positions, region, strict=True)
            ]
            # Indexing a zero-dimensional array would return a scalar.
            view = values[tuple(index)] if index else values
            views.append(view.transpose(part.permutation))
        return views


def open_raw_array(path: StoragePath, offset: int, shape: Shape, dtype: np.dtype) -> ArraySource:
    """Opens the uncompressed, C-contiguous array that starts at byte `offset` of a file."""
    byte_count = math.prod(shape) * dtype.itemsize
    if not byte_count:
        return MemoryArray(np.zeros(shape, dtype))
    if is_remote(path):
        return ByteRangeArray.from_contiguous(path, offset, shape, dtype)
    if path.stat().st_size < offset + byte_count:
        raise TruncatedFileError(f"{path} is truncated, as by a download that did not finish")
    return MemoryArray(np.asarray(np.memmap(path, dtype, "r", offset, shape or 1)).reshape(shape))


def copy_array(source: np.ndarray, output: np.ndarray) -> None:
    """Does `output[...] = source`, in tiles if only one of the arrays is column-major."""
    if _has_column_major_layout(source) == _has_column_major_layout(output):
        output[...] = source
        return
    if _has_column_major_layout(output):
        source = source.mT
        output = output.mT
    tile_buffer = np.empty((_TILE_COLUMNS, _TILE_ROWS + _TILE_PADDING), output.dtype).T
    integer_dtype = f"u{output.itemsize}"  # numpy copies integers faster than bfloat16
    for batch_index, row, column in itertools.product(
        np.ndindex(output.shape[:-2]),
        range(0, output.shape[-2], _TILE_ROWS),
        range(0, output.shape[-1], _TILE_COLUMNS),
    ):
        index = (*batch_index, slice(row, row + _TILE_ROWS), slice(column, column + _TILE_COLUMNS))
        output_tile = output[index]
        tile = tile_buffer[: output_tile.shape[0], : output_tile.shape[1]]
        tile[...] = source[index]
        output_tile.view(integer_dtype)[...] = tile.view(integer_dtype)


def _has_column_major_layout(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.strides[-1] > array.strides[-2]


def _get_strided_chunk_shape(shape: Shape, strides: Sequence[int]) -> Shape:
    """Returns the shape of one slice along the axis with the largest stride."""
    outermost_axis = np.argmax(strides) if shape else None
    return tuple(1 if axis == outermost_axis else size for axis, size in enumerate(shape))
