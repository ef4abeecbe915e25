"""A stored array of which only the shape and the dtype are known until it is read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Self

import jax
import numpy as np
from numpy.typing import DTypeLike

from moejax.checkpoint.sources import ArraySource, MemoryArray, VirtualArray, copy_array
from moejax.errors import MoejaxError
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, Shape, get_index_shape, make_full_index

# Limits on what a corrupt header can claim.
_MAX_NDIM = 16
_MAX_ELEMENT_COUNT = 1 << 40


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A tensor of a checkpoint, or a lazy transformation of one.

    Only the `read` methods read values. `open` and `get_chunk_shape` may read metadata.

    Attributes:
        name: The name in the checkpoint. Views and derived tensors keep it, for error messages.
        open: Opens the backing array. It raises `MoejaxError` if that is missing or truncated.
        is_remote: Whether a read goes over the network.
        file_name: The file that contains the tensor, in formats with several tensors per file.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    open: Callable[[], ArraySource]
    is_remote: bool = False
    file_name: str | None = None

    def __post_init__(self) -> None:
        if (
            min(self.shape, default=0) < 0
            or len(self.shape) > _MAX_NDIM
            or math.prod(max(size, 1) for size in self.shape) > _MAX_ELEMENT_COUNT
        ):
            raise MoejaxError(f"{self.name} has the invalid shape {list(self.shape)[:9]}")

    @classmethod
    def from_array(cls, name: str, array: np.ndarray) -> Self:
        return cls(name, array.shape, array.dtype, lambda: MemoryArray(array))

    @classmethod
    def from_function(
        cls,
        name: str,
        shape: Shape,
        dtype: DTypeLike,
        compute: Callable[[Index], np.ndarray],
        chunk_shape: Shape,
    ) -> Self:
        """Returns a tensor whose regions `compute` returns. They are aligned to `chunk_shape`."""
        source = VirtualArray.from_function(compute, shape, chunk_shape)
        return cls(name, shape, np.dtype(dtype), lambda: source)

    @property
    def full_index(self) -> Index:
        return make_full_index(self.shape)

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        *batch_axes, row_axis, column_axis = range(len(self.shape))
        axes = [*batch_axes, column_axis, row_axis]
        shape = tuple(self.shape[axis] for axis in axes)
        return dataclasses.replace(self, shape=shape, open=lambda: self.open().transpose(axes))

    def select_region(self, index: Sequence[slice | EllipsisType]) -> Self:
        """Returns a view of `index`: a slice for each axis, or `...` and slices of the last."""
        if not index:
            return self
        slices = tuple(part for part in index if isinstance(part, slice))
        if index[0] is ...:
            slices = (slice(None),) * (len(self.shape) - len(slices)) + slices
        shape = tuple(len(range(size)[part]) for size, part in zip(self.shape, slices, strict=True))
        return dataclasses.replace(
            self, shape=shape, open=lambda: self.open().select_region(slices)
        )

    def derive_tensor(
        self,
        shape: Shape,
        dtype: DTypeLike,
        compute: Callable[[Index], np.ndarray],
        get_chunk_shape: Callable[[], Shape],
    ) -> Self:
        """Returns a tensor that is computed from this one, and keeps its name.

        Args:
            shape: The shape of the result.
            dtype: Its dtype.
            compute: Returns a region of the result. The region is aligned to the chunk shape.
            get_chunk_shape: Returns the chunk shape. It is called when the result is opened.
        """

        def open_source() -> ArraySource:
            return VirtualArray.from_function(compute, shape, get_chunk_shape())

        return dataclasses.replace(self, shape=shape, dtype=np.dtype(dtype), open=open_source)

    def map_rows(
        self,
        axis_count: int,
        row_shape: Shape,
        dtype: DTypeLike,
        transform: Callable[[np.ndarray], np.ndarray],
    ) -> Self:
        """Returns a tensor in which each row is transformed.

        Args:
            axis_count: The number of leading axes that index the rows. The rest make up a row.
            row_shape: The shape of a transformed row.
            dtype: The dtype of the result.
            transform: Transforms an array of entire rows. Its result is reshaped.
        """

        def compute_rows(index: Index) -> np.ndarray:
            rows = self.read_slice((*index[:axis_count], *self.full_index[axis_count:]))
            return transform(rows).reshape(*rows.shape[:axis_count], *row_shape)

        def get_chunk_shape() -> Shape:
            return (*self.get_chunk_shape()[:axis_count], *row_shape)

        shape = (*self.shape[:axis_count], *row_shape)
        return self.derive_tensor(shape, dtype, compute_rows, get_chunk_shape)

    def flatten_rows(self) -> Self:
        """Returns this tensor as a matrix, with all axes but the first merged."""
        if len(self.shape) == 2:
            return self
        return self.map_rows(1, (math.prod(self.shape[1:]),), self.dtype, np.asarray)

    def get_chunk_shape(self) -> Shape:
        """Returns the shape of the regions that are most efficiently read as a whole."""
        return self.open().chunk_shape

    def read(self) -> np.ndarray:
        """Returns all values."""
        return self.read_slice(self.full_index)

    def read_slice(self, index: Index) -> np.ndarray:
        """Returns the region `index`, whose slices must have explicit bounds and no step."""
        output = np.empty(get_index_shape(index), self.dtype)
        self.fill_buffer(index, output)
        return output

    def fill_buffer(self, index: Index, output: np.ndarray) -> None:
        """Copies the region `index` into `output`, converting it to that array's dtype."""
        if output.size:
            source = self.open().select_region(index) if index else self.open()
            source.fill_buffer(output)


# The parts of a stored `QuantizedTensor` are lazy tensors.
Weight = LazyTensor | QuantizedTensor


def get_first_tensor(weight: Weight) -> LazyTensor:
    """Returns `weight` itself if it is unquantized, and otherwise its codes."""
    return jax.tree.leaves(weight)[0]


def read_fused_parts(
    tensors: Sequence[LazyTensor], index: Index, outputs: Sequence[np.ndarray]
) -> None:
    """Reads the region `index` of each of `tensors` into the corresponding output.

    `tensors` is a single tensor, or the two equally shaped parts of a fused one. The parts may be
    interleaved, so they are fetched together where separate reads would repeat work.
    """
    if len(tensors) > 1:
        parts = [tensor.open().select_region(index) for tensor in tensors]
        if fused_values := parts[0].fetch_fused_parts(parts):
            for values, output in zip(fused_values, outputs, strict=True):
                copy_array(values, output)
            return
    for tensor, output in zip(tensors, outputs, strict=True):
        tensor.fill_buffer(index, output)
