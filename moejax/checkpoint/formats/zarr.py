"""Opens and writes zarr arrays, of which the tensorstore and Orbax formats consist."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorstore as ts

from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.sources import TensorStoreArray
from moejax.errors import MoejaxError
from moejax.files.bucket import BucketPath, describe_storage_failure, format_error
from moejax.files.paths import StoragePath, get_tensorstore_path, is_remote
from moejax.utils.indexing import Index
from moejax.utils.math import ceil_div

MAX_WORKERS = 32  # for requests that read only metadata
# A read decodes a whole chunk, so a corrupt chunk shape could exhaust memory. A chunk with more
# elements than this is rejected if it is also much larger than its array.
_MAX_OVERSIZED_CHUNK_ELEMENTS = 1 << 30


def get_kvstore_spec(directory: StoragePath) -> ts.KvStore.Spec:
    """Returns the spec of the key-value store of a local or bucket directory."""
    if isinstance(directory, BucketPath):
        return directory.kvstore.spec(retain_context=True)
    if is_remote(directory):
        raise MoejaxError(f"the weights of {directory} must be downloaded before they are read")
    # The staging directory is flushed once, before the commit, so no chunk needs its own fsync.
    path = f"{get_tensorstore_path(directory)}/"
    return ts.KvStore.Spec({"driver": "file", "path": path, "file_io_sync": False})


def open_array(
    name: str,
    driver: str,
    kvstore: ts.KvStore.Spec,
    missing_message: str,
    *,
    is_sparse: bool = False,
) -> TensorStoreArray:
    """Opens a zarr array for reading.

    Args:
        name: The name of the tensor, for error messages.
        driver: "zarr" for version 2, or "zarr3".
        kvstore: The location of the array.
        missing_message: The error message if the array's metadata does not exist.
        is_sparse: Whether a missing chunk reads as zeros. Otherwise reading it is an error.
    """
    spec = ts.Spec({"driver": driver, "fill_missing_data_reads": is_sparse})
    try:
        store = ts.open(spec, kvstore=kvstore, read=True).result()
    except ValueError as error:
        if "NOT_FOUND" in str(error):
            raise MoejaxError(missing_message) from None
        cause = describe_storage_failure(error) or format_error(error)
        raise MoejaxError(f"cannot open {name}: {cause}") from None
    chunk_shape = [size or 0 for size in store.chunk_layout.read_chunk.shape or ()]
    if math.prod(chunk_shape) > max(_MAX_OVERSIZED_CHUNK_ELEMENTS, 8 * math.prod(store.shape)):
        raise MoejaxError(
            f"{name} has the invalid chunk shape {chunk_shape} for shape {list(store.shape)}"
        )
    return TensorStoreArray(name, store)


def iter_chunk_indices(array: ArraySpec) -> Iterator[tuple[str, ...]]:
    """Yields the grid coordinates of each chunk of `array`, as they appear in zarr's keys."""
    axes = zip(array.shape, array.chunk_shape, strict=True)
    chunk_counts = [ceil_div(size, max(chunk_size, 1)) for size, chunk_size in axes]
    return itertools.product(*(map(str, range(count)) for count in chunk_counts))


class ZarrWriter:
    """Creates zarr arrays and writes their chunks. A subclass adds its format's index.

    Args:
        arrays: The arrays to create, by name.
        build_spec: Takes an array's name and chunk shape, and returns its tensorstore spec as JSON
            and its key-value store.
    """

    def __init__(
        self,
        arrays: Mapping[str, ArraySpec],
        build_spec: Callable[[str, list[int]], tuple[dict[str, Any], ts.KvStore.Spec]],
    ) -> None:
        futures = {}
        for name, array in arrays.items():
            spec, kvstore = build_spec(name, [max(size, 1) for size in array.chunk_shape])
            futures[name] = ts.open(
                ts.Spec(spec | {"store_data_equal_to_fill_value": True}),
                kvstore=kvstore,
                create=True,
                shape=array.shape,
                dtype=array.dtype,
            )
        self._stores = {name: _wait_for_write(name, future) for name, future in futures.items()}

    def write_chunk(self, name: str, index: Index, values: np.ndarray) -> None:
        target = self._stores[name][index]
        _wait_for_write(name, target.write(values, can_reference_source_data_indefinitely=True))


def _wait_for_write(name: str, future: ts.Future | ts.WriteFutures) -> Any:
    try:
        return future.result()
    except ValueError as error:
        cause = describe_storage_failure(error)
        if not cause:
            cause = format_error(error)
            if os_error := str(error).partition("[OS error")[2].partition("]")[0]:
                cause += f" (OS error{os_error})"
        raise MoejaxError(f"cannot write {name}: {cause}") from None
