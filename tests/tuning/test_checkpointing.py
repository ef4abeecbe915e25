"""A run's checkpoints directory, which may also hold a user's files."""

import os
import shutil
import types

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import moejax
from moejax.tuning.checkpointing import TrainingCheckpointer
from tests.support.small_checkpoints import FILE_NAMES

DESCRIPTION = {"steps": 10}


def save_steps(directory, *steps, description=DESCRIPTION):
    checkpointer = TrainingCheckpointer(directory)
    with checkpointer.open_run(description):
        for step in steps:
            state = {"weights": {"w": jnp.array([step] * 2)}, "state": {}}
            checkpointer.save_checkpoint(types.SimpleNamespace(steps=step, **state), [step])


def restore_step(directory):
    """Returns the latest step, after checking that its weights and losses were restored."""
    restored = []
    trainer = types.SimpleNamespace(
        weights={"w": jnp.array([0, 0])},
        abstract_state={},
        set_state=lambda *arguments: restored.extend(arguments),
    )
    checkpointer = TrainingCheckpointer(directory)
    with checkpointer.open_run(DESCRIPTION):
        losses = checkpointer.restore_checkpoint(trainer)
    weights, _, step = restored
    assert weights["w"].tolist() == [step, step]
    assert losses == [step]
    return step


def write_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")


@pytest.mark.parametrize(
    "name",
    [
        "run [1]",
        "a\\b %41#\n.__lock",
        pytest.param("a.orbax-checkpoint-tmp", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.slow) for name in FILE_NAMES),
    ],
    ids=lambda name: ascii(name[:20]),
)
def test_checkpoints_accept_any_name(tmp_path, name):
    directory = tmp_path / name / name
    save_steps(directory, 1, 2)
    assert sorted(os.listdir(directory)) == ["2", "moejax_run.json"]
    assert restore_step(directory) == 2
    TrainingCheckpointer(directory).remove_files()
    assert list(tmp_path.rglob("*")) == [tmp_path / name]


def test_rotation_and_removal_keep_user_files(tmp_path):
    save_steps(tmp_path, 1)
    names = ["2024/notes.txt", "0", "007/notes.txt", "1/arrays/notes.txt", "notes.txt", ".hidden"]
    for name in names:
        write_file(tmp_path / name)
    save_steps(tmp_path, 2, 3)
    assert restore_step(tmp_path) == 3
    assert not (tmp_path / "2").exists()
    TrainingCheckpointer(tmp_path).remove_files()
    assert {(tmp_path / name).read_text() for name in names} == {"user data"}
    assert not (tmp_path / "3").exists()


def test_previous_step_is_kept_if_new_step_is_unreadable(tmp_path, monkeypatch):
    save = ocp.Checkpointer.save

    def save_damaged_checkpoint(checkpointer, directory, **options):
        save(checkpointer, directory, **options)
        (directory / "arrays/manifest.ocdbt").unlink()

    save_steps(tmp_path, 1)
    monkeypatch.setattr(ocp.Checkpointer, "save", save_damaged_checkpoint)
    with pytest.raises(moejax.MoejaxError, match="manifest.ocdbt is missing"):
        save_steps(tmp_path, 2)
    shutil.rmtree(tmp_path / "2")
    assert restore_step(tmp_path) == 1


def test_user_directory_named_as_future_step_is_rejected(tmp_path):
    save_steps(tmp_path, 1)
    write_file(tmp_path / "5/notes.txt")
    with pytest.raises(moejax.MoejaxError, match="needs that name for step 5"):
        TrainingCheckpointer(tmp_path).validate_run(DESCRIPTION)


def test_undeletable_step_of_another_run_is_not_resumed(tmp_path):
    save_steps(tmp_path, 0, description={"steps": 11})
    write_file(tmp_path / "0/notes.txt")
    with pytest.raises(moejax.MoejaxError, match="is a step of another run"):
        restore_step(tmp_path)


def test_removal_clears_leftovers_of_killed_run(tmp_path):
    directory = tmp_path / "run"
    save_steps(directory, 1)
    write_file(directory / ".removed-abcd_123/step/losses/metadata")
    write_file(directory / "2.orbax-checkpoint-tmp/_CHECKPOINT_METADATA")
    save_steps(directory, 2)
    TrainingCheckpointer(directory).remove_files()
    assert not directory.exists()
