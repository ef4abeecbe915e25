"""Replaces a bucket directory so that a reader finds either its old or its new contents.

A bucket has no rename, so a marker object records the state of an unfinished save:

- `WRITING`: a first save is writing to the directory itself, which is incomplete.
- `REPLACING`: the subdirectory `NEXT` is committed, and is being copied over the directory.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from moejax.errors import MoejaxError
from moejax.files.bucket import BucketPath
from moejax.files.io import read_json
from moejax.files.lease import Lease
from moejax.files.paths import StoragePath
from moejax.utils.concurrency import map_items_in_threads

NEXT = ".moejax-next"
WRITING = b"writing"
REPLACING = b"replacing"

_MARKER = ".moejax-unfinished"
_REPLACED_KEYS = ".moejax-replaced"  # in NEXT; the copy overwrites the index that lists these keys
_PROBE = ".moejax-probe"
_MAX_WORKERS = 4


class Contents(NamedTuple):
    """The existing files that a save to a destination would replace."""

    names: Collection[str]  # the files that the save may delete
    is_committed: bool  # false if there are none, or if they are left from an unfinished save


def read_save_marker(directory: StoragePath) -> bytes | None:
    """Returns the content of the marker in `directory`, or None if no save is unfinished."""
    marker = directory / _MARKER
    return marker.read_bytes() if marker.exists() else None


def list_visible_keys(directory: BucketPath) -> list[str]:
    """Lists the objects in `directory`, except below hidden names, which a save leaves in place."""
    return [key for key in directory.list_keys() if not key.startswith(".")]


def read_replaced_keys(directory: BucketPath) -> list[str] | None:
    """Returns the keys that the unfinished replacement deletes, or None if it recorded none."""
    return read_json(directory / NEXT / _REPLACED_KEYS, optional=True).get("keys")


def check_write_access(directory: BucketPath) -> None:
    """Raises `MoejaxError` unless an object can be created and deleted in `directory`."""
    (directory / _PROBE).write_bytes(b"")
    (directory / _PROBE).unlink()


@contextlib.contextmanager
def stage_directory(
    destination: BucketPath, check_destination: Callable[[], Contents]
) -> Iterator[BucketPath]:
    """Yields an empty directory, which becomes `destination` if the block raises no exception.

    `check_destination` returns the contents to delete, or raises to cancel the save.
    """
    marker = destination / _MARKER
    staging = destination / NEXT
    lease = Lease(destination)
    with lease.hold_lease():
        contents = check_destination()
        if read_save_marker(destination) == REPLACING:
            _finish_replacement(destination, contents.names, lease)
        _delete_keys(staging, staging.list_keys())
        if not contents.is_committed:
            marker.write_bytes(WRITING)
            _delete_keys(destination, contents.names)
            yield destination
            lease.renew_lease()
            marker.unlink()
            return
        try:
            yield staging
            replaced_keys = sorted(check_destination().names)
        except BaseException:
            with contextlib.suppress(MoejaxError):  # the next save retries
                lease.renew_lease()
                _delete_keys(staging, staging.list_keys())
            raise
        lease.renew_lease()
        (staging / _REPLACED_KEYS).write_bytes(json.dumps({"keys": replaced_keys}).encode())
        marker.write_bytes(REPLACING)
        _finish_replacement(destination, replaced_keys, lease)


def _finish_replacement(
    destination: BucketPath, replaced_keys: Collection[str], lease: Lease
) -> None:
    staging = destination / NEXT
    new_keys = list_visible_keys(staging)
    for key in new_keys:  # sequentially, because each object is held in memory
        (destination / key).write_bytes((staging / key).read_bytes())
    lease.renew_lease()
    _delete_keys(destination, set(replaced_keys) - set(new_keys))
    (destination / _MARKER).unlink()
    _delete_keys(staging, staging.list_keys())


def _delete_keys(directory: BucketPath, keys: Collection[str]) -> None:
    map_items_in_threads(BucketPath.unlink, [directory / key for key in keys], _MAX_WORKERS)
