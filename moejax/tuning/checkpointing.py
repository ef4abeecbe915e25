"""Saves and restores the Orbax checkpoints from which a training run resumes."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from moejax.checkpoint.formats.registry import WRITABLE_FORMATS
from moejax.errors import MoejaxError
from moejax.files import paths, staging
from moejax.files.io import encode_json, list_directory, lock_file, read_json
from moejax.files.paths import Source
from moejax.parallel import distributed
from moejax.tuning.trainer import Trainer

_DESCRIPTION_FILE = "moejax_run.json"
_FORMAT_VERSION = 1
_ORBAX_FORMAT = WRITABLE_FORMATS["orbax"]
_ITEMS = ("arrays", "losses")
_STEP_NAME = re.compile(r"0|[1-9][0-9]*")
# A step that Orbax was writing, or that a run was deleting, when the process was killed.
_TEMPORARY_NAME = re.compile(r"[0-9]+\.orbax-checkpoint-tmp(-[0-9]+)?|\.removed-\w{8}")


class TrainingCheckpointer:
    """Manages a directory that holds a run's description and its latest checkpoint.

    All processes of a job must share the directory. Files that no run wrote are never deleted.

    Attributes:
        directory: The absolute path of the directory.
        stored_description: The description of the run that saved a checkpoint there, or `{}`.
    """

    def __init__(self, directory: Source) -> None:
        if paths.is_url(directory):
            raise MoejaxError(
                f"checkpoints (--checkpoints) must be a local directory, got {directory}"
            )
        self.directory = paths.parse_local_path(directory).resolve()
        self._description_path = self.directory / _DESCRIPTION_FILE
        names = list_directory(self.directory) if self.directory.is_dir() else []
        if self.directory.is_file() or (names and _DESCRIPTION_FILE not in names):
            raise MoejaxError(f"{self.directory} contains something other than a run's checkpoints")
        staging.check_write_access(self._description_path)
        self._orbax_directory = paths.get_orbax_path(self.directory)
        self.stored_description = read_json(self._description_path) if self._list_steps() else {}
        if self.stored_description and self.stored_description.get("version") != _FORMAT_VERSION:
            raise MoejaxError(f"{self.directory} was written by a later moejax: upgrade this one")

    def validate_run(self, description: Mapping[str, Any]) -> bool:
        """Returns whether the directory holds a checkpoint of the run with `description`.

        A key that the stored description lacks counts as equal.

        Raises:
            MoejaxError: If it holds another run that has saved an update, or if a user's file has
                the name of a future step.
        """
        differing_keys = [
            key
            for key, value in json.loads(json.dumps(description)).items()
            if self.stored_description.get(key, value) != value
        ]
        latest_step = max(self._list_steps(), default=-1)
        if differing_keys and latest_step > 0:
            raise MoejaxError(
                f"{self.directory} belongs to a run that differs in its "
                f"{', '.join(differing_keys)}: restore those settings, or delete that directory"
            )
        for name in filter(_STEP_NAME.fullmatch, self._list_directory_names()):
            if latest_step < int(name) <= description["steps"]:
                raise MoejaxError(
                    f"{self.directory / name} is not a checkpoint of this run, which needs that "
                    f"name for step {name}: move it"
                )
        return bool(self.stored_description) and not differing_keys

    @contextlib.contextmanager
    def open_run(self, description: Mapping[str, Any]) -> Iterator[None]:
        """Locks the directory for the run with `description`. Save and restore inside the block."""
        with contextlib.ExitStack() as stack:
            with distributed.propagate_errors():
                is_resuming = self.validate_run(description)
                if distributed.is_main_process():
                    self.directory.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(lock_file(self._description_path))
                    if not is_resuming:
                        self._start_run(description)
            with distributed.propagate_errors():
                if not self._description_path.exists():
                    raise MoejaxError(f"all processes must share the directory {self.directory}")
            # A CheckpointManager would delete any numbered directory as an old step.
            checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
            self._orbax_checkpointer = stack.enter_context(checkpointer)
            yield

    def save_checkpoint(self, trainer: Trainer, losses: Any) -> None:
        """Saves the trainer's state and the JSON value `losses`, then deletes earlier steps."""
        arrays = _flatten_tree({"weights": trainer.weights, "state": trainer.state})
        args = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), losses=ocp.args.JsonSave(losses)
        )
        try:
            self._orbax_checkpointer.save(self._orbax_directory / str(trainer.steps), args=args)
        except (OSError, ValueError) as error:
            raise MoejaxError(f"cannot write a checkpoint in {self.directory}: {error}") from error
        with distributed.propagate_errors():
            if distributed.is_main_process():
                # Opening every array shows that the new step is readable, before deleting the old.
                _ORBAX_FORMAT.read_index(self.directory / str(trainer.steps), None)
                self._remove_steps(keep=trainer.steps)

    def restore_checkpoint(self, trainer: Trainer) -> Any:
        """Restores the latest step onto the trainer's mesh, whichever mesh saved it.

        Returns:
            The saved losses, or None if there is no checkpoint.
        """
        step = distributed.broadcast_object(max(self._list_steps(), default=None))
        if step is None:
            return None
        target = {"weights": trainer.weights, "state": trainer.abstract_state}
        flat_target = _flatten_tree(target)
        args = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(flat_target), losses=ocp.args.JsonRestore()
        )
        try:
            items = self._orbax_checkpointer.restore(self._orbax_directory / str(step), args=args)
        except Exception as error:  # Orbax raises no more specific type
            raise MoejaxError(
                f"cannot resume from {self.directory / str(step)}: {error!s:.300}"
            ) from error
        leaves = [items["arrays"][name] for name in flat_target]
        restored = jax.tree.unflatten(jax.tree.structure(target), leaves)
        trainer.set_state(restored["weights"], restored["state"], step)
        return items["losses"]

    def remove_files(self) -> None:
        """Deletes the files that the run wrote, and the directory if it is then empty."""
        self._remove_steps()
        self._description_path.unlink()
        with contextlib.suppress(OSError):
            self.directory.rmdir()

    def _start_run(self, description: Mapping[str, Any]) -> None:
        """Deletes the steps of any other run, and writes `description`."""
        self._remove_steps()
        if remaining_steps := self._list_steps():
            raise MoejaxError(
                f"{self.directory / str(remaining_steps[0])} is a step of another run, and "
                "contains files that no run wrote: move it"
            )
        self._description_path.write_bytes(encode_json({"version": _FORMAT_VERSION, **description}))

    def _list_directory_names(self) -> list[str]:
        return os.listdir(self.directory) if self.directory.is_dir() else []

    def _list_steps(self) -> list[int]:
        """Lists the numbered directories that contain a run's items."""
        return [
            int(name)
            for name in filter(_STEP_NAME.fullmatch, self._list_directory_names())
            if all((self.directory / name / item).is_dir() for item in _ITEMS)
        ]

    def _remove_steps(self, keep: int | None = None) -> None:
        """Deletes temporary directories, and every step except `keep` that has no foreign files."""
        for step in self._list_steps():
            directory = self.directory / str(step)
            is_owned = all(map(_is_step_file, paths.walk_files(directory)))
            if step != keep and is_owned and not directory.is_symlink():
                # It is renamed first, so that a half-deleted step is never restored.
                directory.rename(self.directory / f".removed-{secrets.token_hex(4)}")
        for name in filter(_TEMPORARY_NAME.fullmatch, self._list_directory_names()):
            shutil.rmtree(self.directory / name, ignore_errors=True)  # the next call retries


def _is_step_file(name: str) -> bool:
    """Returns whether Orbax writes the relative path `name` in a step's directory."""
    item, _, name_in_item = name.partition("/")
    if item not in _ITEMS:
        name_in_item = name
    return name == "losses/metadata" or _ORBAX_FORMAT.is_output_name(name_in_item)


def _flatten_tree(tree: Any) -> dict[str, Any]:
    """Returns the leaves by key path, since Orbax does not restore optax's container types."""
    return {
        jax.tree_util.keystr(key_path, simple=True, separator="/").replace("/", "-"): leaf
        for key_path, leaf in jax.tree.leaves_with_path(tree)
    }
