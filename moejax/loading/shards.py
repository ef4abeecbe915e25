"""Reads one stored weight into this process's shards, and transfers them to their devices.

A weight is read in slabs: regions of about 32 MiB that consist of whole stored chunks. The readers
take a list of weights with one shape and sharding, so that a fused tensor is read only once.
"""

import contextlib
import itertools
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from moejax.checkpoint.tensor import LazyTensor, Weight, read_fused_parts
from moejax.errors import MoejaxError
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import (
    Index,
    Shape,
    get_index_shape,
    get_origin,
    get_relative_index,
    intersect_indices,
    make_index,
)
lazy from moejax.quant.quantize import quantize_weights  # numba is slow to import

_SLAB_BYTES = 32 << 20
_BUFFER_ALIGNMENT = 64  # XLA on the CPU adopts a buffer with this alignment, and copies any other
_HUGE_PAGE_BYTES = 2 << 20
_MAX_MXFP4_EXPONENT = 252  # with a larger one, values are infinite or NaN
_FLOAT8_NAN_BITS = 0x7F  # of E4M3, without the sign

SlabObserver = Callable[[Index, np.ndarray], None]


class ShardBuffers:
    """A host buffer for each distinct shard of an array that this process's devices hold."""

    def __init__(self, target: jax.ShapeDtypeStruct) -> None:
        self._target = target
        self._device_indices = target.sharding.addressable_devices_indices_map(target.shape)
        origins = {get_origin(index) for index in self._device_indices.values()}
        shard_shape = target.sharding.shard_shape(target.shape)
        self.buffers = {
            origin: _allocate_aligned_buffer(shard_shape, target.dtype) for origin in origins
        }
        self.indices = [make_index(origin, shard_shape) for origin in origins]

    def iter_views(self, index: Index) -> Iterator[tuple[np.ndarray, Index]]:
        """Yields each buffer's overlap with `index`, and its position relative to `index`."""
        for shard_index in self.indices:
            if overlap := intersect_indices(shard_index, index):
                buffer = self.buffers[get_origin(shard_index)]
                view = buffer[get_relative_index(overlap, shard_index)]
                yield view, get_relative_index(overlap, index)

    def write_slab(self, origin: Shape, values: np.ndarray) -> None:
        for view, slab_index in self.iter_views(make_index(origin, values.shape)):
            view[...] = values[slab_index]

    def device_put(self) -> jax.Array:
        """Transfers each buffer to its devices, and returns the global array."""
        arrays = [
            jax.device_put(self.buffers[get_origin(index)], device)
            for device, index in self._device_indices.items()
        ]
        target = self._target
        array = jax.make_array_from_single_device_arrays(target.shape, target.sharding, arrays)
        return array.block_until_ready()


def read_unquantized_weights(
    tensors: Sequence[LazyTensor], target: jax.ShapeDtypeStruct
) -> list[jax.Array]:
    """Reads each of `tensors` into an array with the dtype and sharding of `target`."""
    return [shards.device_put() for shards in _read_into_buffers(tensors, target)]


def read_quantized_weights(
    weights: Sequence[QuantizedTensor], target: QuantizedTensor
) -> list[QuantizedTensor]:
    """Reads the parts of `weights`, which are stored in the scheme of `target`."""
    shards_by_part = {}
    for name, part_target in target.parts.items():
        tensors = [weight.parts[name] for weight in weights]
        shards_by_part[name] = _read_into_buffers(tensors, part_target)
        if name != "codes" and not _are_scales_finite(shards_by_part[name], target.scheme.mode):
            raise MoejaxError(f"{tensors[0].name} contains {name} that are not finite")

    def transfer_next_part(name: str, _: object) -> jax.Array:
        return shards_by_part[name].pop(0).device_put()

    return [target.map_parts(transfer_next_part) for _ in weights]


def read_and_quantize_weights(
    tensors: Sequence[LazyTensor],
    target: QuantizedTensor,
    observers: Sequence[SlabObserver | None],
) -> tuple[list[QuantizedTensor], np.ndarray]:
    """Reads `tensors` and quantizes them, one slab at a time.

    Args:
        tensors: Unquantized `[..., in, out]` matrices.
        target: The abstract quantized parameter.
        observers: For each tensor, a function that receives its unquantized slabs, or None.

    Returns:
        The quantized weights, and the sums of their squared errors and of their squared values.
    """
    scheme = target.scheme
    outputs = [target.map_parts(lambda _, part: ShardBuffers(part)) for _ in tensors]
    requested_slices = [
        (*stack, slice(groups.start * scheme.group, groups.stop * scheme.group), columns)
        for *stack, groups, columns in outputs[0].scales.indices
    ]
    squared_error_sums = np.zeros(2)
    for index in iter_slabs(tensors, requested_slices, scheme.alignment):
        for output, slab, observer in zip(
            outputs, _read_slabs(tensors, index), observers, strict=True
        ):
            if observer:
                observer(index, slab)
            quantized, slab_sums = quantize_weights(slab, scheme)
            if not np.isfinite(slab_sums).all():
                raise MoejaxError(f"{tensors[0].name} contains values that are not finite")
            for name, values in quantized.parts.items():
                part_origin = target.get_part_shape(name, get_origin(index))
                output.parts[name].write_slab(part_origin, values)
            squared_error_sums += slab_sums
    weights = [output.map_parts(lambda _, shards: shards.device_put()) for output in outputs]
    return weights, squared_error_sums


def iter_slabs(
    tensors: Sequence[LazyTensor], requested_slices: Sequence[Index], alignment: int = 0
) -> Iterator[Index]:
    """Yields each slab that overlaps `requested_slices`, cropped to their bounding box.

    Args:
        tensors: Tensors of one shape, which are read together.
        requested_slices: The regions to read. They may extend into padding beyond the tensors.
        alignment: As for `get_slab_shape`.
    """
    slab_shapes = [get_slab_shape(tensor, alignment) for tensor in tensors]
    slab_shape = tuple(max(sizes) for sizes in zip(*slab_shapes, strict=True))
    requested_slices = _clip_indices(requested_slices, tensors[0].full_index)
    axis_starts = [
        range(0, size, step) for size, step in zip(tensors[0].shape, slab_shape, strict=True)
    ]
    for origin in itertools.product(*axis_starts):
        if overlaps := _clip_indices(requested_slices, make_index(origin, slab_shape)):
            yield tuple(
                slice(min(span.start for span in spans), max(span.stop for span in spans))
                for spans in zip(*overlaps, strict=True)
            )


def get_slab_shape(tensor: LazyTensor, alignment: int) -> Shape:
    """Returns a multiple of the chunk shape, so that no chunk is decompressed twice.

    Args:
        tensor: The stored tensor.
        alignment: The multiple of input features that the quantizer needs, or 0 if there is none.
    """
    shape = list(tensor.get_chunk_shape())
    if alignment:
        shape[-2] = min(math.lcm(shape[-2], alignment), tensor.shape[-2])
    shape = [max(size, 1) for size in shape]
    for axis in reversed(range(len(shape))):
        shape[axis] *= max(1, _SLAB_BYTES // (math.prod(shape) * tensor.dtype.itemsize))
        shape[axis] = min(shape[axis], max(tensor.shape[axis], 1))
    return tuple(shape)


def estimate_slab_bytes(weight: Weight, *, alignment: int, is_sharded: bool) -> int:
    """Returns the peak host memory of reading `weight`, apart from its shard buffers.

    The compressed form of a slab is not counted: it is freed before a copy or a shard is written.
    """

    def estimate_tensor_bytes(tensor: LazyTensor) -> int:
        copy_count = 1  # the decoded slab
        if alignment or is_sharded:
            copy_count += 1  # it cannot be read directly into one shard
        if tensor.is_remote:
            copy_count += 1  # the responses, until they are concatenated
        if tensor.open().is_virtual:
            copy_count += 1  # the input of a checksum or a conversion
        return copy_count * math.prod(get_slab_shape(tensor, alignment)) * tensor.dtype.itemsize

    return max(map(estimate_tensor_bytes, jax.tree.leaves(weight)))


def _read_into_buffers(
    tensors: Sequence[LazyTensor], target: jax.ShapeDtypeStruct
) -> list[ShardBuffers]:
    outputs = [ShardBuffers(target) for _ in tensors]
    for index in iter_slabs(tensors, outputs[0].indices):
        views = [view for shards in outputs for view, _ in shards.iter_views(index)]
        if len(views) == len(tensors):  # the slab lies within one shard
            read_fused_parts(tensors, index, views)
            continue
        slabs = _read_slabs(tensors, index)
        for shards in outputs:
            # Popping frees the slab before the next one is read.
            shards.write_slab(get_origin(index), slabs.pop(0))
    return outputs


def _read_slabs(tensors: Sequence[LazyTensor], index: Index) -> list[np.ndarray]:
    slabs = [np.empty(get_index_shape(index), tensor.dtype) for tensor in tensors]
    read_fused_parts(tensors, index, slabs)
    return slabs


def _clip_indices(indices: Iterable[Index], bounds: Index) -> list[Index]:
    """Returns the nonempty intersections of `indices` with `bounds`."""
    return [overlap for index in indices if (overlap := intersect_indices(index, bounds))]


def _are_scales_finite(outputs: Sequence[ShardBuffers], mode: str) -> bool:
    """Checks scales, biases or divisors. A uint8 scale is an MXFP4 exponent or an E4M3 float."""

    def is_buffer_finite(buffer: np.ndarray) -> bool:
        if buffer.dtype != np.uint8:
            return bool(np.isfinite(buffer).all())
        if mode == "mxfp4":
            return buffer.max() <= _MAX_MXFP4_EXPONENT
        return (buffer & _FLOAT8_NAN_BITS).max() < _FLOAT8_NAN_BITS

    return all(is_buffer_finite(buffer) for shards in outputs for buffer in shards.buffers.values())


def _allocate_aligned_buffer(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Returns aligned zeros. A large buffer uses huge pages, since TLB misses slow down decode."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < _HUGE_PAGE_BYTES or sys.platform != "linux":
        memory = np.zeros(byte_count + _BUFFER_ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _BUFFER_ALIGNMENT
    else:
        mapping = mmap.mmap(-1, byte_count + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        memory = np.frombuffer(mapping, np.uint8)
        start = -memory.ctypes.data % _HUGE_PAGE_BYTES
        with contextlib.suppress(OSError):  # the Linux kernel may be built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, byte_count)
    return memory[start : start + byte_count].view(dtype).reshape(shape)
