"""The tensorstore format: `tensorstore_index.json`, and a zarr v2 array for each of its entries.

EasyDeL also writes a `model_structure.json`. It contains pickles, and is never opened.
"""

import functools
import math
import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import tensorstore as ts

from moejax.checkpoint.formats import zarr
from moejax.checkpoint.formats.base import ArraySpec, ArrayWriter, CheckpointIndex, WritableFormat
from moejax.checkpoint.sources import TensorStoreArray
from moejax.checkpoint.tensor import LazyTensor
from moejax.errors import MoejaxError
from moejax.files.atomic import list_files
from moejax.files.bucket import WritablePath
from moejax.files.io import (
    check_file_exists,
    check_not_lfs_pointer,
    encode_json,
    read_json,
    read_range,
)
from moejax.files.paths import StoragePath, is_remote, validate_relative_path
from moejax.utils.concurrency import map_items_in_threads
from moejax.utils.indexing import Shape

INDEX_FILE = "tensorstore_index.json"
PREFIX = "model"  # optimizer state has a different prefix

_OUTPUT_NAME = re.compile(rf"{re.escape(INDEX_FILE)}|{PREFIX}/.+/(\.zarray|[0-9]+(\.[0-9]+)*)")
_EASYDEL_FILES = ("model_structure.json", "checkpoint_metadata.json")
_CHUNK_KEY = re.compile(r"[0-9]+([./][0-9]+)*")


class TensorStoreFormat(WritableFormat):
    name = "tensorstore"

    def detect_format(self, directory: StoragePath, file: StoragePath | None) -> bool:
        return (directory / INDEX_FILE).exists()

    def list_required_files(self, directory: StoragePath, file: StoragePath | None) -> list[str]:
        return [INDEX_FILE, f"{PREFIX}/*"]

    def read_index(self, directory: StoragePath, file: StoragePath | None) -> CheckpointIndex:
        index_file = directory / INDEX_FILE
        index = read_json(index_file)
        try:
            entries_by_prefix = index.get("prefixes") or {PREFIX: index["arrays"]}
            arrays = [
                (entry["path"], tuple(map(int, entry["shape"])), np.dtype(entry["dtype"]))
                for entries in entries_by_prefix.values()
                for entry in entries
            ]
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise MoejaxError(
                f"{index_file} must list each array's path, shape and dtype under "
                f"prefixes.{PREFIX} ({error!r})"
            ) from error
        tensors = {}
        for name, shape, dtype in arrays:
            validate_relative_path(name, index_file)
            opener = functools.cache(functools.partial(_open_array, directory, name, shape, dtype))
            tensors[name] = LazyTensor(name, shape, dtype, opener, is_remote(directory))
        return CheckpointIndex(tensors)

    def create_writer(
        self, directory: WritablePath, arrays: Mapping[str, ArraySpec]
    ) -> ArrayWriter:
        return TensorStoreWriter(directory, arrays)

    def check_chunks(
        self,
        directory: WritablePath,
        tensors: Mapping[str, LazyTensor],
        arrays: Mapping[str, ArraySpec],
    ) -> None:
        map_items_in_threads(lambda tensor: tensor.open(), tensors.values(), zarr.MAX_WORKERS)
        existing_keys = set(list_files(directory))
        for name, array in arrays.items():
            for indices in zarr.iter_chunk_indices(array):
                key = f"{name}/{'.'.join(indices) or '0'}"
                if key not in existing_keys:
                    raise MoejaxError(f"the chunk {key} is missing")

    def select_owned_files(self, directory: WritablePath, names: Collection[str]) -> set[str]:
        """Selects from `names` the index, and the metadata and chunks of the arrays that it lists.

        Arrays outside `PREFIX` are optimizer state, which no save would write again.
        """
        tensors = self.read_index(directory, None).tensors
        model_tensors = [tensors[name] for name in tensors if name.startswith(f"{PREFIX}/")]
        read_grid_shape = functools.partial(_read_grid_shape, directory)
        grid_shapes = map_items_in_threads(read_grid_shape, model_tensors, zarr.MAX_WORKERS)
        grids = {
            PurePosixPath(tensor.name): grid_shape
            for tensor, grid_shape in zip(model_tensors, grid_shapes, strict=True)
        }
        owned_names = {INDEX_FILE, *_EASYDEL_FILES}
        for path in grids:
            owned_names |= {f"{path}/.zarray", f"{path}/.zattrs"}
            owned_names |= {f"{ancestor}/" for ancestor in (path, *path.parents)}

        def is_chunk(path: PurePosixPath) -> bool:
            return any(
                _is_chunk_in_grid(str(path.relative_to(parent)), grids[parent])
                for parent in path.parents
                if parent in grids
            )

        return {name for name in names if name in owned_names or is_chunk(PurePosixPath(name))}

    def is_output_name(self, name: str) -> bool:
        return bool(_OUTPUT_NAME.fullmatch(name))


class TensorStoreWriter(zarr.ZarrWriter):
    """Writes the tensorstore format. Every array name must start with `PREFIX`."""

    def __init__(self, directory: WritablePath, arrays: Mapping[str, ArraySpec]) -> None:
        def build_spec(name: str, chunk_shape: list[int]) -> tuple[dict[str, Any], ts.KvStore.Spec]:
            metadata = {"chunks": chunk_shape, "compressor": {"id": "zstd", "level": 1}}
            array_directory = directory / validate_relative_path(name, "the checkpoint")
            return {"driver": "zarr", "metadata": metadata}, zarr.get_kvstore_spec(array_directory)

        super().__init__(arrays, build_spec)
        self._directory = directory
        self._arrays = arrays

    def finish(self) -> None:
        entries = []
        for name in sorted(self._arrays, key=_get_natural_sort_key):
            array = self._arrays[name]
            entries.append({"path": name, "shape": array.shape, "dtype": array.dtype.name})
        index = {"format": "tensorstore", "version": "moejax", "prefixes": {PREFIX: entries}}
        (self._directory / INDEX_FILE).write_bytes(encode_json(index))


def _open_array(
    directory: StoragePath, name: str, shape: Shape, dtype: np.dtype
) -> TensorStoreArray:
    """Opens the array `name`, and checks it against the `shape` and `dtype` in the index."""
    array_directory = directory / name
    if not is_remote(array_directory):
        first_chunk_key = ".".join("0" * len(shape)) or "0"
        for file in (array_directory / ".zarray", array_directory / first_chunk_key):
            if file.is_symlink() or file.exists():
                check_file_exists(file)
                check_not_lfs_pointer(file, read_range(file, 0, 32, allow_partial=True))
    missing_message = (
        f"{name} is in the index, but {array_directory / '.zarray'} is missing: "
        "was it copied without its dotfiles?"
    )
    array = zarr.open_array(name, "zarr", zarr.get_kvstore_spec(array_directory), missing_message)
    if array.store.shape != shape or array.store.dtype.numpy_dtype != dtype:
        raise MoejaxError(
            f"{name} is stored as {array.store.dtype.name}{list(array.store.shape)}, "
            f"but the index says {dtype}{list(shape)}"
        )
    return array


def _read_grid_shape(directory: WritablePath, tensor: LazyTensor) -> list[int]:
    """Returns the number of chunks along each axis, or an upper bound if `.zarray` is corrupt."""
    try:
        chunk_shape = read_json(directory / tensor.name / ".zarray")["chunks"]
        axes = zip(tensor.shape, chunk_shape, strict=True)
        grid_shape = [math.ceil(size / chunk_size) for size, chunk_size in axes]
    except MoejaxError, ArithmeticError, KeyError, TypeError, ValueError:
        grid_shape = list(tensor.shape)
    return grid_shape or [1]  # a scalar has the single key "0"


def _is_chunk_in_grid(key: str, grid_shape: list[int]) -> bool:
    indices = re.split("[./]", key) if _CHUNK_KEY.fullmatch(key) else []
    return len(indices) == len(grid_shape) and all(
        int(index) < count for index, count in zip(indices, grid_shape, strict=True)
    )


def _get_natural_sort_key(name: str) -> list[str]:
    """Returns a key that sorts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdecimal() else part for part in name.split("/")]
