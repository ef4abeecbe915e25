"""Kills an overwrite before each of its file system operations, and checks what remains.

Usage: kill_worker.py DIRECTORY MODE. It runs in its own process, because forking is unsafe once JAX
has started its threads. It prints the version that a reader finds after each kill, as JSON.
"""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from moejax.errors import MoejaxError
from moejax.files import atomic, staging
from moejax.files.source import resolve_source

FILE_NAMES = ["index", "arrays/0", "arrays/1"]
OWNERSHIP = atomic.Ownership("checkpoint", lambda _, names: set(FILE_NAMES), FILE_NAMES.count)
# An audit event precedes its operation. `ctypes.dlsym` precedes the atomic exchange.
EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "ctypes.dlsym"}


def save_version(destination, version, overwrite=True):
    with atomic.write_directory_atomically(
        destination, OWNERSHIP, overwrite=overwrite
    ) as directory:
        (directory / "arrays").mkdir()
        for name in FILE_NAMES:
            (directory / name).write_text(version)


def read_version(destination):
    directory, _ = resolve_source(destination)
    [version] = {(directory / name).read_text() for name in FILE_NAMES}
    return version


def save_until_killed(destination, version, operation_count):
    """Returns whether the save was killed, which happens after `operation_count` operations."""
    if process_id := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    counter = itertools.count()

    def count_operation(event, _):
        if event in EVENTS and next(counter) == operation_count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_operation)
    save_version(destination, version)
    os._exit(0)


def copy_state(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(source, target) / "model"


def iter_killed_states(initial, target, version):
    """Yields `target` once for each point at which a save starting from `initial` can be killed."""
    for operation_count in itertools.count():
        if not save_until_killed(copy_state(initial, target), version, operation_count):
            return
        yield target


def check_recovery(state, scratch):
    """Returns the version that a reader finds in `state`, after checking the next saves."""
    version = read_version(copy_state(state, scratch))
    destination = copy_state(state, scratch)
    try:
        save_version(destination, "unauthorized", overwrite=False)
    except MoejaxError as error:
        assert "overwrite=True" in str(error)
    assert read_version(destination) == version
    save_version(copy_state(state, scratch), "final")
    assert read_version(destination) == "final"
    assert os.listdir(scratch) == ["model"]
    return version


def reject_lock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def main(root, mode):
    os.fsync = lambda _: None  # a kill loses no written data, and flushing dominates the run time
    if mode != "exchange":
        staging.ctypes.CDLL = lambda _: None
    if mode == "no-locks":
        staging.fcntl.flock = reject_lock
    save_version(root / "initial/model", "old")
    versions = []
    recovery_versions = []
    for state in iter_killed_states(root / "initial", root / "killed", "new"):
        versions.append(check_recovery(state, root / "scratch"))
        if not (state / "model").exists():  # between the two renames: kill the next save too
            for second_state in iter_killed_states(state, root / "killed-again", "newer"):
                recovery_versions.append(check_recovery(second_state, root / "scratch"))
    print(json.dumps([versions, recovery_versions]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
