"""The path types of all storage backends, and helpers for parsing and listing paths."""

import abc
import atexit
import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeIs

from moejax.errors import MoejaxError

_URL_PREFIX = re.compile(r"[A-Za-z][\w+.-]*://")
_SHARD_NAME = re.compile(r"(?P<prefix>.*-)\d{5}(?P<suffix>-of-(?P<count>\d{5})\.\w+)")
# tensorstore's file driver converts a backslash to a slash, accepts only UTF-8 (other bytes are
# surrogates in a Python string), and reserves the suffix of its lock files.
_TENSORSTORE_UNSUPPORTED = re.compile(r"[\\\ud800-\udfff]|\.__lock\Z")
# Orbax also passes its directory to glob unescaped, and then omits arrays from a checkpoint.
_ORBAX_UNSUPPORTED = re.compile(rf"{_TENSORSTORE_UNSUPPORTED.pattern}|[*?\[]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemotePath(abc.ABC):
    """A file or a directory in a remote key-value store.

    `/`, `name`, `parent`, `exists` and `read_bytes` behave as in `pathlib.Path`, so code that uses
    only those accepts any `StoragePath`. A storage backend implements the abstract methods.

    Attributes:
        key: The slash-separated path from the root of the store.
    """

    key: str = ""

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, key=f"{self.key}/{name}".lstrip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, key=self.key.rpartition("/")[0])

    @property
    def key_prefix(self) -> str:
        """The common prefix of the keys below this directory."""
        return (self / "").key

    @abc.abstractmethod
    def exists(self) -> bool:
        """Returns whether this is an existing file. It is false for a directory."""

    @abc.abstractmethod
    def list_keys(self) -> list[str]:
        """Returns the relative path of every file below this directory, at any depth."""

    @abc.abstractmethod
    def read_bytes(self) -> bytes:
        """Returns the content of this file."""

    @abc.abstractmethod
    def read_ranges(self, byte_ranges: Sequence[slice]) -> Iterator[bytes]:
        """Yields the content of each of `byte_ranges`, and transfers nothing else.

        A range past the end of the file is either shortened or raises `TruncatedFileError`.
        """

    def build_missing_error(self) -> MoejaxError:
        """Returns the error to raise if this file does not exist."""
        return MoejaxError(f"{self.name} is missing from {self.parent}")


StoragePath = Path | RemotePath
# What a user passes: a local path, a bucket URL or a Hub id.
Source = str | os.PathLike[str]


def is_remote(path: StoragePath) -> TypeIs[RemotePath]:
    return isinstance(path, RemotePath)


def is_url(source: Source) -> bool:
    return isinstance(source, str) and bool(_URL_PREFIX.match(source))


def validate_relative_path(name: Any, listed_in: StoragePath | Source) -> str:
    """Returns `name`, a path read from the untrusted file `listed_in`.

    Raises:
        MoejaxError: If `name` is not a relative path that stays within its directory.
    """
    parts = PurePosixPath(str(name).replace("\\", "/")).parts
    if not isinstance(name, str) or "\0" in name or ".." in parts or name.startswith("/"):
        raise MoejaxError(f"{listed_in} names {name!r}, which is outside its directory")
    return name


def expand_shard_names(name: str) -> list[str]:
    """Returns the names of all shards, given one such as `model-00002-of-00003.gguf`."""
    match = _SHARD_NAME.fullmatch(name)
    if not match:
        return [name]
    shard_numbers = range(1, int(match["count"]) + 1)
    return [f"{match['prefix']}{number:05}{match['suffix']}" for number in shard_numbers]


def parse_local_path(source: Source) -> Path:
    """Returns `source` as a path, with a leading `~` or `~user` expanded if that user exists."""
    try:
        encoded = os.fsencode(source)
    except (TypeError, UnicodeEncodeError) as error:
        raise MoejaxError(f"{source!r} is not a valid path: {error}") from None
    if b"\0" in encoded:
        raise MoejaxError(f"{source!r} is not a valid path: it contains a null byte")
    # Path.expanduser raises RuntimeError for a legal name such as `~backup`.
    return Path(os.path.expanduser(os.fsdecode(encoded)))


def walk_files(directory: Path) -> Iterator[str]:
    """Yields the relative path of every file below `directory`, including hidden files.

    Symlinks are not followed. An empty subdirectory or a symlink to a directory is yielded with a
    trailing slash.
    """
    for path in directory.iterdir():
        if not path.is_dir():
            yield path.name
        else:
            children = [] if path.is_symlink() else list(walk_files(path))
            yield from (f"{path.name}/{child}" for child in children or [""])


def get_tensorstore_path(path: Path) -> Path:
    """Returns an absolute path to the same location as `path` that tensorstore does not alter."""
    return _symlink_unsupported_components(path.resolve(), _TENSORSTORE_UNSUPPORTED)


def get_orbax_path(path: Path) -> Path:
    """Returns an absolute path to the same location as `path` that Orbax does not misread."""
    return _symlink_unsupported_components(path.resolve(), _ORBAX_UNSUPPORTED)


def _symlink_unsupported_components(path: Path, unsupported: re.Pattern[str]) -> Path:
    """Replaces the components of `path` up to the last `unsupported` one with a symlink to them.

    The symlink exists until the process exits.
    """
    for ancestor in (path, *path.parents):
        if unsupported.search(ancestor.name):
            link = _create_link_directory() / hashlib.sha256(bytes(ancestor)).hexdigest()
            if any(map(unsupported.search, link.parts)):
                raise MoejaxError(
                    f"{path} needs a temporary symlink without special characters, and "
                    f"TMPDIR={tempfile.gettempdir()!r} has special characters too: set it to /tmp"
                )
            with contextlib.suppress(FileExistsError):
                link.symlink_to(ancestor)
            return link / path.relative_to(ancestor)
    return path


@functools.cache
def _create_link_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="moejax-links-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
