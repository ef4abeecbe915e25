"""The Hugging Face safetensors format, in one file or several shards.

The safetensors library is not used, because it opens only complete local files and writes only
tensors that are all in memory.
"""

import collections
import dataclasses
import functools
import json
import math
import re
import threading
from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np

from moejax.checkpoint.formats.base import ArraySpec, ArrayWriter, CheckpointIndex, WritableFormat
from moejax.checkpoint.sources import open_raw_array
from moejax.checkpoint.tensor import LazyTensor
from moejax.errors import MoejaxError
from moejax.files.bucket import WritablePath
from moejax.files.io import (
    PARTIAL_DOWNLOAD_SUFFIXES,
    check_file_exists,
    check_not_lfs_pointer,
    encode_json,
    list_directory,
    read_json,
    read_range,
)
from moejax.files.paths import StoragePath, expand_shard_names, is_remote, validate_relative_path
from moejax.utils.concurrency import map_items_in_threads
from moejax.utils.indexing import Index
from moejax.utils.math import round_up

MAX_SHARD_BYTES = 1 << 30  # a larger tensor gets a shard of its own
DTYPES = {
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"model-+[0-9]+-of-(?P<count>[0-9]+)\.safetensors")
# A weight file, or the temporary file of an unfinished download of one.
_DOWNLOAD_NAME = re.compile(
    rf"(?P<name>.*\.safetensors)({'|'.join(map(re.escape, PARTIAL_DOWNLOAD_SUFFIXES))})?"
)
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_MAX_HEADER_BYTES = 100_000_000  # from the format's specification
_MAX_WORKERS = 32


class SafetensorsFormat(WritableFormat):
    name = "safetensors"

    def detect_format(self, directory: StoragePath, file: StoragePath | None) -> bool:
        return bool(_list_weight_files(directory, file))

    def list_required_files(self, directory: StoragePath, file: StoragePath | None) -> list[str]:
        return [_INDEX_FILE, *_list_weight_files(directory, file)]

    def read_index(self, directory: StoragePath, file: StoragePath | None) -> CheckpointIndex:
        paths = [directory / name for name in _list_weight_files(directory, file)]
        tensors: dict[str, LazyTensor] = {}
        for file_tensors in map_items_in_threads(read_header, paths, _MAX_WORKERS):
            for tensor in file_tensors:
                if tensor.name in tensors:
                    raise MoejaxError(
                        f"{tensor.name} is in {tensor.file_name} "
                        f"and also in {tensors[tensor.name].file_name}"
                    )
                tensors[tensor.name] = tensor
        return CheckpointIndex(tensors)

    def create_writer(
        self, directory: WritablePath, arrays: Mapping[str, ArraySpec]
    ) -> ArrayWriter:
        return SafetensorsWriter(directory, arrays)

    def check_chunks(
        self,
        directory: WritablePath,
        tensors: Mapping[str, LazyTensor],
        arrays: Mapping[str, ArraySpec],
    ) -> None:
        """Raises `MoejaxError` unless each file is long enough for the `tensors` in its header."""
        data_sizes: collections.Counter[str] = collections.Counter()
        for name, tensor in tensors.items():
            data_sizes[str(tensor.file_name)] += arrays[name].nbytes
        for file_name, data_size in data_sizes.items():
            path = directory / file_name
            header_size = int.from_bytes(read_range(path, 0, _LENGTH_BYTES), "little")
            file_size = _LENGTH_BYTES + header_size + data_size
            read_range(path, file_size - 1, file_size)

    def select_owned_files(self, directory: WritablePath, names: Collection[str]) -> set[str]:
        """Selects from `names` the files of the one model that `read_index` would open."""
        indexed_names = {
            name for name in _read_indexed_files(directory) if name.endswith(".safetensors")
        }.intersection(names)
        if _SINGLE_FILE in names:
            # An index that lists other existing files belongs to a second model.
            owns_index = indexed_names <= {_SINGLE_FILE}
            return {_SINGLE_FILE, _INDEX_FILE} if owns_index else {_SINGLE_FILE}
        if _INDEX_FILE in names:
            return {_INDEX_FILE, *indexed_names}
        shard_matches = filter(None, map(_SHARD_NAME.fullmatch, names))
        shard_counts = {match[0]: match["count"] for match in shard_matches}
        return set(shard_counts) if len(set(shard_counts.values())) == 1 else set()

    def is_output_name(self, name: str) -> bool:
        return name in (_INDEX_FILE, _SINGLE_FILE) or bool(_SHARD_NAME.fullmatch(name))


def read_header(path: StoragePath) -> list[LazyTensor]:
    """Returns the tensors of one safetensors file, in file order."""
    check_file_exists(path)
    length_bytes = read_range(path, 0, _LENGTH_BYTES)
    check_not_lfs_pointer(path, length_bytes)
    header_size = int.from_bytes(length_bytes, "little")
    data_start = _LENGTH_BYTES + header_size
    tensors = []
    try:
        if not _LENGTH_BYTES < data_start <= _MAX_HEADER_BYTES:
            raise ValueError(f"its length is {header_size}, expected 1 to {_MAX_HEADER_BYTES}")
        header = json.loads(read_range(path, _LENGTH_BYTES, data_start))
        header.pop("__metadata__", None)
        offset = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise ValueError(f"tensor {name!r} has the unknown dtype {entry['dtype']}")
            shape = tuple(map(int, entry["shape"]))
            dtype = DTYPES[entry["dtype"]]
            opener = functools.partial(open_raw_array, path, data_start + offset, shape, dtype)
            tensors.append(LazyTensor(name, shape, dtype, opener, is_remote(path), path.name))
            expected_offsets = [offset, offset + math.prod(shape) * dtype.itemsize]
            if entry["data_offsets"] != expected_offsets:
                raise ValueError(
                    f"tensor {name!r} has data_offsets={entry['data_offsets']!r:.80}, "
                    f"expected {expected_offsets} for shape={list(shape)} and dtype={dtype}"
                )
            offset = expected_offsets[1]
    except (
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        raise MoejaxError(f"invalid safetensors header in {path}: {error}") from error
    return tensors


def _list_weight_files(directory: StoragePath, file: StoragePath | None) -> list[str]:
    """Returns the relative paths of the model's files.

    The order of preference is transformers', so that an adapter beside the model is ignored: the
    single file, then the files in the index, then every safetensors file.
    """
    has_single_file = (directory / _SINGLE_FILE).exists()
    names = [_SINGLE_FILE] if has_single_file else _read_indexed_files(directory)
    if names:
        names_other_file = file and file.name.endswith(".safetensors") and file.name not in names
        return [file.name] if file and names_other_file else names
    matches = filter(None, map(_DOWNLOAD_NAME.fullmatch, list_directory(directory)))
    names = sorted({match["name"] for match in matches})
    if any("-00000-of-" in name for name in names):  # gpt-oss numbers its shards from 0
        return names
    # Including absent shards makes reading report them as missing.
    return sorted({shard_name for name in names for shard_name in expand_shard_names(name)})


def _read_indexed_files(directory: StoragePath) -> list[str]:
    """Returns the files that the index in `directory` lists, or none if there is no index."""
    index_file = directory / _INDEX_FILE
    weight_map = read_json(index_file, optional=True).get("weight_map") or {}
    if not isinstance(weight_map, dict):
        raise MoejaxError(f"the weight_map of {index_file} must be an object")
    return sorted({validate_relative_path(name, index_file) for name in weight_map.values()})


@dataclasses.dataclass
class _OutputFile:
    """A file that is being written.

    Attributes:
        header: The bytes that precede the data.
        offsets: The position of each array in the file, by name.
        unwritten_bytes: For a bucket, the size of the data that has not been received yet.
        buffer: For a bucket, the content, from the first write until the upload.
    """

    path: WritablePath
    header: bytes
    offsets: dict[str, int]
    unwritten_bytes: int
    buffer: bytearray | None = None


class SafetensorsWriter:
    """Writes safetensors files. Each chunk must consist of entire rows of its array.

    An object in a bucket cannot be written in parts, so it is buffered until it is complete.
    """

    def __init__(self, directory: WritablePath, arrays: Mapping[str, ArraySpec]) -> None:
        self._directory = directory
        self._total_bytes = sum(array.nbytes for array in arrays.values())
        self._lock = threading.Lock()
        self._files_by_array: dict[str, _OutputFile] = {}
        shards = _split_arrays_into_shards(arrays)
        self._is_sharded = len(shards) > 1
        for number, shard in enumerate(shards, 1):
            shard_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            file = _plan_shard_file(
                directory / (shard_name if self._is_sharded else _SINGLE_FILE), shard
            )
            self._files_by_array |= dict.fromkeys(shard, file)
            if not is_remote(directory) or not file.unwritten_bytes:
                file.path.write_bytes(file.header)

    def write_chunk(self, name: str, index: Index, values: np.ndarray) -> None:
        file = self._files_by_array[name]
        content = values.reshape(-1).view(np.uint8)
        offset = file.offsets[name]
        if index:
            offset += index[0].start * values[:1].nbytes
        if not is_remote(file.path):
            with open(file.path, "r+b") as stream:
                stream.seek(offset)
                stream.write(content.data)
            return
        with self._lock:
            if file.buffer is None:
                file.buffer = bytearray(len(file.header) + file.unwritten_bytes)
                file.buffer[: len(file.header)] = file.header
            file.buffer[offset : offset + len(content)] = content.data
            file.unwritten_bytes -= len(content)
            if not file.unwritten_bytes:
                file_content = bytes(file.buffer)
                file.buffer = None
                file.path.write_bytes(file_content)

    def finish(self) -> None:
        if self._is_sharded:
            files = self._files_by_array
            index = {
                "metadata": {"total_size": self._total_bytes},
                "weight_map": {name: files[name].path.name for name in sorted(files)},
            }
            (self._directory / _INDEX_FILE).write_bytes(encode_json(index))


def _split_arrays_into_shards(arrays: Mapping[str, ArraySpec]) -> list[dict[str, ArraySpec]]:
    """Splits `arrays`, in order, into groups of at most `MAX_SHARD_BYTES`."""
    shards: list[dict[str, ArraySpec]] = [{}]
    shard_bytes = 0
    for name, array in arrays.items():
        if array.dtype not in DTYPE_NAMES:
            raise MoejaxError(f"{name} has dtype {array.dtype}, which safetensors does not support")
        if shards[-1] and shard_bytes + array.nbytes > MAX_SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = array
        shard_bytes += array.nbytes
    return shards


def _plan_shard_file(path: WritablePath, arrays: Mapping[str, ArraySpec]) -> _OutputFile:
    """Builds the header of a file. Wider dtypes come first, so that every array is aligned."""
    entries: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    data_bytes = 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        entries[name] = {
            "dtype": DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": [data_bytes, data_bytes + array.nbytes],
        }
        data_bytes += array.nbytes
    encoded = json.dumps(entries, separators=(",", ":")).encode()
    encoded = encoded.ljust(round_up(len(encoded), 8))
    header = len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded
    offsets = {name: len(header) + entries[name]["data_offsets"][0] for name in arrays}
    return _OutputFile(path, header, offsets, data_bytes)
