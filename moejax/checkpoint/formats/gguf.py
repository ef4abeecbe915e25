"""The GGUF format, in one file or several shards.

The header is parsed here, because the gguf package's reader needs the whole file on disk and takes
seconds to parse a vocabulary.
"""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from moejax.checkpoint.formats import gguf_blocks
from moejax.checkpoint.formats.base import CheckpointIndex, FileHeader, Format, TensorHeader
from moejax.checkpoint.sources import open_raw_array
from moejax.checkpoint.tensor import LazyTensor
from moejax.errors import MoejaxError, TruncatedFileError
from moejax.files.io import check_file_exists, check_not_lfs_pointer, list_directory, read_range
from moejax.files.paths import StoragePath, expand_shard_names, is_remote
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Shape
from moejax.utils.math import round_up
from moejax.utils.memory import count_bytes

# The `struct` format of each numeric metadata value type.
_NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_DEFAULT_ALIGNMENT = 32
_MAX_NDIM = 4
# Limits on what a corrupt header can claim.
_MAX_HEADER_BYTES = 1 << 27
_MAX_ENTRY_COUNT = 1 << 20
_INITIAL_READ_BYTES = 1 << 16
_PROJECTOR_MARKER = "mmproj"  # in the name of a file that stores a vision encoder


class GGUFFormat(Format):
    name = "gguf"
    is_self_contained = True

    def detect_format(self, directory: StoragePath, file: StoragePath | None) -> bool:
        return bool(_list_models(directory, file))

    def list_required_files(self, directory: StoragePath, file: StoragePath | None) -> list[str]:
        shard_names, *other_models = _list_models(directory, file)
        if other_models:
            raise MoejaxError(
                f"{directory} has several models: name one, such as {directory / shard_names[0]}"
            )
        return shard_names

    def list_projector_files(self, directory: StoragePath) -> list[StoragePath]:
        return [
            directory / name
            for name in list_directory(directory)
            if _PROJECTOR_MARKER in name and name.endswith(".gguf")
        ]

    def read_index(self, directory: StoragePath, file: StoragePath | None) -> CheckpointIndex:
        tensors: dict[str, LazyTensor] = {}
        quantized: dict[str, QuantizedTensor] = {}
        tensor_headers: dict[str, TensorHeader] = {}
        metadata: dict[str, Any] = {}
        for file_name in self.list_required_files(directory, file):
            path = directory / file_name
            try:
                header = _HeaderParser(path).parse_header()
                for info in header.tensor_infos:
                    if info.name in tensors:
                        raise ValueError(f"tensor {info.name!r} is listed twice")
                    shape = info.dimensions[::-1]
                    stored = _open_stored_tensor(path, info, header.data_start)
                    tensors[info.name] = gguf_blocks.decode_tensor(stored, info.ggml_type, shape)
                    if weight := gguf_blocks.repack_tensor(stored, info.ggml_type, shape):
                        quantized[info.name] = weight
                    tensor_headers[info.name] = TensorHeader(
                        type=info.ggml_type,
                        offset=info.offset,
                        size=count_bytes(stored),
                        shape=list(info.dimensions),
                        dtype=gguf_blocks.get_type_name(info.ggml_type),
                    )
            except (ValueError, RecursionError) as error:
                raise MoejaxError(f"invalid GGUF header in {path}: {error}") from error
            metadata = header.metadata | metadata  # the first shard takes precedence
        file_header = FileHeader(header.version, metadata, tensor_headers)
        return CheckpointIndex(tensors, quantized, file_header)


class _TensorInfo(NamedTuple):
    name: str
    dimensions: Shape  # innermost first, which is the reverse of numpy's order
    ggml_type: int
    offset: int  # from the start of the data section


class _ShardHeader(NamedTuple):
    version: int
    metadata: dict[str, Any]
    tensor_infos: list[_TensorInfo]
    data_start: int


def _list_models(directory: StoragePath, file: StoragePath | None) -> list[list[str]]:
    """Returns the shard names of each model. A projector counts only if `file` names it."""
    if file:
        names = [file.name]
    else:
        names = [name for name in list_directory(directory) if _PROJECTOR_MARKER not in name]
    models = {tuple(expand_shard_names(name)) for name in names if name.endswith(".gguf")}
    return [list(shard_names) for shard_names in sorted(models) if shard_names]


def _open_stored_tensor(path: StoragePath, info: _TensorInfo, data_start: int) -> LazyTensor:
    """Returns a tensor as it is in the file, where quantized rows are arrays of bytes."""
    shape, dtype = gguf_blocks.get_stored_layout(info.ggml_type, info.dimensions[::-1])
    opener = functools.partial(open_raw_array, path, data_start + info.offset, shape, dtype)
    return LazyTensor(info.name, shape, dtype, opener, is_remote(path), path.name)


class _HeaderParser:
    """Parses one file's header, whose length is unknown, through a buffer that grows on demand."""

    def __init__(self, path: StoragePath) -> None:
        check_file_exists(path)
        self._path = path
        self._position = 0
        self._buffer = read_range(path, 0, _INITIAL_READ_BYTES, allow_partial=True)
        check_not_lfs_pointer(path, self._buffer)

    def parse_header(self) -> _ShardHeader:
        """Returns the header, or raises `ValueError` if it is malformed."""
        magic = self._read_bytes(4)
        if magic != b"GGUF":
            raise ValueError(f"the file starts with {magic!r}, expected b'GGUF'")
        version, tensor_count, key_count = self._read_numbers("IQQ")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}; accepted: little-endian 2 and 3")
        if max(tensor_count, key_count) > _MAX_ENTRY_COUNT:
            raise ValueError(
                f"it lists {tensor_count} tensors and {key_count} keys, "
                f"expected at most {_MAX_ENTRY_COUNT} of each"
            )
        metadata = {}
        for _ in range(key_count):
            key = self._read_string()
            [value_type] = self._read_numbers("I")
            metadata[key] = self._read_value(value_type)
        tensor_infos = [self._read_tensor_info() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"general.alignment must be an integer >= 1, got {alignment!r}")
        return _ShardHeader(version, metadata, tensor_infos, round_up(self._position, alignment))

    def _read_tensor_info(self) -> _TensorInfo:
        name = self._read_string()
        [ndim] = self._read_numbers("I")
        if ndim > _MAX_NDIM:
            raise ValueError(f"tensor {name!r} has {ndim} axes, expected at most {_MAX_NDIM}")
        dimensions = self._read_numbers("Q" * ndim)
        ggml_type, offset = self._read_numbers("IQ")
        return _TensorInfo(name, dimensions, ggml_type, offset)

    def _read_value(self, value_type: int) -> Any:
        if value_type == _STRING_TYPE:
            return self._read_string()
        if value_type == _ARRAY_TYPE:
            return self._read_array()
        if value_type not in _NUMBER_FORMATS:
            raise ValueError(f"a metadata value has the unknown type {value_type}")
        number_format = _NUMBER_FORMATS[value_type]
        [number] = self._read_numbers(number_format)
        # The shortest decimal that rounds to a float32 is the value that its writer was given.
        return float(str(np.float32(number))) if number_format == "f" else number

    def _read_array(self) -> list[Any]:
        item_type, item_count = self._read_numbers("IQ")
        number_format = _NUMBER_FORMATS.get(item_type)
        # This rejects a corrupt count early. Any other item starts with at least 8 bytes.
        self._fill_buffer(item_count * (struct.calcsize(number_format) if number_format else 8))
        if number_format:
            return list(self._read_numbers(f"{item_count}{number_format}"))
        return [self._read_value(item_type) for _ in range(item_count)]

    def _read_string(self) -> str:
        length = int.from_bytes(self._read_bytes(8), "little")
        return self._read_bytes(length).decode(errors="replace")

    def _read_numbers(self, struct_format: str) -> tuple:
        little_endian_format = f"<{struct_format}"
        content = self._read_bytes(struct.calcsize(little_endian_format))
        return struct.unpack(little_endian_format, content)

    def _read_bytes(self, byte_count: int) -> bytes:
        self._fill_buffer(byte_count)
        self._position += byte_count
        return self._buffer[self._position - byte_count : self._position]

    def _fill_buffer(self, byte_count: int) -> None:
        """Extends the buffer to at least `byte_count` bytes past the current position."""
        required_size = self._position + byte_count
        size = len(self._buffer)
        if required_size <= size:
            return
        if required_size > _MAX_HEADER_BYTES:
            raise ValueError(f"its length exceeds {_MAX_HEADER_BYTES} bytes")
        stop = max(required_size, 4 * size)
        self._buffer += read_range(self._path, size, stop, allow_partial=True)
        if required_size > len(self._buffer):
            raise TruncatedFileError(f"{self._path} is truncated")
