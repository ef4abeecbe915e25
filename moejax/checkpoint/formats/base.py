"""The interface of a storage format.

To add a format, subclass `Format` or `WritableFormat` in a new module, and add an instance to
`registry.FORMATS`.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, TypedDict, runtime_checkable

import numpy as np

from moejax.checkpoint.tensor import LazyTensor
from moejax.files.bucket import WritablePath
from moejax.files.paths import StoragePath
from moejax.quant.tensor import QuantizedTensor
from moejax.utils.indexing import Index, Shape


class TensorHeader(TypedDict):
    """A tensor's entry in a `FileHeader`. `moejax inspect --json` prints these keys."""

    type: int  # the format's own dtype code
    offset: int  # in bytes, from the start of the data section
    size: int  # in bytes
    shape: list[int]  # in the format's own axis order
    dtype: str  # the name of `type`


@dataclasses.dataclass(frozen=True)
class FileHeader:
    """The header of a self-contained format.

    Attributes:
        version: The version of the format.
        metadata: The key-value pairs, which include the config and the tokenizer.
        tensors: The entry of each tensor by name, in file order.
    """

    version: int
    metadata: dict[str, Any]
    tensors: Mapping[str, TensorHeader]


@dataclasses.dataclass(frozen=True)
class CheckpointIndex:
    """What the headers of a checkpoint describe.

    Attributes:
        tensors: Every tensor by name. One with a native quantized dtype reads as floats.
        quantized: The lossless quantized form of those tensors that have one, by name.
        header: The header, if the format is self-contained.
    """

    tensors: Mapping[str, LazyTensor]
    quantized: Mapping[str, QuantizedTensor] = dataclasses.field(default_factory=dict)
    header: FileHeader | None = None


class ArraySpec(NamedTuple):
    """An array to be written, one chunk of `chunk_shape` at a time."""

    shape: Shape
    dtype: np.dtype
    chunk_shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Format(Protocol):
    """A readable storage format.

    In every method, `directory` is the checkpoint's directory, and `file` is the file in it that
    the user named, if any.
    """

    name: ClassVar[str]
    # Whether the header contains the config and the tokenizer. The directory may then be shared
    # with other models, so the files in it are not part of the checkpoint.
    is_self_contained: ClassVar[bool] = False
    # Whether `read_index` cannot read a Hub repository in place.
    index_needs_download: ClassVar[bool] = False
    # Whether a training step may store a checkpoint in a subdirectory, beside other items.
    has_step_items: ClassVar[bool] = False

    def detect_format(self, directory: StoragePath, file: StoragePath | None) -> bool:
        """Returns whether `directory` contains a checkpoint in this format."""

    def list_required_files(self, directory: StoragePath, file: StoragePath | None) -> list[str]:
        """Returns the relative paths to download from the Hub, in which `*` is a wildcard."""

    def read_index(self, directory: StoragePath, file: StoragePath | None) -> CheckpointIndex:
        """Reads the headers, and raises `MoejaxError` if they are missing or malformed."""

    def is_committed(self, directory: StoragePath) -> bool:
        """Returns False if the format's own writer has marked `directory` as unfinished."""
        return True

    def list_projector_files(self, directory: StoragePath) -> list[StoragePath]:
        """Returns the files in `directory` that store a vision encoder apart from its model."""
        return []


class ArrayWriter(Protocol):
    """Writes the arrays of one checkpoint."""

    def write_chunk(self, name: str, index: Index, values: np.ndarray) -> None:
        """Writes whole chunks of the array `name`. Calls may be concurrent and in any order."""

    def finish(self) -> None:
        """Writes the index, after every chunk has been written."""


@runtime_checkable
class WritableFormat(Format, Protocol):
    """A storage format that moejax can also write and overwrite."""

    def create_writer(
        self, directory: WritablePath, arrays: Mapping[str, ArraySpec]
    ) -> ArrayWriter:
        """Returns a writer of `arrays`, by name, into the empty `directory`."""

    def check_chunks(
        self,
        directory: WritablePath,
        tensors: Mapping[str, LazyTensor],
        arrays: Mapping[str, ArraySpec],
    ) -> None:
        """Raises `MoejaxError` unless every chunk of `arrays` was written. It decodes none.

        `tensors` is what `read_index` returned for `directory`.
        """

    def select_owned_files(self, directory: WritablePath, names: Collection[str]) -> set[str]:
        """Selects from `names` the files of the checkpoint, which an overwrite may delete."""

    def is_output_name(self, name: str) -> bool:
        """Returns whether a writer of this format can create the relative path `name`."""
