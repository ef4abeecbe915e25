"""The Orbax format: a tree of zarr v2 or v3 arrays, with or without OCDBT.

It is read through tensorstore, so the devices and the sharding that it was saved from are
irrelevant.

VERSION-SENSITIVE: Orbax does not document `_METADATA` or `_CHECKPOINT_METADATA`. This module parses
and writes them by hand, because Orbax's own writer needs the whole tree in memory. They were last
compared with orbax-checkpoint 0.12.14. The tests restore what `OrbaxWriter` writes with the
installed Orbax, and read what that writes, so they fail if a release changes these files.
"""

import collections
import itertools
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

import tensorstore as ts

from moejax.checkpoint.formats import zarr
from moejax.checkpoint.formats.base import ArraySpec, ArrayWriter, CheckpointIndex, WritableFormat
from moejax.checkpoint.tensor import LazyTensor
from moejax.errors import MoejaxError
from moejax.files.bucket import WritablePath, format_error
from moejax.files.io import (
    check_file_exists,
    check_not_lfs_pointer,
    encode_json,
    list_directory,
    read_json,
    read_range,
)
from moejax.files.paths import StoragePath, is_remote, validate_relative_path
from moejax.utils.concurrency import map_items_in_threads

# VERSION-SENSITIVE: these six constants are private to Orbax.
_TREE_METADATA_FILE = "_METADATA"
_STEP_METADATA_FILE = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"
_ARRAY_VALUE_TYPES = ("jax.Array", "np.ndarray", "scalar")
_DICT_KEY_TYPE = 2  # KeyType.DICT
_HANDLER_CLASS = (
    "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
)

# OCDBT names its data files randomly, and its manifest does not list the superseded ones.
_OUTPUT_NAME = re.compile(
    rf"{_TREE_METADATA_FILE}|{_STEP_METADATA_FILE}|{re.escape(_COMMIT_FILE)}"
    r"|_sharding|array_metadatas/(process_[0-9]+)?"
    r"|(ocdbt\.process_[0-9]+/)?(manifest\.ocdbt|d/([0-9a-f]{32})?)"
)
_OPTIMIZER_KEYS = {"tx", "opt_state", "optimizer", "optimizer_state"}
# Each write stores new copies of its B-tree nodes and leaves the old ones, so nodes must be small.
_MAX_NODE_BYTES = 4096
# Without a cache, each read fetches and decodes its B-tree nodes again.
_NODE_CACHE_POOL = {"total_bytes_limit": 100 << 20}


class OrbaxFormat(WritableFormat):
    name = "orbax"
    index_needs_download = True  # the shapes are in each array's zarr metadata
    has_step_items = True

    def detect_format(self, directory: StoragePath, file: StoragePath | None) -> bool:
        marker_files = (_TREE_METADATA_FILE, _STEP_METADATA_FILE)
        return any((directory / name).exists() for name in marker_files)

    def list_required_files(self, directory: StoragePath, file: StoragePath | None) -> list[str]:
        return ["*"]

    def is_committed(self, directory: StoragePath) -> bool:
        """In a bucket, a step has its final name from the start, and gets its timestamp last."""
        step_metadata = read_json(directory / _STEP_METADATA_FILE, optional=True)
        return bool(step_metadata.get("commit_timestamp_nsecs", True))

    def read_index(self, directory: StoragePath, file: StoragePath | None) -> CheckpointIndex:
        """Reads one tree, or a `CheckpointManager` step, which has a subdirectory for each item.

        If a step has several trees, each tensor name starts with the name of its item.
        """
        if not self.is_committed(directory):
            raise MoejaxError(f"{directory} contains a save that did not finish")
        if (directory / _TREE_METADATA_FILE).exists():
            return CheckpointIndex(_read_tree(directory, prefix=""))
        items = [
            name
            for name in list_directory(directory)
            if (directory / name / _TREE_METADATA_FILE).exists()
        ]
        if not items:
            check_file_exists(directory / _TREE_METADATA_FILE)
        tensors: dict[str, LazyTensor] = {}
        for item in items:
            tensors |= _read_tree(directory / item, prefix=f"{item}/" if len(items) > 1 else "")
        return CheckpointIndex(tensors)

    def create_writer(
        self, directory: WritablePath, arrays: Mapping[str, ArraySpec]
    ) -> ArrayWriter:
        return OrbaxWriter(directory, arrays)

    def check_chunks(
        self,
        directory: WritablePath,
        tensors: Mapping[str, LazyTensor],
        arrays: Mapping[str, ArraySpec],
    ) -> None:
        kvstore = ts.KvStore.open(_open_ocdbt(directory)).result()

        def check_chunk(key: str) -> None:
            try:
                first_byte = kvstore.read(key, byte_range=slice(0, 1)).result().value
            except ValueError as error:
                raise MoejaxError(f"cannot read the chunk {key}: {format_error(error)}") from None
            if not first_byte:  # OCDBT returns an empty value for a key whose data file is missing
                raise MoejaxError(f"the chunk {key} is missing")

        keys = [
            "/".join((name.replace("/", "."), "c", *indices))
            for name, array in arrays.items()
            for indices in zarr.iter_chunk_indices(array)
        ]
        map_items_in_threads(check_chunk, keys, zarr.MAX_WORKERS)

    def select_owned_files(self, directory: WritablePath, names: Collection[str]) -> set[str]:
        """Selects from `names` the files of one OCDBT tree, which must have no optimizer state.

        That state shares its data files with the weights, and no save would write it again.
        """
        key_paths = _list_key_paths(read_json(directory / _TREE_METADATA_FILE), directory)
        if state_keys := _OPTIMIZER_KEYS.intersection(itertools.chain(*key_paths)):
            raise MoejaxError(
                f"it contains optimizer state under {min(state_keys)!r}, which would be lost: "
                "give another destination, or delete this one"
            )
        return set(filter(self.is_output_name, names))

    def is_output_name(self, name: str) -> bool:
        return bool(_OUTPUT_NAME.fullmatch(name))


class OrbaxWriter(zarr.ZarrWriter):
    """Writes what `StandardCheckpointer` would write, a chunk at a time."""

    def __init__(self, directory: WritablePath, arrays: Mapping[str, ArraySpec]) -> None:
        kvstore = _open_ocdbt(directory, config={"max_decoded_node_bytes": _MAX_NODE_BYTES})

        def build_spec(name: str, chunk_shape: list[int]) -> tuple[dict[str, Any], ts.KvStore.Spec]:
            metadata = {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
                "codecs": [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}],
            }
            return {"driver": "zarr3", "metadata": metadata}, kvstore / f"{name.replace('/', '.')}/"

        super().__init__(arrays, build_spec)
        self._directory = directory
        self._key_paths = [tuple(name.split("/")) for name in arrays]
        self._start_time_ns = time.time_ns()

    def finish(self) -> None:
        """Writes Orbax's private metadata files. VERSION-SENSITIVE: see the module docstring."""
        leaves = {
            str(key_path): {
                "key_metadata": [{"key": key, "key_type": _DICT_KEY_TYPE} for key in key_path],
                "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
            }
            for key_path in self._key_paths
        }
        tree_metadata = {
            "tree_metadata": leaves,
            "use_ocdbt": True,
            "use_zarr3": True,
            "store_array_data_equal_to_fill_value": True,
        }
        step_metadata = {
            "item_handlers": _HANDLER_CLASS,
            "init_timestamp_nsecs": self._start_time_ns,
            "commit_timestamp_nsecs": time.time_ns(),
        }
        (self._directory / _TREE_METADATA_FILE).write_bytes(encode_json(tree_metadata))
        (self._directory / _STEP_METADATA_FILE).write_bytes(encode_json(step_metadata))
        (self._directory / _COMMIT_FILE).write_bytes(b"")


def _list_key_paths(metadata: Mapping[str, Any], directory: StoragePath) -> list[tuple[str, ...]]:
    """Returns the keys that lead to each array, given the parsed tree metadata of `directory`."""
    try:
        return [
            tuple(str(entry["key"]) for entry in leaf["key_metadata"])
            for leaf in metadata["tree_metadata"].values()
            if leaf["value_metadata"]["value_type"] in _ARRAY_VALUE_TYPES
            # Old versions store such a value in a msgpack file instead.
            and not leaf["value_metadata"].get("skip_deserialize")
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise MoejaxError(
            f"{directory / _TREE_METADATA_FILE} does not describe a tree of arrays ({error!r})"
        ) from error


def _read_tree(directory: StoragePath, prefix: str) -> dict[str, LazyTensor]:
    """Opens every array of the tree in `directory`, and names it `prefix` plus its key path."""
    metadata_file = directory / _TREE_METADATA_FILE
    metadata = read_json(metadata_file)
    key_paths = _list_key_paths(metadata, directory)
    manifest_file = directory / "manifest.ocdbt"
    if metadata.get("use_ocdbt", manifest_file.exists()):
        check_file_exists(manifest_file)
        check_not_lfs_pointer(manifest_file, read_range(manifest_file, 0, 8, allow_partial=True))
        kvstore = _open_ocdbt(directory)
    else:
        kvstore = zarr.get_kvstore_spec(directory)
    driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
    zarr_file_name = "zarr.json" if driver == "zarr3" else ".zarray"
    is_sparse = not metadata.get("store_array_data_equal_to_fill_value")
    leaf_counts = collections.Counter(
        key_path[:length] for key_path in key_paths for length in range(1, len(key_path))
    )

    def open_tensor(key_path: tuple[str, ...]) -> LazyTensor:
        array_key = validate_relative_path(".".join(key_path), metadata_file)
        # NNX stores each variable as a subtree with a single leaf.
        if key_path[-1] in ("value", "raw_value") and leaf_counts[key_path[:-1]] == 1:
            key_path = key_path[:-1]
        name = prefix + "/".join(key_path)
        missing_message = f"{name} is in {metadata_file}, but its {zarr_file_name} is missing"
        array = zarr.open_array(
            name, driver, kvstore / f"{array_key}/", missing_message, is_sparse=is_sparse
        )
        dtype = array.store.dtype.numpy_dtype
        return LazyTensor(name, array.store.shape, dtype, lambda: array, is_remote(directory))

    tensors = map_items_in_threads(open_tensor, key_paths, zarr.MAX_WORKERS)
    return {tensor.name: tensor for tensor in tensors}


def _open_ocdbt(directory: StoragePath, **options: Any) -> ts.KvStore.Spec:
    """Returns the spec of the OCDBT store in `directory`. All its users share one node cache."""
    spec = {
        "driver": "ocdbt",
        "base": zarr.get_kvstore_spec(directory),
        "cache_pool": _NODE_CACHE_POOL,
        **options,
    }
    return ts.KvStore.open(ts.KvStore.Spec(spec)).result().spec(retain_context=True)
