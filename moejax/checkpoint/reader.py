"""Opens a checkpoint of any format, and finds the config and tokenizer files that go with it."""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moejax.checkpoint.formats.base import CheckpointIndex, FileHeader, Format
from moejax.checkpoint.formats.registry import WRITABLE_FORMATS, find_format
from moejax.checkpoint.formats.tensorstore import INDEX_FILE
from moejax.checkpoint.metadata import METADATA_FILES, apply_metadata
from moejax.checkpoint.quantized import group_quantized_tensors
from moejax.checkpoint.tensor import LazyTensor, Weight
from moejax.errors import MoejaxError
from moejax.files.atomic import Ownership, resolve_committed_directory
from moejax.files.bucket import WritablePath
from moejax.files.hub import HubPath
from moejax.files.io import decode_json, list_directory, read_bytes
from moejax.files.paths import Source, StoragePath, is_remote
from moejax.files.source import resolve_source
from moejax.utils.concurrency import map_items_in_threads
from moejax.utils.memory import count_bytes

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
RECIPE_FILE = "quantization_recipe.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# The files that a save copies from the source checkpoint.
AUXILIARY_FILES = (GENERATION_CONFIG_FILE, *_PROCESSOR_FILES, *TOKENIZER_FILES)
_FORMAT_INDEPENDENT_FILES = (CONFIG_FILE, RECIPE_FILE, *AUXILIARY_FILES, *METADATA_FILES)

_STEP_NAME = re.compile(r"(?:[A-Za-z_]+[-_])?(\d+)")  # such as 1200, run-1200 or step_1200


class CheckpointReader:
    """An opened checkpoint. Each property reads only the headers that it needs, and no weights.

    Args:
        source: A local path, a bucket URL or a Hub id. For the directory of a training run, the
            latest committed step is opened.
        headers_only: Whether to leave the weights of a Hub repository undownloaded. They then
            cannot be read until `download_weights` is called.

    Attributes:
        directory: The directory that contains the weights.
        file: The file that `source` names, or None if it names a directory.
    """

    def __init__(self, source: Source, *, headers_only: bool = False) -> None:
        self.source = source
        self._headers_only = headers_only
        self._file_cache: dict[str, bytes | None] = {}
        directory, self.file = resolve_source(source)
        self.directory = resolve_committed_directory(directory)
        self._format = find_format(self.directory, self.file)
        if not self._format and (step_directory := _find_latest_step(self.directory)):
            self.directory = step_directory
            self._format = find_format(step_directory, None)

    @property
    def format(self) -> str | None:
        """The name of the storage format, or None if the directory has no weights."""
        return self._format.name if self._format else None

    @property
    def is_self_contained(self) -> bool:
        """Whether the header contains the config and the tokenizer, as in a GGUF file."""
        return self._format is not None and self._format.is_self_contained

    @functools.cached_property
    def index(self) -> CheckpointIndex:
        """The parsed headers. Those of a Hub repository may require downloading its weights."""
        directory = self._weights_directory
        file = directory / self.file.name if self.file else None
        return self._require_format().read_index(directory, file)

    @property
    def header(self) -> FileHeader | None:
        """The header of a self-contained format. For other formats it is None, with no I/O."""
        return self.index.header if self.is_self_contained else None

    @property
    def tensors(self) -> Mapping[str, LazyTensor]:
        """The tensors as they are stored, by name."""
        return self.index.tensors

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """The tensors by name, with those of each quantized weight grouped into one entry."""
        if self.is_self_contained:
            return {**self.tensors, **self.index.quantized}
        weights = apply_metadata(self._weights_directory, self.tensors)
        read_config = functools.cache(lambda: self.read_json(CONFIG_FILE))
        return group_quantized_tensors(weights, read_config)

    @property
    def dequantized_bits(self) -> dict[str, int]:
        """The code width of each tensor that is quantized in the file and read as floats."""
        if not self.header:
            return {}
        bits_by_name = {}
        for name, entry in self.header.tensors.items():
            stored_bits = 8 * entry["size"] / max(math.prod(entry["shape"]), 1)
            if stored_bits < 16 and name not in self.index.quantized:
                # The scales take up to one bit per weight.
                bits_by_name[name] = math.ceil(stored_bits) - 1
        return bits_by_name

    def get_stored_bytes(self, name: str) -> int:
        """Returns the size of the tensor `name` in storage, before any compression."""
        if self.header:
            return self.header.tensors[name]["size"]
        return count_bytes(self.tensors[name])

    def list_projector_files(self) -> list[StoragePath]:
        """Returns the files beside the model that may contain its vision encoder."""
        return self._format.list_projector_files(self.directory) if self._format else []

    def download_weights(self) -> None:
        """Makes the weights readable. Tensors obtained earlier from a Hub source are not."""
        if self._headers_only and isinstance(self.directory, HubPath):
            self._headers_only = False
            for cached_name in ("_weights_directory", "index", "weights"):
                vars(self).pop(cached_name, None)
            self._weights_directory = self._download_hub_weights(self.directory)

    def find_file(self, name: str) -> StoragePath | None:
        """Returns the path of an auxiliary file, or None if it does not exist.

        A dangling symlink counts as existing, so that reading it reports the cause.
        """
        for directory in self._search_directories:
            path = directory / name
            if path.exists() or (not is_remote(path) and path.is_symlink()):
                return path
        return None

    def read_files(self, names: Sequence[str]) -> dict[str, bytes]:
        """Returns the content of each of the auxiliary files `names` that exists, with caching."""

        def read_file(name: str) -> bytes | None:
            path = self.find_file(name)
            return read_bytes(path) if path else None

        uncached_names = [name for name in names if name not in self._file_cache]
        contents = map_items_in_threads(read_file, uncached_names, max_workers=len(names))
        self._file_cache.update(zip(uncached_names, contents, strict=True))
        return {name: content for name in names if (content := self._file_cache[name]) is not None}

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the JSON object in an auxiliary file, or an empty one if the file is missing."""
        return decode_json(self.read_files([name]).get(name, b"{}"), self.directory / name)

    @functools.cached_property
    def _search_directories(self) -> list[StoragePath]:
        """The directories that may contain auxiliary files, innermost first.

        The steps of a training run, and gpt-oss's `original`, use the files of their parent.
        """
        directory = self.directory if is_remote(self.directory) else self.directory.absolute()
        directories = [directory]
        has_step_items = self._format is not None and self._format.has_step_items
        if has_step_items and _STEP_NAME.fullmatch(directory.parent.name):
            directories.append(directory.parent)
        if _STEP_NAME.fullmatch(directories[-1].name) or directory.name == "original":
            directories.append(directories[-1].parent)
        return directories

    @functools.cached_property
    def _weights_directory(self) -> StoragePath:
        """`directory`, or its copy in the Hub's cache once the weights are needed."""
        needs_files = self._require_format().index_needs_download or not self._headers_only
        if isinstance(self.directory, HubPath) and needs_files:
            return self._download_hub_weights(self.directory)
        return self.directory

    def _download_hub_weights(self, directory: HubPath) -> StoragePath:
        patterns = self._require_format().list_required_files(directory, self.file)
        # Offline loads use the revision that was downloaded last, so it must be complete.
        self.read_files([CONFIG_FILE, *AUXILIARY_FILES])
        return directory.download_files([*patterns, *METADATA_FILES])

    def _require_format(self) -> Format:
        if not self._format:
            raise MoejaxError(
                f"{self.source} has no {INDEX_FILE}, and no safetensors, GGUF or Orbax files "
                "(pickled weights, such as pytorch_model.bin, are never loaded)"
            )
        return self._format


def _find_latest_step(directory: StoragePath) -> StoragePath | None:
    """Returns the subdirectory with the highest step number that has a committed checkpoint."""
    matches = filter(None, map(_STEP_NAME.fullmatch, list_directory(directory)))
    for match in sorted(matches, key=lambda match: int(match[1]), reverse=True):
        step_directory = directory / match[0]
        with contextlib.suppress(NotADirectoryError):
            format = find_format(step_directory, None)
            if format and format.is_committed(step_directory):
                return step_directory
    return None


def _select_owned_files(directory: WritablePath, names: Collection[str]) -> set[str]:
    """Selects from `names` the files of the checkpoint that a reader finds in `directory`."""
    owned_names = set(_FORMAT_INDEPENDENT_FILES)
    try:
        format = find_format(directory, None)
        if format and format.name in WRITABLE_FORMATS:
            owned_names |= WRITABLE_FORMATS[format.name].select_owned_files(directory, names)
    except MoejaxError as error:
        raise MoejaxError(f"cannot overwrite {directory}: {error}") from error
    if format is None:
        raise MoejaxError(
            f"{directory} contains no checkpoint, and only a checkpoint is overwritten"
        )
    return owned_names.intersection(names)


def _is_output_name(name: str) -> bool:
    return name in _FORMAT_INDEPENDENT_FILES or any(
        format.is_output_name(name) for format in WRITABLE_FORMATS.values()
    )


CHECKPOINT_OWNERSHIP = Ownership("checkpoint", _select_owned_files, _is_output_name)
