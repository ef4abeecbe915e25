"""Reads and writes small files at any `StoragePath`, and reports failures as `MoejaxError`."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moejax.errors import MoejaxError, TruncatedFileError
from moejax.files.bucket import WritablePath
from moejax.files.paths import RemotePath, StoragePath, is_remote

_LFS_POINTER_PREFIX = b"version https://git-lfs"
_MIN_LFS_PREFIX_BYTES = 8
# aria2 writes the file in place, beside a control file. Other downloaders rename a temporary file.
_ARIA2_SUFFIX = ".aria2"
PARTIAL_DOWNLOAD_SUFFIXES = (".crdownload", ".incomplete", ".part")


def list_directory(directory: StoragePath) -> list[str]:
    """Returns the sorted names of the files and subdirectories, except for hidden ones."""
    keys = directory.list_keys() if is_remote(directory) else os.listdir(directory)
    return sorted({key.partition("/")[0] for key in keys if not key.startswith(".")})


def check_file_exists(path: StoragePath) -> None:
    """Raises `MoejaxError`, with the likely cause, if `path` is missing or partially downloaded."""
    if is_remote(path):
        if not path.exists():
            raise path.build_missing_error()
        return
    suffixes = (_ARIA2_SUFFIX,) if path.exists() else PARTIAL_DOWNLOAD_SUFFIXES
    if any(path.with_name(path.name + suffix).exists() for suffix in suffixes):
        raise MoejaxError(f"the download of {path} did not finish")
    if path.exists():
        return
    if path.is_symlink():
        raise MoejaxError(
            f"{path} is a symlink to {os.readlink(path)}, which is missing: "
            "copy a Hub cache with its symlinks followed, as cp -rL does"
        )
    raise MoejaxError(f"{path.name} is missing from {path.parent}")


def check_not_lfs_pointer(path: StoragePath | str, first_bytes: bytes) -> None:
    """Raises `MoejaxError` if `first_bytes`, at least 8 of them, start a Git LFS pointer."""
    prefix = first_bytes[: len(_LFS_POINTER_PREFIX)]
    if len(prefix) >= _MIN_LFS_PREFIX_BYTES and _LFS_POINTER_PREFIX.startswith(prefix):
        raise MoejaxError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull")


def read_range(path: StoragePath, start: int, stop: int, *, allow_partial: bool = False) -> bytes:
    """Returns bytes `start` to `stop` of a file.

    Raises:
        TruncatedFileError: If the file ends before `stop`, unless `allow_partial` is set.
        MoejaxError: If the file cannot be read.
    """
    if is_remote(path):
        content = _read_remote_range(path, start, stop, allow_partial)
    else:
        with _translate_read_errors(path), path.open("rb") as file:
            file.seek(start)
            content = file.read(stop - start)
    if len(content) < stop - start and not allow_partial:
        raise TruncatedFileError(f"{path} is truncated")
    return content


def _read_remote_range(path: RemotePath, start: int, stop: int, allow_partial: bool) -> bytes:
    try:
        [content] = path.read_ranges([slice(start, stop)])
    except TruncatedFileError:
        if not allow_partial:
            raise
        [content] = path.read_ranges([slice(start, None)])
    return content


def read_bytes(path: StoragePath) -> bytes:
    check_file_exists(path)
    with _translate_read_errors(path):
        return path.read_bytes()


def read_text(path: StoragePath) -> str:
    return decode_text(read_bytes(path), path)


def read_json(path: StoragePath, *, optional: bool = False) -> dict[str, Any]:
    """Returns the JSON object in a file. With `optional`, a missing file is an empty object."""
    if optional and not path.exists():
        return {}
    return decode_json(read_bytes(path), path)


def read_json_lines(path: StoragePath) -> Iterator[tuple[str, Any]]:
    """Yields the source location and the value of each non-blank line of a JSON Lines file."""
    # Only "\n" ends a record: `splitlines` also splits at characters that JSON strings may contain.
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            source_location = f"{path}, line {line_number}"
            try:
                yield source_location, json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise MoejaxError(f"{source_location} is not valid JSON: {reason}") from error


def decode_text(content: bytes, path: StoragePath | str) -> str:
    """Decodes UTF-8, without a byte order mark or CRLF. `path` appears in error messages."""
    check_not_lfs_pointer(path, content)
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise MoejaxError(
            f"cannot read {path} as UTF-8 text, at line {line_number}: {error}"
        ) from error


def decode_json(content: bytes, path: StoragePath | str) -> dict[str, Any]:
    """Decodes a JSON object. `path` appears in error messages."""
    try:
        value = json.loads(decode_text(content, path))
    except (ValueError, RecursionError) as error:
        raise MoejaxError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise MoejaxError(f"{path} must contain a JSON object")
    return value


def encode_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def drop_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `mapping` without its None values, which is how exported tables store empty cells."""
    return {key: value for key, value in mapping.items() if value is not None}


def write_bytes(path: WritablePath, content: bytes) -> None:
    """Writes a file, and creates its parent directory if that is local and missing."""
    if not is_remote(path):
        path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)


@contextlib.contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Holds an exclusive lock on `path`, or raises `MoejaxError` if another process holds it."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MoejaxError(f"another run is still writing {path}") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


@contextlib.contextmanager
def _translate_read_errors(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoejaxError(f"cannot read {path}: {error}") from error
