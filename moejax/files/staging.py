"""Replaces a local directory atomically, and recovers from a process killed at any point.

A save to `NAME` uses a staging directory beside it, `.NAME.partial-*`, which contains:

- `lock`, which the saving process keeps locked.
- `new`, the directory being written. After an atomic exchange it is the replaced directory.
- `old`, the replaced directory, on a file system with no atomic exchange.

`old` and `new` both exist only between the two renames of a replacement. `old` is then the only
committed copy, and is moved back. In every other state an abandoned staging directory is garbage.
"""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from moejax.errors import MoejaxError

_NEW = "new"
_OLD = "old"
_LOCK = "lock"
_MAX_NAME_BYTES = 255 - len("..partial-01234567")
_RENAME_EXCHANGE = 2  # also the value of macOS's RENAME_SWAP
_AT_FDCWD = -100
_DIRECTORY_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)


@contextlib.contextmanager
def stage_directory(destination: Path, check_destination: Callable[[], bool]) -> Iterator[Path]:
    """Yields an empty directory, which becomes `destination` if the block raises no exception.

    `check_destination` is called just before the commit. It returns whether `destination` has
    contents to replace, or raises to cancel the commit.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _open_staging_directory(destination) as staging:
        new_directory = staging / _NEW
        new_directory.mkdir()
        yield new_directory
        for path in (*new_directory.rglob("*"), new_directory):
            _fsync_path(path)
        if check_destination():
            shutil.copymode(destination, new_directory)
            _replace_directory(destination, staging)
        elif not _try_rename_directory(new_directory, destination):
            raise MoejaxError(f"another process wrote {destination} first")
        _fsync_path(destination.parent)
    _remove_abandoned_directories(destination, committed=True)


def check_write_access(path: Path) -> None:
    """Raises `MoejaxError` unless the absolute `path` and its missing parents can be created.

    Permission bits do not reveal a read-only mount, a full disk or an invalid name, so this creates
    the same names and a file inside a staging directory, and removes them again.
    """
    ancestors = (path, *path.parents)
    topmost = next(ancestor for ancestor in ancestors if os.path.lexists(ancestor.parent))
    try:
        with _open_staging_directory(topmost) as staging:
            directory = staging / _NEW / path.relative_to(topmost.parent)
            directory.mkdir(parents=True)
            (directory / "probe").write_bytes(b"0")
    except OSError as error:
        raise MoejaxError(
            f"cannot write {path}: creating it in {topmost.parent} failed: {error.strerror}"
        ) from error


def restore_interrupted_save(destination: Path) -> None:
    """Moves `destination` back if a replacement was killed between its two renames."""
    for staging in filter(_has_interrupted_rename, _list_staging_directories(destination)):
        try:
            with open(staging / _LOCK, "ab") as lock:
                _wait_for_lock(lock.fileno())  # a live process is about to do the second rename
                _restore_old_directory(staging, destination)
        except FileNotFoundError:  # another process has recovered it
            continue
        except OSError as error:
            raise MoejaxError(
                f"an interrupted overwrite left {destination} in {staging / _OLD}, "
                f"and moving it back failed: {error.strerror}"
            ) from error


@contextlib.contextmanager
def _open_staging_directory(destination: Path) -> Iterator[Path]:
    """Yields a new, locked staging directory for `destination`, and removes it afterwards."""
    _remove_abandoned_directories(destination, committed=False)
    while True:
        staging = _generate_staging_path(destination)
        staging.mkdir(mode=0o700)
        try:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(FileNotFoundError):
                    lock = stack.enter_context(open(staging / _LOCK, "ab"))
                    _wait_for_lock(lock.fileno())
                # Until it is locked, another process can mistake it for abandoned and remove it.
                if staging.exists():
                    yield staging
                    return
        finally:
            with contextlib.suppress(OSError):  # the next save retries
                _remove_staging_directory(staging, destination, committed=False)


def _remove_abandoned_directories(destination: Path, *, committed: bool) -> None:
    """Removes the staging directories of dead processes.

    `committed` says that this process has just written `destination`.
    """
    for staging in _list_staging_directories(destination):
        with contextlib.suppress(OSError):
            with open(staging / _LOCK, "ab") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                except OSError:
                    # Without locks a live process is indistinguishable from a dead one, so
                    # the first process to commit cancels the others.
                    if not committed:
                        continue
                # After this rename, a live owner cannot commit a half-deleted directory.
                claimed = staging.rename(_generate_staging_path(destination))
            _remove_staging_directory(claimed, destination, committed=committed)


def _remove_staging_directory(staging: Path, destination: Path, *, committed: bool) -> None:
    """Removes `staging`, unless it holds a committed copy that no later save has superseded."""
    _restore_old_directory(staging, destination)
    if _has_interrupted_rename(staging) and not committed:
        return
    # `new` goes first, so that a half-deleted `old` is never restored.
    if (staging / _NEW).exists():
        shutil.rmtree(staging / _NEW)
    shutil.rmtree(staging)


def _list_staging_directories(destination: Path) -> list[Path]:
    pattern = re.compile(re.escape(_get_staging_prefix(destination)) + r"\w{8}")
    try:
        names = os.listdir(destination.parent)
    except OSError:
        return []
    directories = []
    for name in filter(pattern.fullmatch, names):
        path = destination.parent / name
        with contextlib.suppress(OSError):  # another user's directory is unreadable
            if not path.is_symlink() and set(os.listdir(path)) <= {_NEW, _OLD, _LOCK}:
                directories.append(path)
    return directories


def _get_staging_prefix(destination: Path) -> str:
    encoded = os.fsencode(destination.name)
    if len(encoded) > _MAX_NAME_BYTES:
        return f".{hashlib.sha256(encoded).hexdigest()}.partial-"
    return f".{destination.name}.partial-"


def _generate_staging_path(destination: Path) -> Path:
    return destination.parent / (_get_staging_prefix(destination) + secrets.token_hex(4))


def _has_interrupted_rename(staging: Path) -> bool:
    return (staging / _OLD).exists() and (staging / _NEW).exists()


def _restore_old_directory(staging: Path, destination: Path) -> None:
    if _has_interrupted_rename(staging):
        _try_rename_directory(staging / _OLD, destination)


def _try_rename_directory(source: Path, destination: Path) -> bool:
    """Renames `source`, or returns False if `destination` is a directory that is not empty."""
    try:
        source.rename(destination)
    except OSError as error:
        if error.errno not in _DIRECTORY_NOT_EMPTY:
            raise
        return False
    return True


def _replace_directory(destination: Path, staging: Path) -> None:
    """Exchanges the directories atomically, or uses two renames where that fails, as on NFS."""
    libc = ctypes.CDLL(None)
    new_path = bytes(staging / _NEW)
    old_path = bytes(destination)
    with contextlib.suppress(AttributeError):
        if sys.platform == "darwin":
            status = libc.renamex_np(new_path, old_path, _RENAME_EXCHANGE)
        else:
            status = libc.renameat2(_AT_FDCWD, new_path, _AT_FDCWD, old_path, _RENAME_EXCHANGE)
        if status == 0:
            return
    destination.rename(staging / _OLD)
    (staging / _NEW).rename(destination)


def _wait_for_lock(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot flush a directory
            raise
    finally:
        os.close(descriptor)
