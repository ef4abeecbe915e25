"""Writes a directory atomically, on disk or in a bucket, and deletes only what it replaces."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from moejax.errors import MoejaxError
from moejax.files import bucket_staging, paths, staging
from moejax.files.bucket import BucketPath, WritablePath
from moejax.files.bucket_staging import NEXT, REPLACING, WRITING, Contents
from moejax.files.paths import Source, StoragePath, is_remote
from moejax.files.source import parse_path

_FINDER_METADATA = ".DS_Store"  # macOS creates it in any directory that a user opens
_MAX_NAMES_SHOWN = 3


class Ownership(NamedTuple):
    """Identifies the files that belong to one type of saved directory, by their relative paths."""

    description: str  # "checkpoint" or "adapter", for error messages
    # Takes a directory with a complete save and file names, and returns the names that it owns.
    select_owned_files: Callable[[WritablePath, Collection[str]], set[str]]
    # Whether a save can write this name. An unfinished save has no index that lists its files.
    is_output_name: Callable[[str], bool]


def resolve_destination(destination: Source) -> WritablePath:
    """Parses `destination` as a bucket URL, or as a local path with its symlinks resolved."""
    path = parse_path(destination)
    if not is_remote(path):
        return path.resolve()
    # S3 stores such a key, and then cannot return it in a listing.
    if re.search(r"[\x00-\x1f]", path.key):
        raise MoejaxError(f"the destination {str(path)!r} must not contain control characters")
    return path


def resolve_committed_directory(directory: StoragePath) -> StoragePath:
    """Returns the directory that has the committed contents of `directory`.

    They are in a subdirectory during a replacement in a bucket. Local directories are checked too,
    because a downloaded copy of a bucket includes the marker.

    Raises:
        MoejaxError: If the first save to `directory` did not finish.
    """
    state = bucket_staging.read_save_marker(directory)
    if state is None:
        return directory
    if state == REPLACING:
        return directory / NEXT
    raise MoejaxError(f"{directory} contains a save that did not finish")


def list_files(directory: WritablePath) -> list[str]:
    """Lists the relative path of every file that replacing `directory` would affect."""
    if is_remote(directory):
        return bucket_staging.list_visible_keys(directory)
    return list(paths.walk_files(directory)) if directory.exists() else []


def check_destination(destination: WritablePath, ownership: Ownership, *, overwrite: bool) -> None:
    """Raises `MoejaxError` if an atomic write would reject `destination` or cannot write it."""
    with _translate_os_errors(destination):
        _check_destination_replaceable(destination, ownership, overwrite)
    if is_remote(destination):
        bucket_staging.check_write_access(destination)
    else:
        staging.check_write_access(destination)


@contextlib.contextmanager
def write_directory_atomically(
    destination: WritablePath, ownership: Ownership, *, overwrite: bool
) -> Iterator[WritablePath]:
    """Yields an empty directory, which becomes `destination` if the block raises no exception.

    With `overwrite`, an existing save is replaced, provided that it owns every file in
    `destination`. That is checked again before the commit, since a file can be added meanwhile.
    """
    check_replaceable = functools.partial(
        _check_destination_replaceable, destination, ownership, overwrite
    )
    with _translate_os_errors(destination):
        is_replacing = check_replaceable().is_committed
        if is_remote(destination):
            with bucket_staging.stage_directory(destination, check_replaceable) as bucket_directory:
                yield bucket_directory
        else:
            staging.check_write_access(destination)
            with staging.stage_directory(
                destination, lambda: is_replacing and check_replaceable().is_committed
            ) as directory:
                yield directory


def _check_destination_replaceable(
    destination: WritablePath, ownership: Ownership, overwrite: bool
) -> Contents:
    """Returns the contents of `destination`, or raises if a save must not delete them."""
    state = None
    if is_remote(destination):
        state = bucket_staging.read_save_marker(destination)
    else:
        staging.restore_interrupted_save(destination)
        _check_destination_renamable(destination)
    names = list_files(destination)
    if state == WRITING:
        owned_names = set(filter(ownership.is_output_name, names))
        _check_file_ownership(destination, names, owned_names, ownership)
        return Contents(owned_names, is_committed=False)
    if not names and state is None:
        return Contents((), is_committed=False)
    if not overwrite:
        raise MoejaxError(
            f"{destination} is not an empty directory; "
            "to replace it, pass overwrite=True (--overwrite)"
        )
    if is_remote(destination) and state is not None:
        owned_names = _check_unfinished_replacement(destination, names, ownership)
    else:
        owned_names = ownership.select_owned_files(destination, names)
        _check_file_ownership(destination, names, owned_names, ownership)
    return Contents(owned_names, is_committed=True)


def _check_destination_renamable(destination: Path) -> None:
    if os.path.lexists(destination) and not destination.is_dir():
        raise MoejaxError(f"{destination} is a file; the destination must be a directory")
    if destination.is_mount() or Path.cwd().is_relative_to(destination):
        raise MoejaxError(
            f"{destination} is a mount point or contains the working directory, so it cannot be "
            "replaced atomically: give a new directory inside it"
        )
    # The replaced copy could not be deleted, and would stay in the staging directory.
    for directory, _, _ in destination.walk():
        if not os.access(directory, os.W_OK):
            raise MoejaxError(f"cannot write {destination}: {directory} is write-protected")


def _check_unfinished_replacement(
    destination: BucketPath, names: Collection[str], ownership: Ownership
) -> set[str]:
    """Returns the `names` that belong to the old or the new save, or raises if others exist."""
    replaced_names = bucket_staging.read_replaced_keys(destination)
    if replaced_names is None:
        replaced_names = list(filter(ownership.is_output_name, names))
    resolve_committed_directory(destination)  # raises for any state other than REPLACING
    committed = destination / NEXT
    new_names = list_files(committed)
    owned_names = {*replaced_names, *new_names}.intersection(names)
    _check_file_ownership(destination, names, owned_names, ownership)
    if not new_names:
        raise MoejaxError(
            f"{destination} contains an unfinished overwrite, but {committed} is empty"
        )
    owned_new_names = ownership.select_owned_files(committed, new_names)
    _check_file_ownership(destination, new_names, owned_new_names, ownership)
    return owned_names


def _check_file_ownership(
    destination: WritablePath, names: Collection[str], owned_names: set[str], ownership: Ownership
) -> None:
    unowned_names = sorted(
        name for name in set(names) - owned_names if PurePosixPath(name).name != _FINDER_METADATA
    )
    if unowned_names:
        formatted_names = ", ".join(unowned_names[:_MAX_NAMES_SHOWN])
        if len(unowned_names) > _MAX_NAMES_SHOWN:
            formatted_names += f" and {len(unowned_names) - _MAX_NAMES_SHOWN} more"
        raise MoejaxError(
            f"overwriting {destination} would delete files that do not belong to the replaced "
            f"{ownership.description}: {formatted_names}. Move them, or give another destination."
        )


@contextlib.contextmanager
def _translate_os_errors(destination: WritablePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoejaxError(f"cannot write {destination}: {error.strerror or error}") from error
